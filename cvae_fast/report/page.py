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

from cvae_fast.causal.graph import edge_records
from cvae_fast.data.dataset import Data
from cvae_fast.data.pixels import to_pil
from cvae_fast.files import INTERVENTIONS, LOSSES, REPORT, replacing, write_text
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report import figures
from cvae_fast.report.grids import as_image, intervention_grid, sweep_of
from cvae_fast.scoring import evaluate as evaluation
from cvae_fast.scoring.doubts import doubts
from cvae_fast.scoring.held_out import HeldOut

_FRAMES = 21


def write_report(model: ConceptModel, data: Data, scores: dict[str, Any], folder: Path, title: str) -> Path:
    """Writes report.html and interventions.png."""
    held_out = HeldOut(model, data).sample(figures.MOST_POINTS)
    example, losses = held_out.sample(1)[0][0], folder / LOSSES
    plots = {
        "graph": figures.graph_figure(model.graph),
        "history": figures.history_figure(model.graph) if "history" in model.graph.graph else None,
        "losses": figures.loss_figure(pd.read_csv(losses, index_col="step")) if losses.exists() else None,
        "concepts": figures.concept_figure(model, held_out),
        "reconstructions": figures.reconstruction_figure(model, held_out),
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
        "numbers": [[model.variables[i].text_of(row[i]) for i in shown] for row in result.values.tolist()],
    }
