"""Training on a GPU, and those of its parts that a CPU can run."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cvae_fast as cf
from cvae_fast import original
from cvae_fast.capture import Captured
from cvae_fast.nets.parts import OwnModule
from cvae_fast.train import step
from cvae_fast.train.matrices import Muon
from cvae_fast.train.precision import NarrowWeights
from tests.samples import bar_values, draw_bars

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VALUES = bar_values()
IMAGES = draw_bars(VALUES)


def fit(**options):
    """The model's error, and how often it gave up on a CUDA graph."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = cf.fit(cf.load_data(IMAGES, VALUES), graph=[("cause", "effect")], steps=300, device="cuda", **options)
    model.counterfactual(IMAGES[:4], {"cause": 5}), model.sample(4)
    error = (model.encode(IMAGES) - torch.tensor(VALUES.to_numpy())).abs().mean()
    return error, [str(x.message) for x in caught if "without a CUDA graph" in str(x.message)]


class Reader(nn.Sequential):
    def __init__(self, waits=False):
        super().__init__(nn.Flatten(), nn.Linear(24 * 16, 64))
        self.waits = waits

    def forward(self, x):
        return super().forward(x / x.max().item() if self.waits else x)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"networks": "natural"}, {"method": "causalvae-paper"}], ids=str)
def test_a_captured_run_learns(options):
    error, obstacles = fit(**options)
    assert obstacles == []
    assert error < 0.5


@needs_gpu
@pytest.mark.parametrize("waits", [False, True])
def test_a_module_that_is_on_the_gpu_or_cannot_be_captured(waits):
    error, obstacles = fit(encoder=Reader(waits).cuda())
    assert bool(obstacles) == waits
    assert error < 1.5


@needs_gpu
def test_a_step_is_captured_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr("cvae_fast.train.loop.prepare_step", lambda *given: step.prepare_step(*given[:3], True))
    try:
        error, obstacles = fit()
    finally:
        dist.destroy_process_group()
    assert obstacles == []
    assert error < 0.5


@needs_gpu
def test_the_authors_captured_step_is_the_plain_one_also_when_the_rate_changes():
    ours = original.CausalVAE(scene="pendulum", image_shape=(4, 16, 16)).cuda()
    plain, trainer = copy.deepcopy(ours), original.Trainer(ours, lambdav=0)
    adam = torch.optim.Adam(plain.parameters())
    for number in range(16):
        adam.param_groups[0]["lr"] = trainer.optimiser.param_groups[0]["lr"] = 1e-3 if number < 8 else 0
        x, label = torch.rand(8, 4, 16, 16, device="cuda"), torch.rand(8, 4, device="cuda")
        adam.zero_grad()
        (loss := plain.negative_elbo_bound(x, label, lambdav=0)[0] + plain.acyclicity_penalty()).backward()
        adam.step()
        assert trainer.step(x, label).item() == pytest.approx(loss.item(), rel=5e-3)
    assert [(x.obstacle, bool(x.graph)) for x in trainer._captured.values()] == [(None, True)]


@pytest.mark.parametrize(
    ("fault", "said"), [(None, None), ("waits", "it waits for the GPU"), ("fails", "not permitted")]
)
def test_every_step_runs_once_whether_or_not_it_can_be_captured(monkeypatch, fault, said):
    state = SimpleNamespace(mode="default", recording=False, ran=[], replays=0)

    @contextmanager
    def recording(*_):
        state.recording = True
        try:
            yield
        finally:
            state.recording = False

    def function(x):
        if fault == "waits" and state.mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if fault and state.recording:
            raise RuntimeError("operation not permitted when stream is capturing")
        if state.recording:
            graph.replay = lambda: state.ran.append(x.item())
        else:
            state.ran.append(x.item())
        return x

    graph = SimpleNamespace()
    stand_ins = {"Stream": Mock, "current_stream": Mock, "stream": nullcontext, "graph": recording}
    stand_ins |= {"CUDAGraph": lambda: graph, "get_sync_debug_mode": lambda: state.mode}
    for name, stand_in in (stand_ins | {"set_sync_debug_mode": lambda x: setattr(state, "mode", x)}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    captured = Captured(function)
    with pytest.warns(UserWarning, match=said) if said else nullcontext():
        for number in range(7):
            captured(torch.tensor(number))
    assert (state.ran, state.mode, hasattr(graph, "replay")) == ([*range(7)], "default", not fault)


def test_a_users_module_is_tried_on_its_own_device():
    assert OwnModule(Reader().to("meta"), torch.zeros(2, 1, 24, 16)).example_output == (64,)


def test_muon_gives_the_same_with_its_matrices_padded_together():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((8, 3, 3, 3), (20, 5), (6, 40), (40, 70))]
    results = []
    for together in (False, True):
        weights = [x.clone() for x in start]
        for x in weights:
            x.grad = x.sin()
        Muon(dict.fromkeys(weights, 0.5), together).step(torch.tensor(0.1))
        results.append(weights)
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
    assert torch.linalg.svdvals((0.95 * start[2] - results[1][2]) / 0.1).sub(1).abs().max() < 0.35


def test_weights_that_are_cast_together_get_autocasts_gradients():
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), Reader()[0], nn.Linear(4 * 22 * 14, 2))
    weights, results = [*network.parameters()], []
    for mode in (nullcontext, NarrowWeights):
        with torch.autocast("cpu", torch.bfloat16), mode(weights):
            loss = network(IMAGES[:8] / 255).float().square().sum()
        results.append(torch.autograd.grad(loss, weights))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"networks": "natural"}, {"method": "causalvae-paper"}], ids=str)
def test_a_step_gives_the_same_bits_when_it_branches(monkeypatch, options):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    data, states = cf.load_data(IMAGES, VALUES), []
    for branches in (False, True):
        monkeypatch.setattr("cvae_fast.train.loop.can_branch", lambda _, branches=branches: branches)
        states.append(cf.fit(data, graph=[("cause", "effect")], steps=40, device="cuda", **options).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0, equal_nan=True)
