"""Pictures to the statistics of their latents."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cvae_fast.data.images import ImageShape


class Features(NamedTuple):
    summary: Tensor  # [B,width]
    maps: Tensor | None = None  # [B,channels,rows,columns], where an encoder keeps them


class Encoder(nn.Module, ABC):
    """Calling it turns images `[B,C,H,W]` in 0..1 into `Features`, from which the latents' statistics follow."""

    def __init__(self, width: int, concept_latents: int) -> None:
        super().__init__()
        self.width, self.concept_head = width, Head(width, concept_latents)

    def concepts(self, features: Features) -> tuple[Tensor, Tensor]:
        """The concepts' latents `[B,n·d]`, and a second number for each, from which to make its deviation."""
        return self.concept_head(features.summary)

    def extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        """The extra latents' mean and log deviation, given the concepts' latents `[B,n·d]`."""
        mean, spread = self._extras(features, z)
        return mean, log_deviation_of(spread)

    def calibrate(self, images: Tensor) -> None:
        """Adapts the first weights to a sample of the pictures."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [*self.parameters()], "lr": 1.5e-3}]

    @abstractmethod
    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]: ...


class Head(nn.Module):
    """Two numbers for each latent, near zero at first, and in float32 even under autocast."""

    def __init__(self, width: int, latents: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2 * latents, width).uniform_(-0.1, 0.1) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(2 * latents))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            first, second = nn.functional.linear(x.float(), self.weight, self.bias).tensor_split(2, dim=1)
        return first, second


def log_deviation_of(spread: Tensor) -> Tensor:
    """A posterior starts narrow, or the decoder would first learn to ignore its latents."""
    return (spread - 2).clamp(-8, 2)


class ModuleEncoder(Encoder):
    """Any module from images to features `[B,...]`, under linear heads."""

    def __init__(self, module: nn.Module, image_shape: ImageShape, concept_latents: int, extra: int) -> None:
        with torch.no_grad():  # also gives lazy modules their sizes
            super().__init__(module.eval()(torch.zeros(2, *image_shape))[0].numel(), concept_latents)
        self.module, self.extra_head = module, Head(self.width, extra)

    def forward(self, images: Tensor) -> Features:
        return Features(self.module(images).flatten(1))

    def calibrate(self, images: Tensor) -> None:
        if isinstance(self.module, SceneFeatures):
            self.module.calibrate(images)

    def _extras(self, features: Features, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.extra_head(features.summary)


class SceneFeatures(nn.Module):
    """Images `[B,C,H,W]` in 0..1 to `[B,256]`: a patch embedding, a strided convolution and dense layers."""

    average: Tensor
    contrast: Tensor

    def __init__(self, image_shape: ImageShape, channels: int = 48, features: int = 256) -> None:
        super().__init__()
        colours, height, width = image_shape
        stride = max(2, math.ceil(max(height, width) / 12))
        cells = math.prod(math.ceil(side / (2 * stride)) for side in (height, width))
        self._padding = (0, -width % stride, 0, -height % stride)
        self.register_buffer("average", torch.zeros(image_shape))
        self.register_buffer("contrast", torch.ones(()))
        self.embedding = nn.Conv2d(colours, channels, stride, stride)
        self.convolution = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.dense = nn.Linear(channels * cells, features)
        # Brightness, colour and texture are the same wherever they appear, so pooling finds them sooner.
        self.pooled = nn.Sequential(
            nn.Linear(4 * channels, features), nn.ReLU(inplace=True), nn.Linear(features, features)
        )
        self.top = nn.Sequential(
            nn.LayerNorm(features), nn.ReLU(inplace=True), nn.Linear(features, features), nn.ReLU(inplace=True)
        )

    def calibrate(self, images: Tensor) -> None:
        """Centres and scales the input on a sample, so that a small object on a plain ground is not faint."""
        self.average.copy_(images.mean(0))
        self.contrast.copy_((images - self.average).std().clamp(min=1e-3))

    def forward(self, images: Tensor) -> Tensor:
        centred = torch.addcmul(-self.average / self.contrast, images, 1 / self.contrast)
        fine = self.embedding(nn.functional.pad(centred, self._padding) if any(self._padding) else centred).relu_()
        coarse = self.convolution(fine).relu_()
        pools = [pool for x in (fine, coarse) for pool in (x.mean((2, 3)), x.flatten(2).max(2).values)]
        return self.top(self.dense(coarse.flatten(1)) + self.pooled(torch.cat(pools, 1)))
