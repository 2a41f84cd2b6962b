"""`cvae-fast intervene`: a before-and-after picture, and the values as a table."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from PIL import ExifTags, Image

from cvae_fast.errors import InputError
from cvae_fast.files import check_replaceable, replacing
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import SIGNATURE, Cell, as_image, before_and_after, grid, save_vectors

FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg", ".gif")
_MOST_IMAGES, _MOST_PICTURES = 100, 2000
_LONGEST_SIDES = {".webp": 16383, ".jpg": 65500, ".jpeg": 65500}


def intervene(model: ConceptModel, files: Sequence[Path], settings: Sequence[dict[str, float]], out: Path) -> None:
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"{out}: --out must end in one of {', '.join(FORMATS)}, or be a folder")
    if len(files) > _MOST_IMAGES or len(files) * len(settings) > _MOST_PICTURES:
        raise InputError(
            f"one grid holds {_MOST_IMAGES} images and {_MOST_PICTURES} pictures; for more, give --out a folder"
        )
    images = model.preparation.batch_of(files)
    if out.exists() and any(out.samefile(file) for file in files):
        raise InputError(f"--out would overwrite the image {out}")
    check_replaceable(out, SIGNATURE)

    rows, values = before_and_after(model, images, [file.name for file in files], settings)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary:
        _save(rows, temporary)
    stages = ["before", *(["after"] if len(settings) == 1 else (f"after {i + 1}" for i in range(len(settings))))]
    index = pd.MultiIndex.from_product([[file.name for file in files], stages])
    cells = [
        [x.text_of(value) for x, value in zip(model.variables, row, strict=True)]
        for row in values.flatten(0, 1).tolist()
    ]
    print(pd.DataFrame(cells, index, model.concepts).to_string())


def _save(rows: list[list[Cell]], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".gif":
        first, *others = (as_image(grid([[row[0], row[i]] for row in rows])) for i in range(1, len(rows[0])))
        first.save(path, save_all=True, append_images=others, duration=200, loop=0, comment=SIGNATURE)
    elif suffix in (".pdf", ".svg"):
        save_vectors(grid(rows), path)
    else:
        picture, exif = as_image(grid(rows)), Image.Exif()
        if max(picture.size) > _LONGEST_SIDES.get(suffix, max(picture.size)):
            raise InputError(f"a grid of {picture.width} × {picture.height} pixels is too large for {suffix}; use .png")
        exif[ExifTags.Base.Software] = SIGNATURE
        picture.save(path, exif=exif)
