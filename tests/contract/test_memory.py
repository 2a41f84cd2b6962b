"""What the operators read and write."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import accuracy
from bench.operators.cases import Shape
from cvae_fast.ops import wide

ODD_SHAPES = [Shape(21, 5, 3, 7), Shape(3, 3, 5, 19, paired=False, G=2, d_out=2)]
MANY_GRAPHS = pytest.param(Shape(3, 3, 2, 4, G=17), marks=pytest.mark.large)
GUARD = 64


def guarded(like):
    """A NaN-filled tensor between two NaN bands, and those bands."""
    memory = torch.full((like.numel() + 2 * GUARD,), math.nan, dtype=like.dtype, device=like.device)
    return memory[GUARD:-GUARD].view(like.shape), (memory[:GUARD], memory[-GUARD:])


class GuardedAllocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bands = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "cvae_fast":
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if "empty" in func.name() and result.is_floating_point() and result.is_contiguous():
            result, bands = guarded(result)
            # A marked NaN, so that a stray NaN written over it shows too.
            self.bands += [band.view(torch.uint8).fill_(255) for band in bands]
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [*ODD_SHAPES, MANY_GRAPHS], ids=str)
def test_results_are_written_whole_and_nothing_beside_them(kernel_target, name, shape, dtype):
    inputs = [guarded(x)[0].copy_(x.detach()).requires_grad_() for x in kernel_target.arguments(name, shape, dtype)]
    with GuardedAllocations() as allocations:
        kernel_target.check(name, inputs)
    assert len(allocations.bands) >= 2 * (len(inputs) + 1)
    assert all((band == 255).all() for band in allocations.bands)


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=str)
def test_strided_inputs(target, name, shape):
    spread = [torch.stack([x.mT, x.mT], -1)[..., 1].mT.detach() for x in target.arguments(name, shape)]
    assert not any(x.is_contiguous() for x in spread)
    target.check(name, [x.requires_grad_() for x in spread])


def test_stride_zero_inputs_and_gradients(target, name):
    leaves = target.arguments(name, Shape(5, 3, 2, 4))

    def total(*tensors):
        outputs = target.operator(name)(*(x.expand(2, *x.shape) for x in tensors))
        return sum(x.sum() for x in accuracy.as_tuple(outputs))

    once = sum(x.sum() for x in accuracy.as_tuple(target.operator(name)(*leaves)))
    expected = torch.autograd.grad(2 * once, leaves)
    accuracy.assert_close(torch.autograd.grad(total(*leaves), leaves), expected, torch.float32)


def test_inputs_and_upstream_gradients_are_not_overwritten(target, name):
    inputs = target.arguments(name, ODD_SHAPES[0])
    before = [x.detach().clone() for x in inputs]
    outputs = accuracy.as_tuple(target.operator(name)(*inputs))
    grads = accuracy.upstream_gradients(outputs)
    torch.autograd.grad(outputs, inputs, grads)
    assert all(map(torch.equal, [*inputs, *grads], before + accuracy.upstream_gradients(outputs)))


@pytest.mark.large
@pytest.mark.parametrize("shape", [Shape(3000, 5, 3, 17), Shape(40, 30, 8, 32), Shape(20, 5, 1, 8, G=50)], ids=str)
def test_the_same_bits_on_every_run(target, name, shape):
    inputs = target.arguments(name, shape)
    first, *others = (accuracy.outputs_and_gradients(target.operator(name), inputs) for _ in range(6))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (1100, 70), (5, 2100)], ids=str)
def test_a_wide_layers_batch_is_transposed(target, shape):
    matrix = torch.randn(shape, device=target.device)
    assert torch.equal(wide.transposed(matrix), matrix.T)


def test_denormals_work_again_after_a_call(target):
    target.check("acyclicity", target.arguments("acyclicity", Shape(0, 4, 1, 1)))
    assert (torch.tensor(1e-30) * 1e-10).item() > 0
