"""Pictures that come one by one: a list, or a Dataset of pairs or dicts."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from cvae_fast.data.pixels import SUFFIXES, Pixels, opened
from cvae_fast.data.preparation import reading
from cvae_fast.data.source import Source
from cvae_fast.errors import InputError


def read_items(items: Any) -> tuple[Source, Any]:
    """The pictures, and their labels if the items have any."""
    if (
        not hasattr(items, "__getitem__")
        or not hasattr(items, "__len__")
        or isinstance(items, Mapping)
        or not len(items)
    ):
        raise InputError("data must be a scene's name, a path, an array, or a list or Dataset with at least one item")
    first, count = items[0], len(items)
    key: Any = 0 if isinstance(first, (tuple, list)) else None
    if isinstance(first, Mapping):
        keys = [name for name, value in first.items() if _is_picture(value)]
        keys = (
            [name for name in keys if name in ("image", "img")]
            or [x for x in keys if not isinstance(first[x], str)]
            or keys
        )
        if len(keys) != 1:
            raise InputError(
                f"each item must hold one picture, or call it 'image'; the first has {len(keys)} in {[*first]}"
            )
        key = keys[0]

    @contextmanager
    def open_item(row: int) -> Iterator[Image.Image | Pixels]:
        picture = items[row] if key is None else items[row][key]
        is_file = isinstance(picture, Mapping)
        with opened(io.BytesIO(picture["bytes"]), f"item {row}") if is_file else reading(picture) as found:
            yield found if isinstance(found, Image.Image) else found[None]

    labels: Any = None
    if isinstance(first, Mapping):
        labels = pd.DataFrame([_fields({k: v for k, v in items[row].items() if k != key}) for row in range(count)])
    elif key is not None:
        rows = [items[row][1:] for row in range(count)]
        named = len(first) == 2 and isinstance(first[1], Mapping)
        labels = (
            pd.DataFrame([_fields(x[0]) for x in rows])
            if named
            else [[*_fields(dict(enumerate(x))).values()] for x in rows]
        )
    return Source(count, count, open_item), labels


def _is_picture(value: Any) -> bool:
    if isinstance(value, (str, PathLike)):
        return str(value).lower().endswith(SUFFIXES)
    # Hugging Face keeps an undecoded picture as {"bytes": ..., "path": ...}.
    is_file = isinstance(value, Mapping) and value.get("bytes") is not None
    return is_file or isinstance(value, Image.Image) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim >= 2)


def _fields(labels: Mapping[Any, Any]) -> dict[str, Any]:
    """A vector becomes a column for each of its numbers."""
    fields: dict[str, Any] = {}
    for name, value in labels.items():
        value = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
        if isinstance(value, Mapping):
            fields |= _fields(value)
        elif isinstance(value, (list, tuple)):
            fields |= {str(name) if len(value) == 1 else f"{name}_{i + 1}": x for i, x in enumerate(value)}
        else:
            fields[str(name)] = value
    return fields
