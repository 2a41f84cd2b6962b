"""Scores a model on held-out pictures."""

import math
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cvae_fast.causal.variables import Categorical, Variable
from cvae_fast.data.canvas import SIZE
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.scenes import Scene
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.held_out import HeldOut
from cvae_fast.scoring.metrics import error_ratio, mic_tic, psnr

_MOST_RANKED = 5000  # MIC's cost grows faster than its rows
_MOST_EDITED, _EDITED_PIXELS = 512, 1 << 24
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
    """The scores on the pictures of `data` that the model has not seen, as docs/scores.md defines them. One that
    cannot be had is None."""
    held_out, rng = HeldOut(model, data), np.random.default_rng(0)
    encoded = torch.cat([model.encode(chunk) for chunk in held_out.chunks()])
    few = held_out.sample(
        min(_MOST_EDITED, max(16, _EDITED_PIXELS // (len(model.concepts) * math.prod(model.image_shape))))
    )
    images, values = as_floats(few.images), model.encode(few.images)
    concepts = {
        variable.name: _reading_scores(variable, encoded[:, i], held_out.labels[:, i], truncate=data.scene is not None)
        | _intervention_scores(model, data.scene, i, images, values, few.labels, rng)
        for i, variable in enumerate(model.variables)
    }
    means = {key: _mean([scores[key] for scores in concepts.values()]) for key in ("mic", "tic")}
    return means | {"psnr": psnr(model.reconstruct(images), images), "test_images": len(encoded), "concepts": concepts}


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known else None


def _reading_scores(variable: Variable, values: Tensor, labels: Tensor, truncate: bool) -> dict[str, float | None]:
    known = ~labels.isnan()
    values, labels = values[known], labels[known]
    if len(labels) < 2:
        return {"mic": None, "tic": None, "error": None}
    every = -(-len(labels) // _MOST_RANKED)
    # The published figures for the built-in scenes are against the integers in the authors' file names.
    mic, tic = mic_tic(values[::every], (labels.trunc() if truncate else labels)[::every])
    return {"mic": 100 * mic, "tic": 100 * tic, "error": float(variable.errors(values.numpy(), labels.numpy()).mean())}


def _intervention_scores(
    model: ConceptModel,
    scene: Scene | None,
    i: int,
    images: Tensor,
    values: Tensor,
    labels: Tensor,
    rng: np.random.Generator,
) -> dict[str, float | None]:
    name, units = model.concepts[i], model.units
    targets = model.variables[i].random(units.low[i].item(), units.high[i].item(), len(images), rng)
    result = model.counterfactual(images, {name: targets})
    read, wanted = model.encode(result.images).numpy().T, result.values.numpy().T
    errors = [x.errors(a, b).mean() for x, a, b in zip(model.variables, read, wanted, strict=True)]
    misses = torch.tensor(errors) / deviations(model)
    downstream = torch.tensor([other == name or nx.has_path(model.graph, name, other) for other in model.concepts])
    unchanged = model.counterfactual(images, {name: values[:, i]}).images
    scores = {
        "effectiveness": misses[downstream].mean().item(),
        "minimality": None if downstream.all() else misses[~downstream].mean().item(),
        "composition": (unchanged - images).abs().mean().item(),
    }
    if scene and images.shape[1:] == (3, SIZE, SIZE):
        scores["error_ratio"] = against_simulator(result.images, scene, images, labels, {name: targets})
    return scores


def deviations(model: ConceptModel) -> Tensor:
    """What each concept's errors are measured against. A class is right or wrong."""
    return model.units.scale.cpu().where(torch.tensor([not isinstance(x, Categorical) for x in model.variables]), 0.5)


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
