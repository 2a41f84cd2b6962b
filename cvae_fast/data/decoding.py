"""Decodes a set of image files once, in parallel: into memory or, if it is large, into a mapped cache file."""

import hashlib
import math
import mmap
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cvae_fast.data.archive import Archive
from cvae_fast.data.images import ImageShape, common_shape, header_of, opened, pixels_of
from cvae_fast.errors import InputError, raise_together
from cvae_fast.files import replacing

R = TypeVar("R")

MOST_BYTES_IN_MEMORY = 256 << 20
_FILES_PER_TASK = 128
_MAP_NORESERVE = 0x4000  # Linux: a private mapping larger than the memory is otherwise refused


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CVAE_FAST_CACHE") or Path(base) / "cvae-fast")


def decode(
    archive: Archive, names: Sequence[str], size: int | ImageShape | None, problems: list[str]
) -> tuple[Tensor, Callable[[], None]]:
    """uint8 `[N,C,H,W]`, and a function that releases its pages. Raises `problems` together with its own."""
    source, contents = _digest(archive.path.resolve(), size), _digest([(x, archive.stamps[x]) for x in names])
    for cached in cache_folder().glob(f"{source}-{contents}-*.u8"):
        channels, height, width = map(int, cached.stem.split("-")[-1].split("x"))
        if cached.stat().st_size == len(names) * channels * height * width:
            raise_together(problems)
            return _mapped(cached, (channels, height, width))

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

    cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    for stale in cache_folder().glob(f"{source}-*.u8"):
        stale.unlink(missing_ok=True)
    if shutil.disk_usage(cache_folder()).free < len(names) * each:
        raise InputError(
            f"the decoded images need {len(names) * each / 1e9:.1f} GB in {cache_folder()}; "
            "free some space, set CVAE_FAST_CACHE, or choose a smaller size"
        )
    cached = cache_folder() / f"{source}-{contents}-{'x'.join(map(str, shape))}.u8"
    with replacing(cached) as temporary, temporary.open("wb") as file:

        def write(row: int, image: Image.Image) -> int:
            return os.pwrite(file.fileno(), pixels_of(image, shape).tobytes(), row * each)

        written = _for_each(archive, names, write, problems)
        raise_together(problems)
        if set(written) != {each}:
            raise InputError(f"{cache_folder()} ran out of space")
    return _mapped(cached, shape)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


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


def _mapped(path: Path, shape: ImageShape) -> tuple[Tensor, Callable[[], None]]:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    images = torch.frombuffer(memory, dtype=torch.uint8).view(-1, *shape)

    def release() -> None:
        if images._version == 0:  # releasing would undo the user's changes in place
            memory.madvise(mmap.MADV_DONTNEED)

    return images, release
