"""The operators in plain torch. These definitions are what every kernel is checked against."""

import torch
from torch import Tensor
from torch.nn.functional import elu

Parents = tuple[tuple[int, ...], ...]
SPREAD_GAIN = 0.9  # so a spread is at least a tenth, and abduction never divides by nearly nothing


def causal_solve(A: Tensor, eps: Tensor) -> Tensor:
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
    by_concept = eps.transpose(-3, -2)
    z = torch.linalg.solve_ex(identity - A.mT, by_concept.flatten(-2)).result
    return z.reshape(by_concept.shape).transpose(-3, -2)


def acyclicity(A: Tensor, scale: float | None = None) -> Tensor:
    n = A.shape[-1]
    # Powers are held as their excess over I, so that nothing cancels near zero: (I+P)(I+Q) - I = P + Q + PQ.
    # They saturate, since a DAG's paths can outgrow any range, and a missing edge back times infinity is NaN.
    ceiling = torch.finfo(A.dtype).max
    base = excess = (A * (1 / n if scale is None else scale) * A).clamp(max=ceiling)
    for bit in f"{int(n):b}"[1:]:
        excess = (2 * excess + excess @ excess).clamp(max=ceiling)
        if bit == "1":
            excess = (excess + base + excess @ base).clamp(max=ceiling)
    on_a_cycle = ((excess == ceiling) & (excess.mT > 0)).flatten(-2).any(-1)
    return excess.diagonal(dim1=-2, dim2=-1).sum(-1).masked_fill(on_a_cycle, torch.inf)


def masked_mix(A: Tensor, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    if w1.shape[-3] == 1:
        summed = torch.einsum("...ji,...bjd->...bid", A, z)
        before = torch.einsum("...bid,...idh->...bih", summed, w1.squeeze(-3))
    else:
        before = torch.einsum("...bjd,...ijdh->...bih", z, A.mT[..., None, None] * w1)
    hidden = elu(before + b1.unsqueeze(-3))
    return torch.einsum("...bih,...iho->...bio", hidden, w2) + b2.unsqueeze(-3)


def causal_block(
    A: Tensor, eps: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, scale: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    z = causal_solve(A, eps)
    return z, masked_mix(A, z, w1, b1, w2, b2), acyclicity(A, scale)


def spread_of(output: Tensor) -> Tensor:
    return 1 + SPREAD_GAIN * elu(output)


def structural_solve(
    parents: Parents, x: Tensor, fixed: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
) -> tuple[Tensor, Tensor]:
    z: list[Tensor] = []
    y: list[Tensor] = []
    concepts = x.unbind(-2), w1.split([len(own) for own in parents], -3), b1.unbind(-2), w2.unbind(-3), b2.unbind(-2)
    for i, (given, first, first_bias, second, second_bias) in enumerate(zip(*concepts, strict=True)):
        inputs = torch.cat([given[..., :0], *(z[j] for j in parents[i])], -1)
        y.append(elu(inputs @ first.flatten(-3, -2) + first_bias.unsqueeze(-2)) @ second + second_bias.unsqueeze(-2))
        z.append(torch.where(fixed[..., i, None], given, y[i][..., :-1] + spread_of(y[i][..., -1:]) * given))
    return torch.stack(z, -2), torch.stack(y, -2)
