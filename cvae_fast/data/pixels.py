"""Image files and arrays as pixels `[C,H,W]`, in whatever numbers they hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from cvae_fast.errors import InputError

ImageShape = tuple[int, int, int]
Pixels = NDArray[Any]

MOST_PIXELS = 80_000_000  # in one file
MOST_CHANNELS = 16
# Pillow only names the first six, and would run Ghostscript for EPS. Icons are not data.
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF", "IPTC", "EPS", "ICO", "CUR", "ICNS"}
_READABLE = {x: name for x, name in Image.registered_extensions().items() if name in Image.OPEN.keys() - _NOT_PICTURES}
SUFFIXES = tuple(_READABLE)
_FORMATS = tuple(dict.fromkeys(["JPEG", "PNG", *_READABLE.values()]))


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


def shape_of(image: Image.Image) -> ImageShape:
    """That of `pixels_of(image)`, without decoding it."""
    # Asking a PNG without EXIF data for it would decode the whole picture.
    sideways = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = image.size[::-1] if sideways else image.size
    return 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3, height, width


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits to a channel."""
    return image.mode[0] in "IF" or _deep_colour(image)


def pixels_of(image: Image.Image) -> Pixels:
    """Upright, flattened on white, and with one channel or three."""
    if _deep_colour(image):
        low = _low_bytes(image)
        return _channels_first(_upright(image)).astype(np.uint16) << 8 | _channels_first(_upright(low))
    mode, image = "L" if shape_of(image)[0] == 1 else "RGB", _upright(image)
    if image.mode[0] in "IF":
        pixels = _channels_first(image)
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _channels_first(image if image.mode == mode else image.convert(mode))


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    turned = ("exif" in image.info or "xmp" in image.info) and ExifTags.Base.Orientation in image.getexif()
    return ImageOps.exif_transpose(image) if turned else image


def _channels_first(image: Image.Image) -> Pixels:
    if image.mode == "RGB":  # Pillow parts the channels several times faster than numpy does
        planes = b"".join(image.tobytes("raw", band) for band in "RGB")
        return np.frombuffer(planes, np.uint8).reshape(3, image.height, image.width)
    return np.asarray(image)[None]


def _deep_colour(image: Image.Image) -> bool:
    return image.mode == "RGB" and any("RGB;16" in str(tile.args) for tile in getattr(image, "tile", ())[:1])


def _low_bytes(image: Any) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    other = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    again = Image.open(image.fp, formats=_FORMATS)
    again.tile = [
        tile._replace(args=other[tile.args] if isinstance(tile.args, str) else (other[tile.args[0]], *tile.args[1:]))
        for tile in image.tile
    ]
    again.load()
    return again


def as_array(images: Any) -> Any:
    """A tensor as an array. What can be sliced like one, such as an HDF5 data set, stays."""
    if isinstance(images, Tensor):
        images = images.detach().cpu()
        images = (images.float() if images.dtype == torch.bfloat16 else images).numpy()
    if images.dtype.kind not in "biuf":
        raise InputError(f"images must hold numbers, got {images.dtype}")
    return images


def channels_first(batch: Pixels) -> Pixels:
    """`[B,C,H,W]`, from channels first or last, or none."""
    if batch.ndim == 3:
        return batch[:, None]
    if batch.ndim == 4 and batch.shape[1] > 4 and batch.shape[3] < batch.shape[1]:
        batch = batch.transpose(0, 3, 1, 2)
    if batch.ndim != 4 or not 1 <= batch.shape[1] <= MOST_CHANNELS or not all(batch.shape[2:]):
        raise InputError(
            f"images must have shape [B,C,H,W] with 1 to {MOST_CHANNELS} channels, got {list(batch.shape)}"
        )
    return batch


def to_pil(image: Tensor) -> Image.Image:
    """From `[C,H,W]`, uint8 or in 0..1. Of other channels than grey or RGB, it shows the first three."""
    pixels = as_bytes(image[:3]).permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels[..., [0, 1, -1]])


def as_floats(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round_().to(torch.uint8)
