"""A wrong argument raises an error that names it and says what was expected."""

import pytest
import torch

from bench.operators import cases
from bench.operators.cases import Shape
from cvae_fast import ops

NAMES = ("A", "eps", "w1", "b1", "w2", "b2")


def call_with(target, position, change):
    inputs = target.arguments("causal_block", Shape(5, 3, 2, 4))
    inputs[position] = change(inputs[position])
    target.operator("causal_block")(*inputs)


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("change", [lambda x: x[:, :2], lambda x: x[0], lambda x: x[None, None]])
def test_wrong_shape(target, position, change):
    def changed(x):
        return x[:, :1] if position == 5 and change(x).shape == x.shape else change(x)

    with pytest.raises(ValueError, match=rf"causal_block: {NAMES[position]} must have shape \[.*got \["):
        call_with(target, position, changed)


@pytest.mark.parametrize("position", range(1, 6))
def test_wrong_dtype(target, position):
    with pytest.raises(TypeError, match=rf"{NAMES[position]} must have A's dtype, torch.float32, got torch.float64"):
        call_with(target, position, torch.Tensor.double)


def test_integers(target):
    with pytest.raises(TypeError, match="A must be float32, float64, bfloat16 or float16"):
        target.operator("acyclicity")(torch.zeros(2, 2, dtype=torch.int64, device=target.device))


def test_wrong_device(target):
    with pytest.raises(ValueError, match=r"w2 must be on A's device, .*, got meta"):
        call_with(target, 4, lambda x: x.to("meta"))


def test_not_a_tensor(target):
    with pytest.raises(TypeError, match="b1 must be a tensor, got list"):
        call_with(target, 3, torch.Tensor.tolist)


def test_an_empty_width(target):
    with pytest.raises(ValueError, match="only G and B may be 0, but eps"):
        call_with(target, 1, lambda x: x[..., :0])


def test_a_tensor_as_scale(target):
    with pytest.raises(TypeError, match="scale must be a number or None"):
        target.operator("acyclicity")(torch.zeros(2, 2, device=target.device), torch.tensor(1.0))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda _: [[], [1], [0]], r"parents\[1\] must be different concepts before 1"),
        (0, lambda _: [[], [], [0, 0]], r"parents\[2\] must be different"),
        (0, lambda parents: parents[:2], r"x must have shape \[B, n, d\] with n = 2"),
        (2, torch.Tensor.float, "fixed must be bool"),
        (2, lambda fixed: fixed[:1], r"fixed must have shape \[B, n\] with B = 5"),
        (3, lambda w1: w1[:1], r"w1 must have shape \[E, d, H\] with E = 3"),
        (5, lambda w2: w2[..., :2], r"w2 must have shape .* d \+ 1 = 3"),
        (6, torch.Tensor.double, "b2 must have x's dtype"),
    ],
)
def test_the_structural_solves_arguments(target, position, change, message):
    x, *weights = target.arguments(cases.STRUCTURAL, Shape(5, 3, 2, 4))
    inputs = [cases.parents_for(3), x, cases.fixed_for(x), *weights]
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        ops.structural_solve(*inputs, backend=target.backend)
