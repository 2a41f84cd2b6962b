"""Scores a model on held-out pictures."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cvae_fast.causal.interventions import labels_table
from cvae_fast.causal.variables import Numbers, Variable
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import as_floats
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring import disentanglement
from cvae_fast.scoring.doubts import doubts
from cvae_fast.scoring.edits import CYCLES, SOMEWHAT_OBEYED, Edits
from cvae_fast.scoring.held_out import HeldOut, spread
from cvae_fast.scoring.judge import Judge, real_examples
from cvae_fast.scoring.metrics import as_numbers, f1, frechet_distance, mic_tic, psnr
from cvae_fast.scoring.realism import Realism

Reader = Callable[[Tensor], Any]  # from pictures `[B,C,H,W]` in 0..1, on the CPU, to a row of numbers for each

_MOST_RANKED = 5000  # MIC's cost grows faster than its rows
_MOST_EDITED, _EDITED_PIXELS, _MOST_CYCLED = 256, 1 << 24, 16
_READ_TOGETHER = 128


@torch.no_grad()
def evaluate(
    model: ConceptModel, data: Data, judge: Reader | None = None, features: Reader | None = None
) -> dict[str, Any]:
    """The scores on the pictures of `data` that the model has not seen, as docs/scores.md defines them, and the
    `doubts` that they raise. A score that cannot be had is None.

    `judge` gives the values `[B,n]` that pictures show, in the labels' units, and `features` any `[B,k]` for the
    Fréchet distances. By default both come from a small network that is fitted to the training part of `data`.
    """
    for name, reader in (("judge", judge), ("features", features)):
        if not (reader is None or callable(reader)):
            raise InputError(f"{name} must be a function of the images, got a {type(reader).__name__}")
    held_out, scene = HeldOut(model, data), data.scene if data.image_shape == model.image_shape else None
    sources = {"judge": "yours" if judge else "default", "features": "yours" if features else "default"}
    real, real_labels = real_examples(model.variables, held_out, scene)
    if judge is None or features is None:
        fitted = Judge.fitted(model.variables, model.graph, real, real_labels)
        judge, features = judge or fitted, features or fitted.features
    count = min(_MOST_EDITED, max(16, _EDITED_PIXELS // (len(model.concepts) * math.prod(model.image_shape))))
    edits = Edits(model, held_out, scene, partial(_judged, judge, model), Realism(real), count)
    featured = partial(_features, features)

    encoded = torch.cat([*map(model.encode, held_out.chunks(held_out.rows))]).double().numpy()
    labels, concepts, edited = held_out.labels[held_out.rows].double().numpy(), {}, []
    for i, variable in enumerate(model.variables):
        own, results = edits.scores(i)
        concepts[variable.name] = _reading_scores(variable, encoded[:, i], labels[:, i], data.scene is not None) | own
        if (own["obeyed"] or 0) >= SOMEWHAT_OBEYED:
            edited.append(featured(results[:: len(model.concepts)]))

    images = as_floats(held_out.sample(count).images)
    others = held_out.training[~torch.isin(held_out.training, held_out.choose(count))]
    sets = {
        "samples": [featured(model.sample(len(images), seed=0).images)],
        "counterfactuals": edited,
        "real": [featured(as_floats(x)) for x in held_out.chunks(spread(others, len(images)))],
    }
    scores = {
        **{key: _mean([own[key] for own in concepts.values()]) for key in ("obeyed", "mic", "mic_ceiling", "tic")},
        **_disentanglement(encoded, labels),
        "psnr": psnr(model.reconstruct(images), images),
        "composition": _composition(model, images[:_MOST_CYCLED]),
        "frechet": _frechet(featured(images), sets),
        "test_images": len(encoded),
        **sources,
        "concepts": concepts,
    }
    return scores | {"doubts": doubts(model, scores)}


def _mean(scores: list[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known else None


def _judged(judge: Reader, model: ConceptModel, images: Tensor) -> Numbers:
    """A picture that the judge cannot read, and marks with NaN, is taken to show the mean."""
    parts = []
    for chunk in images.split(_READ_TOGETHER):
        found = judge(chunk.clone())
        part = as_numbers(
            labels_table(found, model.variables, len(chunk)) if isinstance(found, pd.DataFrame) else found
        )
        if part.shape != (len(chunk), len(model.concepts)):
            raise InputError(
                f"the judge must give [{len(chunk)}, {len(model.concepts)}] values, got {list(part.shape)}"
            )
        parts.append(np.where(np.isfinite(part), part, model.units.centre.cpu().numpy()))
    return np.stack([x.nearest(own) for x, own in zip(model.variables, np.concatenate(parts).T, strict=True)], 1)


def _features(features: Reader, images: Tensor) -> Numbers:
    found = np.concatenate([np.atleast_1d(as_numbers(features(x.clone()))) for x in images.split(_READ_TOGETHER)])
    if len(found) != len(images) or not np.isfinite(found).all():
        raise InputError(f"features must give finite numbers for each of {len(images)} images, got {list(found.shape)}")
    return found.reshape(len(images), -1)


def _reading_scores(variable: Variable, values: Numbers, labels: Numbers, truncate: bool) -> dict[str, float | None]:
    values, labels = values[~np.isnan(labels)], labels[~np.isnan(labels)]
    scores: dict[str, float | None] = dict.fromkeys(("mic", "mic_ceiling", "tic", "error", "accuracy", "f1"))
    if len(labels) < 2:
        return scores
    # The published figures for the built-in scenes are against the integers in the authors' file names.
    ranked = spread(np.trunc(labels) if truncate else labels, _MOST_RANKED)
    (mic, tic), (ceiling, _) = mic_tic(spread(values, _MOST_RANKED), ranked), mic_tic(ranked, ranked)
    scores |= {"mic": 100 * mic, "mic_ceiling": 100 * ceiling, "tic": 100 * tic}
    if variable.levels:
        read, true = variable.nearest(values), variable.nearest(labels)
        scores |= {"accuracy": float((read == true).mean()), "f1": f1(read, true)}
    return scores | {"error": float(variable.errors(values, labels).mean())}


def _disentanglement(values: Numbers, labels: Numbers) -> dict[str, Any]:
    whole = np.isfinite(values + labels).all(1)
    if whole.sum() < disentanglement.FEWEST_ROWS:
        return {"mcc": None, "dci": None}
    pair = values[whole], labels[whole]
    return {"mcc": disentanglement.mcc(*pair), "dci": disentanglement.dci(*pair)._asdict()}


def _composition(model: ConceptModel, given: Tensor) -> dict[str, float]:
    """Through `reconstruct`, because an edit that sets nothing hands the pixels back."""
    images, distances = given, []
    for _ in range(max(CYCLES)):
        images = model.reconstruct(images)
        distances.append((images - given).abs().mean().item())
    return {str(cycles): distances[cycles - 1] for cycles in CYCLES}


def _frechet(held_out: Numbers, sets: dict[str, list[Numbers]]) -> dict[str, float | None]:
    return {
        name: frechet_distance(np.concatenate(parts), held_out)
        if min(sum(map(len, parts)), len(held_out)) > 1
        else None
        for name, parts in sets.items()
    }
