"""`python -m bench.photographs PHOTO...`: a default run on random cuts of your photographs.

Each cut is blurred, dimmed and faded by labelled amounts, so its true counterfactual can be made. The last quarter
of each photograph's width is held out.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor
from typer import Option

import cvae_fast as cf
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.images import as_batch, as_floats
from cvae_fast.report.grids import Cell, as_image, grid

RANGES = {"blur": (0.0, 1.5), "brightness": (0.3, 1.0), "saturation": (0.0, 1.0)}


def cuts(photographs: list[Image.Image], count: int, size: int, held_out: bool) -> list[Image.Image]:
    rng, pictures = np.random.default_rng(held_out), []
    for i in range(count):
        photograph = photographs[i % len(photographs)]
        first, last = (photograph.width * share for share in ((0.75, 1) if held_out else (0, 0.75)))
        side = rng.uniform(0.6, 1) * min(photograph.width / 4, photograph.height)
        left, top = rng.uniform(first, last - side), rng.uniform(0, photograph.height - side)
        pictures.append(photograph.resize((size, size), box=(left, top, left + side, top + side)))
    return pictures


def developed(pictures: list[Image.Image], values: NDArray[np.float64]) -> Tensor:
    def develop(picture: Image.Image, blur: float, brightness: float, saturation: float) -> Image.Image:
        dimmed = ImageEnhance.Brightness(picture.filter(ImageFilter.GaussianBlur(blur))).enhance(brightness)
        return ImageEnhance.Color(dimmed).enhance(saturation)

    results = [develop(picture, *row) for picture, row in zip(pictures, values.tolist(), strict=True)]
    return as_batch(results, (3, *pictures[0].size))


def settings(count: int, seed: int) -> NDArray[np.float64]:
    low, high = np.transpose([*RANGES.values()])
    return np.random.default_rng(seed).uniform(low, high, (count, len(RANGES)))


def photograph_data(files: list[Path], size: int) -> tuple[Data, list[Image.Image]]:
    """The data, and the held-out cuts before they were developed."""
    photographs = [Image.open(file).convert("RGB") for file in files]
    train, test = cuts(photographs, 8000, size, held_out=False), cuts(photographs, 500, size, held_out=True)
    labels = settings(len(train), 0), settings(len(test), 1)
    splits = [Split(developed(x, u), torch.tensor(u).float()) for x, u in zip((train, test), labels, strict=True)]
    return Data(list(RANGES), splits[0], splits[1]), test


def main(
    files: list[Path],
    size: int = 64,
    steps: int | None = None,
    picture: Annotated[Path | None, Option(help="Draw some examples.")] = None,
) -> None:
    data, originals = photograph_data(files, size)
    model, images = cf.fit(data, steps=steps), as_floats(data.test.images)
    redrawn = model.reconstruct(images)
    nearest = torch.cdist(redrawn.flatten(1), images.flatten(1)).argmin(1)
    recognised = (nearest == torch.arange(len(images))).float().mean()
    print(f"networks: {model.architecture.networks}; PSNR {cf.metrics.psnr(redrawn, images):.1f} dB")
    print(f"{recognised:.1%} of {len(images)} reconstructions are nearest to their own picture")
    rows = {"given": images, "redrawn": redrawn}
    for i, name in enumerate(model.concepts):
        values = data.test.labels.double().numpy()
        error = (model.encode(images)[:, i] - data.test.labels[:, i]).abs().mean() / model.units.scale[i]
        values[:, i] = settings(len(values), 2)[:, i]
        rows[f"set {name}"] = result = model.counterfactual(images, {name: values[:, i]}).images
        ratio = cf.metrics.error_ratio(result, as_floats(developed(originals, values)), images)
        print(f"{name}: read {error:.2f} deviations off; error ratio {ratio:.2f}")
    if picture:
        as_image(grid([[Cell(x, title) for x in row[:8]] for title, row in rows.items()])).save(picture)


if __name__ == "__main__":
    typer.run(main)
