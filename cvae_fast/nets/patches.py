"""A small network for each patch of the picture, which pays for every concept that it reads."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, normalize, softplus

from cvae_fast.data.pixels import ImageShape
from cvae_fast.nets.parts import Grid, Groups, linear
from cvae_fast.nets.settings import Networks


class PatchGrid(Grid):
    """A patch is a cell or, where those are under 8 pixels, four of them."""

    def __init__(self, image_shape: ImageShape) -> None:
        super().__init__(image_shape)
        self.cells_across = 2 if self.side < 8 else 1
        self.rows, self.columns = self.coarse if self.side < 8 else self.fine

    def of_cells(self, cells: Tensor) -> Tensor:
        """A view of `[B,features,*fine]` as `[rows,columns,B,across,across,features]`."""
        across = self.cells_across
        return cells.unflatten(3, (-1, across)).unflatten(2, (-1, across)).permute(2, 4, 0, 3, 5, 1)

    def of_pictures(self, padded: Tensor) -> Tensor:
        """A view of `[B,C,H,W]` as `[rows,columns,B,across,across,C,side,side]`."""
        block = self.cells_across, self.side
        return padded.unflatten(3, (-1, *block)).unflatten(2, (-1, *block)).permute(2, 5, 0, 3, 6, 1, 4, 7)

    def lines(self) -> Tensor:
        """`[patches,lines]`: their numbers, in a padded picture that is cut into lines of one cell's width."""
        shape = 1, self.channels, self.fine[0] * self.side, self.fine[1] * self.side
        places = self.of_pictures(torch.arange(math.prod(shape)).view(shape))
        return places[..., 0].flatten(2).flatten(0, 1) // self.side

    def box(self, patches: list[int]) -> tuple[slice, slice]:
        """The rows and the columns of pixels that hold all those."""
        side = self.cells_across * self.side
        rows, columns = zip(*(divmod(patch, self.columns) for patch in patches), strict=True)
        return slice(min(rows) * side, (max(rows) + 1) * side), slice(min(columns) * side, (max(columns) + 1) * side)

    def varying(self, chunks: Iterable[Tensor]) -> list[int]:
        """The patches that are not the same in every picture."""
        extremes = torch.stack([extreme for chunk in chunks for extreme in (chunk.amin(0), chunk.amax(0))])
        changes = self.padded((extremes.amax(0) != extremes.amin(0))[None])
        return self.of_pictures(changes).flatten(2).any(2).flatten().nonzero().flatten().tolist()

    def affinity(self, images: Tensor) -> Tensor:
        """`[patches,patches]`: the covariance of the pixels that face each other across two patches' border."""
        x, side, count = self.padded(images - images.mean(0)), self.cells_across * self.side, self.rows * self.columns
        below = (x[:, :, side - 1 : -1 : side] * x[:, :, side::side]).sum((0, 1)).unflatten(1, (-1, side)).sum(2)
        beside = (x[..., side - 1 : -1 : side] * x[..., side::side]).sum((0, 1)).unflatten(0, (-1, side)).sum(1)
        numbers, affinity = torch.arange(count).view(self.rows, self.columns), torch.zeros(count, count)
        affinity[numbers[:-1], numbers[1:]], affinity[numbers[:, :-1], numbers[:, 1:]] = below, beside
        return (affinity + affinity.T).clamp(min=0)


