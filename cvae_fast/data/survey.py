"""Finds the `Preparation` that suits a set of pictures."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from cvae_fast.data import celeba
from cvae_fast.data.pixels import ImageShape, is_deep
from cvae_fast.data.preparation import Preparation, common_shape, dimensions, has_alpha, span_of
from cvae_fast.data.source import Piece, Source, batch_of
from cvae_fast.errors import raise_together

_PROBED = 32


class Header(NamedTuple):
    shape: ImageShape
    deep: bool  # its numbers are not bytes


class _Extremes(NamedTuple):
    low: float
    high: float
    dtype: np.dtype
    alpha: bool


def header_of(piece: Piece) -> Header:
    if isinstance(piece, Image.Image):
        return Header(dimensions(piece), is_deep(piece))
    return Header(dimensions(piece[0]), piece.dtype != np.uint8)


class Survey:
    """Pieces that cannot be read are passed over: decoding reports them, with those that only fail then."""

    def __init__(self, source: Source, size: int | ImageShape | None) -> None:
        self._source, self._size, self._all = source, size, range(source.pieces)
        self._probed = self._all[:: math.ceil(source.pieces / _PROBED)]

    def guess(self, problems: list[str]) -> Preparation:
        """From a few pictures. If none at all can be read, raises that together with `problems`."""
        headers, unreadable = [*chain(*self._source.visit(self._probed, header_of, []))], list[str]()
        headers = headers or [*chain(*self._source.visit(self._all, header_of, unreadable))]
        raise_together([] if headers else problems + unreadable)
        return self.preparation(headers)

    def preparation(self, headers: Sequence[Header]) -> Preparation:
        """It reads every pixel only where the numbers are not plain bytes."""
        plain = not any(x.deep for x in headers) and any(x.high > 1 for x in self._some_extremes)
        found = self._some_extremes if plain else self._all_extremes
        deep = [x for x in found if x.dtype != np.uint8] or found or [_Extremes(0, 255, np.dtype(np.uint8), False)]
        lows, highs, dtypes, _ = zip(*deep, strict=True)
        span = span_of(float(np.min(lows)), float(np.max(highs)), np.result_type(*set(dtypes)))

        channels, sizes = max(x.shape[0] for x in headers), [x.shape[1:] for x in headers]
        if channels in (2, 4) and 2 * sum(x.alpha for x in found) > len(found):
            channels -= 1
        if faces := self._source.faces and celeba.ALIGNED in sizes:
            sizes = [celeba.FACE_SIZE if size == celeba.ALIGNED else size for size in sizes]
        shape = self._size if isinstance(self._size, tuple) else common_shape(sizes, channels, self._size)
        return Preparation(shape, span, faces)

    @cached_property
    def _some_extremes(self) -> list[_Extremes]:
        return [*chain(*self._source.visit(self._probed, _extremes_of, []))]

    @cached_property
    def _all_extremes(self) -> list[_Extremes]:
        return [*chain(*self._source.visit(self._all, _extremes_of, []))]


def _extremes_of(piece: Piece) -> _Extremes:
    batch = batch_of(piece)
    low, high = float(batch.min()), float(batch.max())
    return _Extremes(low, high, batch.dtype, has_alpha(batch, high))
