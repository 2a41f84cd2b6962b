"""Training's promises: the same bits, nothing lost, and several processes as one."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import networkx as nx
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import cvae_fast as cf
from cvae_fast.models.interface import Options
from cvae_fast.models.methods import COMPARED, DEFAULT, named
from cvae_fast.train import loop
from cvae_fast.train.batches import Batches
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.step import Step
from tests.samples import bar_values, command, draw_bars

QUICK = ("--graph", "cause:effect", "--steps", 150, "--device", "cpu")
CHECKPOINT_OFTEN = (
    "from cvae_fast import cli; from cvae_fast.train import loop; loop.CHECKPOINT_SECONDS = 0; cli.main()"
)


def contents(run):
    return {name: (run / name).read_bytes() for name in ("model.safetensors", "losses.csv")}


@pytest.fixture(scope="module")
def unbroken(bars_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "unbroken"
    assert command("train", bars_folder, *QUICK, "--out", run) is None
    return run


def test_the_run_folder(unbroken):
    files = {"config.json", "model.safetensors", "metrics.json", "losses.csv", "report.html", "interventions.png"}
    assert {path.name for path in unbroken.iterdir()} == files
    assert [path.name for path in unbroken.parent.iterdir()] == ["unbroken"]
    losses = pd.read_csv(unbroken / "losses.csv", index_col="step")
    assert list(losses.index) == list(range(1, 151))
    assert set(losses) == {"reconstruction", "gate_rate", "label", "kl_extra", "leakage", "consistency"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_resuming_after_a_signal_gives_the_same_bits(bars_folder, unbroken, tmp_path, stop):
    arguments = ["train", bars_folder, *QUICK, "--out", tmp_path / "run"]
    command_line = [
        sys.executable,
        "-c",
        f"import signal; signal.signal(2, signal.default_int_handler); {CHECKPOINT_OFTEN}",
    ]
    process = subprocess.Popen([*command_line, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "run.partial" / "checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    assert not (tmp_path / "run").exists()
    assert "--resume" in command(*arguments)
    assert command(*arguments, "--resume") is None
    assert contents(tmp_path / "run") == contents(unbroken)


def test_resuming_after_a_full_disk(bars_folder, unbroken, tmp_path, monkeypatch):
    arguments, save_file = ["train", bars_folder, *QUICK, "--out", tmp_path / "run"], safetensors.torch.save_file

    def fills_up(tensors, path, metadata):
        if metadata["step"] == "50":
            return save_file(tensors, path, metadata)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(safetensors.torch, "save_file", fills_up)
        assert "No space left" in command(*arguments)
    assert "other data or settings" in command(*arguments, "--resume", "--seed", 1)
    assert command(*arguments, "--resume") is None
    assert contents(tmp_path / "run") == contents(unbroken)


def test_an_earlier_run_survives_refusals_and_a_loss_that_turns_nan(bars_folder, unbroken, tmp_path):
    class Broken(nn.LazyLinear):
        cls_to_become = None

        def forward(self, latents):
            return super().forward(latents) * torch.nan

    before = contents(unbroken)
    assert "already holds a run" in command("train", bars_folder, "--out", unbroken)
    assert "is not a run folder" in command("train", bars_folder, "--out", bars_folder, "--overwrite")
    assert "does not exist" in command("train", tmp_path / "nowhere", "--out", unbroken, "--overwrite")
    assert "unknown concept 'x'" in command("train", bars_folder, "--concepts", "x", "--out", unbroken, "--overwrite")
    with pytest.raises(RuntimeError, match="the loss turned NaN at step 1, in its reconstruction term"):
        cf.fit(cf.load_data(bars_folder), out=unbroken, overwrite=True, graph=[], decoder=Broken(24 * 16))
    assert contents(unbroken) == before
    assert [path.name for path in unbroken.parent.iterdir()] == ["unbroken"]


def test_overwriting_when_asked_and_the_callback(bars_folder, unbroken, tmp_path):
    run, seen, state = shutil.copytree(unbroken, tmp_path / "run"), [], torch.get_rng_state()
    cf.fit(cf.load_data(bars_folder), out=run, overwrite=True, graph=[], steps=60, callback=seen.append)
    assert not cf.load(run).graph.edges
    assert [(progress.step, progress.steps) for progress in seen] == [(50, 60), (60, 60)]
    assert torch.equal(torch.get_rng_state(), state)


def test_resuming_needs_the_same_prior_knowledge(tmp_path, monkeypatch):
    """The paper's procedure starts without edges, so its graph says nothing of what it was told."""

    def stop(_):
        raise KeyboardInterrupt

    values = bar_values(60)
    data, options = (
        cf.load_data(draw_bars(values), values),
        {"out": tmp_path / "run", "method": "causalvae-paper", "steps": 2},
    )
    forbidden = [("effect", "cause"), ("other", "cause")]
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        cf.fit(data, **options, forbid=forbidden, callback=stop)
    for others in ({"forbid": forbidden[:1]}, {"forbid": forbidden, "learning_rate": 0.01}):
        with pytest.raises(cf.InputError, match="other data or settings"):
            cf.fit(data, **options, **others, resume=True)
    cf.fit(data, **options, forbid=forbidden[::-1], resume=True)
    assert cf.load(tmp_path / "run").origin["knowledge"] == {"forbid": [["other", "cause"], ["effect", "cause"]]}


