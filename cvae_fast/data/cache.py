"""Decoded pictures that are too many for memory, as mapped files."""

import fcntl
import hashlib
import math
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.data.images import ImageShape
from cvae_fast.errors import InputError
from cvae_fast.files import replacing

Mapped = tuple[Tensor, Callable[[], None]]  # uint8 [N,C,H,W], and a function that releases its pages

_MOST_IDLE_SECONDS = 30 * 86400
_MAP_NORESERVE = 0x4000  # Linux: a private mapping larger than the memory is otherwise refused
_NAME = re.compile(r"(?P<temporary>\.\d+-)?(?P<source>[0-9a-f]{20})-(?P<contents>[0-9a-f]{20})-[\w-]+\.u8")


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CVAE_FAST_CACHE") or Path(base) / "cvae-fast")


class Entry:
    """The file for one source's `contents` at one `size`. Its name also holds the shape that this size led to."""

    def __init__(self, source: Path, contents: object, size: int | ImageShape | None) -> None:
        self._source, self._contents, self._size = _digest(source.resolve()), _digest(contents), size
        self._clear_stale()

    def find(self, count: int) -> Mapped | None:
        pattern = f"*-{_text_of(self._size)}" if isinstance(self._size, tuple) else f"{self._size}-*"
        for path in cache_folder().glob(f"{self._source}-{self._contents}-{pattern}.u8"):
            channels, height, width = map(int, path.stem.split("-")[-1].split("x"))
            if path.stat().st_size == count * channels * height * width:
                with suppress(OSError):  # a shared cache may be read-only
                    os.utime(path)
                return _mapped(path, (channels, height, width))
        return None

    @contextmanager
    def writing(self, count: int, shape: ImageShape) -> Iterator[Callable[[int, NDArray[np.uint8]], None]]:
        folder, each = cache_folder(), math.prod(shape)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if shutil.disk_usage(folder).free < count * each:
            raise InputError(
                f"the decoded images need {count * each / 1e9:.1f} GB in {folder}; "
                "free some space, set CVAE_FAST_CACHE, or choose a smaller size"
            )
        with replacing(self._path(shape)) as temporary, temporary.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)

            def write(row: int, pixels: NDArray[np.uint8]) -> None:
                if os.pwrite(file.fileno(), pixels.tobytes(), row * each) != each:
                    raise InputError(f"{folder} ran out of space")

            yield write

    def mapped(self, shape: ImageShape) -> Mapped:
        return _mapped(self._path(shape), shape)

    def _path(self, shape: ImageShape) -> Path:
        size = "given" if isinstance(self._size, tuple) else self._size
        return cache_folder() / f"{self._source}-{self._contents}-{size}-{_text_of(shape)}.u8"

    def _clear_stale(self) -> None:
        """Removes this source's earlier contents, what a killed process left, and what has long been idle."""
        for path in cache_folder().glob("*.u8"):
            if not (name := _NAME.fullmatch(path.name)):
                continue
            outdated = name["source"] == self._source and name["contents"] != self._contents
            with suppress(OSError), path.open("rb") as file:
                if name["temporary"] or outdated or time.time() - path.stat().st_mtime > _MOST_IDLE_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its writer lives
                    path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def _text_of(shape: ImageShape) -> str:
    return "x".join(map(str, shape))


def _mapped(path: Path, shape: ImageShape) -> Mapped:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    images = torch.frombuffer(memory, dtype=torch.uint8).view(-1, *shape)

    def release() -> None:
        if images._version == 0:  # releasing would undo the user's changes in place
            memory.madvise(mmap.MADV_DONTNEED)

    return images, release
