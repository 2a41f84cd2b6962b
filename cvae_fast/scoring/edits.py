"""Sets each concept in held-out pictures, and scores the results."""

from collections.abc import Callable
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from cvae_fast.causal.variables import Binary, Categorical, Numbers
from cvae_fast.data.pixels import as_floats
from cvae_fast.data.scenes import Scene
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.held_out import HeldOut, spread
from cvae_fast.scoring.metrics import error_ratio
from cvae_fast.scoring.pairs import Pairs
from cvae_fast.scoring.realism import Realism

CYCLES = (1, 10)
SOMEWHAT_OBEYED = 0.1  # below this, an edit would earn the other scores by doing nothing
_LEAST_CHANGE = 0.25  # in deviations; a continuous concept that is asked to move less is not asked to change
_MOST_EXCUSED = 0.5  # of the miss of no edit, however poorly the judge reads real pictures
_FEWEST_FOR_A_LEVEL, _CYCLED, _LOOKED_AT = 16, 6, 128


class Edits:
    """`judge` maps pictures to values `[B,n]`, with discrete concepts on their levels. Each concept is set in at
    most `count` pictures."""

    def __init__(
        self,
        model: ConceptModel,
        held_out: HeldOut,
        scene: Scene | None,
        judge: Callable[[Tensor], Numbers],
        realism: Realism,
        count: int,
    ) -> None:
        self._model, self._held_out, self._scene, self._judge, self._realism = model, held_out, scene, judge, realism
        self._count, self._rng, self._deviations = count, np.random.default_rng(0), deviations(model)
        graph = nx.transitive_closure(nx.DiGraph(scene.edges) if scene else model.graph, reflexive=True)
        self._downstream = np.array([[a == b or graph.has_edge(a, b) for b in model.concepts] for a in model.concepts])
        self._pairs = None if scene else Pairs(held_out, torch.from_numpy(self._downstream))

    def scores(self, i: int) -> tuple[dict[str, Any], Tensor]:
        """For concept `i`, and the results of the edits that ask for a change."""
        model, variable = self._model, self._model.variables[i]
        rows = self._held_out.choose(self._count, self._held_out.labels[:, i] if variable.levels else None)
        sample = self._held_out.take(rows)
        given, labels = as_floats(sample.images), sample.labels.double().numpy()
        judged = self._judge(given)
        before = np.where(np.isnan(labels), judged, labels)
        do = {variable.name: (targets := self._targets(i, before[:, i]))}
        result = model.counterfactual(given, do)
        ratio: float | None
        # The judge's errors on real pictures are not the model's.
        if self._scene:
            wanted = real_values = self._scene.counterfactual(before, do)
            real = as_floats(self._scene.render(wanted))
            ratio, own_errors = error_ratio(result.images, real, given), self._errors(self._judge(real), wanted)
        else:
            wanted, real, real_values = np.where(self._downstream[i], result.values.numpy(), before), given, labels
            ratio, own_errors = self._against_pairs(i, rows), self._errors(judged, labels)
        wanted[:, i] = targets

        asks = self._errors(before, wanted)[:, i] > (0 if variable.levels else _LEAST_CHANGE)
        scores: dict[str, Any] = dict.fromkeys(("obeyed", "judge_skill", "effectiveness", "minimality", "disturbs"))
        scores |= dict.fromkeys(("reversibility", "sharpness", "seams", "novelty"))
        scores |= {"edits": int(asks.sum()), "obeyed_by_level": {}, "error_ratio": ratio}
        given, results, real = (x[torch.from_numpy(asks)] for x in (given, result.images, real))
        wanted, before = wanted[asks], before[asks]
        if not asks.any():
            return scores, results

        misses, unedited = (self._errors(x, wanted) for x in (self._judge(results), judged[asks]))
        floor = _mean_of_known(own_errors)
        scores["obeyed"] = obeyed = _obeyed(misses[:, i], unedited[:, i], floor[i])
        for level in variable.numbers:
            if (at := wanted[:, i] == level).sum() >= _FEWEST_FOR_A_LEVEL:
                own = _mean_of_known(own_errors[real_values[:, i] == level])[i]
                scores["obeyed_by_level"][variable.text_of(level)] = _obeyed(misses[at, i], unedited[at, i], own)
        if not np.isnan(own_errors[:, i]).all():
            scores["judge_skill"] = max(0.0, float(1 - floor[i] / max(unedited[:, i].mean(), 1e-12)))
        floor[i] = min(floor[i], _MOST_EXCUSED * unedited[:, i].mean())
        excess = (misses.mean(0) - floor).clip(min=0)
        scores["effectiveness"] = float(excess[self._downstream[i]].mean())
        if obeyed >= SOMEWHAT_OBEYED:
            scores["reversibility"] = self._reversibility(i, given, wanted[:, i], before[:, i])
            if len(others := np.flatnonzero(~self._downstream[i])):
                worst = others[excess[others].argmax()]
                scores |= {"minimality": float(excess[worst] / obeyed), "disturbs": model.concepts[worst]}
        even = _evenly(before[:, i] if variable.levels else np.zeros(len(before)))
        return scores | self._realism.scores(results[even], given[even], real[even]), results

    def _targets(self, i: int, before: Numbers) -> Numbers:
        """Another level, or another picture's value. A simulator knows the truth over the whole range."""
        variable, units = self._model.variables[i], self._model.units
        if (count := len(variable.numbers)) > 1:
            places = np.abs(before[:, None] - variable.numbers).argmin(1)
            return variable.numbers[(places + self._rng.integers(1, count, len(before))) % count]
        values = self._held_out.labels[:, i].double().numpy()
        values = values[~np.isnan(values)]
        if self._scene or variable.levels or len(np.unique(values)) < 2:
            return variable.random(units.low[i].item(), units.high[i].item(), len(before), self._rng)
        return self._rng.choice(values, len(before))

    def _errors(self, values: Numbers, truth: Numbers) -> Numbers:
        """`[B,n]`, in deviations; NaN where the truth is unknown."""
        errors = [x.errors(a, b) for x, a, b in zip(self._model.variables, values.T, truth.T, strict=True)]
        return np.where(np.isnan(truth), np.nan, np.stack(errors, 1) / self._deviations)

    def _against_pairs(self, i: int, rows: Tensor) -> float | None:
        """The descendants are set too, since a partner's have noise of their own."""
        if not (found := self._pairs and self._pairs.of(i, rows)):
            return None
        given, truth = map(self._held_out.take, found)
        do = {self._model.concepts[k]: truth.labels[:, k] for k in np.flatnonzero(self._downstream[i]).tolist()}
        results = self._model.counterfactual(given.images, do).images
        return error_ratio(results, as_floats(truth.images), as_floats(given.images))

    def _reversibility(self, i: int, given: Tensor, there: Numbers, back: Numbers) -> dict[str, float]:
        """The distance from the given pictures after setting the concept and setting it back, over that of one edit."""
        given = images = spread(given, _CYCLED)
        distances = []
        for values in [spread(there, _CYCLED), spread(back, _CYCLED)] * max(CYCLES):
            images = self._model.counterfactual(images, {self._model.concepts[i]: values}).images
            distances.append((images - given).abs().mean().item())
        return {str(cycles): distances[2 * cycles - 1] / max(distances[0], 1e-12) for cycles in CYCLES}


def deviations(model: ConceptModel) -> Numbers:
    """What each concept's errors are measured against. A wrong class counts as two, however rare it is."""
    gaps = [
        np.ptp(x.numbers) if isinstance(x, Binary) else 1 if isinstance(x, Categorical) else 0 for x in model.variables
    ]
    return np.where(gaps, np.divide(gaps, 2), model.units.scale.cpu().numpy())


def _evenly(levels: Numbers) -> Tensor:
    """As many rows from each level. If most edits added a thing, its edges would pass for noise."""
    groups = [np.flatnonzero(levels == level) for level in np.unique(levels)]
    count = max(1, min(len(levels), _LOOKED_AT) // len(groups))
    return torch.from_numpy(np.concatenate([x[np.arange(count) * len(x) // count] for x in groups]))


def _obeyed(misses: Numbers, unedited: Numbers, floor: float) -> float:
    """How much of the way from no edit to real pictures the results have come."""
    start = unedited.mean()
    return float(np.clip((start - misses.mean()) / max(start - min(floor, _MOST_EXCUSED * start), 1e-12), 0, 1))


def _mean_of_known(errors: Numbers) -> Numbers:
    return np.nansum(errors, 0) / (~np.isnan(errors)).sum(0).clip(min=1)
