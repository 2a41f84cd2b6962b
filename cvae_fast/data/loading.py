"""`load_data`: from each kind of source to labelled pictures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from cvae_fast.data import idx, images
from cvae_fast.data.archive import Archive
from cvae_fast.data.dataset import Data, Split, held_out_fifth
from cvae_fast.data.decoding import decode
from cvae_fast.data.images import Header, ImageShape, as_batch, as_bytes, checked_tensor, common_shape
from cvae_fast.data.labels import Labels, chosen_columns, from_file_names, from_table, match_rows
from cvae_fast.data.scenes import SCENES
from cvae_fast.data.tables import numbers_of, parse_table, read_table
from cvae_fast.errors import InputError, listed, raise_together

Location = str | PathLike[str]
Size = int | ImageShape | None
Concepts = Sequence[str] | None

_PARTITION = "list_eval_partition"  # CelebA's: 0 trains, 1 validates, 2 tests
_NOT_LABELS = (_PARTITION, "list_bbox", "list_landmarks")


def load_data(
    source: Location | Tensor | NDArray[Any] | Dataset[Any],
    labels: Location | pd.DataFrame | ArrayLike | Tensor | None = None,
    concepts: Concepts = None,
    size: Size = None,
) -> Data:
    """Reads a built-in scene, a folder, a zip, an IDX file, an array, or a Dataset of (image, labels) pairs.

    `labels` is a sheet that names the files or, for an array, a row for each image. `concepts` picks and
    orders its columns, or names those of a plain array. `size` is the longer side of the pictures.
    """
    if isinstance(source, (Tensor, np.ndarray)):
        return _from_array(checked_tensor(source), _labels_in_order(labels, concepts), size)
    if not isinstance(source, (str, PathLike)):
        return _from_dataset(source, concepts, size)
    if isinstance(source, str) and source in SCENES and not Path(source).exists():
        if labels is not None:
            raise InputError(f"the built-in scene {source} has its own labels")
        return load_scene(source, concepts, size)
    if not isinstance(labels, (str, PathLike, pd.DataFrame, type(None))):
        raise InputError("labels for image files must be a sheet with a column that names them")
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist, and the built-in scenes are {' and '.join(SCENES)}")
    if isinstance(labels, (str, PathLike)):
        labels = Path(labels) if Path(labels).exists() or not (path / labels).exists() else path / labels
    data = _from_files(path, labels, concepts, size)
    if isinstance(labels, pd.DataFrame):
        return data
    return replace(data, origin={"source": str(path.resolve()), "labels": labels and str(labels.resolve())})


def load_scene(name: str, concepts: Concepts = None, size: Size = None) -> Data:
    scene = SCENES[name]
    values = scene.values()
    table = chosen_columns(pd.DataFrame(values, columns=list(scene.concepts)), concepts)
    pictures = scene.render(values)
    data = _from_array(pictures, Labels(list(table.columns), numbers_of(table)), size, scene.held_out(len(values)))
    whole = tuple(data.concepts) == scene.concepts and data.image_shape == pictures.shape[1:]
    return replace(data, scene=scene if whole else None, origin={"scene": name})


def _from_files(path: Path, labels: Path | pd.DataFrame | None, concepts: Concepts, size: Size) -> Data:
    one_idx = path.name.endswith(idx.SUFFIXES)
    archive = Archive(path.parent if one_idx else path)
    names = archive.named(*images.SUFFIXES)
    if packed := [path.name] if one_idx else archive.named(*idx.SUFFIXES):
        return _from_idx(archive, packed, labels, concepts, size)
    if not names:
        raise InputError(f"{path} holds no images ({', '.join(images.SUFFIXES)})")
    problems: list[str] = []
    table = _sheet(archive, labels)
    found = (
        from_file_names(names, path, concepts, problems)
        if table is None
        else from_table(names, table, concepts, problems)
    )
    if found is None:
        raise InputError(f"{path} has no labels: give a CSV file that names the images")
    held_out = _held_out(archive, names, labels)
    held_out = held_out_fifth(found.values) if held_out is None else held_out
    order = np.argsort(held_out, kind="stable")
    pictures, release = decode(archive, [names[i] for i in order], size, problems)
    return _split(pictures, Labels(found.concepts, found.values[order]), held_out, release)


def _sheet(archive: Archive, labels: Path | pd.DataFrame | None, prefix: str = "") -> pd.DataFrame | None:
    """The sheet given, or else the only one among the images."""
    if labels is not None:
        return labels if isinstance(labels, pd.DataFrame) else read_table(labels)
    sheets = archive.named(".csv", ".tsv", "list_attr_celeba.txt")
    sheets = [
        name for name in sheets if name.startswith(prefix) and not PurePosixPath(name).name.startswith(_NOT_LABELS)
    ]
    if len(sheets) > 1:
        raise InputError(f"{archive.path} has several sheets ({listed(sheets)}): say which holds the labels")
    return parse_table(archive.open(sheets[0]), sheets[0]) if sheets else None


def _held_out(archive: Archive, names: Sequence[str], labels: Path | pd.DataFrame | None) -> NDArray[np.bool_] | None:
    """The split that comes with the data, if any: folders named train and test, or a partition file."""
    folders = [set(name.lower().split("/")[:-1]) for name in names]
    in_test = np.array(["test" in folder for folder in folders])
    if in_test.any() and any("train" in folder for folder in folders):
        return in_test
    beside = sorted(labels.parent.glob(f"{_PARTITION}.*")) if isinstance(labels, Path) else []
    inside = archive.named(f"{_PARTITION}.txt", f"{_PARTITION}.csv")
    if not beside and not inside:
        return None
    with beside[0].open("rb") if beside else archive.open(inside[0]) as file:
        table = pd.read_csv(file, sep=r"[,\s]+", engine="python", names=["image", "part"], dtype=str)
    rows = match_rows(names, table, [])[1]  # it may list more than the images at hand
    in_test = np.isin(np.arange(len(names)), rows[table["part"] == "2"])
    return in_test if 0 < in_test.sum() < len(names) else None


def _from_idx(
    archive: Archive, files: Sequence[str], labels: Path | pd.DataFrame | None, concepts: Concepts, size: Size
) -> Data:
    """Each file's sheet starts with the same word, and a column of it numbers the images from zero."""
    if len(files) > 1 and labels is not None:
        raise InputError(
            f"{archive.path} has several IDX files ({listed(files)}): name the one that the labels are for"
        )
    pictures, parts, problems = [], [], list[str]()
    for name in files:
        pictures.append(idx.read_idx(archive.open(name), name))
        table = _sheet(archive, labels, name[: name.rfind("images")]) if "images" in name else None
        if table is None and (table := _sheet(archive, labels)) is None:
            raise InputError(f"{name} has no labels: give a CSV file with a column that numbers the images")
        parts.append(from_table([str(i) for i in range(len(pictures[-1]))], table, concepts, problems))
    if len({(tuple(part.concepts), x.shape[1:]) for part, x in zip(parts, pictures, strict=True)}) > 1:
        problems.append(f"{listed(files)} differ in their size or their concepts")
    raise_together(problems)
    in_test = np.repeat(["train" not in PurePosixPath(name).name for name in files], [*map(len, pictures)])
    found = Labels(parts[0].concepts, np.concatenate([part.values for part in parts]))
    return _from_array(
        checked_tensor(np.concatenate(pictures)), found, size, in_test if 0 < in_test.mean() < 1 else None
    )


