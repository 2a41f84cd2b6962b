import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tests.emulation  # noqa: F401  (it must run before the compiled modules are imported)

settings.register_profile(
    "seeded", derandomize=True, max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    if "CVAE_FAST_TEST_DATA" not in os.environ:
        pytest.skip("CVAE_FAST_TEST_DATA does not name the folder of outside data")
    return Path(os.environ["CVAE_FAST_TEST_DATA"])
