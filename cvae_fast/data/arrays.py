"""Pictures in arrays: in memory, or in .npy, .npz, HDF5 and IDX files."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pandas as pd

from cvae_fast.data import idx, labels
from cvae_fast.data.archive import Archive
from cvae_fast.data.labels import Concepts, Sheet
from cvae_fast.data.matching import Names
from cvae_fast.data.pixels import Pixels, as_array, channels_first
from cvae_fast.data.source import Source
from cvae_fast.data.splits import WORDS, Part, Parts, part_named
from cvae_fast.errors import InputError, listed, needing

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", *idx.SUFFIXES)
_NUMBERS_PER_PIECE = 1 << 22
_MOST_COLUMNS = 1024


def source_of(arrays: Sequence[Any]) -> Source:
    """Of anything that can be sliced like a batch of pictures."""
    arrays = [*map(as_array, arrays)]
    if not all(array.ndim and len(array) for array in arrays):
        raise InputError("the array holds no images")
    pieces = [
        (array, slice(first, first + step))
        for array in arrays
        for step in [max(1, _NUMBERS_PER_PIECE // max(1, math.prod(array.shape[1:])))]
        for first in range(0, len(array), step)
    ]
    channels_first(arrays[0][:1])
    return Source(sum(map(len, arrays)), len(pieces), lambda i: nullcontext(channels_first(pieces[i][0][pieces[i][1]])))


def read_npy(file: IO[bytes] | Path, name: object) -> Pixels:
    with _reporting(name):
        return np.load(file, mmap_mode="r" if isinstance(file, Path) else None, allow_pickle=False)


def arrays_in(archive: Archive, files: Sequence[str], stack: ExitStack) -> dict[str, Any]:
    """By name. An IDX file and its own .gz are one."""
    arrays: dict[str, Any] = {}
    for name in files:
        if name.endswith(idx.SUFFIXES):
            if name.removesuffix(".gz") not in arrays:
                arrays[name.removesuffix(".gz")] = idx.read_idx(archive.open(name), name)
        elif name.lower().endswith(".npy"):
            arrays[name[:-4]] = read_npy(archive.path / name if archive.path.is_dir() else archive.open(name), name)
        else:
            with _reporting(name):
                file, prefix = stack.enter_context(archive.open(name)), f"{name.rpartition('.')[0]}/" * (len(files) > 1)
                members = (
                    _npz_members(file, name) if name.lower().endswith(".npz") else _hdf5_members(file, name, stack)
                )
                arrays |= {prefix + key: array for key, array in members}
    return arrays


def pictures_among(arrays: dict[str, Any], place: object) -> dict[str, Any]:
    """The one array of pictures, or one for each part of the split."""
    found = {name: array for name, array in arrays.items() if array.ndim >= 3}
    if not found:
        raise InputError(f"{place} holds no array of images")
    if len(found) > 1 and len({_part_of(name) for name in found} - {Part.UNSAID}) < len(found):
        raise InputError(f"{place} has several arrays of images ({listed([*found])}): name or keep the one to use")
    return found


def parts_of(pictures: dict[str, Any]) -> Parts:
    return np.repeat([*map(_part_of, pictures)], [*map(len, pictures.values())]).astype(np.int8)


def labels_among(arrays: dict[str, Any], pictures: dict[str, Any], concepts: Concepts) -> Sheet | None:
    """The other arrays with a row for each picture of their part."""
    tables = []
    for name, images in pictures.items():
        columns = dict[str, Any]()
        for key, array in arrays.items():
            same_part = len(pictures) == 1 or _part_of(key) == _part_of(name)
            if (
                same_part
                and array.ndim in (1, 2)
                and len(array) == len(images)
                and array.size <= _MOST_COLUMNS * len(array)
            ):
                words = re.split(r"[_/-]", key)
                stem = "_".join(word for word in words if word.lower() not in WORDS) or key
                values = np.asarray(array[:]).reshape(len(array), -1)
                values = np.char.decode(values.astype(bytes)) if values.dtype.kind in "SO" else values
                columns |= {stem if len(values.T) == 1 else f"{stem}_{i + 1}": x for i, x in enumerate(values.T)}
        tables.append(pd.DataFrame(columns, index=range(len(images))))
    table = pd.concat(tables, ignore_index=True)
    if not table.shape[1]:
        return None
    renames = concepts is not None and len(concepts) == table.shape[1] and not set(concepts) & set(table.columns)
    return labels.in_order(table.set_axis(list(concepts or ()), axis=1) if renames else table, len(table), concepts)


def sheet_for(table: pd.DataFrame, count: int, problems: list[str]) -> Sheet:
    """By a column that numbers the images from 0 or, without one, in order."""
    numbers = (pd.to_numeric(column, errors="coerce").sort_values() for _, column in table.items())
    if len(table) == count and not any(np.array_equal(x, np.arange(count)) for x in numbers):
        return labels.in_order(table, count, None)
    return labels.by_name(Names([*map(str, range(count))]), table, problems)


def _part_of(name: str) -> Part:
    return Part.TEST if PurePosixPath(name).name.startswith("t10k") else part_named(name)


def _npz_members(file: IO[bytes], name: str) -> Iterator[tuple[str, Pixels]]:
    with zipfile.ZipFile(file) as members:
        if sum(member.file_size for member in members.infolist()) > idx.MOST_BYTES:
            raise InputError(f"{name} unpacks to more than {idx.MOST_BYTES >> 30} GB; save the images as .npy or HDF5")
        for member in members.namelist():
            with members.open(member) as stream:
                # Python objects, such as dSprites' notes, would have to be unpickled.
                if b"'|O'" not in stream.peek(128)[:128]:  # type: ignore[attr-defined]
                    yield member.removesuffix(".npy"), np.lib.format.read_array(stream, allow_pickle=False)


def _hdf5_members(file: IO[bytes], name: str, stack: ExitStack) -> list[tuple[str, Any]]:
    with needing("hdf5", name):
        import h5py
    members: list[tuple[str, Any]] = []
    stack.enter_context(h5py.File(file)).visititems(lambda *member: members.append(member))
    return [(key, member) for key, member in members if isinstance(member, h5py.Dataset)]


@contextmanager
def _reporting(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} is not a readable file of arrays: {error}") from None
