"""Scenes, judges and options for the models' benchmarks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor
from typer import Option

import cvae_fast as cf
from cvae_fast.cli.process import tune_process
from cvae_fast.data.dataset import Data
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, as_image, grid

Runs = Annotated[Path, Option(help="Runs are kept here, and reused.")]
Picture = Annotated[Path | None, Option(help="Draw some examples.")]


def trained(data: Data, seed: int, run: Path, **options: Any) -> ConceptModel:
    tune_process()
    return cf.load(run) if run.exists() else cf.fit(data, seed, run, **options)


def save_rows(rows: Mapping[str, Tensor], path: Path | None, count: int = 10) -> None:
    if path:
        cells = [[Cell(x, "" if i else title) for i, x in enumerate(row[:count])] for title, row in rows.items()]
        as_image(grid(cells)).save(path)
