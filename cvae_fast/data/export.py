"""Writes a scene as files in the authors' layout, with a sheet of the exact values."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from cvae_fast.data.pixels import to_pil
from cvae_fast.data.scenes import SCENES
from cvae_fast.errors import InputError


def write_scene(name: str, out: Path) -> int:
    """Returns the number of pictures. They appear in `out` only once all are drawn."""
    if name not in SCENES:
        raise InputError(f"unknown scene {name!r}; the scenes are {' and '.join(SCENES)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not empty; choose another place")
    scene, uses, files = SCENES[name], Counter[str](), []
    values = scene.values()
    for row, held_out in zip(values.astype(int).tolist(), scene.held_out(len(values)), strict=True):
        stem = f"{'test' if held_out else 'train'}/a_{'_'.join(map(str, row))}"
        uses[stem] += 1  # different pictures may have the same integers
        files.append(f"{stem}.png" if uses[stem] == 1 else f"{stem}-{uses[stem]}.png")
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out, prefix=".") as temporary:
        folder = Path(temporary)
        for split in ("train", "test"):
            (folder / split).mkdir()
        for file, image in zip(files, scene.render(values), strict=True):
            to_pil(image).save(folder / file, compress_level=3)
        pd.DataFrame(values, pd.Index(files, name="file"), list(scene.concepts)).to_csv(folder / "labels.csv")
        for part in folder.iterdir():
            part.rename(out / part.name)
    return len(files)
