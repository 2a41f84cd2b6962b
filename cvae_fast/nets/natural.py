"""The convolutional pair for natural pictures, such as handwriting and photographs, where labels describe little.

The concepts scale and shift the features on both sides. So the encoder can take them out of the extra latents,
and the decoder can apply them to any picture alike.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss, pad, silu

from cvae_fast.data.images import ImageShape
from cvae_fast.nets.decoder import Decoder
from cvae_fast.nets.detail import DetailCode
from cvae_fast.nets.encoder import Encoder, Features, Head

_FINE, _COARSE, _WIDTH = 32, 64, 256  # channels on the two grids, and of dense layers
_RATE, _WEIGHT_DECAY = 3e-3, 0.05
# The absolute error keeps strokes from fading, which the squared one allows.
_SQUARED_WEIGHT, _ABSOLUTE_WEIGHT = 48.0, 24.0
_FULL_WEIGHT_PIXELS = 1024  # beyond, neighbours say much the same, and would drown the other terms


class _CellGrid:
    """A fine grid of at most 16 × 16 cells over the picture, and a coarse one of half that."""

    def __init__(self, image_shape: ImageShape) -> None:
        self.channels, self.height, self.width = image_shape
        self.side = max(2, math.ceil(max(self.height, self.width) / 16))
        self.coarse = tuple(math.ceil(size / (2 * self.side)) for size in (self.height, self.width))
        self.padding = (0, -self.width % (2 * self.side), 0, -self.height % (2 * self.side))


class _Modulation(nn.Module):
    """From the concepts' latents to a scale and a shift for each channel of several layers."""

    def __init__(self, concept_latents: int, channels: list[int]) -> None:
        super().__init__()
        self._sizes = [2 * count for count in channels]
        hidden = max(64, 2 * concept_latents)
        self.hidden, self.output = nn.Linear(concept_latents, hidden), nn.Linear(hidden, sum(self._sizes))
        self.output.weight.data.mul_(0.1)

    def forward(self, z: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(z.device.type, enabled=False):
            return self.output(silu(self.hidden(z)))[..., None, None].split(self._sizes, 1)


def _modulated(x: Tensor, modulation: Tensor) -> Tensor:
    scale, shift = modulation.to(x.dtype).chunk(2, 1)
    return torch.addcmul(shift, x, 1 + scale)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _groups(module: nn.Module) -> list[dict[str, Any]]:
    return [{"params": [*module.parameters()], "lr": _RATE, "weight_decay": _WEIGHT_DECAY}]


class NaturalEncoder(Encoder):
    average: Tensor
    contrast: Tensor

    def __init__(self, image_shape: ImageShape, concept_latents: int, extra: int) -> None:
        super().__init__(_WIDTH, concept_latents)
        self.grid = _CellGrid(image_shape)
        quarter = math.prod(math.ceil(size / 2) for size in self.grid.coarse)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("contrast", torch.ones(()))
        self.fine = nn.Conv2d(self.grid.channels, _FINE, self.grid.side + 2, self.grid.side, padding=1)
        self.coarse = _convolution(_FINE, _COARSE, stride=2)
        self.shortcut = nn.Conv2d(self.grid.channels, _COARSE, 2 * self.grid.side, 2 * self.grid.side)
        # Concepts are read from what is pooled over the picture, and from what is at each place.
        self.pooled = nn.Linear(2 * (self.grid.channels + _FINE + _COARSE), _WIDTH)
        self.placed = nn.Sequential(
            _convolution(_COARSE, _FINE, stride=2), nn.SiLU(), nn.Flatten(), nn.Linear(_FINE * quarter, _WIDTH)
        )
        self.top = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU())
        self.modulation = _Modulation(concept_latents, [_COARSE, _COARSE])
        self.residual, self.down = _convolution(_COARSE, _COARSE), _convolution(_COARSE, _COARSE, stride=2)
        self.extra_head = Head(_COARSE * quarter, extra)
        self.extra_head.weight.data.mul_(10)

    def calibrate(self, images: Tensor) -> None:
        self.average.copy_(images.mean())
        self.contrast.copy_(images.std().clamp(min=1e-3))

    def forward(self, images: Tensor) -> Features:
        centred = (images - self.average).div_(self.contrast)
        padded = pad(centred, self.grid.padding) if any(self.grid.padding) else centred
        fine = silu(_channels_last(self.fine(padded)))
        maps = self.coarse(fine)
        coarse = silu(maps)
        pools = [pool for x in (centred, fine, coarse) for pool in (3 * x.mean((2, 3)), _largest(x))]
        return Features(self.top(self.pooled(torch.cat(pools, 1)) + self.placed(coarse)), maps + self.shortcut(padded))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return _groups(self)

    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        assert features.maps is not None
        first, second = self.modulation(z)
        x = _modulated(features.maps, first)
        x = x + silu(_modulated(self.residual(silu(x)), second))
        return self.extra_head(silu(self.down(x)).flatten(1))


