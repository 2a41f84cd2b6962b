"""Decodes a set of pictures once, in parallel: into memory or, if it is large, into a mapped cache file."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cvae_fast.data import celeba
from cvae_fast.data.cache import Entry
from cvae_fast.data.pixels import ImageShape, Pixels, is_deep, pixels_of
from cvae_fast.data.preparation import Preparation, common_shape, dimensions, has_alpha, span_of
from cvae_fast.data.splits import Keys, Part, Parts, by_content, keys_of
from cvae_fast.errors import InputError, raise_together

R = TypeVar("R")
Size = int | ImageShape | Preparation | None

MOST_BYTES_IN_MEMORY = 256 << 20
_PIECES_PER_TASK, _PROBED = 64, 32


@dataclass(frozen=True)
class Source:
    """`count` pictures in `pieces`, each of which opens as one image or as a batch `[B,C,H,W]`."""

    count: int
    pieces: int
    open: Callable[[int], AbstractContextManager[Image.Image | Pixels]]
    parallel: bool = False
    faces: bool = False


class Decoded(NamedTuple):
    """Sorted by part, and within a part as in the source."""

    images: Tensor  # uint8 [N,C,H,W]
    release: Callable[[], None]
    keys: Keys  # in the source's order
    preparation: Preparation


def decode(source: Source, size: Size, parts: Parts | None, problems: list[str], entry: Entry | None = None) -> Decoded:
    """Without `parts`, the pictures' content decides them. Raises `problems` together with its own."""
    if entry and (found := entry.find(source.count)):
        raise_together(problems)
        return Decoded(*found)
    preparation = size if isinstance(size, Preparation) else _survey(source, size, problems)
    if entry and source.count * math.prod(preparation.shape) > MOST_BYTES_IN_MEMORY:
        with entry.writing(source.count, preparation) as (file, scratch):
            file.write(_write(source, preparation, parts, problems, file, scratch).data)
        return Decoded(*entry.mapped(source.count))
    keys = _write(source, preparation, parts, problems, memory := io.BytesIO(), io.BytesIO)
    images = torch.frombuffer(memory.getbuffer(), dtype=torch.uint8).view(-1, *preparation.shape)
    return Decoded(images, lambda: None, keys, preparation)


def _survey(source: Source, size: int | ImageShape | None, problems: list[str]) -> Preparation:
    """From every header and, only where the numbers are not plain bytes, from every pixel."""

    def header(piece: Image.Image | Pixels) -> tuple[ImageShape, bool]:
        if isinstance(piece, Image.Image):
            return dimensions(piece), is_deep(piece)
        return dimensions(piece[0]), piece.dtype != np.uint8

    def extremes(piece: Image.Image | Pixels) -> tuple[float, float, np.dtype, bool]:
        batch = _batch_of(piece)
        low, high = float(batch.min()), float(batch.max())
        return low, high, batch.dtype, has_alpha(batch, high)

    unreadable: list[str] = []  # decoding reports them, with those that only fail then
    headers = [*_for_each(source, range(source.pieces), header, unreadable)]
    raise_together([] if headers else problems + unreadable)
    probed = [*_for_each(source, range(0, source.pieces, math.ceil(source.pieces / _PROBED)), extremes, [])]
    if any(deep for _, deep in headers) or all(high <= 1 for _, high, *_ in probed):
        probed = [*_for_each(source, range(source.pieces), extremes, [])]
    deep = [row for row in probed if row[2] != np.uint8] or probed
    lows, highs, dtypes, _ = zip(*deep, strict=True) if deep else ([0], [255], [np.dtype(np.uint8)], ())
    span = span_of(float(np.min(lows)), float(np.max(highs)), np.result_type(*set(dtypes)))

    channels = max(shape[0] for shape, _ in headers)
    if channels in (2, 4) and 2 * sum(alpha for *_, alpha in probed) > len(probed):
        channels -= 1
    faces = source.faces and any(shape[1:] == celeba.ALIGNED for shape, _ in headers)
    sizes = [celeba.FACE_SIZE if faces and shape[1:] == celeba.ALIGNED else shape[1:] for shape, _ in headers]
    return Preparation(size if isinstance(size, tuple) else common_shape(sizes, channels, size), span, faces)


def _write(
    source: Source,
    preparation: Preparation,
    parts: Parts | None,
    problems: list[str],
    file: IO[bytes],
    scratch: Callable[[], IO[bytes]],
) -> Keys:
    """The held-out pictures wait in scratch files until all that train are written."""

    def prepare(piece: Image.Image | Pixels) -> tuple[Keys, Pixels]:
        batch = _batch_of(piece)
        return keys_of(batch), np.ascontiguousarray(preparation(batch))

    all_keys, done = [], 0
    with ExitStack() as stack:
        files = [file, *(stack.enter_context(scratch()) for _ in (Part.VALIDATION, Part.TEST))]
        for keys, batch in _for_each(source, range(source.pieces), prepare, problems):
            sides = (by_content(keys) if parts is None else parts[done : done + len(keys)]).tolist()
            for side in set(sides):
                files[side].write((batch if len(batch) == 1 else batch[np.equal(sides, side)]).data)
            all_keys.append(keys)
            done += len(keys)
        raise_together(problems)
        for waiting in files[1:]:
            waiting.seek(0)
            file.writelines(iter(lambda waiting=waiting: waiting.read(1 << 22), b""))  # type: ignore[misc]
    return np.concatenate(all_keys)


def _batch_of(piece: Image.Image | Pixels) -> Pixels:
    return pixels_of(piece)[None] if isinstance(piece, Image.Image) else piece


def _for_each(
    source: Source, pieces: Sequence[int], action: Callable[[Image.Image | Pixels], R], problems: list[str]
) -> Iterator[R]:
    """In order, and only a few tasks ahead. A piece that fails adds to `problems`."""

    def attempt(piece: int) -> R | InputError:
        try:
            with source.open(piece) as opened:
                return action(opened)
        except InputError as error:
            return error

    def results() -> Iterator[R | InputError]:
        if not source.parallel:
            yield from map(attempt, pieces)
            return
        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            tasks = deque[Future[list[R | InputError]]]()
            for first in range(0, len(pieces), _PIECES_PER_TASK):
                tasks.append(pool.submit(list, map(attempt, pieces[first : first + _PIECES_PER_TASK])))
                if len(tasks) > 2 * threads:
                    yield from tasks.popleft().result()
            while tasks:
                yield from tasks.popleft().result()

    for result in results():
        if isinstance(result, InputError):
            problems.append(str(result))
        else:
            yield result
