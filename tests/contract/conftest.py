"""The targets that the contract suite runs on. CVAE_FAST_TARGETS, a list with commas, picks among them."""

import os
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from bench import accuracy, cases
from cvae_fast import _native, ops
from cvae_fast.ops import dispatch, plan
from cvae_fast.ops.problem import OPERATORS


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    isa: str = ""
    float64: bool = True
    largest_n: int = 1 << 30

    def operator(self, name):
        return partial(getattr(ops, name), backend=self.backend)

    def arguments(self, name, shape, dtype=torch.float32, seed=0):
        if dtype == torch.float64 and not self.float64:
            pytest.skip("this backend leaves float64 to the reference")
        if shape.n > self.largest_n:
            pytest.skip(f"this backend stops at n = {self.largest_n}")
        return cases.arguments(name, shape, dtype, self.device, seed)

    def check(self, name, inputs, function=None):
        """Compares outputs and gradients with the definition in float64."""
        found = accuracy.outputs_and_gradients(function or self.operator(name), inputs)
        assert {(x.dtype, x.device) for x in found} == {(inputs[0].dtype, inputs[0].device)}
        expected = accuracy.outputs_and_gradients(OPERATORS[name].definition, accuracy.in_float64(inputs))
        accuracy.assert_close(found, expected, inputs[0].dtype)


TARGETS = {
    "reference": Target("reference"),
    **{f"cpu-{isa}": Target("cpu", isa=isa) for isa, _ in _native.instruction_sets()},
}
CHOSEN = os.environ.get("CVAE_FAST_TARGETS", ",".join(TARGETS)).split(",")


def forget_plans():
    plan.plan_for.cache_clear()
    dispatch._eager_plan.cache_clear()


@pytest.fixture(params=CHOSEN)
def target(request, monkeypatch):
    chosen = TARGETS[request.param]
    monkeypatch.setenv("CVAE_FAST_ISA", chosen.isa)
    forget_plans()
    yield chosen
    forget_plans()


@pytest.fixture
def kernel_target(target):
    if target.backend == "reference":
        pytest.skip("about the kernels only")
    return target


@pytest.fixture(params=OPERATORS)
def name(request):
    return request.param
