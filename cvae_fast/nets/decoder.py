"""Latents to pictures."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, elu, pad

from cvae_fast.data.images import ImageShape
from cvae_fast.errors import InputError


class Decoder(nn.Module, ABC):
    """p(x | latents). Calling it draws pictures `[B,C,H,W]` in 0..1 from latents `[B,L]`."""

    @abstractmethod
    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """Batch means. `noise` is standard normal `[B, n·d]`, and `progress` runs from 0 to 1 over training."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [*self.parameters()], "lr": 1.5e-3}]


class ModuleDecoder(Decoder):
    """Any module from `[B,L]` to the pixels' Bernoulli logits."""

    def __init__(self, module: nn.Module, image_shape: ImageShape) -> None:
        super().__init__()
        self.module, self._shape = module, image_shape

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


class PatchGrid:
    """Cuts pictures into square patches of at least 8 pixels, at most 12 to a side."""

    def __init__(self, image_shape: ImageShape) -> None:
        self.channels, self.height, self.width = image_shape
        self.side = max(8, math.ceil(max(self.height, self.width) / 12))
        self.rows, self.columns = math.ceil(self.height / self.side), math.ceil(self.width / self.side)
        self.count, self.pixels = self.rows * self.columns, self.channels * self.side**2

    def view(self, images: Tensor) -> Tensor:
        """`[B,C,H,W]` as `[rows,columns,B,C,side,side]`."""
        padding = (0, -self.width % self.side, 0, -self.height % self.side)
        whole = pad(images, padding) if any(padding) else images
        return whole.reshape(-1, self.channels, self.rows, self.side, self.columns, self.side).permute(2, 4, 0, 1, 3, 5)

    def varying(self, chunks: Iterable[Tensor]) -> list[int]:
        """The patches that are not the same in every picture."""
        extremes = torch.stack([extreme for chunk in chunks for extreme in (chunk.amin(0), chunk.amax(0))])
        changes = extremes.amax(0) != extremes.amin(0)
        return self.view(changes[None]).reshape(self.count, -1).any(1).nonzero().flatten().tolist()

    def affinity(self, images: Tensor) -> Tensor:
        """`[count,count]`: the covariance of the pixels that face each other across two patches' border."""
        patches = self.view(images - images.mean(0))
        numbers, affinity = torch.arange(self.count).view(self.rows, self.columns), torch.zeros(self.count, self.count)
        below = (patches[:-1, ..., -1, :] * patches[1:, ..., 0, :]).sum((2, 3, 4))
        beside = (patches[:, :-1, ..., -1] * patches[:, 1:, ..., 0]).sum((2, 3, 4))
        affinity[numbers[:-1], numbers[1:]], affinity[numbers[:, :-1], numbers[:, 1:]] = below, beside
        return (affinity + affinity.T).clamp(min=0)


# What a nat read through a gate costs, for each unit of the patch's variance: while the gates are chosen, and after.
_PRICE, _LATE_PRICE = 0.003, 0.0001
_PIXEL_WEIGHT = 16.0  # of the squared error: a Gaussian likelihood with deviation 0.18
_WARM_UP, _CHOOSING = 0.1, 0.5  # shares of training
_STRANGER_PRICE = 4.0  # the extra for a latent that the patches of the same object do not read
_MULTIPLY_ADDS = 900_000  # for one picture; sets the width


