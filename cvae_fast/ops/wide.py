"""The three passes over a linear layer `[rows,columns]` whose weights dwarf its batch.

Batches have their samples along the second axis. Float32 weights go to our kernels, except for 16-bit products on a
CPU that has them. Otherwise torch does it a block of rows at a time, so that no whole gradient or 16-bit copy exists.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cvae_fast.ops.backends import cpu_module, runs_triton, triton_adam, triton_product

# Without oneDNN's, torch's bfloat16 products take fifty times as long as float32 ones.
CPU_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

# Registered, so that cvae_fast/branching.py sees them.
_library = torch.library.Library("cvae_fast", "FRAGMENT")
_library.define("wide_product(Tensor left, Tensor right) -> Tensor")
_library.impl("wide_product", triton_product, "CompositeExplicitAutograd")
_library.define(
    "wide_adam(Tensor(a!) weights, Tensor(b!) mean, Tensor(c!) square, Tensor grads, Tensor inputs, float[] rates,"
    " Tensor step_size, Tensor eps) -> ()"
)
_library.impl("wide_adam", triton_adam, "CompositeExplicitAutograd")


class AdamStep(NamedTuple):
    """mean += mean_rate·(g − mean); square likewise with g²; weights −= step_size·mean / (√square + eps)."""

    mean_rate: float
    square_rate: float
    step_size: Tensor  # these two stay on the device, where a captured step works them out anew
    eps: Tensor

    @classmethod
    def at(cls, step: Tensor, lr: float, betas: tuple[float, float], eps: float) -> "AdamStep":
        first, second = (1 - torch.full_like(step, beta, dtype=torch.float64) ** step for beta in betas)
        return cls(1 - betas[0], 1 - betas[1], (lr * second.sqrt() / first).float(), (eps * second.sqrt()).float())

    def apply(self, weights: Tensor, mean: Tensor, square: Tensor, gradient: Tensor) -> None:
        mean.lerp_(gradient, self.mean_rate)
        square.mul_(1 - self.square_rate).addcmul_(gradient, gradient, value=self.square_rate)
        weights.addcdiv_(mean, square.sqrt().add_(self.eps).div_(self.step_size), value=-1)


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, for which torch uses one thread and no vectors."""
    if not _kernels_take(torch.float32, matrix):
        return matrix.T.contiguous()
    out = matrix.new_empty(matrix.shape[::-1])
    cpu_module().wide_transpose(matrix, out, torch.get_num_threads())
    return out


def add_forward(weights: Tensor, inputs: Tensor, out: Tensor, precision: torch.dtype) -> None:
    """out `[rows,B]` += weights @ inputs `[columns,B]`."""
    if _kernels_take(precision, weights, inputs, out):
        cpu_module().wide_forward(weights, inputs, out, torch.get_num_threads())
        return
    inputs = inputs.to(precision)
    if _triton_takes(weights):
        out += torch.ops.cvae_fast.wide_product(weights, inputs)
        return
    for block, part in _blocks(weights, out):
        part += block.to(precision) @ inputs


def input_gradient(weights: Tensor, grads: Tensor, precision: torch.dtype) -> Tensor:
    """`[B,columns]`: the transpose of grads `[rows,B]`, @ weights."""
    if _triton_takes(weights):
        return torch.ops.cvae_fast.wide_product(weights.T, grads.to(precision)).T
    out = weights.new_zeros(grads.shape[1], weights.shape[1])
    if _kernels_take(precision, weights, grads):
        cpu_module().wide_backward(weights, grads, out, torch.get_num_threads())
        return out
    for block, part in _blocks(weights, grads.to(precision)):
        out += part.T @ block.to(precision)
    return out


def adam(
    weights: Tensor, mean: Tensor, square: Tensor, grads: Tensor, inputs: Tensor, step: AdamStep, precision: torch.dtype
) -> None:
    """Updates in place with the gradient grads `[rows,B]` @ inputs `[B,columns]`."""
    if _triton_takes(weights, mean, square):
        thin = (x.to(precision).contiguous() for x in (grads, inputs))
        torch.ops.cvae_fast.wide_adam(weights, mean, square, *thin, step[:2], step.step_size, step.eps)
        return torch.autograd.graph.increment_version(weights)
    if _kernels_take(precision, weights, mean, square, grads, inputs):
        cpu_module().wide_adam(
            weights,
            grads,
            inputs,
            mean,
            square,
            *step[:2],
            step.step_size.item(),
            step.eps.item(),
            torch.get_num_threads(),
        )
        return torch.autograd.graph.increment_version(weights)
    inputs = inputs.to(precision)
    for block, means, squares, part in _blocks(weights, mean, square, grads.to(precision)):
        step.apply(block, means, squares, (part @ inputs).to(block.dtype))


def _are_plain(*tensors: Tensor) -> bool:
    return all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)


def _triton_takes(*tensors: Tensor) -> bool:
    return runs_triton(tensors[0].device) and _are_plain(*tensors)


def _kernels_take(precision: torch.dtype, *tensors: Tensor) -> bool:
    return (precision == torch.float32 or not CPU_HAS_BFLOAT16) and tensors[0].is_cpu and _are_plain(*tensors)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = 1 << 19 if tensors[0].is_cpu else 1 << 26  # what a cache holds; on a GPU, enough to fill it
    return zip(*(x.split(max(32, size // tensors[0].shape[1])) for x in tensors), strict=True)
