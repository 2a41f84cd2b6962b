"""A folder or a zip of image files, with its labels and its split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from PIL import Image

from cvae_fast.data import celeba, labels, splits
from cvae_fast.data.archive import Archive
from cvae_fast.data.arrays import read_npy
from cvae_fast.data.labels import Sheet
from cvae_fast.data.matching import Names
from cvae_fast.data.pixels import Pixels, channels_first, opened
from cvae_fast.data.source import Source
from cvae_fast.data.splits import Part, Parts
from cvae_fast.data.tables import OTHER_SHEETS, TEXT_SHEETS, parse_table, read_table
from cvae_fast.errors import InputError, listed


def read_folder(
    archive: Archive, names: Sequence[str], given: Path | pd.DataFrame | None, problems: list[str]
) -> tuple[Source, Sheet, Parts | None]:
    by_folders, found = splits.by_folders(names), [] if given is not None else sheets_in(archive)
    sheet: Sheet | None
    if given is not None:
        table = given if isinstance(given, pd.DataFrame) else read_table(given)
        sheet = labels.by_name(_names_under(archive, names, ""), table, problems)
    elif found:
        sheet = labels.joined([_own_sheet(archive, names, by_folders, x, found, problems) for x in found], found)
    else:
        sheet = labels.from_file_names(names, archive.path, problems)
        sheet = sheet or labels.from_class_folders(names, int(by_folders.max()) > Part.UNSAID)
    if sheet is None:
        raise InputError(f"{archive.path} has no labels: give a sheet that names the images, or a folder to each class")
    parts = splits.agreed(names, by_folders, labels.parts_of(sheet, len(names)), _partition(archive, names, given))
    places = *archive.path.resolve().parts[-2:], names[0], *found, given.name if isinstance(given, Path) else ""
    faces = celeba.is_celeba(places, sheet.table.columns)
    source = Source(len(names), len(names), lambda row: picture_in(archive, names[row]), parallel=True, faces=faces)
    return source, sheet, parts


@contextmanager
def picture_in(archive: Archive, name: str) -> Iterator[Image.Image | Pixels]:
    with archive.open(name) as file:
        if name.lower().endswith(".npy"):
            yield channels_first(read_npy(file, name)[None])
            return
        with opened(file, name) as image:
            yield image


def sheets_in(archive: Archive) -> list[str]:
    """Those named as in Hugging Face's image folders, or else those in text, or else any."""
    every = [
        name
        for name in archive.named(*TEXT_SHEETS, *OTHER_SHEETS, celeba.ATTRIBUTES_FILE)
        if not PurePosixPath(name).name.startswith((*celeba.OTHER_FILES, "~$"))
    ]
    metadata = [name for name in every if PurePosixPath(name).stem.lower() == "metadata"]
    return metadata or [name for name in every if not name.lower().endswith(OTHER_SHEETS)] or every


def _own_sheet(
    archive: Archive, names: Sequence[str], by_folders: Parts, name: str, every: Sequence[str], problems: list[str]
) -> Sheet:
    """One of several sheets covers the images under its folder, or the part that its name gives, as train.csv does."""
    folder, part = name[: name.rfind("/") + 1], splits.part_named(PurePosixPath(name).stem)
    covered = np.array([x.startswith(folder) for x in names])
    neighbours = [x for x in every if x[: x.rfind("/") + 1] == folder]
    if len(every) > 1 and part == Part.UNSAID and (len(neighbours) > 1 or not covered.any()):
        raise InputError(f"{archive.path} has several sheets ({listed(every)}): say which holds the labels")
    if not covered.any() or (len(every) == 1 and splits.part_named(folder) == Part.UNSAID):
        covered, folder = np.ones(len(names), dtype=bool), ""
    if part != Part.UNSAID and (len(every) > 1 or part == Part.TRAIN) and (covered & (by_folders == part)).any():
        covered &= by_folders == part
    rows = np.flatnonzero(covered)
    own = _names_under(archive, [names[i] for i in rows.tolist()], folder)
    sheet = labels.by_name(own, parse_table(archive.open(name), name), problems)
    return sheet._replace(
        images=rows[sheet.images], parts=sheet.parts.clip(min=part if len(every) > 1 else Part.UNSAID)
    )


def _names_under(archive: Archive, names: Sequence[str], folder: str) -> Names:
    root, beside = (archive.path / folder).resolve(), list[str]()
    with suppress(OSError):
        beside = [path.name for path in root.parent.iterdir() if path.is_dir()]
    return Names([name.removeprefix(folder) for name in names], root.name if folder or root.is_dir() else "", beside)


def _partition(archive: Archive, names: Sequence[str], given: Path | pd.DataFrame | None) -> Parts:
    """CelebA's partition file: among the images, beside them or their sheet, or in Eval/ beside Anno/ and Img/."""
    parts = np.full(len(names), Part.UNSAID, dtype=np.int8)
    near = [*([given.resolve().parent] if isinstance(given, Path) else []), archive.path.resolve().parent]
    folders = (*near, *(x / "Eval" for folder in near for x in (folder, folder.parent)))
    outside = [path for folder in folders for path in sorted(folder.glob(f"{celeba.PARTITION_FILE}.*"))]
    inside = archive.named(f"{celeba.PARTITION_FILE}.txt", f"{celeba.PARTITION_FILE}.csv")
    if outside or inside:
        with archive.open(inside[0]) if inside else outside[0].open("rb") as file:
            lines = [line.replace(",", " ").split() for line in file.read().decode(errors="replace").splitlines()]
        index = Names(names)
        for name, part in (line for line in lines if len(line) == 2 and line[1] in ("0", "1", "2")):
            if (row := index.find(name)) >= 0:
                parts[row] = int(part)
    return parts
