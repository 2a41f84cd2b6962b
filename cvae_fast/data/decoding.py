"""Decodes a set of pictures once, in parallel: into memory or, if it is large, into a mapped cache file."""

import io
import math
import mmap
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from cvae_fast.data.cache import Entry
from cvae_fast.data.pixels import ImageShape, Pixels
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.source import Piece, Source, batch_of
from cvae_fast.data.splits import Keys, Part, Parts, by_content, keys_of
from cvae_fast.data.survey import Header, Survey, header_of
from cvae_fast.errors import raise_together

Size = int | ImageShape | Preparation | None

MOST_BYTES_IN_MEMORY = 256 << 20


class Decoded(NamedTuple):
    """Sorted by part, and within a part as in the source."""

    images: Tensor  # uint8 [N,C,H,W]
    release: Callable[[], None]
    keys: Keys  # in the source's order
    preparation: Preparation


class _WrongGuessError(Exception):
    """Its argument is the right preparation."""


def decode(source: Source, size: Size, parts: Parts | None, problems: list[str], entry: Entry | None = None) -> Decoded:
    """Without `parts`, the pictures' content decides them. Raises `problems` together with its own.

    Opening a file costs a third of decoding it. So the preparation is guessed from a few pictures and checked
    against all as they are decoded, and only a wrong guess takes a second pass.
    """
    if entry and (found := entry.find(source.count)):
        raise_together(problems)
        return Decoded(*found)

    def stored(preparation: Preparation, survey: Survey | None = None) -> Decoded:
        size_in_bytes = source.count * math.prod(preparation.shape)
        if entry and size_in_bytes > MOST_BYTES_IN_MEMORY:
            with entry.writing(source.count, preparation) as (file, scratch):
                file.write(_write(source, preparation, survey, parts, [*problems], file, scratch).data)
            return Decoded(*entry.mapped(source.count))
        memory = mmap.mmap(-1, size_in_bytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # faulting in small pages takes longer than filling them
            memory.madvise(mmap.MADV_HUGEPAGE)
        keys = _write(source, preparation, survey, parts, [*problems], cast(IO[bytes], memory), io.BytesIO)
        images = torch.frombuffer(memory, dtype=torch.uint8).view(-1, *preparation.shape)
        return Decoded(images, lambda: None, keys, preparation)

    if not isinstance(size, Preparation):
        try:
            return stored((survey := Survey(source, size)).guess(problems), survey)
        except _WrongGuessError as wrong:
            (size,) = wrong.args
    return stored(size)


def _write(
    source: Source,
    preparation: Preparation,
    survey: Survey | None,
    parts: Parts | None,
    problems: list[str],
    file: IO[bytes],
    scratch: Callable[[], IO[bytes]],
) -> Keys:
    """The held-out pictures wait in scratch files until all that train are written."""

    def prepare(piece: Piece) -> tuple[Keys, Pixels]:
        headers.append(distinct.setdefault(header := header_of(piece), header))
        batch = batch_of(piece)
        return keys_of(batch), preparation(batch)

    headers, distinct, all_keys, done = list[Header](), dict[Header, Header](), [], 0
    with ExitStack() as stack:
        files = [file, *(stack.enter_context(scratch()) for _ in (Part.VALIDATION, Part.TEST))]
        for group in source.visit(range(source.pieces), prepare, problems):
            keys, batch = map(np.concatenate, zip(*group, strict=True))
            sides = by_content(keys) if parts is None else parts[done : done + len(keys)]
            for side in set(sides.tolist()):
                files[side].write(np.ascontiguousarray(batch[sides == side]).data)
            all_keys.append(keys)
            done += len(keys)
        if survey and (right := survey.preparation(headers)) != preparation:
            raise _WrongGuessError(right)
        raise_together(problems)
        for waiting in files[1:]:
            waiting.seek(0)
            shutil.copyfileobj(waiting, file, 1 << 22)
    return np.concatenate(all_keys)
