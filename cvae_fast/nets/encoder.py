"""Pictures to the statistics of their latents."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, silu

from cvae_fast.data.pixels import ImageShape
from cvae_fast.nets.parts import (
    Grid,
    Groups,
    Head,
    OwnModule,
    as_vectors,
    convolution,
    groups_of,
    largest,
    linear,
    modulated,
)
from cvae_fast.nets.settings import Networks


class Features(NamedTuple):
    summary: Tensor  # [B,width], for the concepts
    maps: Tensor | None = None  # for the extra latents, where they need more


class Encoder(nn.Module, ABC):
    """Calling it turns images `[B,C,H,W]` in 0..1 into `Features`, from which the latents' statistics follow."""

    def __init__(self, width: int, concept_latents: int) -> None:
        super().__init__()
        self.width, self.concept_head = width, Head(width, concept_latents)

    def concepts(self, features: Features) -> tuple[Tensor, Tensor]:
        """The concepts' latents, and a second number for each, from which to make its standard deviation."""
        return self.concept_head(features.summary)

    def extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        """The extra latents' mean and log standard deviation, given the concepts' latents."""
        mean, spread = self._extras(features, z)
        return mean, log_deviation_of(spread)

    @abstractmethod
    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]: ...


def log_deviation_of(spread: Tensor) -> Tensor:
    """A posterior starts narrow, or the decoder would first learn to ignore its latents."""
    return hardtanh(spread - 2, -8, 2)


class TwoTowers(Encoder):
    """One network reads the concepts, and may be the user's `module`. Another reads all else, and is told the
    concepts so that it can leave them out. Sharing layers would let thousands of pixels outweigh the labels."""

    average: Tensor
    contrast: Tensor

    def __init__(
        self,
        image_shape: ImageShape,
        box: tuple[slice, slice],
        concept_latents: int,
        extra: int,
        settings: Networks,
        module: nn.Module | None,
    ) -> None:
        own = None if module is None else OwnModule(module, torch.zeros(2, *image_shape))
        width = settings.widths.encoder
        super().__init__(own.example_output.numel() if own else 6 * width, concept_latents)
        self.own, self.tower = own, None if own else _ConceptTower(image_shape, box, width)
        self.extra_tower, self._rates = _ExtraTower(Grid(image_shape), concept_latents, extra, width), settings.rates
        self.register_buffer("average", torch.zeros(image_shape))
        self.register_buffer("contrast", torch.ones(()))

    def calibrate(self, images: Tensor) -> None:
        """Centres and scales the input on a sample, so that a small object on a plain ground is not faint."""
        self.average.copy_(images.mean(0))
        self.contrast.copy_((images - self.average).std().clamp(min=1e-3))

    def forward(self, images: Tensor) -> Features:
        centred = (images - self.average).div_(self.contrast)
        return Features(self.tower(centred) if self.tower else self.own(images).flatten(1), centred)  # type: ignore[misc]

    def concept_groups(self) -> Groups:
        rates, head = self._rates, [*self.concept_head.parameters()]
        if self.own:
            return [{"params": head + self.own.trainable(), "lr": rates.own_module}]
        assert self.tower
        return [
            {"params": head, "lr": rates.encoder},
            *groups_of(self.tower, rates.encoder, rates.orthogonal, rates.encoder_decay),
        ]

    def extra_groups(self) -> Groups:
        return groups_of(self.extra_tower, self._rates.decoder, self._rates.orthogonal, self._rates.decoder_decay)

    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.extra_tower(features.maps, z)


class _ConceptTower(nn.Module):
    """It starts on a finer grid than the cells': an eye or a thin stroke is smaller than one. It looks only at
    the `box` in which the pictures differ."""

    def __init__(self, whole: ImageShape, box: tuple[slice, slice], width: int) -> None:
        super().__init__()
        self._box, image_shape = box, (whole[0], len(range(whole[1])[box[0]]), len(range(whole[2])[box[1]]))
        self._grid = grid = Grid(image_shape)
        stride = grid.side // 2 if max(image_shape[1:]) > 32 else 1
        self.first = convolution(grid.channels, width // 2, stride, max(3, 2 * stride))
        self.down = nn.ModuleList(convolution(a * width // 2, (a + 1) * width // 2, 2) for a in (1, 2, 3))
        self.residual = convolution(2 * width, 2 * width)
        cells = math.prod(math.ceil(size * grid.side / (8 * stride)) for size in grid.fine)
        self.placed = linear(2 * width * cells, 6 * width)
        # Brightness, colour and texture are the same wherever they appear, so pooling finds them sooner.
        self.pooled = linear(5 * width, 6 * width, 0.5)

    def forward(self, centred: Tensor) -> Tensor:
        seen = self._grid.padded(centred[:, :, *self._box]).contiguous(memory_format=torch.channels_last)
        x = first = self.first(seen).relu_()
        for layer in self.down:
            x = layer(x).relu_()
        x = x + self.residual(x).relu_()
        pools = torch.cat([pool for maps in (first, x) for pool in (maps.mean((2, 3)), largest(maps))], 1)
        return silu(self.placed(as_vectors(x)) + self.pooled(pools))


class _ExtraTower(nn.Module):
    def __init__(self, grid: Grid, concept_latents: int, extra: int, width: int) -> None:
        super().__init__()
        self._grid, size = grid, 2 * width * math.prod(grid.coarsest)
        self.embedding = convolution(grid.pixels, width, size=1)
        self.coarse, self.coarsest = convolution(width, 2 * width, 2), convolution(2 * width, 2 * width, 2)
        self.told = nn.Sequential(
            linear(concept_latents, 4 * width), nn.SiLU(), linear(4 * width, 4 * width + size, 0.1)
        )
        self.dense = linear(size, 8 * width)
        self.head, self.shortcut = Head(8 * width, extra, 0.5), Head(size, extra, 0.5)

    def forward(self, centred: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        modulation, expected = self.told(z).split([2 * self.coarse.out_channels, self.dense.in_features], 1)
        x = modulated(self.coarse(self.embedding(self._grid.cells(centred))), modulation)
        x = as_vectors(self.coarsest(x.relu_())) + expected
        (mean, spread), (direct, direct_spread) = self.head(self.dense(x.relu()).relu_()), self.shortcut(x)
        return mean + direct, spread + direct_spread