class PatchDecoder(Decoder):
    """A small network for each patch that varies, which pays for every latent that it reads.

    An effect is a function of its causes in the training set, so an ordinary decoder may draw it from the
    causes and ignore an intervention on it. Here each patch reads each latent through a gate of strength g,
    with noise 1/g, at a price for its ½·log(1 + g²) nats. The cheapest reading is of the concepts that the
    patch depicts. Halfway through training, gates weaker than their noise close for good.
    """

    active: Tensor
    background: Tensor
    price: Tensor
    influence: Tensor

    def __init__(self, image_shape: ImageShape, gated: int, extra: int, patches: list[int]) -> None:
        super().__init__()
        self.grid, count = PatchGrid(image_shape), len(patches)
        affordable = (w for w in (128, 96, 64) if count * w * (2 * w + self.grid.pixels) <= _MULTIPLY_ADDS)
        sizes = [gated + extra, *[next(affordable, 48)] * 3, self.grid.pixels]
        self.weights = nn.ParameterList(torch.randn(count, a, b) / a**0.5 for a, b in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, 1, size) for size in sizes[1:])
        self.log_gates = nn.Parameter(torch.full((count, 1, gated), 1.5))
        self.register_buffer("active", torch.tensor(patches, dtype=torch.int64), persistent=False)
        self.register_buffer("background", torch.zeros(image_shape))
        self.register_buffer("price", torch.ones(count, gated))
        self.register_buffer("influence", torch.zeros(count, count))

    @torch.no_grad()
    def calibrate(self, images: Tensor, surcharge: Tensor) -> None:
        """Starts from a sample's average picture, and sets prices. `surcharge` `[n·d]` scales each gate's."""
        patches = self._patches(images)
        self.background.copy_(images.mean(0))
        gated = len(surcharge)
        self.weights[0][:, :gated].normal_(0, gated**-0.5)
        self.weights[0][:, gated:].mul_(0.3)
        self.weights[-1].mul_(0.1)
        self.biases[0].normal_()
        self.biases[-1].copy_(patches.mean(1, keepdim=True).logit(2e-3))
        self.price.copy_(patches.var(1).sum(1, keepdim=True).clamp(min=1e-3) * surcharge)
        # A random walk over the borders that objects cross says which patches show the same object.
        walk = nn.functional.normalize(self.grid.affinity(images)[self.active][:, self.active], p=1, dim=1)
        self.influence.copy_(torch.linalg.solve(torch.eye(len(walk)) - 0.7 * walk, walk))

    def forward(self, latents: Tensor) -> Tensor:
        grid = self.grid
        patches = self._logits(latents, None, self.log_gates > 0).sigmoid_()
        canvas = pad(self.background, (0, -grid.width % grid.side, 0, -grid.height % grid.side))
        canvas = canvas.repeat(len(latents), 1, 1, 1)
        places = canvas.view(-1, grid.channels, grid.rows, grid.side, grid.columns, grid.side).permute(2, 4, 0, 1, 3, 5)
        places[self.active // grid.columns, self.active % grid.columns] = patches.unflatten(2, places.shape[3:]).float()
        return canvas[..., : grid.height, : grid.width]

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        choosing = progress < _CHOOSING
        logits = self._logits(latents, noise, (self.log_gates > 0) | choosing)
        nats = 0.5 * nn.functional.softplus(2 * self.log_gates[:, 0])
        with torch.no_grad():
            nearby = self.influence @ nats
            stranger = 1 - nearby / (nearby.amax(1, keepdim=True) + 1e-6)
            early = _PRICE * (progress / _WARM_UP).clamp(max=1) * (1 + _STRANGER_PRICE * stranger)
            price = self.price * torch.where(choosing, early, _LATE_PRICE)
        error = _PixelError.apply(logits, self._patches(images))
        return {"reconstruction": _PIXEL_WEIGHT * error, "reading": _PIXEL_WEIGHT * (price * nats).sum()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = 0.64 / self.weights[0].shape[-1]
        return [
            {"params": [*self.weights], "lr": rate, "weight_decay": 0.01},
            {"params": [*self.biases], "lr": rate},
            {"params": [self.log_gates], "lr": 0.05},
        ]

    def _patches(self, images: Tensor) -> Tensor:
        return self.grid.view(images)[self.active // self.grid.columns, self.active % self.grid.columns].flatten(2)

    def _logits(self, latents: Tensor, noise: Tensor | None, is_open: Tensor) -> Tensor:
        """`[patches,B,pixels]`. A noisy reading is shrunk as its posterior mean would be."""
        deviation, gated = (-self.log_gates).exp(), self.log_gates.shape[2]
        z = latents[:, :gated] if noise is None else latents[:, :gated] + deviation * noise
        x = torch.cat([z * (is_open / (1 + deviation.square())), latents[:, gated:].expand(len(deviation), -1, -1)], 2)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, elu(x, inplace=True) if layer else x, weight)
        return x


class _PixelError(torch.autograd.Function):
    """‖sigmoid(logits) − pixels‖² for each picture. The sigmoid's slope is kept from vanishing in the
    gradient, so that a pixel which is confidently wrong still learns."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, pixels: Tensor) -> Tensor:
        drawn = logits.float().sigmoid()
        error = (drawn - pixels).flatten()
        ctx.save_for_backward(drawn, error.view_as(drawn))
        return error.dot(error) / logits.shape[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        drawn, error = ctx.saved_tensors
        slope = torch.ops.aten.sigmoid_backward(error, drawn).add_(error, alpha=0.03)
        return slope.mul_(2 * grad / drawn.shape[1]), None
