"""Writes folders of plain pictures, with a sheet of labels that `load_data` reads back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from cvae_fast.data.pixels import as_bytes, to_pil
from cvae_fast.data.scenes import SCENES
from cvae_fast.errors import InputError
from cvae_fast.files import csv_of, filling

SHEET = "labels.csv"
# The formats that we write, with the settings that lose least. A name with another suffix gets .png after it.
_FORMATS: dict[str, dict[str, int]] = {
    ".png": {"compress_level": 3},
    ".webp": {"lossless": True},
    **{suffix: {"quality": 98, "subsampling": 0} for suffix in (".jpg", ".jpeg")},
    **{suffix: {} for suffix in (".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".npy")},
}


class Batch(NamedTuple):
    names: Sequence[str]
    images: Tensor
    labels: pd.DataFrame


def write_folder(batches: Iterable[Batch], out: Path) -> int:
    """Returns the number of pictures. They appear in `out`, which must be new or empty, only once all are written."""
    count = 0
    with filling(out) as folder, (folder / SHEET).open("w", encoding="utf-8", newline="") as sheet:
        for names, images, labels in batches:
            write_rows(
                [_write_picture(*pair, folder) for pair in zip(images, names, strict=True)], labels, sheet, not count
            )
            count += len(names)
    return count


def write_rows(files: Sequence[str], labels: pd.DataFrame, sheet: IO[str], header: bool) -> None:
    column = next(name for count in range(labels.shape[1] + 1) if (name := "file" + "_" * count) not in labels)
    sheet.write(csv_of(pd.concat([pd.DataFrame({column: files}), labels], axis=1), header))


def _write_picture(image: Tensor, name: str, folder: Path) -> str:
    """Returns the name that it got."""
    suffix = Path(name).suffix.lower()
    if len(image) not in (1, 3) and suffix != ".npy":  # no picture format holds such channels
        name, suffix = f"{name}.npy", ".npy"
    elif suffix not in _FORMATS:
        name, suffix = f"{name}.png", ".png"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("xb") as file:
        if suffix == ".npy":
            np.save(file, as_bytes(image).numpy())
        else:
            to_pil(image).save(file, None, **_FORMATS[suffix])
    return name


def write_scene(name: str, out: Path) -> int:
    """In the authors' layout, with the exact values in the sheet."""
    if name not in SCENES:
        raise InputError(f"unknown scene {name!r}; the scenes are {' and '.join(SCENES)}")
    scene, uses, files = SCENES[name], Counter[str](), []
    values = scene.values()
    for row, held_out in zip(values.astype(int).tolist(), scene.held_out(len(values)), strict=True):
        stem = f"{'test' if held_out else 'train'}/a_{'_'.join(map(str, row))}"
        uses[stem] += 1  # different pictures may have the same integers
        files.append(f"{stem}.png" if uses[stem] == 1 else f"{stem}-{uses[stem]}.png")
    parts = (slice(first, first + 256) for first in range(0, len(files), 256))
    batches = (
        Batch(files[x], scene.render(values[x]), pd.DataFrame(values[x], columns=[*scene.concepts])) for x in parts
    )
    return write_folder(batches, out)