def _labels_in_order(labels: Any, concepts: Concepts) -> Labels:
    if labels is None or isinstance(labels, (str, PathLike)):
        raise InputError("an array of images needs labels as an array or a DataFrame, with a row for each image")
    if isinstance(labels, pd.DataFrame):
        table = chosen_columns(labels, concepts)
    else:
        table = pd.DataFrame(labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels))
        if concepts is not None and len(concepts) != table.shape[1]:
            raise InputError(f"the labels have {table.shape[1]} columns, but {len(concepts)} concepts are named")
        table.columns = pd.Index(concepts or [f"concept_{i + 1}" for i in range(table.shape[1])])
    return Labels([str(header) for header in table.columns], numbers_of(table))


def _from_dataset(dataset: Any, concepts: Concepts, size: Size) -> Data:
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("data must be a scene's name, a path, an array, or a Dataset with at least one item")
    pictures, rows = torch.empty(0), []
    for i in range(len(dataset)):
        image, label = dataset[i]
        batch = [image] if isinstance(image, Image.Image) else checked_tensor(image[None])
        if i == 0:
            header = images.header_of(image) if isinstance(batch, list) else _header_of(batch)
            shape = size if isinstance(size, tuple) else common_shape([header], size)
            pictures = torch.empty(len(dataset), *shape, dtype=torch.uint8)
        pictures[i] = as_bytes(as_batch(batch, shape))[0]
        rows.append(np.atleast_1d(np.asarray(label, dtype=np.float64)))
    return _from_array(pictures, _labels_in_order(np.stack(rows), concepts), shape)


def _header_of(batch: Tensor) -> Header:
    return Header((batch.shape[3], batch.shape[2]), batch.shape[1] == 1)


def _from_array(batch: Tensor, labels: Labels, size: Size, held_out: NDArray[np.bool_] | None = None) -> Data:
    if len(batch) != len(labels.values):
        raise InputError(f"there are {len(batch)} images but {len(labels.values)} rows of labels")
    held_out = held_out_fifth(labels.values) if held_out is None else held_out
    order = np.argsort(held_out, kind="stable")
    shape = size if isinstance(size, tuple) else common_shape([_header_of(batch)], size)
    pictures = as_bytes(as_batch(batch.cpu(), shape))[order].contiguous()
    return _split(pictures, Labels(labels.concepts, labels.values[order]), held_out, lambda: None)


def _split(pictures: Tensor, labels: Labels, held_out: NDArray[np.bool_], release: Callable[[], None]) -> Data:
    """From rows that are sorted with the training ones first."""
    values, count = torch.from_numpy(labels.values).float(), int((~held_out).sum())
    train, test = (Split(pictures[rows], values[rows], release) for rows in (slice(count), slice(count, None)))
    return Data(labels.concepts, train, test)
