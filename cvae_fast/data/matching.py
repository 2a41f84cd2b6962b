"""Finds the column of a sheet that names the images, and each row's image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cvae_fast.causal.kinds import IDENTIFIER
from cvae_fast.data.pixels import SUFFIXES
from cvae_fast.data.splits import WORDS
from cvae_fast.errors import InputError

ABSENT, _AMBIGUOUS = -1, -2
_SAMPLED_ROWS = 2000
_ROW_NUMBER = re.compile(r"(no|nr|num|number|id|row.*|#|index|idx|unnamed: \d+|)\.?", re.IGNORECASE)
_SUFFIXES = {suffix[1:] for suffix in (*SUFFIXES, ".npy")}


class Names:
    """Every way to name each image: any end of its path, with or without the suffix.

    `root` is the name of the folder that they lie in, and `beside` those of the folders beside it.
    """

    def __init__(self, names: Sequence[str], root: str = "", beside: Collection[str] = ()) -> None:
        self.names, self._index = names, dict[str, int]()
        paths, self._root = [*map(_normal, names)], _normal(root)
        for image, path in enumerate(paths):
            while path:
                for key in {path, _stem(path)}:
                    self._index[key] = _AMBIGUOUS if key in self._index else image
                path = path.partition("/")[2]
        whole = Counter(paths)
        self._index |= {path: image for image, path in enumerate(paths) if whole[path] == 1 and "." in path}
        self._whole = whole.keys() | map(_stem, paths)
        own = {self._root, *(x for folder in {path.rpartition("/")[0] for path in paths} for x in folder.split("/"))}
        self._folders = (own | {*map(_normal, beside)} | (WORDS.keys() if own & WORDS.keys() else set())) - {""}

    def find(self, cell: object) -> int:
        """A longer path than ours matches by its end, unless it names another of the folders here."""
        path, outer = _normal(_whole_as_int(cell)), ""
        while path:
            if (key := path if path in self._index else _stem(path)) in self._index:
                fits = outer not in self._folders or (outer == self._root and key in self._whole)
                return self._index[key] if fits else ABSENT
            outer, _, path = path.partition("/")
        return ABSENT


def match_rows(names: Names, table: pd.DataFrame, problems: list[str]) -> tuple[int, NDArray[np.intp]]:
    """The column that names the images, and each row's image, or a negative number.

    Rows without an image are problems, unless there are many and nearly every image has its row: then the
    images are evidently a subset.
    """
    position = _naming_column(names, table)
    column, unit = table.iloc[:, position], table.index.name or "row"
    rows = np.array([*map(names.find, column.tolist())])
    absent, repeated = rows == ABSENT, pd.Series(rows).duplicated().to_numpy() & (rows >= 0)
    subset = absent.sum() >= max(5, len(rows) / 20) and len(set(rows[rows >= 0])) >= 0.99 * len(names.names)
    for i in np.flatnonzero(repeated | (rows == _AMBIGUOUS) | (absent & (not subset))).tolist():
        fault = f"{column.iloc[i]!r} could be more than one image; give its folder and suffix"
        if repeated[i]:
            first = table.index[int((rows == rows[i]).argmax())] if len(problems) < 100 else "an earlier one"
            fault = f"{column.iloc[i]!r} is listed twice, first at {unit} {first}"
        problems.append(f"{unit} {table.index[i]}: {f'there is no image {column.iloc[i]!r}' if absent[i] else fault}")
    return position, np.where(repeated, ABSENT, rows)


def _naming_column(names: Names, table: pd.DataFrame) -> int:
    """Text that names files is never an accident. Numbers may be, and row numbers most of all."""
    step = max(1, min(len(table), len(names.names)) // _SAMPLED_ROWS)
    text, numbers = dict[int, int](), dict[int, int]()
    for i, (_, column) in enumerate(table.iloc[::step].items()):
        cells = {*map(_whole_as_int, column.tolist())}
        found = [cell for cell in cells if names.find(cell) != ABSENT]
        if any(not cell.isdigit() for cell in found):
            text[i] = len(found)
        elif found and len(cells) > 0.9 * len(column):
            numbers[i] = len(found)
    if text:
        return max(text, key=text.__getitem__)
    # File names that match nothing must not be passed over for a column that happens to count.
    if not numbers or any(str(cell).lower().endswith(SUFFIXES) for cell in table.iloc[0]):
        raise InputError(f"no column of the labels names the images, such as {names.names[0]}")
    ranks = {
        i: _likeness_to_ids(table.iloc[:, i]) for i, count in numbers.items() if count >= max(numbers.values()) / 2
    }
    best, headers = [i for i, rank in ranks.items() if rank == max(ranks.values())], [*map(str, table.columns)]
    if len({tuple(map(names.find, table.iloc[::step, i].tolist())) for i in best}) > 1:
        columns = " and ".join(repr(headers[i]) for i in best)
        raise InputError(f"the columns {columns} could each name the images; give the file names with their suffix")
    return best[0]


def _likeness_to_ids(column: "pd.Series[Any]") -> int:
    """Zeros in front are no number's. A header counts for nothing if it could as well be over row numbers."""
    if column.map(str).str.match(r"0\d").any():
        return 2
    counts = (pd.to_numeric(column, errors="coerce").diff().iloc[1:] == 1).all()
    return bool(IDENTIFIER.fullmatch(str(column.name)) and not (counts and _ROW_NUMBER.fullmatch(str(column.name))))


def _whole_as_int(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _stem(path: str) -> str:
    """Without its suffix, and without the zeros that spreadsheets drop before a number."""
    stem, _, suffix = path.rpartition(".")
    stem = stem if stem and suffix in _SUFFIXES else path
    return stem.lstrip("0") or "0" if stem.isdigit() else stem
