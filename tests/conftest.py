import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import cvae_fast
import tests.emulation  # noqa: F401  (it must run before the compiled modules are imported)
from tests.samples import write_bars

settings.register_profile(
    "seeded", derandomize=True, max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    if "CVAE_FAST_TEST_DATA" not in os.environ:
        pytest.skip("CVAE_FAST_TEST_DATA does not name the folder of outside data")
    return Path(os.environ["CVAE_FAST_TEST_DATA"])


@pytest.fixture(autouse=True, scope="session")
def train_on_the_cpu():
    """Many tests compare bits. Those for a GPU ask for it by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cvae_fast.train.devices.best_device", lambda: "cpu")
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CVAE_FAST_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def bars_folder(tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("bars"))


@pytest.fixture(scope="session")
def bars_run(bars_folder, tmp_path_factory):
    """A run that is trained well enough to test what it has learned. xdist's workers share one."""
    base = tmp_path_factory.getbasetemp()
    run = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "bars_run"
    with FileLock(run.with_suffix(".lock")):
        if not run.exists():
            cvae_fast.fit(cvae_fast.load_data(bars_folder), out=run, steps=900)
    return run


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    longest = ["emulation", "gpu_compiles", "baselines", "natural", "training", "autograd", "bench", "quality"]
    rank = {f"test_{name}": place for place, name in enumerate(longest)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))