def _largest(x: Tensor) -> Tensor:
    """Over each channel. The backward pass of `amax` is slower."""
    return nn.functional.max_pool2d(x, x.shape[2:]).flatten(1) if x.requires_grad else x.amax((2, 3))


class NaturalDecoder(Decoder):
    def __init__(self, image_shape: ImageShape, concept_latents: int, extra: int) -> None:
        super().__init__()
        self.grid = grid = _CellGrid(image_shape)
        self._concept_latents, latents, cells = concept_latents, concept_latents + extra, math.prod(grid.coarse)
        self._weight = min(1, _FULL_WEIGHT_PIXELS / math.prod(image_shape)) ** 0.25
        self.modulation = _Modulation(concept_latents, [_COARSE, _COARSE, _FINE])
        # Each colour's gain and offset are linear in the concepts, so they hold for mixtures that training never shows.
        self.tone = Head(concept_latents, grid.channels)
        self.layout = nn.Sequential(nn.Linear(latents, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _FINE * cells))
        self.coarse, self.residual = _convolution(_FINE, _COARSE), _convolution(_COARSE, _COARSE)
        self.up = nn.Sequential(nn.Conv2d(_COARSE, 4 * _FINE, 1), nn.PixelShuffle(2))
        self.fine = _convolution(_FINE, _FINE)
        self.pixels = nn.Conv2d(_FINE, grid.channels * grid.side**2, 3 if grid.side <= 4 else 1, padding="same")
        self.detail = DetailCode(grid.channels, 2 * grid.side)

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        assert self.pixels.bias is not None
        self.pixels.bias.copy_(images.mean((0, 2, 3)).logit(0.01).repeat_interleave(self.grid.side**2))

    def forward(self, latents: Tensor) -> Tensor:
        return self._picture(latents).clamp(0, 1)

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        drawn = self._picture(latents)
        squared, absolute = mse_loss(drawn, images, reduction="sum"), l1_loss(drawn, images, reduction="sum")
        total = _SQUARED_WEIGHT * squared + _ABSOLUTE_WEIGHT * absolute
        return {"reconstruction": total * self._weight / len(images)}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return _groups(self)

    def _picture(self, latents: Tensor) -> Tensor:
        grid, z = self.grid, latents[:, : self._concept_latents]
        first, second, third = self.modulation(z)
        cells = self.layout(latents).unflatten(1, (*grid.coarse, _FINE))
        x = _modulated(self.coarse(cells.movedim(3, 1)), first)
        x = self.up(x + silu(_modulated(self.residual(silu(x)), second)))
        x = x + silu(_modulated(self.fine(silu(x)), third))
        shades = nn.functional.pixel_shuffle(self.pixels(x).contiguous(), grid.side).float().sigmoid()
        # Stretched and nearly clipped, so that flat ink and flat ground are within reach.
        shades = shades * 1.3 - 0.15
        shades = shades.lerp(shades.clamp(0, 1), 0.9)
        scale, shift = (x[..., None, None] for x in self.tone(z))
        return torch.addcmul(0.1 * shift, shades, 1 + scale)[..., : grid.height, : grid.width]
