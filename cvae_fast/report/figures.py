"""The report's plots, as matplotlib figures for notebooks and papers."""

import math
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

from cvae_fast.causal.graph import Graph
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import Cell, grid, lettered
from cvae_fast.report.layout import layout_of
from cvae_fast.report.plots import MOST_CONCEPTS, Plot, concept_plots, history_moments, loss_plots
from cvae_fast.report.text import wrapped

RECONSTRUCTED = 6


def _panels(titles: Sequence[str], columns: int = 4, height: float = 2.4) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(len(titles) / columns)
    figure = Figure((9.6, rows * height), dpi=110, layout="constrained")
    panels = [figure.add_subplot(rows, columns, i + 1) for i in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title("\n".join(wrapped(title, 30)), size=9)
        axes.tick_params(labelsize=7)
    return figure, panels


def _plotted(plots: Sequence[Plot]) -> Figure:
    figure, panels = _panels([plot.title + f" ({plot.note})" * bool(plot.note) for plot in plots])
    for axes, plot in zip(panels, plots, strict=True):
        axes.plot(
            plot.x, plot.y, "-" if plot.joined else ".", linewidth=1, markersize=2, alpha=1 if plot.joined else 0.5
        )
        for drawn, axis in ((axes.xaxis, plot.across), (axes.yaxis, plot.up)):
            drawn.set_ticks([*axis.ticks], [*axis.ticks.values()])
            drawn.set_label_text(axis.label, size=8)
        axes.set(xlim=(plot.across.low, plot.across.high), ylim=(plot.up.low, plot.up.high))
    return lettered(figure)


def graph_figure(graph: Graph) -> Figure:
    """Causes above their effects. An edge shows its confidence, and is dashed if it is uncertain."""
    layout = layout_of(graph)
    figure = Figure((layout.width / 96, layout.height / 96), dpi=144)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, layout.width), ylim=(layout.height, 0), autoscale_on=False)
    axes.set_axis_off()
    for box in layout.boxes:
        axes.bar(box.x, box.height, box.width, box.y - box.height / 2, color="#eef3f8", edgecolor="#5b7a99")
        axes.text(box.x, box.y, "\n".join(box.lines), size=9, ha="center", va="center")
    for arrow in layout.arrows:
        path = Path(arrow.curve, [Path.MOVETO, *[Path.CURVE4] * (len(arrow.curve) - 1)])
        style = "--" if arrow.dashed else "-"
        axes.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=9, color="0.25", linestyle=style))
        axes.text(*arrow.place, arrow.label, size=7, ha="center", va="center", bbox={"color": "white", "pad": 1})
    return lettered(figure)


def history_figure(graph: Graph) -> Figure:
    """|A| during graph learning, before the search over orders. Rows are causes."""
    moments = history_moments(graph)
    figure, panels = _panels([*moments], 5, 2.6)
    names = [f"{name} ({i})" for i, name in enumerate(graph, 1)] if len(graph) <= MOST_CONCEPTS else []
    for axes, strengths in zip(panels, moments.values(), strict=True):
        axes.imshow(strengths, cmap="Blues", aspect="auto", vmin=0, vmax=1, interpolation="none")
        axes.set_xticks(range(len(names)), [str(i + 1) for i in range(len(names))])
        axes.set_yticks(range(len(names)), ["\n".join(wrapped(name, 30)) * (axes is panels[0]) for name in names])
    return lettered(figure)


def loss_figure(losses: pd.DataFrame) -> Figure:
    """From a run's losses.csv, read with `index_col="step"`."""
    return _plotted([*loss_plots(losses)])


def concept_figure(model: ConceptModel, split: Split) -> Figure:
    """Each concept as the model reads it, against its label."""
    return _plotted([*concept_plots(model, split)])


def reconstruction_figure(model: ConceptModel, split: Split) -> Figure:
    images = split.sample(RECONSTRUCTED)[0]
    return grid(
        [[Cell(x, "given") for x in as_floats(images)], [Cell(x, "reconstructed") for x in model.reconstruct(images)]]
    )
