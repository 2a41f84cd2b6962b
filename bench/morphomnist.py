"""`python -m bench.morphomnist FOLDER`: a default run's counterfactual digits, measured from their pixels.

The folder holds Morpho-MNIST's IDX file of pictures, its sheet, and the IDX file of the digits' classes.
"""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor, nn
from typer import Option

import cvae_fast as cf
from cvae_fast.data.dataset import Data, held_out_fifth
from cvae_fast.data.images import as_floats
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, as_image, grid

Measure = Callable[[Tensor], Tensor]


def intensity(images: Tensor) -> Tensor:
    """As the labels define it: the median grey level of the pixels that reach half the brightest."""
    pixels = images.flatten(1)
    return 255 * pixels.where(pixels >= pixels.amax(1, keepdim=True) / 2, torch.nan).nanmedian(1).values


def _ink(images: Tensor) -> Tensor:
    return images / images.amax((2, 3), keepdim=True).clamp(min=1e-3)


def thickness_gauge(images: Tensor, labels: Tensor) -> Measure:
    """The ink's area over its outline's length, in the labels' units by a straight line fitted to real digits."""

    def terms(x: Tensor) -> Tensor:
        ink = _ink(x)
        ratio = ink.sum((1, 2, 3)) / torch.hypot(*torch.gradient(ink, dim=(2, 3))).sum((1, 2, 3))
        return torch.stack([ratio, torch.ones_like(ratio)], 1)

    line = torch.linalg.lstsq(terms(images), labels[:, None]).solution[:, 0]
    return lambda x: terms(x) @ line


def digit_classifier(images: Tensor, digits: Tensor, steps: int = 4000) -> Measure:
    """Shares nothing with the model, and sees only real digits."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        rows, shift = torch.randint(len(images), (64,)), (step % 3 - 1, step // 3 % 3 - 1)
        optimiser.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(_ink(images[rows]).roll(shift, (2, 3))), digits[rows]).backward()
        optimiser.step()
    return lambda x: network(_ink(x)).argmax(1)


def _expected_intensity(thickness: Tensor, before: Tensor) -> Tensor:
    """The data's own mechanism, 64 + 191·σ(2·thickness + noise), with the noise of the labels `before`."""
    share = ((before[:, 1] - 64) / 191).logit(1e-4)
    return 64 + 191 * (share + 2 * (thickness - before[:, 0])).sigmoid()


def measure(model: ConceptModel, data: Data, classify: Measure) -> dict[str, Tensor]:
    """Prints a table, and returns the pictures. New values are other digits' labels."""
    images, labels = as_floats(data.test.images), data.test.labels
    thickness = thickness_gauge(as_floats(data.train.images), data.train.labels[:, 0])
    new_thickness, new_intensity = data.train.labels[: len(images)].T
    thicker = model.counterfactual(images, {"thickness": new_thickness})
    brighter = model.counterfactual(images, {"intensity": new_intensity})
    cases = {
        "given": (images, labels[:, 0], labels[:, 1]),
        "set thickness": (thicker.images, new_thickness, thicker.values[:, 1]),
        "set intensity": (brighter.images, labels[:, 0], new_intensity),
    }
    print("| | thickness off by | intensity off by | same digit |\n|---|--:|--:|--:|")
    for name, (pictures, thick, bright) in cases.items():
        errors = (thickness(pictures) - thick).abs().mean(), (intensity(pictures) - bright).abs().mean()
        kept = (classify(pictures) == classify(images)).float().mean()
        print(f"| {name} | {errors[0]:.2f} | {errors[1]:.1f} | {kept:.1%} |")
    truth = _expected_intensity(new_thickness, labels)
    print(
        f"With thickness set, intensity should move by {(truth - labels[:, 1]).abs().mean():.1f}, "
        f"and is {(intensity(thicker.images) - truth).abs().mean():.1f} from the data's own mechanism."
    )
    return {name: case[0] for name, case in cases.items()}


def main(
    folder: Path,
    seed: int = 0,
    runs: Annotated[Path, Option(help="Runs are kept here, and reused.")] = Path("runs"),
    picture: Annotated[Path | None, Option(help="Draw some examples.")] = None,
) -> None:
    data, run = cf.load_data(folder, concepts=["thickness", "intensity"]), runs / f"morphomnist-{seed}"
    model = cf.load(run) if run.exists() else cf.fit(data, seed, run)
    classes = np.frombuffer(gzip.decompress(next(folder.glob("*-labels-idx1-ubyte.gz")).read_bytes())[8:], np.uint8)
    digits, held_out = torch.tensor(classes).long(), torch.tensor(held_out_fifth(np.zeros((len(classes), 1))))
    classify = digit_classifier(as_floats(data.train.images), digits[~held_out])
    print(cf.graph.describe(model.graph))
    print(f"PSNR {cf.metrics.psnr(model.reconstruct(data.test.images), as_floats(data.test.images)):.1f} dB")
    print(
        f"the classifier's accuracy: {(classify(as_floats(data.test.images)) == digits[held_out]).float().mean():.1%}"
    )
    rows = measure(model, data, classify)
    if picture:
        as_image(grid([[Cell(x, title) for x in row[:8]] for title, row in rows.items()])).save(picture, optimize=True)


if __name__ == "__main__":
    typer.run(main)