class PatchNetworks(nn.Module):
    """An effect is a function of its causes in the training set, so an ordinary decoder may draw it from the
    causes and ignore an intervention on it. Here each patch reads each concept through a gate of strength g, with
    noise 1/g, and a penalty on its rate of ½·log(1 + g²) nats. The cheapest concepts to read are those that the
    patch depicts. In time, gates weaker than their noise close for good.
    """

    penalties: Tensor
    influence: Tensor

    def __init__(
        self, count: int, pixels: int, concept_latents: int, extra: int, gated: bool, settings: Networks
    ) -> None:
        super().__init__()
        self._settings, mixtures = settings, min(extra, settings.widths.patch_extras)
        affordable = (w for w in (128, 96, 64) if count * w * (2 * w + pixels) <= settings.widths.patch_multiply_adds)
        sizes = [concept_latents + mixtures, *[min(settings.widths.coarse * 4 // 3, next(affordable, 48))] * 3, pixels]
        self.weights = nn.ParameterList(torch.randn(count, a, b) / a**0.5 for a, b in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, 1, size) for size in sizes[1:])
        with torch.no_grad():
            self.weights[0][:, :concept_latents].normal_(0, concept_latents**-0.5)
            self.weights[0][:, concept_latents:].mul_(0.3)
            self.weights[-1].mul_(0.1)
            self.biases[0].normal_()
        self.mixing = linear(extra, mixtures, 1) if extra else None
        self.log_gates = nn.Parameter(torch.full((count, 1, concept_latents), 1.5)) if gated else None
        self.register_buffer("penalties", torch.ones(count, concept_latents))
        self.register_buffer("influence", torch.zeros(count, count))

    @torch.no_grad()
    def calibrate(self, patches: Tensor, affinity: Tensor) -> None:
        self.biases[-1].copy_(patches.mean(1, keepdim=True).logit(2e-3))
        self.penalties.mul_(patches.var(1).sum(1, keepdim=True).clamp(min=1e-3))
        # A random walk over the borders that objects cross says which patches show the same object.
        walk = normalize(affinity, p=1, dim=1)
        self.influence.copy_(torch.linalg.solve(torch.eye(len(walk)) - 0.7 * walk, walk))

    @torch.no_grad()
    def sharpen(self) -> None:
        """Where the concepts draw everything, a pixel changes within a small part of their range."""
        self.weights[0][:, : self.penalties.shape[1]].mul_(self._settings.alone.sharpening)
        self.biases[0].mul_(self._settings.alone.sharpening)

    def forward(self, z: Tensor, extra: Tensor, noise: Tensor | None = None, progress: Tensor | None = None) -> Tensor:
        """Logits `[patches,B,pixels]`. What is read with noise is shrunk as its posterior mean would be."""
        count, weights = len(self.penalties), [*self.weights]
        if self.log_gates is not None:
            is_open = self.log_gates > 0
            if noise is not None and progress is not None:
                z, is_open = (
                    z.addcmul((-self.log_gates).exp(), noise),
                    is_open | (progress < self._settings.gates.closing),
                )
            z = z * (is_open * (2 * self.log_gates).sigmoid())
        x = z.expand(count, -1, -1)
        if self.mixing and extra.shape[1]:
            x = torch.cat([x, self.mixing(extra).expand(count, -1, -1)], 2)
        else:
            weights[0] = weights[0][:, : x.shape[2]]
        for layer, (weight, bias) in enumerate(zip(weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, elu(x, inplace=True) if layer else x, weight)
        return x

    def rate_penalty(self, progress: Tensor, is_alone: bool) -> dict[str, Tensor]:
        if self.log_gates is None:
            return {}
        gates, nats = self._settings.gates, softplus(self.log_gates.squeeze(1), 2)
        with torch.no_grad():
            nearby = self.influence @ nats
            unshared = 1 - nearby / (nearby.amax(1, keepdim=True) + 1e-6)
            full = self._settings.alone.rate_penalty if is_alone else gates.rate_penalty
            early = full * (progress / gates.warm_up).clamp(max=1) * (1 + gates.unshared_penalty * unshared)
            penalties = self.penalties * torch.where(progress < gates.closing, early, gates.late_rate_penalty)
        return {"gate_rate": (penalties * nats).sum()}

    def parameter_groups(self) -> Groups:
        mixing = {"params": [*self.mixing.parameters()] if self.mixing else [], "lr": self._settings.rates.decoder}
        return [*self._adam_groups([*self.weights], self._settings.rates.gates), mixing]

    def concept_groups(self) -> Groups:
        """Without extra latents the inputs span few dimensions, and whitening gains most."""
        first, *later = self.weights
        return [
            *self._adam_groups([first], self._settings.alone.gates_rate),
            {"params": later, "lr": self._settings.alone.whitened_rate, "rule": "whitening"},
        ]

    def _adam_groups(self, weights: list[Tensor], gates_rate: float) -> Groups:
        return [
            {"params": [*weights, *self.biases], "lr": self._settings.rates.patches / self.weights[0].shape[2]},
            {"params": [] if self.log_gates is None else [self.log_gates], "lr": gates_rate},
        ]
