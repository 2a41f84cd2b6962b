"""Which networks suit a data set: those for scenes, whose shapes the labels decide, or those for natural pictures."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from cvae_fast.data.dataset import Split
from cvae_fast.data.images import as_floats

Networks = Literal["auto", "scene", "natural"]

_SCENE_SHARE = 0.2
_ROWS, _SIDE, _EDGES = 2048, 24, 256
_STEPS, _BATCH = 400, 64


def choose_networks(split: Split) -> Networks:
    return "scene" if explained_share(split) >= _SCENE_SHARE else "natural"


def explained_share(split: Split) -> float:
    """How much of the variance in the pictures' edges a small network predicts from the labels, on other rows.

    Edges, because a label may set a photograph's brightness, and an unlabelled colour may fill a scene's ground.
    """
    labelled = split.best_labelled(min(_ROWS, int((~split.labels.isnan().all(1)).sum())))
    edges = torch.cat([_edges(as_floats(chunk)) for chunk in split.chunks(labelled)])
    if not edges.numel() or not (variance := edges.var(0)).any():
        return 1
    # Drawn in proportion to their variance and then standardised, a few edges stand for all.
    targets = _standardised(edges[:, variance.multinomial(_EDGES, replacement=True)])
    inputs, rows = _standardised(split.labels[labelled]), torch.randperm(len(targets))
    held_out, fitted = rows.tensor_split([len(rows) // 4])
    network = nn.Sequential(
        nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, _EDGES)
    )
    optimiser, least = torch.optim.Adam(network.parameters(), 0.01, fused=True), math.inf
    for step in range(1, _STEPS + 1):
        batch = fitted[torch.randint(len(fitted), (_BATCH,))]
        optimiser.param_groups[0]["lr"] = 0.01 * min(1, 2 * (1 - step / _STEPS))
        optimiser.zero_grad()
        nn.functional.mse_loss(network(inputs[batch]), targets[batch]).backward()
        optimiser.step()
        if step % 20 == 0:
            least = min(least, nn.functional.mse_loss(network(inputs[held_out]), targets[held_out]).item())
    return 1 - least / targets[held_out].square().mean().clamp(min=1e-6).item()


def _edges(images: Tensor) -> Tensor:
    small = nn.functional.avg_pool2d(images, math.ceil(max(images.shape[2:]) / _SIDE), ceil_mode=True)
    return torch.cat([small.diff(dim=axis).flatten(1) for axis in (2, 3)], 1)


def _standardised(x: Tensor) -> Tensor:
    centred = x - x.nanmean(0)
    return (centred / centred.square().nanmean(0).sqrt()).nan_to_num()
