"""Scores a model on held-out pictures."""

from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cvae_fast.data.dataset import Data
from cvae_fast.data.images import as_floats
from cvae_fast.data.scenes import Scene
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.metrics import error_ratio, mic_tic, psnr

_MOST_RANKED = 5000  # MIC's cost grows faster than its rows
_MOST_REDRAWN = 512
_COLUMNS = {
    "mic": "MIC",
    "tic": "TIC",
    "error": "error",
    "effectiveness": "effectiveness",
    "minimality": "minimality",
    "composition": "composition",
    "error_ratio": "error ratio",
}


def evaluate(model: ConceptModel, data: Data) -> dict[str, Any]:
    """The scores on `data.test`, as docs/scores.md defines them. One that cannot be had is None."""
    if data.concepts != model.concepts:
        raise InputError(f"the model has the concepts {model.concepts}, but the data has {data.concepts}")
    encoded = torch.cat([model.encode(chunk) for chunk in data.test.chunks()])
    images, labels = data.test.sample(_MOST_REDRAWN)
    images, values, rng = as_floats(images), model.encode(images), np.random.default_rng(0)
    concepts = {
        name: _reading_scores(encoded[:, i], data.test.labels[:, i], truncate=data.scene is not None)
        | _intervention_scores(model, data, name, images, values, labels, rng)
        for i, name in enumerate(model.concepts)
    }
    means = {key: _mean([scores[key] for scores in concepts.values()]) for key in ("mic", "tic")}
    return means | {"psnr": psnr(model.reconstruct(images), images), "test_images": len(encoded), "concepts": concepts}


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known else None


def _reading_scores(values: Tensor, labels: Tensor, truncate: bool) -> dict[str, float | None]:
    known = ~labels.isnan()
    values, labels = values[known], labels[known]
    if len(labels) < 2:
        return {"mic": None, "tic": None, "error": None}
    every = -(-len(labels) // _MOST_RANKED)
    # The published figures for the built-in scenes are against the integers in the authors' file names.
    mic, tic = mic_tic(values[::every], (labels.trunc() if truncate else labels)[::every])
    return {"mic": 100 * mic, "tic": 100 * tic, "error": (values - labels).abs().mean().item()}


def _intervention_scores(
    model: ConceptModel, data: Data, name: str, images: Tensor, values: Tensor, labels: Tensor, rng: np.random.Generator
) -> dict[str, float | None]:
    i, units = model.concepts.index(name), model.units
    low, high = units.low[i].item(), units.high[i].item()
    targets = rng.choice([low, high], len(images)) if units.binary[i] else rng.uniform(low, high, len(images))
    result = model.counterfactual(images, {name: targets})
    misses = ((model.encode(result.images) - result.values).abs() / units.scale.cpu()).mean(0)
    downstream = torch.tensor([other == name or nx.has_path(model.graph, name, other) for other in model.concepts])
    unchanged = model.counterfactual(images, {name: values[:, i]}).images
    scores = {
        "effectiveness": misses[downstream].mean().item(),
        "minimality": None if downstream.all() else misses[~downstream].mean().item(),
        "composition": (unchanged - images).abs().mean().item(),
    }
    if data.scene:
        scores["error_ratio"] = against_simulator(result.images, data.scene, images, labels, {name: targets})
    return scores


def against_simulator(result: Tensor, scene: Scene, images: Tensor, values: Tensor, do: dict[str, Any]) -> float:
    """The error ratio of `result`, the counterfactual under `do` of `images`, which `scene` drew from `values`."""
    truth = as_floats(scene.render(scene.counterfactual(values, do)))
    return error_ratio(result, truth, images)


def table_of(scores: dict[str, Any]) -> pd.DataFrame:
    """A row of text for each concept."""
    table = pd.DataFrame.from_dict(scores["concepts"], orient="index").astype(float)
    text = table.apply(lambda column: column.map(("{:.1f}" if column.name in ("mic", "tic") else "{:.3f}").format))
    return text.mask(table.isna(), "-").rename(columns=_COLUMNS)


def headline(scores: dict[str, Any]) -> str:
    ranks = "" if scores["mic"] is None else f"MIC {scores['mic']:.1f}  TIC {scores['tic']:.1f}  "
    return f"{ranks}PSNR {scores['psnr']:.1f} dB  on {scores['test_images']} held-out images"


def describe(scores: dict[str, Any]) -> str:
    return f"{table_of(scores).to_string()}\n\n{headline(scores)}"
