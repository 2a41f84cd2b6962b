"""Small pieces that the networks share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad

from cvae_fast.data.pixels import ImageShape

# Parameters, each with its peak "lr", a "rule" unless that is Adam, and Muon's "weight_decay".
Groups = list[dict[str, Any]]


class Grid:
    """Cuts pictures into square cells of at least 4 pixels, at most 16 to a side, and an even number."""

    def __init__(self, image_shape: ImageShape) -> None:
        self.channels, self.height, self.width = image_shape
        self.side = max(4, 2 ** math.ceil(math.log2(max(self.height, self.width) / 16)))
        self.coarse = math.ceil(self.height / (2 * self.side)), math.ceil(self.width / (2 * self.side))
        self.fine = 2 * self.coarse[0], 2 * self.coarse[1]
        self.coarsest = math.ceil(self.coarse[0] / 2), math.ceil(self.coarse[1] / 2)
        self.pixels = self.channels * self.side**2

    def padded(self, images: Tensor) -> Tensor:
        padding = (0, self.fine[1] * self.side - self.width, 0, self.fine[0] * self.side - self.height)
        return pad(images, padding) if any(padding) else images

    def cells(self, images: Tensor) -> Tensor:
        """`[B,pixels,rows,columns]`, with channels last."""
        return cut_up(self.padded(images), self.side).flatten(3).movedim(3, 1)

    def pictures(self, cells: Tensor) -> Tensor:
        squares = cells.movedim(1, 3).unflatten(3, (self.channels, self.side, self.side))
        return put_together(squares)[..., : self.height, : self.width]


def cut_up(images: Tensor, side: int) -> Tensor:
    """A view of `[B,C,H,W]` as squares, `[B,rows,columns,C,side,side]`."""
    return images.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5)


def put_together(squares: Tensor) -> Tensor:
    return squares.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


class Head(nn.Module):
    """Two numbers for each latent, near zero at first, and in float32 even under autocast."""

    def __init__(self, width: int, latents: int, size: float = 0.1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2 * latents, width).uniform_(-size, size) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(2 * latents))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            first, second = nn.functional.linear(x.float(), self.weight, self.bias).split([len(self.bias) // 2] * 2, 1)
        return first, second


class OwnModule(nn.Module):
    """A user's module. Whatever of it is frozen or in eval mode stays untouched, and so do its mode flags."""

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.module, self.training = module, False
        with torch.no_grad():  # also gives lazy modules their sizes
            own = next(chain(module.parameters(), module.buffers()), example)
            self.example_output = self(example.to(own.device)).shape[1:]

    def train(self, mode: bool = True) -> "OwnModule":
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        with self._modes():
            return self.module(x)

    def trainable(self) -> list[nn.Parameter]:
        parts = (part for part in self.module.modules() if part.training)
        return [*dict.fromkeys(x for part in parts for x in part.parameters(recurse=False) if x.requires_grad)]

    @contextmanager
    def _modes(self) -> Iterator[None]:
        frozen = [part for part in self.module.modules() if not self.training or _is_frozen(part)]
        switched = {inner for part in frozen for inner in part.modules() if inner.training}
        try:
            for part in switched:
                part.training = False
            yield
        finally:
            for part in switched:
                part.training = True


def _is_frozen(module: nn.Module) -> bool:
    flags = [x.requires_grad for x in module.parameters()]
    return bool(flags) and not any(flags)


def convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3, gain: float = 1.5) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, (size - stride + 1) // 2)
    _initialise(layer, gain)
    return layer.to(memory_format=torch.channels_last)


def linear(inputs: int, outputs: int, gain: float = 1.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    _initialise(layer, gain)
    return layer


@torch.no_grad()
def _initialise(layer: nn.Conv2d | nn.Linear, gain: float) -> None:
    layer.weight.normal_(0, (gain / max(1, layer.weight.shape[1:].numel())) ** 0.5)
    assert layer.bias is not None
    layer.bias.zero_()


def position_map(channels: int, size: tuple[int, int], deviation: float = 0.3) -> nn.Parameter:
    return nn.Parameter((deviation * torch.randn(1, channels, *size)).contiguous(memory_format=torch.channels_last))


def as_maps(x: Tensor, size: tuple[int, int]) -> Tensor:
    """`[B,rows·columns·channels]` as `[B,channels,rows,columns]`, with channels last."""
    return x.unflatten(1, (*size, -1)).movedim(3, 1)


def as_vectors(maps: Tensor) -> Tensor:
    return maps.movedim(1, 3).flatten(1)


def modulated(x: Tensor, modulation: Tensor) -> Tensor:
    """Each channel scaled and shifted by `[B,2·channels]`."""
    scale, shift = modulation.to(x.dtype)[..., None, None].chunk(2, 1)
    return torch.addcmul(shift, x, 1 + scale)


def largest(x: Tensor) -> Tensor:
    """Over each channel. The backward pass of `amax` is slower."""
    return max_pool2d(x, x.shape[2:]).flatten(1) if x.requires_grad else x.amax((2, 3))


def dilated(sizes: Tensor) -> Tensor:
    """The largest among each pixel and its eight neighbours. max_pool2d is many times slower."""
    x = pad(sizes, (1, 1, 1, 1))
    for axis in (2, 3):
        size = x.shape[axis] - 2
        x = x.narrow(axis, 0, size).maximum(x.narrow(axis, 1, size)).maximum(x.narrow(axis, 2, size))
    return x


def blurred(x: Tensor, size: int) -> Tensor:
    """The mean over an odd square."""
    padded = pad(x, [size // 2] * 4, mode="replicate")
    return window_means(window_means(padded, size, 2), size, 3)


def window_means(x: Tensor, length: int, axis: int) -> Tensor:
    """Along one axis. avg_pool2d is many times slower."""
    count = x.shape[axis] - length + 1
    total = x.narrow(axis, 0, count).clone()
    for start in range(1, length):
        total += x.narrow(axis, start, count)
    return total.div_(length)


def groups_of(module: nn.Module, rate: float, orthogonal: float, decay: float, others: Groups | None = None) -> Groups:
    """Muon for the convolutions and Adam for the rest, apart from the parameters in `others`."""
    taken = {x for group in others or () for x in group["params"]}
    kernels = [layer.weight for layer in module.modules() if isinstance(layer, nn.Conv2d) and layer.weight not in taken]
    taken.update(kernels)
    rest = [x for x in module.parameters() if x not in taken]
    own = {"params": kernels, "lr": orthogonal, "weight_decay": decay, "rule": "muon"}
    return [*(others or ()), own, {"params": rest, "lr": rate}]
