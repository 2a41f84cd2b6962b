"""Pictures in any common form, as tensors of one shape."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from cvae_fast.errors import InputError

ImageShape = tuple[int, int, int]
Picture = str | PathLike[str] | Image.Image
Images = Tensor | NDArray[Any] | Picture | Sequence[Picture]

DEFAULT_SIZE = 128  # the longer side of larger pictures is reduced to this
LARGEST_SIZE = 512
MOST_PIXELS = 80_000_000  # in one file
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
# Aligned face photographs come at this size, and are cut to the usual square around the face.
_ALIGNED_FACE, _FACE_BOX = (178, 218), (15, 35, 163, 183)


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, once upright
    grey: bool


@contextmanager
def opened(file: str | PathLike[str] | IO[bytes], name: object) -> Iterator[Image.Image]:
    """The image, not yet decoded. Whatever is wrong with it, now or while decoding, is reported under `name`."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a readable image") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a readable image: {getattr(error, 'strerror', None) or error}") from None


def header_of(image: Image.Image) -> Header:
    # Asking a PNG without EXIF data for it would decode the whole picture.
    sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return Header(
        image.size[::-1] if sideways else image.size, image.mode != "P" and Image.getmodebase(image.mode) == "L"
    )


def common_shape(headers: Sequence[Header], size: int | None) -> ImageShape:
    """The commonest size, with its longer side at `size`, or at most the default; grey only if all are."""
    if size is not None and not 8 <= size <= LARGEST_SIZE:
        raise InputError(f"size must be from 8 to {LARGEST_SIZE}, got {size}")
    width, height = Counter(header.size for header in headers).most_common(1)[0][0]
    if (width, height) == _ALIGNED_FACE:
        width = height = _FACE_BOX[2] - _FACE_BOX[0]
    scale = (size or min(DEFAULT_SIZE, max(width, height))) / max(width, height)
    return (
        1 if all(header.grey for header in headers) else 3,
        max(1, round(height * scale)),
        max(1, round(width * scale)),
    )


def pixels_of(image: Image.Image, shape: ImageShape) -> NDArray[np.uint8]:
    """Upright, flattened on white, and fitted into `shape` with white margins if its proportions differ."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size == _ALIGNED_FACE and width == height:
        image = image.crop(_FACE_BOX)
    if image.size != (width, height):
        image = ImageOps.pad(image, (width, height), Image.Resampling.LANCZOS, color="white")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def to_pil(image: Tensor) -> Image.Image:
    """From `[C,H,W]`, uint8 or in 0..1."""
    pixels = as_bytes(image).permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)


def as_floats(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round_().to(torch.uint8)


def checked_tensor(images: Tensor | NDArray[Any]) -> Tensor:
    """`[B,C,H,W]` with 1 or 3 channels, from channels first or last, or none; uint8 or in 0..1."""
    batch = (
        images.detach() if isinstance(images, Tensor) else torch.as_tensor(np.require(images, requirements=["C", "W"]))
    )
    batch = batch[:, None] if batch.dim() == 3 else batch
    if batch.dim() == 4 and batch.shape[1] > 4:
        batch = batch.permute(0, 3, 1, 2)
    if batch.dim() != 4 or not 1 <= batch.shape[1] <= 4:
        raise InputError(f"images must have shape [B,C,H,W] with 1 to 4 channels, got {list(images.shape)}")
    if batch.dtype != torch.uint8 and batch.numel():
        if not batch.is_floating_point():
            raise InputError(f"images must be uint8 or floats in 0..1, got {batch.dtype}")
        low, high = map(float, batch.aminmax())
        if not -1e-3 <= low <= high <= 1 + 1e-3:
            raise InputError(f"float images must lie in 0..1, got {low:g}..{high:g}")
    if batch.shape[1] in (2, 4):
        colour, alpha = as_floats(batch[:, :-1]), as_floats(batch[:, -1:])
        batch = colour * alpha + (1 - alpha)
    return batch


def as_batch(images: Images, shape: ImageShape) -> Tensor:
    """`[B,*shape]`, uint8 or in 0..1, from whatever a model's methods accept."""
    if isinstance(images, (Tensor, np.ndarray)):
        batch = checked_tensor(images[None] if tuple(images.shape) == shape else images)
        if batch.shape[1:] == shape:
            return batch
        images = [to_pil(image) for image in batch]
    pictures = [images] if isinstance(images, (str, PathLike, Image.Image)) else images
    pixels = np.empty((len(pictures), *shape), dtype=np.uint8)
    for target, picture in zip(pixels, pictures, strict=True):
        if not isinstance(picture, (str, PathLike, Image.Image)):
            raise InputError(
                f"images must be a tensor, or a list of paths or PIL images; got a {type(picture).__name__}"
            )
        with nullcontext(picture) if isinstance(picture, Image.Image) else opened(picture, picture) as image:
            target[...] = pixels_of(image, shape)
    return torch.from_numpy(pixels)
