"""Which pictures train, which validate and which test."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray

from cvae_fast.data.pixels import Pixels
from cvae_fast.errors import InputError

Keys = NDArray[np.int64]
Parts = NDArray[np.int8]


class Part(IntEnum):
    """Numbered as in CelebA's partition file."""

    UNSAID = -1
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


WORDS = {
    **dict.fromkeys(("train", "training"), Part.TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), Part.VALIDATION),
    **dict.fromkeys(("test", "testing"), Part.TEST),
}
_COLUMNS = ("split", "partition")


def keys_of(batch: Pixels) -> Keys:
    """A hash of each picture `[C,H,W]`. It is the same for bytes as for those ÷ 255, and for grey in any channels."""
    rows = np.ascontiguousarray(batch).reshape(len(batch), batch.shape[1], -1)
    digests = [xxhash.xxh3_64_digest(_plain(row[0] if _is_grey(row) else row).data) for row in rows]
    return np.frombuffer(b"".join(digests), dtype="<i8")


def _is_grey(planes: Pixels) -> bool:
    """Comparing bytes stops at the first difference, and keeps the interpreter's lock."""
    first = planes[0].tobytes()
    return all(plane.tobytes() == first for plane in planes[1:])


def _plain(picture: Pixels) -> Pixels:
    if picture.dtype.kind != "f":
        return picture
    levels = (picture * 255).round().clip(0, 255)
    return levels.astype(np.uint8) if np.abs(picture * 255 - levels).max() < 1e-4 else picture


def by_content(keys: Keys) -> Parts:
    """About a fifth is held out. Each picture's side depends on it alone, so adding files moves none, and copies
    stay together."""
    return np.where(keys % 5 == 0, Part.TEST, Part.TRAIN).astype(np.int8)


def part_named(name: str) -> Part:
    """Of a name such as x_train or test2017."""
    return next((WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in WORDS), Part.UNSAID)


def by_folders(names: Sequence[str]) -> Parts:
    """By the outermost folders that set some pictures apart. Those further in may be classes, such as trains."""
    codes, folders = pd.factorize(pd.Series([name.rpartition("/")[0].lower() for name in names], dtype=object))
    paths = [folder.split("/") for folder in folders]
    for exact in (True, False):
        for depth in range(max(map(len, paths))):
            words = [path[depth] if depth < len(path) else "" for path in paths]
            parts = np.array([WORDS.get(x, Part.UNSAID) if exact else part_named(x) for x in words], dtype=np.int8)
            if parts.max() > Part.TRAIN and len(set(parts)) > 1 and (exact or Part.TRAIN in parts):
                return parts[codes]
    return np.full(len(names), Part.UNSAID, dtype=np.int8)


def by_column(table: pd.DataFrame) -> tuple[pd.DataFrame, Parts]:
    """The table without its column that gives the split, and what that says of each row."""
    for i, (name, column) in enumerate(table.items()):
        named = str(name).lower() in _COLUMNS
        if not named and not (len(column) and str(column.iloc[0]).strip().lower() in WORDS):
            continue
        words = column.astype(object).fillna("").map(lambda x: str(x).strip().lower())
        numbered = {"0": Part.TRAIN, "1": Part.VALIDATION, "2": Part.TEST} if named and "2" in words.values else {}
        parts = words.map(WORDS | numbered | {"": Part.UNSAID})
        if not parts.isna().any():
            return table.iloc[:, [k for k in range(table.shape[1]) if k != i]], np.array(parts, np.int8)
        if named:
            raise InputError(
                f"column {name!r}, {table.index.name or 'row'} {table.index[parts.isna()][0]}: "
                f"{column[parts.isna()].iloc[0]!r} is not train, validation or test; if it is no split, rename it"
            )
    return table, np.full(len(table), Part.UNSAID, dtype=np.int8)


def agreed(names: Sequence[object], *opinions: Parts) -> Parts | None:
    """The split that comes with the data, if it has pictures to train on and others to hold out."""
    parts = np.max(opinions, axis=0)
    for opinion in opinions:
        # A sheet may set some of a train folder apart.
        for row in np.flatnonzero((opinion > Part.TRAIN) & (opinion != parts))[:1].tolist():
            raise InputError(f"the image {names[row]} is given to both validation and test")
    parts = parts.clip(min=Part.TRAIN)
    if not 0 < (parts == Part.TRAIN).sum() < len(parts):
        return None
    return parts if Part.TEST in parts else np.where(parts == Part.VALIDATION, Part.TEST, parts).astype(np.int8)
