"""Decodes a set of image files once, in parallel: into memory or, if it is large, into a mapped cache file."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cvae_fast.data.archive import Archive
from cvae_fast.data.cache import Entry
from cvae_fast.data.images import ImageShape, common_shape, header_of, opened, pixels_of
from cvae_fast.errors import InputError, raise_together

R = TypeVar("R")

MOST_BYTES_IN_MEMORY = 256 << 20
_FILES_PER_TASK = 128


def decode(
    archive: Archive, names: Sequence[str], size: int | ImageShape | None, problems: list[str]
) -> tuple[Tensor, Callable[[], None]]:
    """uint8 `[N,C,H,W]`, and a function that releases its pages. Raises `problems` together with its own."""
    entry = Entry(archive.path, [(x, archive.stamps[x]) for x in names], size)
    if found := entry.find(len(names)):
        raise_together(problems)
        return found

    headers = _for_each(archive, names, lambda _, image: header_of(image), problems)
    readable = {name: header for name, header in zip(names, headers, strict=True) if header}
    raise_together([] if readable else problems)
    shape = size if isinstance(size, tuple) else common_shape([*readable.values()], size)
    each = math.prod(shape)
    if problems:  # only to report the files that fail later, with the rest
        _for_each(archive, [*readable], lambda _, image: image.load() is None, problems)
        raise_together(problems)
    if len(names) * each <= MOST_BYTES_IN_MEMORY:
        pixels = np.empty((len(names), *shape), dtype=np.uint8)
        _for_each(archive, names, lambda row, image: np.copyto(pixels[row], pixels_of(image, shape)), problems)
        raise_together(problems)
        return torch.from_numpy(pixels), lambda: None

    with entry.writing(len(names), shape) as write:
        _for_each(archive, names, lambda row, image: write(row, pixels_of(image, shape)), problems)
        raise_together(problems)
    return entry.mapped(shape)


def _for_each(
    archive: Archive, names: Sequence[str], action: Callable[[int, Image.Image], R], problems: list[str]
) -> list[R | None]:
    def attempt(row: int) -> R | InputError:
        try:
            with archive.open(names[row]) as file, opened(file, names[row]) as image:
                return action(row, image)
        except InputError as error:
            return error

    tasks = [range(first, min(first + _FILES_PER_TASK, len(names))) for first in range(0, len(names), _FILES_PER_TASK)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results = [result for part in pool.map(lambda rows: [*map(attempt, rows)], tasks) for result in part]
    problems += [str(result) for result in results if isinstance(result, InputError)]
    return [None if isinstance(result, InputError) else result for result in results]
