"""The decoder for all pictures: a convolutional trunk, plus a small network for each patch."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, silu

from cvae_fast.data.pixels import ImageShape
from cvae_fast.nets.decoder import TrainableDecoder, with_retoned_detail
from cvae_fast.nets.detail import DetailCode
from cvae_fast.nets.parts import Grid, Groups, as_maps, convolution, groups_of, linear, modulated, position_map
from cvae_fast.nets.patches import PatchGrid, PatchNetworks
from cvae_fast.nets.settings import Networks, PixelLoss


class StandardDecoder(TrainableDecoder):
    """The two add their logits, on the `patches` that vary. The trunk shares what it learns between places, as
    shading and faces need. The patches draw sharp edges cheaply, and only they see the concepts that `guard` names.
    Given the concepts' latents without the extra ones, it uses the patches alone.
    """

    active: Tensor
    lines: Tensor  # of the active patches
    background: Tensor
    in_trunk: Tensor

    def __init__(
        self,
        image_shape: ImageShape,
        concept_latents: int,
        extra: int,
        patches: list[int],
        gated: bool,
        settings: Networks,
    ) -> None:
        super().__init__()
        self.grid, self._settings = PatchGrid(image_shape), settings
        self._weight = settings.pixels.weight / math.prod(image_shape) ** settings.pixels.power
        pixels = self.grid.cells_across**2 * self.grid.pixels
        self.patches = PatchNetworks(len(patches), pixels, concept_latents, extra, gated, settings)
        self.trunk = _Trunk(self.grid, concept_latents, extra, settings)
        # A gain that is linear in the concepts holds for mixtures of them that training never shows.
        self.gain = nn.Parameter(torch.zeros(concept_latents))
        self.detail = DetailCode(image_shape[0], 2 * max(2, math.ceil(max(image_shape[1:]) / 16)))
        self.register_buffer("active", torch.tensor(patches, dtype=torch.int64), persistent=False)
        self.register_buffer("lines", self.grid.lines()[self.active], persistent=False)
        self.register_buffer("background", torch.zeros(image_shape))
        self.register_buffer("in_trunk", torch.ones(concept_latents, dtype=torch.bool))

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        self.background.copy_(images.mean(0))
        self.patches.calibrate(self._patches_of(images), self.grid.affinity(images)[self.active][:, self.active])

    def guard(self, redundancy: Tensor, exact: Tensor) -> None:
        self.patches.penalties.mul_(redundancy)
        self.in_trunk.copy_(~exact)

    def forward(self, latents: Tensor) -> Tensor:
        grid, shades = self.grid, self._logits(latents).float().sigmoid_().mul_(self._gain(latents)).clamp_(0, 1)
        canvas = grid.padded(self.background[None]).repeat(len(latents), 1, 1, 1)
        canvas.view(-1, grid.side).index_copy_(0, self._lines_in(canvas), shades.view(-1, grid.side))
        return canvas[..., : grid.height, : grid.width]

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        logits, patches = self._logits(latents, noise, progress), self._patches_of(images)
        settings, is_alone = self._settings, self._is_alone(latents)
        weights = replace(settings.pixels, absolute=settings.alone.absolute) if is_alone else settings.pixels
        error = _PixelError.apply(logits, self._gain(latents), patches, weights)
        terms = {"reconstruction": error} | self.patches.rate_penalty(progress, is_alone)
        return {name: self._weight * term for name, term in terms.items()}

    def parameter_groups(self) -> Groups:
        own = {"params": [self.gain], "lr": self._settings.rates.decoder}
        return [own, *self.patches.parameter_groups(), *self.trunk.parameter_groups()]

    def finish(self, residues: Iterable[Tensor]) -> None:
        self.detail.fit(residues)

    def reconstruct(self, images: Tensor, decoded: Tensor) -> Tensor:
        return (decoded + self.detail(images - decoded)).clamp_(0, 1)

    def edit(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return with_retoned_detail(images, before, after, self._settings.redrawn)

    def _logits(self, latents: Tensor, noise: Tensor | None = None, progress: Tensor | None = None) -> Tensor:
        """`[patches,B,pixels]`."""
        z, extra = latents.split([len(self.gain), latents.shape[1] - len(self.gain)], 1)
        logits = self.patches(z, extra, noise, progress)
        if self._is_alone(latents):
            return logits
        cells = self.grid.of_cells(self.trunk(z * self.in_trunk, extra))
        return logits + self.trunk.shade(cells.flatten(0, 1).index_select(0, self.active)).flatten(2)

    def _is_alone(self, latents: Tensor) -> bool:
        return latents.shape[1] < len(self.gain) + self.trunk.extra

    def _gain(self, latents: Tensor) -> Tensor:
        if self._is_alone(latents):
            return latents.new_ones(len(latents), 1, dtype=torch.float)
        return 1 + (latents[:, : len(self.gain)].float() * (self.gain * self.in_trunk)).sum(1, keepdim=True)

    def _patches_of(self, images: Tensor) -> Tensor:
        padded = self.grid.padded(images)
        lines = padded.reshape(-1, self.grid.side).index_select(0, self._lines_in(padded))
        return lines.view(len(self.lines), len(images), -1)

    def _lines_in(self, padded: Tensor) -> Tensor:
        """Moving whole lines is several times quicker than indexing a view of the patches."""
        starts = torch.arange(len(padded), device=padded.device) * (padded.shape[1:].numel() // self.grid.side)
        return (self.lines[:, None] + starts[:, None]).flatten()


class _Trunk(nn.Module):
    """From the latents to features for each cell, and then through `shade` to its pixels' logits."""

    def __init__(self, grid: Grid, concept_latents: int, extra: int, settings: Networks) -> None:
        super().__init__()
        fine, coarse, dense = settings.widths.fine, settings.widths.coarse, settings.widths.dense
        self.extra, self._size, self._rates = extra, grid.coarse, settings.rates
        self.first, self.second = linear(concept_latents + extra, dense), linear(dense, dense)
        with torch.no_grad():
            self.first.weight[:, :concept_latents].normal_(0, concept_latents**-0.5)
            self.first.weight[:, concept_latents:].mul_(0.6)
            self.first.bias.normal_(0, 0.5)
        self.layout = linear(dense, fine * math.prod(grid.coarse), 0.7)
        self._modulated = [2 * coarse, 2 * coarse, 2 * fine]
        self.modulation = linear(dense, sum(self._modulated), 0.05)
        self.coarse_places, self.fine_places = position_map(fine, grid.coarse, 0.5), position_map(fine, grid.fine)
        self.coarse, self.residual = convolution(fine, coarse), convolution(coarse, coarse)
        self.up, self.fine = convolution(coarse, 4 * fine, size=1), convolution(fine, fine)
        self.shading = nn.ModuleList([linear(fine, coarse), linear(coarse, coarse)])
        self.pixels = linear(coarse, grid.pixels, 0)

    def forward(self, z: Tensor, extra: Tensor) -> Tensor:
        hidden = silu(self.first(torch.cat([z, extra], 1)))
        hidden = hidden + silu(self.second(hidden))
        first, second, third = self.modulation(hidden).split(self._modulated, 1)
        x = modulated(self.coarse((as_maps(self.layout(hidden), self._size) + self.coarse_places).relu_()), first)
        x = x + modulated(self.residual(x.relu()), second).relu_()
        x = pixel_shuffle(self.up(x), 2) + self.fine_places
        return x + modulated(self.fine(x.relu()), third)

    def shade(self, cells: Tensor) -> Tensor:
        x = cells.flatten(0, -2)
        for layer in self.shading:
            x = layer(x).relu_()
        return self.pixels(x).unflatten(0, cells.shape[:-1])

    def parameter_groups(self) -> Groups:
        rates, matrices = self._rates, [layer.weight for layer in self.shading]
        others = [
            {"params": [self.first.weight, self.coarse_places, self.fine_places], "lr": rates.embeddings},
            {"params": matrices, "lr": rates.orthogonal, "weight_decay": rates.decoder_decay, "rule": "muon"},
        ]
        return groups_of(self, rates.decoder, rates.orthogonal, rates.decoder_decay, others)


class _PixelError(torch.autograd.Function):
    """The squared and absolute error of gain · sigmoid(logits), for each picture, in few passes over the pixels."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, gain: Tensor, pixels: Tensor, weights: PixelLoss) -> Tensor:
        shades = logits.float().sigmoid()
        error = (shades * gain).sub_(pixels)
        slope = error.sign().mul_(weights.absolute).add_(error)
        total = slope.flatten().dot(error.flatten())
        ctx.save_for_backward(shades, slope.add_(error), gain, pixels)
        ctx.weights = weights
        return total / len(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        shades, slope, gain, pixels = ctx.saved_tensors
        grad = grad / len(gain)
        # The cross-entropy's target stays within a sigmoid's reach, or it would drive the logits on for ever.
        missed = (pixels / gain.clamp(min=0.05)).clamp_(max=1).sub_(shades)
        of_logits = torch.ops.aten.sigmoid_backward(slope, shades).mul_(grad * gain)
        of_gain = grad * torch.linalg.vecdot(slope, shades).sum(0)[:, None]
        return of_logits.addcmul_(missed, grad, value=-ctx.weights.cross_entropy), of_gain, None, None
