"""report.html: one file that works offline."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import networkx as nx
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from cvae_fast import evaluation
from cvae_fast.concept_model import ConceptModel
from cvae_fast.data.dataset import Data
from cvae_fast.data.images import to_pil
from cvae_fast.files import INTERVENTIONS, LOSSES, REPORT, replacing, write_text
from cvae_fast.graph import edge_records
from cvae_fast.report import figures
from cvae_fast.report.grids import as_image, intervention_grid, sweep_of

_FRAMES = 21
# In deviations of the labels. A decoder that ignores a concept scores about 1.2 on effectiveness.
_POOR_READING, _POOR_EFFECTIVENESS, _POOR_MINIMALITY = 0.3, 0.3, 0.25
_POOR_PSNR = 20


def doubts(model: ConceptModel, scores: dict[str, Any]) -> list[str]:
    """What the user should distrust, in plain statements."""
    found = [
        f"The edge {edge['cause']} → {edge['effect']} is uncertain: it appears in {edge['confidence']:.0%} of the "
        f"bootstrap samples, and reversed in {edge['reverse_confidence']:.0%}. If you know, require or forbid it."
        for edge in edge_records(model.graph)
        if edge["uncertain"]
    ]
    for (name, own), deviation in zip(scores["concepts"].items(), model.units.scale.tolist(), strict=True):
        if own["error"] is None:
            found.append(f"{name} has no held-out labels, so nothing shows that it is read correctly.")
        elif own["error"] > _POOR_READING * deviation:
            found.append(
                f"{name} is read poorly: off by {own['error']:.3g} on average, with a deviation of {deviation:.3g}."
            )
        if own["effectiveness"] > _POOR_EFFECTIVENESS:
            found.append(
                f"The decoder does not obey {name} well: results land {own['effectiveness']:.2f} deviations off."
            )
        if (own["minimality"] or 0) > _POOR_MINIMALITY:
            found.append(
                f"Setting {name} moves concepts that it does not cause, by {own['minimality']:.2f} deviations."
            )
    if scores["psnr"] < _POOR_PSNR:
        found.append(f"Pictures are redrawn only roughly, at {scores['psnr']:.1f} dB.")
    return found


def write_report(model: ConceptModel, data: Data, scores: dict[str, Any], folder: Path, title: str) -> Path:
    """Writes report.html and interventions.png."""
    example = data.test.sample(1)[0][0]
    plots = {
        "graph": figures.graph_figure(model.graph),
        "history": figures.history_figure(model.graph) if "history" in model.graph.graph else None,
        "losses": figures.loss_figure(pd.read_csv(folder / LOSSES, index_col="step")),
        "concepts": figures.concept_figure(model, data.test),
        "reconstructions": figures.reconstruction_figure(model, data.test),
        "interventions": intervention_grid(model, example, figures.MOST_CONCEPTS),
    }
    drawn = {name: _drawn(figure) for name, figure in plots.items() if figure}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("page.html").render(
        title=title,
        doubts=doubts(model, scores),
        headline=evaluation.headline(scores),
        table=evaluation.table_of(scores),
        edges=edge_records(model.graph),
        plots={name: _data_uri(image) for name, image in drawn.items()},
        sliders=[_slider(model, example, i) for i in range(min(len(model.concepts), figures.MOST_CONCEPTS))],
        concepts=model.concepts,
    )
    with replacing(folder / INTERVENTIONS) as temporary:
        drawn["interventions"].save(temporary)
    write_text(page, folder / REPORT)
    return folder / REPORT


def _drawn(figure: Figure) -> Image.Image:
    with warnings.catch_warnings():
        # Names in a script that the plots' font lacks still stand whole in the page's own text.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return as_image(figure)


def _data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=4)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _slider(model: ConceptModel, image: Tensor, concept: int) -> dict[str, Any]:
    name, values = model.concepts[concept], sweep_of(model, concept, _FRAMES)
    result = model.counterfactual(image.expand(len(values), *image.shape), {name: values})
    descendants = nx.descendants(model.graph, name)
    shown = [concept, *(i for i, other in enumerate(model.concepts) if other in descendants)]
    return {
        "names": [model.concepts[i] for i in shown],
        "frames": [_data_uri(to_pil(frame)) for frame in result.images],
        "numbers": [[f"{value:.4g}" for value in row] for row in result.values[:, shown].tolist()],
    }
