"""Decoded pictures that are too many for memory, as mapped files."""

import fcntl
import hashlib
import json
import math
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch
from torch import Tensor

from cvae_fast.data.preparation import Preparation
from cvae_fast.data.splits import Keys
from cvae_fast.errors import InputError
from cvae_fast.files import replacing

# uint8 [N,C,H,W], a function that releases its pages, the pictures' keys, and how they were prepared.
Mapped = tuple[Tensor, Callable[[], None], Keys, Preparation]

_HEADROOM, _RECORD_BYTES = 1.25, 256
_MOST_IDLE_SECONDS = 30 * 86400
_MAP_NORESERVE = 0x4000  # Linux: a private mapping larger than the memory is otherwise refused
_NAME = re.compile(r"(?P<temporary>\.\d+-)?(?P<source>[0-9a-f]{20})-(?P<contents>[0-9a-f]{20})-[\w-]+\.u8")


def cache_folder() -> Path:
    if chosen := os.environ.get("CVAE_FAST_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path  # only now, so that `make gpu-check` works offline without it

    return user_cache_path("cvae-fast")


class Entry:
    """The file for one source's `contents` at one `size`: the pictures, their keys, and their preparation as JSON."""

    def __init__(self, source: Path, contents: object, size: object) -> None:
        self._source, self._contents, self._size = _digest(source.resolve()), _digest(contents), size
        self._path = cache_folder() / f"{self._source}-{self._contents}-{_digest(size)}.u8"
        self._clear_stale()

    def find(self, count: int) -> Mapped | None:
        """Also a file made for another size, if that led to what is asked for now."""
        for path in cache_folder().glob(f"{self._source}-{self._contents}-*.u8"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                found = _mapped(path, count)
                if path == self._path or self._size in (found[3], found[3].shape):
                    with suppress(OSError):  # a shared cache may be read-only
                        os.utime(path)
                    return found
        return None

    @contextmanager
    def writing(self, count: int, preparation: Preparation) -> Iterator[tuple[IO[bytes], Callable[[], IO[bytes]]]]:
        """The file, and a maker of scratch files beside it."""
        folder, needed = cache_folder(), _HEADROOM * count * math.prod(preparation.shape)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if shutil.disk_usage(folder).free < needed:
            raise InputError(
                f"the decoded images need {needed / 1e9:.1f} GB in {folder}; "
                "free some space, set CVAE_FAST_CACHE, or choose a smaller size"
            )
        with replacing(self._path) as temporary, temporary.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file, lambda: TemporaryFile(dir=folder)  # noqa: SIM115
            file.write(json.dumps(asdict(preparation)).encode().ljust(_RECORD_BYTES))

    def mapped(self, count: int) -> Mapped:
        return _mapped(self._path, count)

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


def _mapped(path: Path, count: int) -> Mapped:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    preparation = Preparation.from_record(json.loads(memory[-_RECORD_BYTES:]))
    size = count * math.prod(preparation.shape)
    keys = np.frombuffer(memory[size:-_RECORD_BYTES], dtype="<i8").reshape(count)
    images = torch.frombuffer(memory, dtype=torch.uint8, count=size).view(-1, *preparation.shape)

    def release() -> None:
        if images._version == 0:  # releasing would undo the user's changes in place
            memory.madvise(mmap.MADV_DONTNEED)

    return images, release, keys, preparation
