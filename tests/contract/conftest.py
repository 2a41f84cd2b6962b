"""The targets that the contract suite runs on. CVAE_FAST_TARGETS, a list with commas, picks among them."""

import os
from dataclasses import dataclass

import pytest
import torch

from bench import accuracy
from bench.operators import cases
from cvae_fast import _cpu
from cvae_fast.ops import backends
from tests.emulation import forget_plans, pretend_cpu_is_gpu


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    isa: str = ""

    def operator(self, name):
        return cases.function(name, self.backend)

    def arguments(self, name, shape, dtype=torch.float32, seed=0):
        if dtype == torch.float64 and self.backend in ("triton", "cuda"):
            pytest.skip("this backend leaves float64 to the reference")
        if name == cases.STRUCTURAL and self.backend == "cuda":
            pytest.skip("this backend leaves it to Triton")
        if shape.n > 32 and self.backend == "cuda":
            pytest.skip("this backend stops at n = 32")
        return cases.arguments(name, shape, dtype, self.device, seed)

    def check(self, name, inputs, function=None):
        """Compares outputs and gradients with the definition in float64."""
        found = accuracy.outputs_and_gradients(function or self.operator(name), inputs)
        assert {(x.dtype, x.device) for x in found} == {(inputs[0].dtype, inputs[0].device)}
        expected = accuracy.outputs_and_gradients(cases.function(name), accuracy.in_float64(inputs))
        accuracy.assert_close(found, expected, inputs[0].dtype)


TARGETS = {
    "reference": Target("reference"),
    **{f"cpu-{isa}": Target("cpu", isa=isa) for isa, _ in _cpu.instruction_sets()},
}
GPU_TARGETS = {"triton": Target("triton", "cuda"), "cuda": Target("cuda", "cuda")}
DEFAULT = [*TARGETS, *(name for name in GPU_TARGETS if torch.cuda.is_available() and not backends.obstacle(name))]
CHOSEN = os.environ.get("CVAE_FAST_TARGETS", ",".join(DEFAULT)).split(",")
# These two need a process of their own; tests/ops/test_emulation.py starts them.
TARGETS |= GPU_TARGETS | {"triton-interpreter": Target("triton"), "cuda-shim": Target("cuda")}


@pytest.fixture(params=CHOSEN)
def target(request, monkeypatch):
    chosen = TARGETS[request.param]
    monkeypatch.setenv("CVAE_FAST_ISA", chosen.isa)
    forget_plans()
    if request.param == "cuda-shim":
        pretend_cpu_is_gpu(monkeypatch)
    yield chosen
    forget_plans()


@pytest.fixture
def kernel_target(target):
    if target.backend == "reference":
        pytest.skip("about the kernels only")
    return target


@pytest.fixture(params=cases.NAMES)
def name(request):
    return request.param
