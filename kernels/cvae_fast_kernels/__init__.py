"""Triton kernels for the causal operators. `forward` and `backward` run a problem's stages.

Tensors are contiguous and of any float type up to 32 bits; all sums are in float32. Those over the
batch go through per-program partial results, added in a fixed order, so every run gives the same bits.
"""

from typing import Any

import torch

from cvae_fast_kernels import acyclicity, mix, solve, sweep, wide
from cvae_fast_kernels.common import Card, Sizes
from cvae_fast_kernels.products import along_concepts, outer_parts, outer_sums
from cvae_fast_kernels.sums import parts_of, sum_parts, sum_with_term

__all__ = ["Card", "Sizes", "backward", "forward", "sweep", "wide"]


def _saved(p: Sizes, saved: Any, like: Any) -> tuple[Any, Any]:
    """`[G,count,n,n]`: the inverse if the problem solves, and then dH/dA if it has that term. And the hidden layer."""
    count = p.solve + p.acyclicity
    matrices = saved[:, : count * p.n * p.n].unflatten(1, (count, p.n, p.n)) if count else None
    return matrices, saved[:, count * p.n * p.n :].view(wide.inner_dtype(like)) if p.keeps_hidden else None


def forward(p: Sizes, tensors: tuple[Any, ...]) -> None:
    A, x, *weights, z, y, h, saved = tensors
    saved, kept = _saved(p, saved, A)
    if p.solve:
        solve.invert(p, A, saved[:, 0])
        along_concepts(p, saved[:, 0], x, z)
    if p.mix:
        mix.forward(p, A, z if p.solve else x, weights, y, kept)
    if p.acyclicity:
        acyclicity.forward(p, A, h, saved[:, -1])


def backward(p: Sizes, tensors: tuple[Any, ...]) -> None:
    A, z, w1, b1, w2, saved, grad_z, grad_y, grad_h, grad_A, grad_x, *grad_weights = tensors
    saved, kept = _saved(p, saved, A)
    # Each stage leaves its share of A's gradient in its own slots.
    mix_slots = 0 if not p.mix else 1 if p.paired else outer_parts(p)
    count = mix_slots + p.solve * outer_parts(p)
    slots = saved.new_empty((p.graphs, count, p.n * p.n)) if p.acyclicity else parts_of(grad_A, p.graphs, count)
    from_mix = None
    if p.mix:
        from_mix = torch.empty_like(z, dtype=torch.float32) if p.solve else grad_x
        mix.backward(p, A, z, (w1, b1, w2), kept, grad_y, from_mix, grad_weights, slots[:, :mix_slots])
    if p.solve:
        along_concepts(p, saved[:, 0].mT, grad_z, grad_x, plus=from_mix)
        outer_sums(p, z, grad_x, slots[:, mix_slots:])
    if p.acyclicity:
        sum_with_term(slots, grad_A, grad_h, saved[:, -1])
    else:
        sum_parts((slots, grad_A))
