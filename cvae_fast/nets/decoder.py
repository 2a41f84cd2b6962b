"""Latents to pictures."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cvae_fast.data.images import ImageShape
from cvae_fast.errors import InputError


class Decoder(nn.Module, ABC):
    """p(x | latents). Calling it draws pictures `[B,C,H,W]` in 0..1 from latents `[B,L]`."""

    @abstractmethod
    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """Batch means. `noise` is standard normal `[B, n·d]`, and `progress` runs from 0 to 1 over training."""

    def calibrate(self, images: Tensor) -> None:
        """Adapts the first weights to a sample of the pictures."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [*self.parameters()], "lr": 1.5e-3}]


class ModuleDecoder(Decoder):
    """Any module from `[B,L]` to the pixels' Bernoulli logits."""

    def __init__(self, module: nn.Module, image_shape: ImageShape, latents: int) -> None:
        super().__init__()
        self.module, self._shape = module, image_shape
        with torch.no_grad():  # checks its output, and gives lazy modules their sizes
            self.eval()(torch.zeros(2, latents))

    def forward(self, latents: Tensor) -> Tensor:
        return self._logits(latents).sigmoid()

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        total = binary_cross_entropy_with_logits(self._logits(latents), images, reduction="sum")
        return {"reconstruction": total / len(images)}

    def _logits(self, latents: Tensor) -> Tensor:
        logits = self.module(latents)
        if logits.shape[1:] not in (self._shape, (math.prod(self._shape),)):
            raise InputError(f"the decoder must return logits {['B', *self._shape]}, got {list(logits.shape)}")
        return logits.reshape(-1, *self._shape)