@pytest.mark.parametrize("method", ["conditional-vae", "original"])
def test_the_learning_rate_scales_every_step_and_weights_scale_their_terms(method):
    def after_one_step(**options):
        seen = []
        model = cf.fit(data, method=method, steps=1, callback=seen.append, **options)
        return nn.utils.parameters_to_vector(x.contiguous() for x in model.parameters()), seen[0].losses

    values = bar_values(60)
    data = cf.load_data(draw_bars(values), values)
    (usual, losses), (double, _), (triple, _) = (after_one_step(learning_rate=x) for x in (None, 0.002, 0.003))
    assert (double - usual).abs().max() > 1e-5
    torch.testing.assert_close(triple - double, double - usual, atol=1e-6, rtol=0)
    weighted = after_one_step(loss_weights={"reconstruction": 3})[1]
    assert weighted == pytest.approx(losses | {"reconstruction": 3 * losses["reconstruction"]})


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--loss-weight", "kll=2", "no term 'kll'; its terms are reconstruction, "),
        ("--loss-weight", "label", "TERM=NUMBER"),
        ("--loss-weight", "label=-1", "not negative"),
        ("--learning-rate", "nan", "a positive number"),
    ],
)
def test_bad_rates_and_weights(bars_folder, tmp_path, option, value, message):
    assert message in command("train", bars_folder, "--method", "beta-vae", option, value, "--out", tmp_path / "run")
    assert not list(tmp_path.iterdir())


# The same thread count on both sides: the label stages' many steps would magnify a difference in rounding.
ONE_THREAD = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def in_two_processes(*arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return subprocess.check_output([sys.executable, *torchrun, *arguments], env=ONE_THREAD, text=True, timeout=200)


def test_no_communication_thread_outlives_training(bars_folder, tmp_path):
    """One that did would now and then abort its process at exit, and torchrun would then kill the others."""
    (tmp_path / "script.py").write_text(
        "import pathlib, sys, cvae_fast as cf\n"
        "def threads(): return sum('gloo' in x.read_text() for x in pathlib.Path('/proc/self/task').glob('*/comm'))\n"
        "during = []\n"
        "data = cf.load_data(sys.argv[1])\n"
        "cf.fit(data, graph=[], steps=2, device='cpu', callback=lambda _: during.append(threads()))\n"
        "assert all(during) and threads() == 0\n"
        "print('checked', len(during))\n"
    )
    assert "checked 1" in in_two_processes(tmp_path / "script.py", bars_folder)


def test_two_processes_match_one_with_the_doubled_batch(bars_folder, tmp_path):
    arguments = [*map(str, ("train", bars_folder, "--graph", "cause:effect", "--steps", 12, "--device", "cpu"))]
    printed = in_two_processes("-m", "cvae_fast", *arguments, "--batch-size", "32", "--out", tmp_path / "two")
    assert printed.count("wrote") == 1
    alone = [sys.executable, "-m", "cvae_fast", *arguments, "--batch-size", "64", "--out", tmp_path / "one"]
    subprocess.run(alone, env=ONE_THREAD, check=True)
    one, two = (pd.read_csv(tmp_path / name / "losses.csv") for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("method", [*COMPARED, "denoiser"])
def test_a_mixed_precision_step_never_reads_a_value_on_the_host(bars_folder, method):
    class NoSync(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & set(func.tags), func
            assert func not in (torch.ops.aten.nonzero.default, torch.ops.aten.lift_fresh.default), func
            return func(*args, **(kwargs or {}))

    data, graph = cf.load_data(bars_folder), nx.DiGraph({"cause": ["effect"], "effect": [], "other": []})
    model = named(method if method in COMPARED else DEFAULT).for_data(data, lambda _: graph, Options())
    whole = model.editor.recipe(model, data.train, 1) if method == "denoiser" else model.recipe(1)
    inputs = Batches(data.train, torch.arange(len(data.train)), whole, 0, model.device)(0, 0.7)
    for recipe in [whole] if method == "denoiser" else model.rounds(whole, data.train, None):
        step = Step(recipe, Optimisers(recipe, model.device, distributed=False), mixed_precision=True)
        trained, reached = {x for group in recipe.groups for x in group["params"]}, set()
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(reached.add)
        first = step(*inputs)
        with NoSync():
            later = [step(*inputs) for _ in range(4)]
        assert later[-1].sum() < first.sum()
        # DistributedDataParallel stalls on a parameter that takes no part.
        assert reached == trained
