"""How a set's pictures become bytes of one shape. A run saves this, and does the same to new pictures."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from cvae_fast.data import celeba
from cvae_fast.data.pixels import ImageShape, Pixels, as_array, channels_first, opened, pixels_of, shape_of
from cvae_fast.errors import InputError

Picture = str | PathLike[str] | Image.Image | Tensor | Pixels
Images = Picture | Sequence[Picture]
Span = tuple[float, float]

DEFAULT_SIZE = 128  # the longer side of larger pictures is reduced to this
LARGEST_SIZE = 512


@dataclass(frozen=True)
class Preparation:
    shape: ImageShape
    span: Span | None = None  # the numbers that are black and white, unless bytes or floats in 0..1 already are
    faces: bool = False  # CelebA's aligned photographs are cut to the square around the face

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(tuple(record["shape"]), record["span"] and tuple(record["span"]), record["faces"])

    def __call__(self, batch: Pixels) -> Pixels:
        """uint8 `[B,*shape]` from `[B,C,H,W]`."""
        channels, height, width = self.shape
        batch = self._bytes(batch)
        if batch.shape[1] in (2, 4) and channels in (1, 3):
            alpha = batch[:, -1:] / np.float32(255)
            batch = (batch[:, :-1] * alpha + 255 * (1 - alpha)).round().astype(np.uint8)
        if batch.shape[1] != channels and {batch.shape[1], channels} != {1, 3}:
            raise InputError(f"these images have {batch.shape[1]} channels, and should have {channels}")
        if self.faces and batch.shape[2:] == celeba.ALIGNED:
            batch = batch[..., *celeba.FACE]
        if batch.shape[1:] == self.shape:
            return batch
        fitted = np.empty((len(batch), *self.shape), dtype=np.uint8)
        for target, picture in zip(fitted, batch, strict=True):
            planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in picture]
            if len(planes) == 3 and channels != 2:
                planes = [Image.merge("RGB", planes)]
                planes = [planes[0].convert("L")] if channels == 1 else planes
            if planes[0].size != (width, height):
                planes = [ImageOps.pad(x, (width, height), Image.Resampling.LANCZOS, color="white") for x in planes]
            target[...] = np.concatenate([pixels_of(plane) for plane in planes])
        return fitted

    def batch_of(self, images: Images) -> Tensor:
        """`[B,*shape]`, uint8 or in 0..1, from whatever a model's methods accept."""
        if not isinstance(images, (Tensor, np.ndarray)):
            pictures: Any = [images] if isinstance(images, (str, PathLike, Image.Image)) else images
            pixels = np.empty((len(pictures), *self.shape), dtype=np.uint8)
            for target, picture in zip(pixels, pictures, strict=True):
                with reading(picture) as found:
                    target[...] = self(decoded(found)[None])[0]
            return torch.from_numpy(pixels)
        images = images[None] if self._is_one_picture(tuple(images.shape)) else images
        if isinstance(images, Tensor) and images.shape[1:] == self.shape and self._is_prepared(images):
            return images.detach()
        batch = as_array(images)
        batch = batch if batch.shape[1:] == self.shape else channels_first(batch)
        if batch.shape[1:] != self.shape or batch.dtype.kind != "f" or not self._is_prepared(batch):
            batch = self(batch)
        return torch.from_numpy(np.require(batch, requirements=["C", "W"]))

    def _is_one_picture(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != 3:
            return len(shape) == 2
        channels, _, width = self.shape
        return shape[2] in {1, 3, 4, channels} - {width} or shape == self.shape or shape[0] == channels > 1

    def _is_prepared(self, batch: Tensor | Pixels) -> bool:
        """Bytes and floats in 0..1 are, unless they are as dark as the set's own numbers were."""
        is_bytes = batch.dtype in (torch.uint8, np.uint8)
        if not math.prod(batch.shape) or (is_bytes and self.span != (0, 1)):
            return True
        if is_bytes:
            return bool(batch.max() > 1)
        if not (batch.is_floating_point() if isinstance(batch, Tensor) else batch.dtype.kind == "f"):
            return False
        dark = 2 * self.span[1] if self.span and self.span[1] < 0.5 else -1
        return bool(batch.min() >= -1e-3 and dark < batch.max() <= 1 + 1e-3)

    def _bytes(self, batch: Pixels) -> Pixels:
        if batch.dtype == np.uint8 and self._is_prepared(batch):
            return batch
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            raise InputError("the images hold NaN or infinite numbers")
        if batch.dtype == bool or self._is_prepared(batch):
            low, high = 0.0, 1.0
        elif batch.dtype.kind == "f" and self.span in (None, (0, 1)):
            raise InputError(f"float images must lie in 0..1, got {batch.min():g}..{batch.max():g}")
        else:
            low, high = self.span or (0, 255 if batch.max() < 256 else 65535)
        scaled = np.subtract(batch, low, dtype=np.float64 if batch.itemsize > 2 and low else np.float32) * (
            255 / (high - low)
        )
        return scaled.round().clip(0, 255).astype(np.uint8)


@contextmanager
def reading(picture: Picture) -> Iterator[Image.Image | Pixels]:
    """An image that may not be decoded yet, or pixels `[C,H,W]`."""
    if isinstance(picture, (str, PathLike)):
        with opened(picture, picture) as image:
            yield image
    elif isinstance(picture, Image.Image):
        yield picture
    elif isinstance(picture, (Tensor, np.ndarray)):
        yield channels_first(as_array(picture)[None])[0]
    else:
        raise InputError(f"an image must be a path, a PIL image, a tensor or an array; got a {type(picture).__name__}")


def decoded(picture: Image.Image | Pixels) -> Pixels:
    return pixels_of(picture) if isinstance(picture, Image.Image) else picture


def dimensions(picture: Image.Image | Pixels) -> ImageShape:
    return shape_of(picture) if isinstance(picture, Image.Image) else picture.shape


def common_shape(sizes: Sequence[tuple[int, int]], channels: int, size: int | None) -> ImageShape:
    """The height and width that most have, or else the median ones, with the longer side at `size`, or at most
    the default."""
    if size is not None and not 8 <= size <= LARGEST_SIZE:
        raise InputError(f"size must be from 8 to {LARGEST_SIZE}, got {size}")
    commonest, count = Counter(sizes).most_common(1)[0]
    height, width = commonest
    if 2 * count <= len(sizes):
        longer, ratio = np.median(np.max(sizes, 1)), np.exp(np.median(np.diff(np.log(sizes))))
        height, width = round(longer / max(1, ratio)), round(longer * min(1, ratio))
    scale = (size or min(DEFAULT_SIZE, max(width, height))) / max(width, height)
    return channels, max(1, round(height * scale)), max(1, round(width * scale))


def span_of(low: float, high: float, dtype: np.dtype[Any]) -> Span | None:
    """For a set of numbers from `low` to `high`: the range of the fewest bits that hold them or, if they fill
    little of that, their own."""
    if not math.isfinite(low + high):
        raise InputError("the images hold NaN or infinite numbers")
    if dtype == np.uint8:
        return (0, 1) if high == 1 else None
    if low == high or (dtype.kind == "f" and low >= -1e-3 and 0.125 < high <= 1 + 1e-3):
        return None
    top = 2.0 ** math.ceil(math.log2(max(high, 1) + 1)) - 1
    return (0, top) if low >= 0 and high - low > top / 4 and (dtype.kind != "f" or high > 128) else (low, high)


def has_alpha(batch: Pixels, high: float) -> bool:
    """Whether the last of two or four channels is opacity: nearly all clear or opaque, over one hidden colour."""
    if batch.shape[1] not in (2, 4):
        return False
    colours, last = np.moveaxis(batch[:, :-1], 1, -1), batch[:, -1]
    clear, opaque = last == 0, last >= high
    return bool(opaque.any() and (clear | opaque).mean() > 0.8 and (colours[clear] == colours[clear][:1]).all())
