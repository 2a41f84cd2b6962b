"""Each image's row of labels: from a sheet, from file names in the authors' layout, or from a folder for each class."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.causal.cells import Cells
from cvae_fast.causal.kinds import Kinds, declared_kinds, identifies_rows, read_columns
from cvae_fast.data.matching import Names, match_rows
from cvae_fast.data.scenes import SCENES
from cvae_fast.data.splits import Part, Parts, by_column, part_named
from cvae_fast.errors import InputError, position_of

Concepts = Sequence[str] | None

_AUTHORS_NAME = re.compile(r"a((?:_-?\d+(?:\.\d+)?)+)(?:-\d+)?")


class Sheet(NamedTuple):
    """Rows of labels, not yet read."""

    table: pd.DataFrame
    images: NDArray[np.intp]  # each row's image
    parts: Parts  # what each row says of the split
    kinds: Kinds = MappingProxyType({})  # what the source itself says of them


class Columns(NamedTuple):
    cells: dict[str, Cells]  # with a row for each image
    kinds: Kinds
    left_out: tuple[str, ...]


def by_name(names: Names, table: pd.DataFrame, problems: list[str]) -> Sheet:
    """An image without a row has unknown labels."""
    position, images = match_rows(names, table, problems)
    table, parts = by_column(table.iloc[images >= 0, [i for i in range(table.shape[1]) if i != position]])
    return Sheet(table, images[images >= 0], parts)


def in_order(labels: Any, count: int, concepts: Concepts) -> Sheet:
    """`concepts` picks among a DataFrame's columns, and names those of a plain array."""
    if labels is None:
        raise InputError("these images need labels: an array, a DataFrame or a sheet, with a row for each image")
    if isinstance(labels, pd.Series) and labels.name is not None and concepts is None:
        labels = labels.to_frame()
    if not isinstance(labels, (pd.DataFrame, dict)):
        labels = pd.DataFrame(labels.detach().cpu().numpy() if isinstance(labels, Tensor) else labels)
        if concepts is not None and len(concepts) != labels.shape[1]:
            raise InputError(f"the labels have {labels.shape[1]} columns, but {len(concepts)} concepts are named")
        labels.columns = pd.Index(concepts or [f"concept_{i + 1}" for i in range(labels.shape[1])])
    table, parts = by_column(pd.DataFrame(labels))
    if len(table) != count:
        raise InputError(f"there are {count} images but {len(table)} rows of labels")
    return Sheet(table, np.arange(count), parts)


def from_file_names(names: Sequence[str], root: Path, problems: list[str]) -> Sheet | None:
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
    values = [row if len(row) == width else [np.nan] * width for row in rows]
    sheet = in_order(values, len(names), headers or [f"concept_{i + 1}" for i in range(width)])
    # The authors cut their measurements to integers.
    return sheet._replace(kinds=dict.fromkeys(headers or (), "continuous"))


def from_class_folders(names: Sequence[str], has_split: bool) -> Sheet | None:
    """The concept `label` is the name of each picture's folder, below those of the split."""
    folders = [name.rpartition("/")[0].split("/") for name in names]
    classes = [
        "" if has_split and len(path) == 1 and part_named(path[0]) != Part.UNSAID else path[-1] for path in folders
    ]
    if len(set(classes) - {""}) < 2 or (has_split and all(part_named(x) != Part.UNSAID for x in set(classes) - {""})):
        return None
    rows = np.arange(len(names))
    return Sheet(
        pd.DataFrame({"label": classes}), rows, np.full(len(names), Part.UNSAID, np.int8), {"label": "categorical"}
    )


def concept_columns(
    table: pd.DataFrame, concepts: Concepts, kinds: Kinds | None = None
) -> tuple[pd.DataFrame, list[str]]:
    """The named columns in that order or, by default, all but those that only identify the rows; and their names."""
    headers = [str(header) for header in table.columns]
    if concepts is None:
        unused = [
            not header or (header not in (kinds or {}) and identifies_rows(column))
            for header, (_, column) in zip(headers, table.items(), strict=True)
        ]
        if all(unused) and headers and headers[-1] and table.dtypes.iloc[-1].kind in "iuf":
            unused[-1] = False  # a lone column that happens to count
        return table.loc[:, [not x for x in unused]], [x for x, out in zip(headers, unused, strict=True) if out and x]
    positions = []
    for name in concepts:
        alike = [i for i, header in enumerate(headers) if header == name]
        alike = alike or [i for i, header in enumerate(headers) if header.casefold() == name.casefold()]
        if len(alike) > 1:
            raise InputError(f"{name!r} names two columns")
        positions.append(alike[0] if alike else position_of(name, headers))
    return table.iloc[:, positions].set_axis(list(concepts), axis=1), []


def columns_of(sheet: Sheet, count: int, concepts: Concepts, kinds: Kinds | None, problems: list[str]) -> Columns:
    table, left_out = concept_columns(sheet.table, concepts, {**sheet.kinds, **(kinds or {})})
    kinds = declared_kinds(table, {**{x: kind for x, kind in sheet.kinds.items() if x in table}, **(kinds or {})})
    columns: dict[str, Cells] = {}
    try:
        for name, cells in read_columns(table, kinds).items():
            columns[name] = cells._replace(numbers=np.full(count, np.nan))
            columns[name].numbers[sheet.images] = cells.numbers
    except InputError as error:
        problems.append(str(error))
    return Columns(columns, kinds, tuple(left_out))


def parts_of(sheet: Sheet, count: int) -> Parts:
    parts = np.full(count, Part.UNSAID, dtype=np.int8)
    parts[sheet.images] = sheet.parts
    return parts


def joined(sheets: Sequence[Sheet], names: Sequence[str]) -> Sheet:
    """Sheets with the same columns, called `names`, as one."""
    if len(sheets) == 1:
        return sheets[0]
    if len({frozenset(sheet.table.columns) for sheet in sheets if sheet.table.shape[1]}) > 1:
        raise InputError(f"{', '.join(names)} differ in their columns: say which holds the labels")
    tables = [
        sheet.table.set_axis([f"{line} of {name}" for line in sheet.table.index])
        for sheet, name in zip(sheets, names, strict=True)
    ]
    images = np.concatenate([sheet.images for sheet in sheets])
    if len(set(images.tolist())) < len(images):
        raise InputError(
            f"there are several sheets for the same images ({', '.join(names)}): say which holds the labels"
        )
    return Sheet(pd.concat(tables).rename_axis("line"), images, np.concatenate([sheet.parts for sheet in sheets]))
