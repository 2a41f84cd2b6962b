"""`python -m bench.yale FOLDER`: another person or another light, against the real photograph of that.

The folder is the cropped Extended Yale B (Georghiades et al., 2001; Lee et al., 2005). People are given as numbers.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer

import cvae_fast as cf
from bench.models import Picture, Runs, save_rows, trained
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel

_NAME = re.compile(r"yaleB(\d+)_P00A(.\d+)E(.\d+)\.pgm")


def load(folder: Path) -> Data:
    found = [(path, match) for path in sorted(folder.rglob("*.pgm")) if (match := _NAME.fullmatch(path.name))]
    labels = [[*map(int, match.groups())] for _, match in found]
    return cf.load_data([path for path, _ in found], pd.DataFrame(labels, columns=["person", "azimuth", "elevation"]))


def error_ratios(model: ConceptModel, data: Data, picture: Path | None = None) -> dict[str, float]:
    ratios, rng = {}, np.random.default_rng(0)
    photographs = {
        tuple(row): x for split in data.splits for row, x in zip(split.labels.tolist(), split.images, strict=True)
    }
    rows: dict[str, torch.Tensor] = {}
    for title, columns in (("the person", [0]), ("the light", [1, 2])):
        wanted = data.test.labels.clone()
        wanted[:, columns] = data.train.labels[rng.integers(len(data.train), size=len(wanted)).tolist()][:, columns]
        exists = torch.tensor([tuple(row) in photographs for row in wanted.tolist()])
        given, wanted = as_floats(data.test.images[exists]), wanted[exists]
        truth = as_floats(torch.stack([photographs[tuple(row)] for row in wanted.tolist()]))
        result = model.counterfactual(given, {data.concepts[i]: wanted[:, i] for i in columns}).images
        ratios[title] = cf.metrics.error_ratio(result, truth, given)
        rows |= {f"before {title}": given[::40], f"set {title}": result[::40], f"{title}, real": truth[::40]}
    save_rows(rows, picture)
    return ratios


def main(folder: Path, seed: int = 0, runs: Runs = Path("runs"), picture: Picture = None) -> None:
    data = load(folder)
    model = trained(data, seed, runs / f"yale-{seed}")
    print(*(f"{x.name} is {x.kind}" for x in data.variables), sep="; ")
    print(cf.graph.describe(model.graph))
    for title, ratio in error_ratios(model, data, picture).items():
        print(f"set {title}: error ratio {ratio:.3f}")


if __name__ == "__main__":
    typer.run(main)
