"""Labelled grids of pictures, as matplotlib figures."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from PIL import Image
from torch import Tensor

from cvae_fast.causal.variables import Variable
from cvae_fast.data.pixels import as_floats, to_pil
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.text import fonts_for, wrapped

_CELL, _GAP, _LINE = 1.44, 0.1, 0.145  # inches
_MOST_CAPTION_LINES, _LINE_LETTERS = 12, 24
SIGNATURE = "drawn by cvae-fast"


class Cell(NamedTuple):
    image: Tensor
    title: str = ""
    caption: str = ""


def grid(rows: Sequence[Sequence[Cell]]) -> Figure:
    rows = [[Cell(image, _fitted(title), _fitted(caption)) for image, title, caption in row] for row in rows]
    lines = [max(len(cell.caption.splitlines()) for cell in row) for row in rows]
    titles = [max(len(cell.title.splitlines()) for cell in row) for row in rows]
    _, height, width = rows[0][0].image.shape
    tall = _CELL * height / width
    size = max(map(len, rows)) * (_CELL + _GAP) + _GAP, len(rows) * (tall + 2 * _GAP) + _LINE * sum(lines + titles)
    figure = Figure(size, dpi=400 / 3)
    # One set of axes in inches: a set for each picture would take most of the time.
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, size[0]), ylim=(size[1], 0), autoscale_on=False)
    axes.set_axis_off()
    top = _GAP
    for row, title_lines, caption_lines in zip(rows, titles, lines, strict=True):
        top += _LINE * title_lines
        for column, cell in enumerate(row):
            left = _GAP + column * (_CELL + _GAP)
            box = (left, left + _CELL, top + tall, top)
            axes.imshow(np.asarray(to_pil(cell.image).convert("RGB")), extent=box, interpolation="none", aspect="auto")
            axes.add_patch(Rectangle((left, top), _CELL, tall, fill=False, edgecolor="0.8", linewidth=0.6))
            axes.text(left, top - 0.03, cell.title, size=7.5, va="bottom")
            axes.text(left, top + tall + 0.04, cell.caption, size=7, va="top")
        top += tall + _LINE * caption_lines + 2 * _GAP
    return lettered(figure)


def _fitted(text: str) -> str:
    return "\n".join(part for line in text.splitlines() for part in wrapped(line, _LINE_LETTERS))


def lettered(figure: Figure) -> Figure:
    """With its text as text, never as mathematics, and in fonts that have its letters."""
    texts = figure.findobj(Text)
    fonts = fonts_for("".join(text.get_text() for text in texts))
    for text in texts:
        text.set(parse_math=False, fontfamily=fonts)
    return figure


@contextmanager
def _drawing() -> Iterator[None]:
    with warnings.catch_warnings():
        # Names that no installed font can draw still stand whole in the page and the tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save_vectors(figure: Figure, path: Path) -> None:
    """As .pdf, or as .svg whose text the viewer sets in its own fonts."""
    with _drawing(), rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Creator": SIGNATURE})


def as_image(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    with _drawing():
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def caption(variables: Sequence[Variable], values: Tensor, before: Tensor) -> str:
    """The values, one to a line; of many concepts, those that moved furthest from `before`."""
    shown = (values - before).abs().argsort(descending=True, stable=True)[:_MOST_CAPTION_LINES].sort().values
    return "\n".join(f"{variables[i].name} = {variables[i].text_of(values[i].item())}" for i in shown.tolist())


def before_and_after(
    model: ConceptModel, images: Tensor, names: Sequence[str], settings: Sequence[dict[str, float]]
) -> tuple[list[list[Cell]], Tensor]:
    """A row for each image: itself, then its counterfactual under each setting. Also the values `[B,1+S,n]`."""
    before = model.encode(images)
    results = [model.counterfactual(images, setting) for setting in settings]
    text_of = {variable.name: variable.text_of for variable in model.variables}
    titles = ["\n".join(f"set {name} = {text_of[name](x[name])}" for name in x) for x in settings]
    rows = [
        [Cell(as_floats(images[i]), name, caption(model.variables, before[i], before[i]))]
        + [
            Cell(result.images[i], title, caption(model.variables, result.values[i], before[i]))
            for result, title in zip(results, titles, strict=True)
        ]
        for i, name in enumerate(names)
    ]
    return rows, torch.stack([before, *(result.values for result in results)], 1)


def sweep_of(model: ConceptModel, concept: int, count: int) -> Tensor:
    """Values over a concept's training range."""
    low, high = (x[concept].item() for x in (model.units.low, model.units.high))
    return torch.from_numpy(model.variables[concept].sweep(low, high, count))


def intervention_grid(model: ConceptModel, image: Tensor, most_concepts: int = 16) -> Figure:
    """One picture `[C,H,W]`, with each concept in turn set across its range."""
    rows = []
    for i, name in enumerate(model.concepts[:most_concepts]):
        values = sweep_of(model, i, 6)
        results = model.counterfactual(image.expand(len(values), *image.shape), {name: values}).images
        cells = [
            Cell(x, f"{name} = {text}")
            for x, text in zip(results, map(model.variables[i].text_of, values.tolist()), strict=True)
        ]
        rows.append([Cell(image, "given"), *cells])
    return grid(rows)
