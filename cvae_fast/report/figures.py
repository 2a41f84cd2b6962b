"""The report's plots, as matplotlib figures for notebooks and papers."""

import math
from collections.abc import Sequence

import networkx as nx
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cvae_fast.causal.graph import Graph
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, grid, short

MOST_CONCEPTS = 16  # that get a panel, a row or a slider of their own
MOST_POINTS = 1000


def _panels(titles: Sequence[str], columns: int = 4, height: float = 2.1) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(len(titles) / columns)
    figure = Figure((9.6, rows * height), dpi=110, layout="constrained")
    panels = [figure.add_subplot(rows, columns, i + 1) for i in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(short(title, 26), size=9, parse_math=False)
        axes.tick_params(labelsize=7)
    return figure, panels


def graph_figure(graph: Graph) -> Figure:
    """Causes above their effects. An edge shows its confidence, and is dashed if that is low."""
    layers = [*nx.topological_generations(graph)]
    place = {
        name: ((i + 0.5) / len(layer) + 0.04 * (depth % 3 == 2), -depth)
        for depth, layer in enumerate(layers)
        for i, name in enumerate(layer)
    }
    figure = Figure((max(6, 1.5 * max(map(len, layers))), 1.2 * len(layers)), dpi=110)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0.6 - len(layers), 0.4))
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=0.4", "facecolor": "#eef3f8", "edgecolor": "#5b7a99"}
    nodes = {
        name: axes.text(*place[name], short(name), size=9, ha="center", va="center", bbox=box, parse_math=False)
        for name in graph
    }
    for cause, effect, edge in graph.edges(data=True):
        arrow = {"arrowstyle": "-|>", "color": "0.25", "linestyle": "--" if edge["uncertain"] else "-"}
        ends = {"patchA": nodes[cause].get_bbox_patch(), "patchB": nodes[effect].get_bbox_patch()}
        axes.annotate("", place[effect], place[cause], arrowprops=arrow | ends)
        if edge["given"] or edge["confidence"] is not None:
            x, y = np.average([place[cause], place[effect]], axis=0, weights=[2, 1])
            text = "given" if edge["given"] else f"{edge['confidence']:.2f}"
            axes.text(x, y, text, size=7, ha="center", va="center", backgroundcolor="white")
    return figure


def history_figure(graph: Graph) -> Figure:
    """|A| during graph learning, before the search over orders. Rows are causes."""
    history = graph.graph["history"]
    moments = np.linspace(0, len(history) - 1, 5).round().astype(int)
    figure, panels = _panels([f"{moment / (len(history) - 1):.0%} of the steps" for moment in moments], 5, 2.6)
    names = [short(name) for name in graph] if len(graph) <= MOST_CONCEPTS else []
    for axes, moment in zip(panels, moments, strict=True):
        axes.imshow(history[moment], cmap="Blues", aspect="auto", vmin=0, vmax=max(history.max(), 1e-6))
        axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), names if moment == 0 else [""] * len(names), parse_math=False)
    return figure


def loss_figure(losses: pd.DataFrame) -> Figure:
    """From a run's losses.csv, read with `index_col="step"`."""
    figure, panels = _panels(list(losses.columns), 5, 1.7)
    smooth = (
        losses.rolling(max(1, len(losses) // 100), min_periods=1)
        .mean()
        .where(losses.notna())
        .iloc[:: max(1, len(losses) // 500)]
    )
    for axes, (_, column) in zip(panels, smooth.items(), strict=True):
        axes.plot(column, linewidth=1)
        if column.min() > 0 and column.max() > 30 * column.min():
            axes.set_yscale("log")
    return figure


def concept_figure(model: ConceptModel, split: Split) -> Figure:
    """Each concept as the model reads it, against its label."""
    images, labels = split.sample(MOST_POINTS)
    figure, panels = _panels(model.concepts[:MOST_CONCEPTS], height=2.4)
    for axes, variable, label, value in zip(panels, model.variables, labels.T, model.encode(images).T, strict=False):
        if variable.levels:  # spread out, or all of a level's points would lie on one
            reach = 0.2 * np.diff(variable.numbers).min(initial=1)
            across, up = torch.from_numpy(np.random.default_rng(0).uniform(-reach, reach, (2, len(label))))
            label, value, ticks = label + across, value + up * (len(variable.levels) > 2), variable.sweep(0, 0, 8)
            for set_ticks in (axes.set_xticks, axes.set_yticks):
                set_ticks(ticks, [short(variable.text_of(tick), 8) for tick in ticks], parse_math=False)
        axes.plot(label, value, ".", markersize=2, alpha=0.5)
        axes.set_xlabel("label", size=8)
    panels[0].set_ylabel("read from the picture", size=8)
    return figure


def reconstruction_figure(model: ConceptModel, split: Split) -> Figure:
    images = split.sample(7)[0]
    return grid(
        [[Cell(x, "given") for x in as_floats(images)], [Cell(x, "reconstructed") for x in model.reconstruct(images)]]
    )
