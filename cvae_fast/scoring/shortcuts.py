"""Where causes decide an effect exactly, a judge could tell either from the other, and would then misread every edit
of the effect. So it also learns from pictures in which the effects' pixels come from other pictures."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, one_hot

from cvae_fast.causal.algebra import standardised
from cvae_fast.causal.graph import Graph
from cvae_fast.scoring.held_out import spread

_ROWS, _BINS = 1024, 16
_EXACT = 0.12  # in deviations: how far the effect is from that of the picture with the nearest causes


class Shortcuts(NamedTuple):
    effects: Tensor  # bool [n]
    pixels: Tensor  # bool [H,W]: where they show


def shortcuts_in(graph: Graph, pictures: Tensor, labels: Tensor) -> Shortcuts | None:
    rows = (~labels.isnan()).all(1).nonzero()[:, 0]
    if len(rows) < 2 * _BINS:
        return None
    rows, names = spread(rows, _ROWS), list(graph)
    values = standardised(labels[rows])
    effects = torch.zeros(len(names), dtype=torch.bool)
    for i, name in enumerate(names):
        if parents := [*map(names.index, graph.predecessors(name))]:
            nearest = torch.cdist(values[:, parents], values[:, parents]).fill_diagonal_(torch.inf).argmin(1)
            effects[i] = (values[:, i] - values[nearest, i]).abs().mean() < _EXACT
    if not effects.any():
        return None
    centred = pictures[rows] - pictures[rows].mean(0)
    owners = torch.stack([_explained(centred, column) for column in values.T]).argmax(0)
    return Shortcuts(effects, effects[owners])


def _explained(centred: Tensor, values: Tensor) -> Tensor:
    """`[H,W]`: the variance around each pixel that one concept explains alone."""
    members = one_hot(torch.bucketize(values.contiguous(), values.quantile(torch.linspace(0, 1, _BINS).double())))
    sums = torch.einsum("nb,nchw->bchw", members / members.sum(0).clamp(min=1).sqrt(), centred)
    return avg_pool2d(sums.square().sum((0, 1))[None], 3, 1, 1)[0]
