"""The fastest plain-torch formulations that we know. The benchmark times them all and keeps the best."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

Function = Callable[..., Any]


def _system(A: Tensor, identity: Tensor) -> Tensor:
    return identity - A.mT  # promotes 16-bit A, which LAPACK does not take


class _OnePower(torch.autograd.Function):
    """H(A) with its gradient in closed form, from a single power."""

    @staticmethod
    def forward(ctx: Any, A: Tensor, identity: Tensor) -> Tensor:
        matrix = torch.addcmul(identity, A, A, value=1 / A.shape[-1])
        power = torch.linalg.matrix_power(matrix, A.shape[-1] - 1).mT
        ctx.save_for_backward(A, power)
        return ((power * matrix).sum((-2, -1)) - A.shape[-1]).to(A.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        A, power = ctx.saved_tensors
        return power * A * (2 * grad[..., None, None]), None


def solves(identity: Tensor) -> dict[str, Function]:
    def inverse(A: Tensor) -> Tensor:
        return torch.linalg.inv_ex(_system(A, identity)).inverse.to(A.dtype)

    def factorised(A: Tensor, eps: Tensor) -> Tensor:
        by_concept = eps.transpose(-3, -2)
        z = torch.linalg.solve_ex(_system(A, identity), by_concept.flatten(-2).float()).result
        return z.to(eps.dtype).unflatten(-1, by_concept.shape[-2:]).transpose(-3, -2)

    return {
        "inverse, batched": lambda A, eps: inverse(A).unsqueeze(-3) @ eps,
        "inverse, one product": lambda A, eps: torch.einsum("...ij,...bjd->...bid", inverse(A), eps),
        "LU": factorised,
    }


def acyclicities(identity: Tensor) -> dict[str, Function]:
    def textbook(A: Tensor) -> Tensor:
        n = A.shape[-1]
        power = torch.linalg.matrix_power(torch.addcmul(identity, A, A, value=1 / n), n)
        return ((power.trace() if A.dim() == 2 else power.diagonal(dim1=-2, dim2=-1).sum(-1)) - n).to(A.dtype)

    return {"autograd": textbook, "one power": lambda A: _OnePower.apply(A, identity)}


def _second_layer(hidden: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """From `[G·n,B,H]`."""
    if w2.dim() == 3:
        return torch.baddbmm(b2.unsqueeze(1), hidden, w2).transpose(0, 1)
    y = torch.baddbmm(b2.flatten(0, 1).unsqueeze(1), hidden, w2.flatten(0, 1))
    return y.unflatten(0, w2.shape[:2]).transpose(1, 2)


def _batched(A: Tensor, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """A product for each concept."""
    *leading, B, n, d = z.shape
    if w1.shape[-3] == 1:
        x = (A.mT @ z.transpose(-3, -2).flatten(-2)).view(-1, B, d)
    else:
        x, w1 = z.flatten(-2).unsqueeze(-3).expand(*leading, n, B, n * d).flatten(0, -3), A.mT[..., None, None] * w1
    H = b1.shape[-1]
    return _second_layer(elu(torch.baddbmm(b1.view(-1, 1, H), x, w1.reshape(len(x), -1, H)), inplace=True), w2, b2)


def _one_product(A: Tensor, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """All the concepts' first layers as one wide product."""
    masked = (A[..., None, :, None] * w1.movedim(-4, -2)).flatten(-2).flatten(-3, -2)
    before = (torch.addmm if A.dim() == 2 else torch.baddbmm)(b1.flatten(-2).unsqueeze(-2), z.flatten(-2), masked)
    hidden = elu(before, inplace=True).unflatten(-1, b1.shape[-2:]).transpose(-3, -2)
    return _second_layer(hidden.flatten(0, -3), w2, b2)


def mixes(w1: Tensor) -> dict[str, Function]:
    wide_is_affordable = w1.shape[-3] > 1 or w1.shape[-4] <= 16
    return {"batched": _batched} | ({"one product": _one_product} if wide_is_affordable else {})


def block(solve: Function, mix: Function, acyclicity: Function) -> Function:
    def composed(A: Tensor, eps: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z = solve(A, eps)
        return z, mix(A, z, *weights), acyclicity(A)

    return composed


class PerConcept(nn.Module):
    """Mixing as the authors write it: one small module for each concept, with copies of the given weights."""

    def __init__(self, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> None:
        super().__init__()
        self.paired = w1.shape[1] > 1
        layers = zip(map(_linear, w1.flatten(1, 2), b1), map(_linear, w2, b2), strict=True)
        self.nets = nn.ModuleList(nn.Sequential(first, nn.ELU(), second) for first, second in layers)

    def forward(self, A: Tensor, z: Tensor, *_: Tensor) -> Tensor:
        inputs: Sequence[Tensor] = (
            [(column[:, None] * z).flatten(1) for column in A.T] if self.paired else (A.T @ z).unbind(1)
        )
        return torch.stack([net(x) for net, x in zip(self.nets, inputs, strict=True)], 1)


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape)
    layer.weight, layer.bias = nn.Parameter(weight.detach().T.contiguous()), nn.Parameter(bias.detach().clone())
    return layer
