"""Format 1's networks for natural pictures."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from cvae_fast.data.pixels import ImageShape
from cvae_fast.nets.decoder import Decoder, retoned, with_own_detail
from cvae_fast.nets.detail import DetailCode
from cvae_fast.nets.encoder import Encoder, Features
from cvae_fast.nets.parts import Head, largest, modulated

_FINE, _COARSE, _WIDTH = 32, 64, 256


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

    def forward(self, z: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(z.device.type, enabled=False):
            return self.output(silu(self.hidden(z))).split(self._sizes, 1)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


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

    def forward(self, images: Tensor) -> Features:
        centred = (images - self.average).div_(self.contrast)
        padded = pad(centred, self.grid.padding) if any(self.grid.padding) else centred
        fine = silu(_channels_last(self.fine(padded)))
        maps = self.coarse(fine)
        coarse = silu(maps)
        pools = [pool for x in (centred, fine, coarse) for pool in (3 * x.mean((2, 3)), largest(x))]
        return Features(self.top(self.pooled(torch.cat(pools, 1)) + self.placed(coarse)), maps + self.shortcut(padded))

    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        assert features.maps is not None
        first, second = self.modulation(z)
        x = modulated(features.maps, first)
        x = x + silu(modulated(self.residual(silu(x)), second))
        return self.extra_head(silu(self.down(x)).flatten(1))


class NaturalDecoder(Decoder):
    def __init__(self, image_shape: ImageShape, concept_latents: int, extra: int) -> None:
        super().__init__()
        self.grid = grid = _CellGrid(image_shape)
        self._concept_latents, latents, cells = concept_latents, concept_latents + extra, math.prod(grid.coarse)
        self.modulation = _Modulation(concept_latents, [_COARSE, _COARSE, _FINE])
        # Each colour's gain and offset are linear in the concepts, so they hold for mixtures that training never shows.
        self.tone = Head(concept_latents, grid.channels)
        self.layout = nn.Sequential(nn.Linear(latents, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _FINE * cells))
        self.coarse, self.residual = _convolution(_FINE, _COARSE), _convolution(_COARSE, _COARSE)
        self.up = nn.Sequential(nn.Conv2d(_COARSE, 4 * _FINE, 1), nn.PixelShuffle(2))
        self.fine = _convolution(_FINE, _FINE)
        self.pixels = nn.Conv2d(_FINE, grid.channels * grid.side**2, 3 if grid.side <= 4 else 1, padding="same")
        self.detail = DetailCode(grid.channels, 2 * grid.side)

    def forward(self, latents: Tensor) -> Tensor:
        return self._picture(latents).clamp(0, 1)

    def reconstruct(self, images: Tensor, decoded: Tensor) -> Tensor:
        return (decoded + self.detail(images - decoded)).clamp_(0, 1)

    def edit(self, images: Tensor, before: Tensor, after: Tensor) -> Tensor:
        toned, gain = retoned(before, after)
        detail = self.detail(residue := gain * (images - before))
        return with_own_detail(toned + residue, toned + detail, after + detail)

    def _picture(self, latents: Tensor) -> Tensor:
        grid, z = self.grid, latents[:, : self._concept_latents]
        first, second, third = self.modulation(z)
        cells = self.layout(latents).unflatten(1, (*grid.coarse, _FINE))
        x = modulated(self.coarse(cells.movedim(3, 1)), first)
        x = self.up(x + silu(modulated(self.residual(silu(x)), second)))
        x = x + silu(modulated(self.fine(silu(x)), third))
        shades = nn.functional.pixel_shuffle(self.pixels(x).contiguous(), grid.side).float().sigmoid()
        # Stretched and nearly clipped, so that flat ink and flat ground are within reach.
        shades = shades * 1.3 - 0.15
        shades = shades.lerp(shades.clamp(0, 1), 0.9)
        scale, shift = (x[..., None, None] for x in self.tone(z))
        return torch.addcmul(0.1 * shift, shades, 1 + scale)[..., : grid.height, : grid.width]
