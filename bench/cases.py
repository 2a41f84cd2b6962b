"""Shapes, and random arguments for them. The benchmarks and the contract suite share these."""

from typing import NamedTuple

import torch
from torch import Tensor

from cvae_fast.ops.problem import OPERATORS


class Shape(NamedTuple):
    B: int
    n: int
    d: int
    H: int
    paired: bool = True
    G: int | None = None
    d_out: int | None = None

    def __str__(self) -> str:
        extras = [f"{name}={value}" for name, value in (("G", self.G), ("d_out", self.d_out)) if value is not None]
        return ",".join([*map(str, self[:4]), *([] if self.paired else ["shared"]), *extras])


PAPER = Shape(64, 4, 4, 32)


def arguments(
    operator: str, shape: Shape, dtype: torch.dtype = torch.float32, device: str = "cpu", seed: int = 0
) -> list[Tensor]:
    """Leaves that require gradients, scaled so that every result is of order one and I − Aᵀ is well conditioned."""
    B, n, d, H, paired, G, d_out = shape
    d_out = d_out or d
    generator = torch.Generator().manual_seed(seed)
    shapes_and_scales = [
        ((n, n), 0.4 / n**0.5),
        ((B, n, d), 1.0),
        ((n, n if paired else 1, d, H), 2 / d**0.5),
        ((n, H), 0.5),
        ((n, H, d_out), 1 / H**0.5),
        ((n, d_out), 0.5),
    ]
    leading = () if G is None else (G,)
    tensors = [
        torch.randn((*leading, *size), generator=generator).clamp_(-2, 2).mul_(scale)
        for size, scale in shapes_and_scales[: len(OPERATORS[operator].arguments)]
    ]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
