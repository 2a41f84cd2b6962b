"""`python -m bench.photographs PHOTO...`: a default run on random cuts of your photographs.

Each cut is blurred, dimmed and faded by labelled amounts, so its true counterfactual can be made. The last quarter
of each photograph's width is held out.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

import cvae_fast as cf
from bench.models import Picture, Runs, save_rows, trained
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.preparation import Preparation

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
    return Preparation((3, *pictures[0].size)).batch_of(results)


def settings(count: int, seed: int) -> NDArray[np.float64]:
    low, high = np.transpose([*RANGES.values()])
    return np.random.default_rng(seed).uniform(low, high, (count, len(RANGES)))


def photograph_data(files: list[Path], size: int) -> tuple[Data, list[Image.Image]]:
    """The data, and the held-out cuts before they were developed."""
    photographs = [Image.open(file).convert("RGB") for file in files]
    train, test = cuts(photographs, 8000, size, held_out=False), cuts(photographs, 500, size, held_out=True)
    labels = np.concatenate([settings(len(train), 0), settings(len(test), 1)])
    table = pd.DataFrame(labels, columns=list(RANGES)).assign(split=["train"] * len(train) + ["test"] * len(test))
    return cf.load_data(developed(train + test, labels), table), test


def main(
    files: list[Path],
    size: int = 64,
    steps: int | None = None,
    runs: Runs = Path("runs"),
    picture: Picture = None,
) -> None:
    data, originals = photograph_data(files, size)
    model, images = trained(data, 0, runs / "photographs", steps=steps), as_floats(data.test.images)
    reconstructed = model.reconstruct(images)
    nearest = torch.cdist(reconstructed.flatten(1), images.flatten(1)).argmin(1)
    recognised = (nearest == torch.arange(len(images))).float().mean()
    print(f"PSNR {cf.metrics.psnr(reconstructed, images):.1f} dB")
    print(f"{recognised:.1%} of {len(images)} reconstructions are nearest to their own picture")
    rows = {"given": images, "reconstructed": reconstructed}
    for i, name in enumerate(model.concepts):
        values = data.test.labels.double().numpy()
        error = (model.encode(images)[:, i] - data.test.labels[:, i]).abs().mean() / model.units.scale[i]
        values[:, i] = settings(len(values), 2)[:, i]
        rows[f"set {name}"] = result = model.counterfactual(images, {name: values[:, i]}).images
        ratio = cf.metrics.error_ratio(result, as_floats(developed(originals, values)), images)
        print(f"{name}: read {error:.2f} deviations off; error ratio {ratio:.2f}")
    save_rows(rows, picture)


if __name__ == "__main__":
    typer.run(main)
