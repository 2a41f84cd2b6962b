"""What each plot shows. The page draws it as SVG, and `figures` with matplotlib."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from cvae_fast.causal.graph import Graph
from cvae_fast.causal.variables import Numbers, Variable
from cvae_fast.data.dataset import Split
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.text import width_of

MOST_CONCEPTS = 16  # that get a panel, a row or a slider of their own
MOST_POINTS = 1000
_MOST_TICKS, _WIDEST_TICK, _MOMENTS = 5, 7, 5
_TERMS = {
    "reconstruction": "Reconstruction error",
    "label": "Error in the labels",
    "kl": "KL divergence from the prior",
    "kl_extra": "KL divergence of the extra latents",
    "kl_eps": "KL divergence of the exogenous noise",
    "kl_z": "KL divergence of the concepts",
    "leakage": "Dependence of the extra latents on the concepts",
    "mask": "Error of each concept from its parents",
    "mask_and_label": "Error of concepts and labels from their parents",
    "acyclicity": "Penalty on cycles in the graph",
    "invariance": "Change in latents that should stay",
    "denoising": "The denoiser's error",
    **dict.fromkeys(("gate_rate", "reading"), "Rate penalty on the decoder's gates"),
    **dict.fromkeys(("consistency", "rehearsal"), "Error in reading edited pictures back"),
}


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    ticks: dict[float, str]


class Plot(NamedTuple):
    title: str
    note: str
    x: Numbers
    y: Numbers
    across: Axis
    up: Axis
    joined: bool  # a line; otherwise points, which should lie on the diagonal


def concept_plots(model: ConceptModel, split: Split) -> Iterator[Plot]:
    """Each concept as the model reads it, against its label."""
    images, labels = split.sample(MOST_POINTS)
    pairs = np.stack([labels.double().numpy().T, model.encode(images).double().numpy().T], 1)
    for variable, pair in zip(model.variables[:MOST_CONCEPTS], pairs, strict=False):
        pair = pair[:, np.isfinite(pair).all(0)]
        if variable.levels:  # spread out, or all of a level's points would lie on one
            reach = 0.2 * np.diff(variable.numbers).min(initial=1)
            pair += np.random.default_rng(0).uniform(-reach, reach, pair.shape) * [[1], [len(variable.levels) > 2]]
        axis, note = _level_axis(variable) if variable.levels else (_axis("label", pair), "")
        yield Plot(variable.name, note, pair[0], pair[1], axis, axis._replace(label="read from the picture"), False)


def loss_plots(losses: pd.DataFrame) -> Iterator[Plot]:
    """From a run's losses.csv, read with `index_col="step"`."""
    for name, column in losses.items():
        if len(column := column.dropna()):
            smooth = (
                column.rolling(max(1, len(column) // 100), min_periods=1).mean().iloc[:: max(1, len(column) // 300)]
            )
            steps, values = smooth.index.to_numpy(np.float64), smooth.to_numpy()
            up = _axis("loss", values)
            if values.min() > 0 and values.max() > 100 * values.min():
                up = _axis("loss, on a log scale", values := np.log10(values), whole=True)
                up = up._replace(ticks={tick: f"{10**tick:g}" for tick in up.ticks})
            yield Plot(_TERMS.get(str(name), str(name)), str(name), steps, values, _axis("step", steps, True), up, True)


def history_moments(graph: Graph) -> dict[str, Numbers]:
    """|A| at a few moments of graph learning, as a fraction of its largest entry. Rows are causes."""
    history = graph.graph["history"]
    last, largest = len(history) - 1, max(history.max(), 1e-6)
    moments = np.linspace(0, last, _MOMENTS).round().astype(int)
    return {f"{moment / max(1, last):.0%} of the steps": history[moment] / largest for moment in moments}


def _axis(label: str, values: Numbers, whole: bool = False) -> Axis:
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 1)
    margin = 0.04 * (high - low) or 0.1 * abs(high) or 1
    low, high = low - margin, high + margin
    found = np.asarray(MaxNLocator(_MOST_TICKS - 1, steps=[1, 2, 5], integer=whole).tick_values(low, high))
    ticks = found[(found >= low) & (found <= high)]
    offset = ticks[0] if max(len(f"{x:.10g}") for x in ticks) > _WIDEST_TICK and abs(low) > 10 * (high - low) else 0
    texts = {tick: f"{round(tick - offset, 12):z.5g}" for tick in ticks.tolist()}
    return Axis(label + f", from {offset:.12g}" * bool(offset), low, high, texts)


def _level_axis(variable: Variable) -> tuple[Axis, str]:
    """Long levels get letters, and a key."""
    margin, ticks = 0.4 * np.diff(variable.numbers).min(initial=1), variable.sweep(0, 0, _MOST_TICKS).tolist()
    texts, key = [*map(variable.text_of, ticks)], ""
    if max(map(width_of, texts)) > _WIDEST_TICK:
        key = "; ".join(f"{letter} is {text}" for letter, text in zip("ABCDE", texts, strict=False))
        texts = [*"ABCDE"[: len(texts)]]
    return Axis("label", ticks[0] - margin, ticks[-1] + margin, dict(zip(ticks, texts, strict=True))), key
