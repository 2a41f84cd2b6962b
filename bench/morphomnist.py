"""`python -m bench.morphomnist FOLDER`: a default run's counterfactual digits, measured from their pixels.

The folder holds Morpho-MNIST's IDX file of pictures, its sheet, and the IDX file of the digits' classes.
"""

import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
from torch import Tensor

import cvae_fast as cf
from bench.models import Picture, Runs, save_rows, trained
from bench.models.judges import digit_judge, ink
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel

Measure = Callable[[Tensor], Tensor]


def intensity(images: Tensor) -> Tensor:
    """As the labels define it: the median grey level of the pixels that reach half the brightest."""
    pixels = images.flatten(1)
    return 255 * pixels.where(pixels >= pixels.amax(1, keepdim=True) / 2, torch.nan).nanmedian(1).values


def thickness_gauge(images: Tensor, labels: Tensor) -> Measure:
    """The ink's area over its outline's length, in the labels' units by a straight line fitted to real digits."""

    def terms(x: Tensor) -> Tensor:
        strokes = ink(x)
        ratio = strokes.sum((1, 2, 3)) / torch.hypot(*torch.gradient(strokes, dim=(2, 3))).sum((1, 2, 3))
        return torch.stack([ratio, torch.ones_like(ratio)], 1)

    line = torch.linalg.lstsq(terms(images), labels[:, None]).solution[:, 0]
    return lambda x: terms(x) @ line


def _expected_intensity(thickness: Tensor, before: Tensor) -> Tensor:
    """The data's own mechanism, 64 + 191·σ(2·thickness + noise), with the noise of the labels `before`."""
    share = ((before[:, 1] - 64) / 191).logit(1e-4)
    return 64 + 191 * (share + 2 * (thickness - before[:, 0])).sigmoid()


def measure(model: ConceptModel, data: Data, classify: Measure) -> dict[str, Tensor]:
    """Prints a table, and returns the pictures. New values are other digits' labels."""
    images, labels = as_floats(data.test.images), data.test.labels
    thickness = thickness_gauge(as_floats(data.train.images), data.train.labels[:, 0])
    new_thickness, new_intensity, _ = data.train.labels[: len(images)].T
    digits, others = classify(images), (labels[:, 2] + 1 + torch.arange(len(images)) % 9) % 10
    thicker = model.counterfactual(images, {"thickness": new_thickness})
    brighter = model.counterfactual(images, {"intensity": new_intensity})
    renumbered = model.counterfactual(images, {"digit": others})
    cases = {
        "real digits": (images, labels[:, 0], labels[:, 1], labels[:, 2]),
        "set thickness": (thicker.images, new_thickness, thicker.values[:, 1], digits),
        "set intensity": (brighter.images, labels[:, 0], new_intensity, digits),
        "set another digit": (renumbered.images, renumbered.values[:, 0], renumbered.values[:, 1], others),
    }
    print("| | thickness off by | intensity off by | right digit |\n|---|--:|--:|--:|")
    for name, (pictures, thick, bright, digit) in cases.items():
        errors = (thickness(pictures) - thick).abs().mean(), (intensity(pictures) - bright).abs().mean()
        print(f"| {name} | {errors[0]:.2f} | {errors[1]:.1f} | {(classify(pictures) == digit).float().mean():.1%} |")
    truth = _expected_intensity(new_thickness, labels)
    print(
        f"With thickness set, intensity should move by {(truth - labels[:, 1]).abs().mean():.1f}, "
        f"and is {(intensity(thicker.images) - truth).abs().mean():.1f} from the data's own mechanism."
    )
    return {name: case[0] for name, case in cases.items()}


def main(folder: Path, seed: int = 0, runs: Runs = Path("runs"), picture: Picture = None) -> None:
    classes = np.frombuffer(gzip.decompress(next(folder.glob("*-labels-idx1-ubyte.gz")).read_bytes())[8:], np.uint8)
    data = cf.load_data(folder, pd.read_csv(next(folder.glob("*-morpho.csv"))).assign(digit=classes))
    model = trained(data, seed, runs / f"morphomnist-{seed}")
    print(cf.graph.describe(model.graph))
    print(f"PSNR {cf.metrics.psnr(model.reconstruct(data.test.images), as_floats(data.test.images)):.1f} dB")
    save_rows(measure(model, data, digit_judge(data.train.images, data.train.labels[:, 2].long())), picture)


if __name__ == "__main__":
    typer.run(main)
