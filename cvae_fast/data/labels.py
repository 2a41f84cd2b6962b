"""Gives each image its labels: from a sheet, by name, or from file names in the authors' layout."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cvae_fast.data.images import SUFFIXES
from cvae_fast.data.scenes import SCENES
from cvae_fast.data.tables import numbers_of
from cvae_fast.errors import InputError, position_of

_AUTHORS_NAME = re.compile(r"a((?:_-?\d+(?:\.\d+)?)+)(?:-\d+)?")
_AMBIGUOUS = -1


class Labels(NamedTuple):
    concepts: list[str]
    values: NDArray[np.float64]  # [images,n], NaN where unknown


def chosen_columns(table: pd.DataFrame, concepts: Sequence[str] | None) -> pd.DataFrame:
    """The named columns in that order; by default all that have a header."""
    headers = [str(header) for header in table.columns]
    if concepts is None:
        return table.loc[:, [bool(header) for header in headers]]
    names = concepts.split(",") if isinstance(concepts, str) else concepts
    for name in names:
        if headers.count(name) > 1:
            raise InputError(f"{name!r} names two columns")
    return table.iloc[:, [position_of(name, headers) for name in names]]


def from_file_names(
    names: Sequence[str], root: Path, concepts: Sequence[str] | None, problems: list[str]
) -> Labels | None:
    """Reads names such as a_1_2_3_4.png. None if they are not of that kind."""
    matches = [_AUTHORS_NAME.fullmatch(PurePosixPath(name).stem) for name in names]
    rows = [[float(value) for value in match[1][1:].split("_")] if match else [] for match in matches]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    if not width:
        return None
    problems += [
        f"{name} is not named a_ and {width} numbers, as the others are"
        for name, row in zip(names, rows, strict=True)
        if len(row) != width
    ]
    folders = reversed((root.resolve() / names[0]).parent.parts)
    scenes = (scene for folder in folders for word, scene in SCENES.items() if word in folder.lower())
    headers = next((scene.concepts for scene in scenes if len(scene.concepts) == width), None)
    table = pd.DataFrame(
        [row if len(row) == width else [np.nan] * width for row in rows],
        columns=list(headers or (f"concept_{i + 1}" for i in range(width))),
    )
    table = chosen_columns(table, concepts)
    return Labels(list(table.columns), numbers_of(table))


def from_table(
    names: Sequence[str], table: pd.DataFrame, concepts: Sequence[str] | None, problems: list[str]
) -> Labels:
    """An image without a row has unknown labels. A row without an image is a problem."""
    position, rows = match_rows(names, table, problems)
    table = chosen_columns(table.iloc[:, [i for i in range(table.shape[1]) if i != position]], concepts)
    values = np.full((len(names), table.shape[1]), np.nan)
    try:
        values[rows[rows >= 0]] = numbers_of(table)[rows >= 0]
    except InputError as error:
        problems.append(str(error))
    return Labels([str(header) for header in table.columns], values)


def match_rows(names: Sequence[str], table: pd.DataFrame, problems: list[str]) -> tuple[int, NDArray[np.intp]]:
    """The column that names the most images, and each row's image, or a negative number."""
    index = _index_of(names)

    def find(cell: object) -> int | None:
        parts = _normal(str(cell)).split("/")  # a longer path than ours matches by its end
        return next((index[key] for i in range(len(parts)) if (key := _unpadded("/".join(parts[i:]))) in index), None)

    def naming_power(column: "pd.Series[str]") -> tuple[int, bool]:
        sample = column.iloc[:: max(1, len(column) // 2000)]
        found = {cell for cell in set(sample) if find(cell) is not None}
        # Text that names files is never an accident; a column of row numbers may be.
        return len(found) * (1 if all(str(cell).isdigit() for cell in found) else len(sample)), column.name != ""

    powers = [naming_power(column) for _, column in table.items()]
    position = powers.index(max(powers))
    if not powers[position][0]:
        raise InputError(f"no column of the labels names the images, such as {names[0]}")
    rows, first_seen, unit = np.full(len(table), -1), dict[int, tuple[int, object]](), table.index.name or "row"
    for i, (line, cell) in enumerate(table.iloc[:, position].items()):
        image = find(cell)
        if image is None:
            problems.append(f"{unit} {line}: there is no image {cell!r}")
        elif image == _AMBIGUOUS:
            problems.append(f"{unit} {line}: {cell!r} could be more than one image; give its folder and suffix")
        elif first_seen.setdefault(image, (i, line))[0] != i:
            problems.append(f"{unit} {line}: {cell!r} is listed twice, first at {unit} {first_seen[image][1]}")
        else:
            rows[i] = image
    return position, rows


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _unpadded(key: str) -> str:
    """Spreadsheets drop the zeros before a number."""
    return key.lstrip("0") or "0" if key.isdigit() else key


def _index_of(names: Sequence[str]) -> dict[str, int]:
    """Every way to name each image: any end of its path, with or without the suffix."""
    index: dict[str, int] = {}
    for image, name in enumerate(names):
        parts = _normal(name).split("/")
        for i in range(len(parts)):
            ending = "/".join(parts[i:])
            for key in {_unpadded(ending), _unpadded(ending.rsplit(".", 1)[0])}:
                index[key] = image if key not in index else _AMBIGUOUS
    whole = Counter(map(_normal, names))
    return index | {
        _normal(name): image for image, name in enumerate(names) if whole[_normal(name)] == 1 and "." in name
    }


def concept_columns(table: pd.DataFrame, concepts: Sequence[str] | None) -> tuple[pd.DataFrame, list[str]]:
    """For a sheet without images: its concepts, and the names of the columns left out for identifying the rows."""
    if len(table) and re.fullmatch(
        r"(grand )?totals?|sum|mean|average", table.iloc[-1].iloc[0].strip(": "), re.IGNORECASE
    ):
        raise InputError(f"line {table.index[-1]} summarises the others; remove it")
    table = chosen_columns(table, concepts)

    def identifies(position: int, column: "pd.Series[str]") -> bool:
        counting = position == 0 and all(map(str.isdecimal, column)) and (column.map(int).diff()[1:] == 1).all()
        named = position == 0 and all(re.match(r"[^\d+\-.,]", cell) for cell in column) and column.is_unique
        return bool(counting or named or all(cell.lower().endswith(SUFFIXES) for cell in column))

    left_out = [concepts is None and identifies(i, column) for i, (_, column) in enumerate(table.items())]
    return table.loc[:, [not out for out in left_out]], list(table.columns[left_out])
