"""`load_data`: from each kind of source to labelled pictures."""

from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from cvae_fast.causal.kinds import Kinds, evidence_rows, labels_of
from cvae_fast.causal.units import needs_float64
from cvae_fast.causal.variables import Variable
from cvae_fast.data import arrays, idx, splits
from cvae_fast.data.archive import Archive
from cvae_fast.data.cache import Entry
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.decoding import Size, decode
from cvae_fast.data.folders import read_folder, sheets_in
from cvae_fast.data.items import read_items
from cvae_fast.data.labels import Concepts, Sheet, columns_of, in_order, joined, parts_of
from cvae_fast.data.pixels import SUFFIXES, as_floats
from cvae_fast.data.scenes import SCENES
from cvae_fast.data.source import Source
from cvae_fast.data.splits import Part, Parts
from cvae_fast.data.tables import parse_table, read_table
from cvae_fast.errors import InputError

Location = str | PathLike[str]

_MOST_ARRAY_FILES = 6  # more .npy files in a folder are a picture each
_EVIDENCE_NUMBERS = 1 << 26


def load_data(
    source: Any,
    labels: Location | pd.DataFrame | ArrayLike | Tensor | None = None,
    concepts: Concepts = None,
    size: Size = None,
    kinds: Kinds | None = None,
) -> Data:
    """Reads a built-in scene, a folder, a zip, a file of arrays, an array, a list of pictures or a Dataset.

    `labels` is a sheet that names the files or, for the others, a row for each image. `concepts` picks and
    orders its columns, or names those of a plain array. `size` is the longer side of the pictures, or a
    model's `preparation`. `kinds` overrules what a concept is taken for. docs/data.md has the rest.
    """
    concepts = concepts.split(",") if isinstance(concepts, str) else concepts
    if not isinstance(source, (str, PathLike)):
        pictures, own = (
            (arrays.source_of([source]), None) if isinstance(source, (Tensor, np.ndarray)) else read_items(source)
        )
        sheet = _in_order(own if labels is None else labels, pictures.count, concepts, problems := list[str]())
        return _assemble(pictures, sheet, _split_of(sheet, pictures.count), concepts, size, kinds, problems)
    if isinstance(source, str) and source in SCENES and not Path(source).exists():
        if labels is not None:
            raise InputError(f"the built-in scene {source} has its own labels")
        return load_scene(source, concepts, size, kinds)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist, and the built-in scenes are {' and '.join(SCENES)}")
    if isinstance(labels, (str, PathLike)):
        labels = Path(labels).expanduser()
        labels = labels if labels.exists() or not (path / labels).exists() else path / labels
    data = _from_path(path, labels, concepts, size, kinds)
    if labels is not None and not isinstance(labels, Path):
        return data
    return replace(data, origin={"source": _without_home(path), "labels": labels and _without_home(labels)})


def load_scene(name: str, concepts: Concepts = None, size: Size = None, kinds: Kinds | None = None) -> Data:
    scene = SCENES[name]
    values = scene.values()
    pictures, parts = scene.render(values), np.where(scene.held_out(len(values)), Part.TEST, Part.TRAIN).astype(np.int8)
    sheet = in_order(values, len(values), scene.concepts)._replace(kinds=dict.fromkeys(scene.concepts, "continuous"))
    data = _assemble(arrays.source_of([pictures]), sheet, parts, concepts, size, kinds, [])
    whole = tuple(data.concepts) == scene.concepts and data.image_shape == pictures.shape[1:]
    return replace(data, scene=scene if whole else None, origin={"scene": name})


def _from_path(path: Path, labels: Any, concepts: Concepts, size: Size, kinds: Kinds | None) -> Data:
    if path.suffix.lower() == ".parquet":
        return load_data(read_table(path).to_dict("records"), labels, concepts, size, kinds)
    one_file = path.is_file() and path.name.lower().endswith(arrays.SUFFIXES)
    archive, problems = Archive(path.parent, deep=False) if one_file else Archive(path), list[str]()
    packed = [path.name] if one_file else archive.named(*arrays.SUFFIXES)
    names = [] if one_file or archive.named(*idx.SUFFIXES) else archive.named(*SUFFIXES)
    if not names and not one_file and len(archive.named(".npy")) > _MOST_ARRAY_FILES:
        names = archive.named(".npy")
    with ExitStack() as stack:
        if names:
            if not isinstance(labels, (Path, pd.DataFrame, type(None))):
                raise InputError("labels for image files must be a sheet with a column that names them")
            pictures, sheet, parts = read_folder(archive, names, labels, problems)
        elif packed:
            pictures, sheet, parts = _from_arrays(
                archive, arrays.arrays_in(archive, packed, stack), labels, concepts, problems
            )
        else:
            raise InputError(f"{path} holds no images, such as .png, .jpg or .tif files")
        contents = [(x, archive.stamps[x]) for x in names or packed], parts is None or parts.tobytes(), pictures.faces
        return _assemble(pictures, sheet, parts, concepts, size, kinds, problems, Entry(path, contents, size))


