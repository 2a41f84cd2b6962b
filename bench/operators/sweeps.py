"""The fastest plain-torch forms of `structural_solve` that we know. Whatever depends only on the graph is prepared."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import elu, pad

from bench.operators.rivals import Function
from cvae_fast.ops import reference
from cvae_fast.ops.reference import Parents, spread_of


def sweeps(parents: Parents, fixed: Tensor) -> dict[str, Function]:
    return {
        "by concept": lambda x, *weights: reference.structural_solve(parents, x, fixed, *weights),
        "by generation": _by_generation(parents, fixed),
    }


def _by_generation(parents: Parents, fixed: Tensor) -> Function:
    """Two batched products for all the concepts of one depth, with their parents padded to one number."""
    depths: list[int] = []
    for own in parents:
        depths.append(1 + max((depths[j] for j in own), default=-1))
    order, starts = sorted(range(len(parents)), key=depths.__getitem__), [0, *accumulate(map(len, parents))]
    place, sizes = {i: k for k, i in enumerate(order)}, [depths.count(depth) for depth in range(max(depths) + 1)]
    members, sources, edges = iter(order), [], []
    for size in sizes:
        own_members = [next(members) for _ in range(size)]
        most = max(len(parents[i]) for i in own_members)
        slots = [(i, k) for i in own_members for k in range(most)]
        sources.append([place[parents[i][k]] if k < len(parents[i]) else 0 for i, k in slots])
        edges += [starts[i] + k if k < len(parents[i]) else starts[-1] for i, k in slots]
    to_order, back, of_edges, *of_sources = (
        torch.tensor(x, dtype=torch.int64, device=fixed.device)
        for x in (order, [place[i] for i in range(len(order))], edges, *sources)
    )
    held = fixed.mT.index_select(-2, to_order)[..., None].split(sizes, -3)

    def sweep(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> tuple[Tensor, Tensor]:
        firsts = pad(w1, (0, 0, 0, 0, 0, 1)).index_select(-3, of_edges).split([*map(len, sources)], -3)
        others = (
            each.index_select(-3, to_order).split(sizes, -3)
            for each in (x.transpose(-3, -2), b1.unsqueeze(-2), w2, b2.unsqueeze(-2))
        )
        z, y = x.transpose(-3, -2)[..., :0, :, :], []
        for size, read, stays, first, given, bias, second, last in zip(
            sizes, of_sources, held, firsts, *others, strict=True
        ):
            if len(read):
                inputs = z.index_select(-3, read).unflatten(-3, (size, -1)).transpose(-3, -2).flatten(-2)
                bias = inputs @ first.unflatten(-3, (size, -1)).flatten(-3, -2) + bias
            y.append((elu(bias) @ second + last).expand(*given.shape[:-1], -1))
            z = torch.cat([z, torch.where(stays, given, y[-1][..., :-1] + spread_of(y[-1][..., -1:]) * given)], -3)
        return z.index_select(-3, back).transpose(-3, -2), torch.cat(y, -3).index_select(-3, back).transpose(-3, -2)

    return sweep
