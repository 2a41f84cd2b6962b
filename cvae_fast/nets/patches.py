"""The decoder for scenes: a small network for each patch of the picture."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, pad

from cvae_fast.data.images import ImageShape
from cvae_fast.nets.decoder import Decoder

# What a nat read through a gate costs, for each unit of the patch's variance: while the gates are chosen, and after.
_PRICE, _LATE_PRICE = 0.003, 0.0001
_PIXEL_WEIGHT = 16.0  # of the squared error: a Gaussian likelihood with deviation 0.18
_WARM_UP, _CHOOSING = 0.1, 0.5  # shares of training
_STRANGER_PRICE = 4.0  # the extra for a latent that the patches of the same object do not read
_MULTIPLY_ADDS = 900_000  # for one picture; sets the width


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


class PatchDecoder(Decoder):
    """Draws the `patches` that vary, each from all the latents, on the average picture."""

    active: Tensor
    background: Tensor

    def __init__(self, image_shape: ImageShape, latents: int, patches: list[int]) -> None:
        super().__init__()
        self.grid, count = PatchGrid(image_shape), len(patches)
        affordable = (w for w in (128, 96, 64) if count * w * (2 * w + self.grid.pixels) <= _MULTIPLY_ADDS)
        sizes = [latents, *[next(affordable, 48)] * 3, self.grid.pixels]
        self.weights = nn.ParameterList(torch.randn(count, a, b) / a**0.5 for a, b in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(count, 1, size) for size in sizes[1:])
        self.register_buffer("active", torch.tensor(patches, dtype=torch.int64), persistent=False)
        self.register_buffer("background", torch.zeros(image_shape))

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        self.background.copy_(images.mean(0))
        self.weights[-1].mul_(0.1)
        self.biases[0].normal_()
        self.biases[-1].copy_(self._patches(images).mean(1, keepdim=True).logit(2e-3))

    def forward(self, latents: Tensor) -> Tensor:
        return self._picture(latents.expand(len(self.active), -1, -1))

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        return {"reconstruction": self._error(latents.expand(len(self.active), -1, -1), images)}

    def parameter_groups(self) -> list[dict[str, Any]]:
        rate = 0.64 / self.weights[0].shape[-1]
        return [{"params": [*self.weights], "lr": rate, "weight_decay": 0.01}, {"params": [*self.biases], "lr": rate}]

    def _picture(self, inputs: Tensor) -> Tensor:
        grid, patches = self.grid, self._logits(inputs).sigmoid_()
        canvas = pad(self.background, (0, -grid.width % grid.side, 0, -grid.height % grid.side))
        canvas = canvas.repeat(inputs.shape[1], 1, 1, 1)
        places = canvas.view(-1, grid.channels, grid.rows, grid.side, grid.columns, grid.side).permute(2, 4, 0, 1, 3, 5)
        places[self.active // grid.columns, self.active % grid.columns] = patches.unflatten(2, places.shape[3:]).float()
        return canvas[..., : grid.height, : grid.width]

    def _error(self, inputs: Tensor, images: Tensor) -> Tensor:
        return _PIXEL_WEIGHT * _PixelError.apply(self._logits(inputs), self._patches(images))

    def _patches(self, images: Tensor) -> Tensor:
        return self.grid.view(images)[self.active // self.grid.columns, self.active % self.grid.columns].flatten(2)

    def _logits(self, x: Tensor) -> Tensor:
        """From each patch's inputs `[patches,B,latents]` to `[patches,B,pixels]`."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, elu(x, inplace=True) if layer else x, weight)
        return x


class GatedPatchDecoder(PatchDecoder):
    """Each patch pays for every concept that it reads.

    An effect is a function of its causes in the training set, so an ordinary decoder may draw it from the
    causes and ignore an intervention on it. Here each patch reads each of the first `gated` latents through a
    gate of strength g, with noise 1/g, at a price for its ½·log(1 + g²) nats. The cheapest reading is of the
    concepts that the patch depicts. Halfway through training, gates weaker than their noise close for good.
    """

    price: Tensor
    influence: Tensor

    def __init__(self, image_shape: ImageShape, gated: int, extra: int, patches: list[int]) -> None:
        super().__init__(image_shape, gated + extra, patches)
        self.weights[0].data[:, :gated].normal_(0, gated**-0.5)
        self.weights[0].data[:, gated:].mul_(0.3)
        self.log_gates = nn.Parameter(torch.full((len(patches), 1, gated), 1.5))
        self.register_buffer("price", torch.ones(len(patches), gated))
        self.register_buffer("influence", torch.zeros(len(patches), len(patches)))

    @torch.no_grad()
    def calibrate(self, images: Tensor) -> None:
        super().calibrate(images)
        self.price.mul_(self._patches(images).var(1).sum(1, keepdim=True).clamp(min=1e-3))
        # A random walk over the borders that objects cross says which patches show the same object.
        walk = nn.functional.normalize(self.grid.affinity(images)[self.active][:, self.active], p=1, dim=1)
        self.influence.copy_(torch.linalg.solve(torch.eye(len(walk)) - 0.7 * walk, walk))

    def forward(self, latents: Tensor) -> Tensor:
        return self._picture(self._read(latents, None, self.log_gates > 0))

    def losses(self, latents: Tensor, images: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        choosing = progress < _CHOOSING
        error = self._error(self._read(latents, noise, (self.log_gates > 0) | choosing), images)
        nats = 0.5 * nn.functional.softplus(2 * self.log_gates[:, 0])
        with torch.no_grad():
            nearby = self.influence @ nats
            stranger = 1 - nearby / (nearby.amax(1, keepdim=True) + 1e-6)
            early = _PRICE * (progress / _WARM_UP).clamp(max=1) * (1 + _STRANGER_PRICE * stranger)
            price = self.price * torch.where(choosing, early, _LATE_PRICE)
        return {"reconstruction": error, "reading": _PIXEL_WEIGHT * (price * nats).sum()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [*super().parameter_groups(), {"params": [self.log_gates], "lr": 0.05}]

    def _read(self, latents: Tensor, noise: Tensor | None, is_open: Tensor) -> Tensor:
        """Each patch's inputs. A noisy reading is shrunk as its posterior mean would be."""
        deviation, gated = (-self.log_gates).exp(), self.log_gates.shape[2]
        z = latents[:, :gated] if noise is None else latents[:, :gated] + deviation * noise
        extra = latents[:, gated:].expand(len(deviation), -1, -1)
        return torch.cat([z * (is_open / (1 + deviation.square())), extra], 2)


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