def _from_arrays(
    archive: Archive, found: dict[str, Any], labels: Any, concepts: Concepts, problems: list[str]
) -> tuple[Source, Sheet, Parts | None]:
    """The labels are those given, or other arrays, or a sheet whose name starts as that of its pictures does."""
    pictures = arrays.pictures_among(found, archive.path)
    source = arrays.source_of([*pictures.values()])
    if labels is not None:
        sheet: Sheet | None = _in_order(labels, source.count, concepts, problems)
    elif (sheet := arrays.labels_among(found, pictures, concepts)) is None:
        sheets, used, every, first = [], list[str](), sheets_in(archive), 0
        for name, images in pictures.items():
            own = [x for x in every if "images" in name and x.startswith(name[: name.rfind("images")])] or every
            if len(own) != 1:
                raise InputError(f"{name} needs its labels named: a sheet with a row for each image")
            part = arrays.sheet_for(parse_table(archive.open(own[0]), own[0]), len(images), problems)
            sheets.append(part._replace(images=part.images + first))
            used, first = used + own, first + len(images)
        sheet = joined(sheets, used)
    assert sheet is not None
    return source, sheet, _split_of(sheet, source.count, arrays.parts_of(pictures))


def _in_order(labels: Any, count: int, concepts: Concepts, problems: list[str]) -> Sheet:
    if not isinstance(labels, (str, PathLike)):
        return in_order(labels, count, concepts)
    if Path(labels).suffix.lower() == ".npy":
        return in_order(arrays.read_npy(Path(labels), labels), count, concepts)
    return arrays.sheet_for(read_table(Path(labels)), count, problems)


def _split_of(sheet: Sheet, count: int, *others: Parts) -> Parts | None:
    return splits.agreed(range(count), parts_of(sheet, count), *others)


def _assemble(
    source: Source,
    sheet: Sheet,
    parts: Parts | None,
    concepts: Concepts,
    size: Size,
    kinds: Kinds | None,
    problems: list[str],
    entry: Entry | None = None,
) -> Data:
    columns = columns_of(sheet, source.count, concepts, kinds, problems)
    images, release, keys, preparation = decode(source, size, parts, problems, entry)
    parts = splits.by_content(keys) if parts is None else parts
    order = np.argsort(parts, kind="stable")
    cells = {name: x._replace(numbers=x.numbers[order]) for name, x in columns.cells.items()}
    everything, summaries = Split(images, torch.empty(0), release), dict[bytes, Any]()

    def evidence(position: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        rows = evidence_rows([*cells.values()][position].numbers, max(1024, _EVIDENCE_NUMBERS // images[0].numel()))
        if rows.tobytes() not in summaries:
            summaries[rows.tobytes()] = torch.cat([*map(_summary, everything.chunks(torch.from_numpy(rows)))]).numpy()
        return rows, summaries[rows.tobytes()]

    variables, values = labels_of(cells, columns.kinds, evidence)
    labels, sources = _precise_enough(values, variables), np.stack([keys[order], order], 1)
    first, second = np.searchsorted(parts[order], [Part.VALIDATION, Part.TEST]).tolist()
    if first in (0, len(parts)):  # so few different pictures that all fell on one side
        first = second = len(parts) - max(1, len(parts) // 5)
    train, validation, test = (
        Split(images[rows], labels[rows], release, sources[rows])
        for rows in (slice(first), slice(first, second), slice(second, None))
    )
    return Data(variables, train, test, preparation, validation if len(validation) else None, left_out=columns.left_out)


def _summary(images: Tensor) -> Tensor:
    """Coarse colours and edges, and their running sums, which grow with how far a thing has moved."""
    pictures = as_floats(images)
    grey = pictures.mean(1, keepdim=True)
    edges = (grey - grey.roll(1, 2)).abs_() + (grey - grey.roll(1, 3)).abs_()
    coarse = torch.cat([adaptive_avg_pool2d(x, 8) for x in (pictures[:, :3], edges)], 1)
    return torch.cat([coarse.flatten(1), *((coarse.mean(axis).cumsum(2)).flatten(1) for axis in (2, 3))], 1)


def _precise_enough(values: NDArray[np.float64], variables: list[Variable]) -> Tensor:
    """float32, unless that would merge values that differ, as it does Unix times."""
    table = pd.DataFrame(values).replace([np.inf, -np.inf], np.nan)
    largest, deviations = (torch.tensor(x.to_numpy()) for x in (table.abs().max(), table.std()))
    return torch.from_numpy(values).to(
        torch.float64 if needs_float64(largest, deviations, variables) else torch.float32
    )


def _without_home(path: Path) -> str:
    """Run folders get shared, and a home folder's name is its owner's."""
    path, home = path.resolve(), Path.home().resolve()
    return str("~" / path.relative_to(home) if path.is_relative_to(home) and home.name else path)
