"""The default judge: a small network that learns the labels from real pictures, and shares nothing with the model."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy

from cvae_fast.causal.graph import Graph
from cvae_fast.causal.variables import Binary, Categorical, Variable
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.scenes import Scene
from cvae_fast.descent import Adam
from cvae_fast.scoring.held_out import HeldOut, turns_of
from cvae_fast.scoring.shortcuts import Shortcuts, shortcuts_in

_LONGEST_SIDE, _MOST_PICTURES, _MOST_NUMBERS, _SIMULATED = 64, 6000, 1 << 26, 1600
_BATCH, _EPOCHS, _STEPS, _RATE, _DECAY = 32, 10, (40, 600), 4e-3, 0.1
_WIDTHS, _GRID = (16, 32, 128), 8


class Judge(nn.Module):
    """Call it on pictures for their values `[B,n]`, in the labels' units."""

    def __init__(self, variables: Sequence[Variable], pictures: Tensor, labels: Tensor) -> None:
        """`pictures` are already `reduced`."""
        super().__init__()
        self.variables, self.classes = variables, [isinstance(x, (Binary, Categorical)) for x in variables]
        self.sizes = [len(x.levels) if is_class else 1 for x, is_class in zip(variables, self.classes, strict=True)]
        self.average = pictures.mean(0)
        self.contrast = (pictures[:256] - self.average).std().nan_to_num().clamp(min=1e-3)
        self.centre = labels.nanmean(0).nan_to_num()
        self.scale = (labels - self.centre).square().nanmean(0).sqrt().nan_to_num().clamp(min=1e-12)
        stride, (fine, coarse, width) = math.ceil(max(pictures.shape[2:]) / (2 * _GRID)), _WIDTHS
        cells = math.prod(math.ceil(side / (2 * stride)) for side in pictures.shape[2:])
        self.body = nn.Sequential(
            nn.Conv2d(pictures.shape[1], fine, 2 * (stride // 2) + 3, stride, stride // 2 + 1),
            nn.ReLU(),
            nn.Conv2d(fine, coarse, 3, 2, 1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(coarse * cells, width),
            nn.LayerNorm(width),
            nn.ReLU(),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Linear(width, sum(self.sizes))

    @classmethod
    def fitted(cls, variables: Sequence[Variable], graph: Graph, pictures: Tensor, labels: Tensor) -> "Judge":
        """The `graph` only says which effects might be told from their causes."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            judge = cls(variables, pictures, labels)
            judge._fit(pictures, labels, shortcuts_in(graph, pictures, labels))
        return judge.requires_grad_(False)

    def features(self, images: Tensor) -> Tensor:
        return self._hidden(reduced(images))

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.head(self.features(images)).double().split(self.sizes, 1)
        values = torch.stack([x[:, 0] for x in outputs], 1) * self.scale + self.centre
        for i in np.flatnonzero(self.classes).tolist():
            values[:, i] = torch.from_numpy(self.variables[i].numbers)[outputs[i].argmax(1)]
        return values

    def _hidden(self, pictures: Tensor) -> Tensor:
        return self.body(((pictures - self.average) / self.contrast).contiguous(memory_format=torch.channels_last))

    def _fit(self, pictures: Tensor, labels: Tensor, shortcuts: Shortcuts | None) -> None:
        known, targets = ~labels.isnan(), ((labels - self.centre) / self.scale).nan_to_num().float()
        weights = known.float()
        for i in np.flatnonzero(self.classes).tolist():  # a rare level weighs as much as a common one
            targets[:, i] = levels = (labels[:, i, None] - torch.from_numpy(self.variables[i].numbers)).abs().argmin(1)
            counts = levels.bincount(weights[:, i])
            weights[:, i] *= (counts.mean() / counts.clamp(min=1))[levels]
        steps = min(max(_STEPS[0], _EPOCHS * len(labels) // _BATCH), _STEPS[1])
        adam = Adam(self.parameters(), (0.9, 0.99), _DECAY)
        for step, rows in enumerate(torch.randint(len(labels), (steps, _BATCH))):
            batch, wanted, weight = pictures[rows], targets[rows], weights[rows]
            if shortcuts:
                for x, swapped in ((batch, shortcuts.pixels), (wanted, shortcuts.effects), (weight, shortcuts.effects)):
                    x[::2] = torch.where(swapped, x[1::2], x[::2])
            outputs = self.head(self._hidden(batch)).split(self.sizes, 1)
            losses = [
                cross_entropy(x, y.long(), reduction="none") if is_class else (x[:, 0] - y).abs()
                for x, y, is_class in zip(outputs, wanted.T, self.classes, strict=True)
            ]
            (torch.stack(losses, 1) * weight).mean().backward()
            adam.step(_RATE * min(10 * (step + 1) / steps, 1 - step / steps))


def reduced(images: Tensor) -> Tensor:
    """In 0..1, and no larger than a judge needs."""
    factor = math.ceil(max(images.shape[2:]) / _LONGEST_SIDE)
    return avg_pool2d(as_floats(images), factor, ceil_mode=True) if factor > 1 else as_floats(images)


def real_examples(variables: Sequence[Variable], held_out: HeldOut, scene: Scene | None) -> tuple[Tensor, Tensor]:
    """Reduced pictures to learn from, and their labels."""
    return _simulated(scene) if scene else _labelled(variables, held_out)


def _labelled(variables: Sequence[Variable], held_out: HeldOut) -> tuple[Tensor, Tensor]:
    """From the training part. If there are too many, those with rare levels come first."""
    rows = held_out.training[torch.randperm(len(held_out.training), generator=torch.Generator().manual_seed(0))]
    labels = held_out.labels[rows]
    # A continuous concept has one level: known.
    turns = [turns_of(x if variable.levels else x * 0) for x, variable in zip(labels.T, variables, strict=True)]
    most = min(_MOST_PICTURES, _MOST_NUMBERS // reduced(held_out.take(rows[:1]).images).numel())
    count = min(max(1, int((~labels.isnan()).any(1).sum())), most)
    rows = rows[torch.stack(turns).amin(0).argsort(stable=True)[:count]].sort().values
    return torch.cat([*map(reduced, held_out.chunks(rows))]), held_out.labels[rows].double()


def _simulated(scene: Scene) -> tuple[Tensor, Tensor]:
    """Each concept is drawn apart from the others, so that an effect cannot be told from its causes."""
    values = scene.values()
    values = np.random.default_rng(0).uniform(values.min(0), values.max(0), (_SIMULATED, values.shape[1]))
    return torch.cat([reduced(scene.render(x)) for x in np.array_split(values, 20)]), torch.from_numpy(values)
