"""report.html: one file that works offline. Also its figures and tables as files."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from cvae_fast.causal.graph import Graph, edge_records
from cvae_fast.data.dataset import Data, Split
from cvae_fast.files import INTERVENTIONS, LOSSES, REPORT, csv_of, replacing, write_text
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report import figures, plots, sliders
from cvae_fast.report.grids import as_image, intervention_grid, save_vectors
from cvae_fast.report.layout import layout_of
from cvae_fast.report.provenance import facts_of
from cvae_fast.scoring import summary
from cvae_fast.scoring.doubts import checks
from cvae_fast.scoring.held_out import HeldOut
from cvae_fast.scoring.summary import Score, Table

_EDGE_SCORES = (
    Score("weight", "weight", "", "The effect's strength and sign.", "+.2f"),
    Score("joined", "joined", "", "How sure we are of an edge, either way round."),
    Score("direction", "direction", "", "How sure we are of this way round, if there is one."),
    Score("confidence", "confidence", "", "How sure we are of this arrow; for a given one, the data's support."),
)


def write_report(
    model: ConceptModel, data: Data, scores: dict[str, Any], folder: Path, title: str, export: Path | None = None
) -> Path:
    """Writes report.html and interventions.png and, into `export`, each figure as PDF and SVG and each table."""
    held_out, graph = HeldOut(model, data).sample(plots.MOST_POINTS), model.graph
    shown = held_out.sample(figures.RECONSTRUCTED)[0]
    losses = pd.read_csv(folder / LOSSES, index_col="step") if (folder / LOSSES).exists() else None
    tables, edges = summary.tables_of(model, scores), _edge_table(graph)
    page = _template().render(
        title=title,
        concepts=model.concepts,
        headline=summary.headline(scores),
        doubts=scores["doubts"],
        checks=[*checks(model, scores)],
        facts=facts_of(model, data, scores),
        tables=tables,
        examples=sliders.examples(model, shown),
        graph=graph,
        layout=layout_of(graph),
        edges=edges,
        history=plots.history_moments(graph) if "history" in graph.graph else None,
        concept_plots=[*plots.concept_plots(model, held_out)],
        reconstructions=[[*map(sliders.png_of, pair)] for pair in zip(shown, model.reconstruct(shown), strict=True)],
        loss_plots=[] if losses is None else [*plots.loss_plots(losses)],
    )
    with replacing(folder / INTERVENTIONS) as temporary:
        as_image(intervention_grid(model, shown[0], plots.MOST_CONCEPTS)).save(temporary, compress_level=3)
    write_text(page, folder / REPORT)
    if export:
        _export(model, held_out, losses, [*tables, edges], export)
    return folder / REPORT


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "csv": csv_of,
        "uri": lambda text, kind: sliders.data_uri(text.encode(), kind),
        "slug": _slug,
    }
    environment.globals |= {"zip": zip}
    return environment.get_template("page.html")


def _slug(title: str) -> str:
    return title.lower().replace(" ", "-")


def _edge_table(graph: Graph) -> Table:
    edges = edge_records(graph)
    names = [f"{edge['cause']} → {edge['effect']}" + " (given)" * bool(edge["given"]) for edge in edges]
    return Table.of("Edges", "edge", names, edges, _EDGE_SCORES)


def _export(model: ConceptModel, held_out: Split, losses: pd.DataFrame | None, tables: list[Table], out: Path) -> None:
    drawn = {
        "graph": figures.graph_figure(model.graph),
        "concepts": figures.concept_figure(model, held_out),
        "reconstructions": figures.reconstruction_figure(model, held_out),
        "interventions": intervention_grid(model, held_out.sample(figures.RECONSTRUCTED)[0][0], plots.MOST_CONCEPTS),
    }
    if "history" in model.graph.graph:
        drawn["history"] = figures.history_figure(model.graph)
    if losses is not None:
        drawn["losses"] = figures.loss_figure(losses)
    for name, figure in drawn.items():
        for suffix in (".pdf", ".svg"):
            save_vectors(figure, out / f"{name}{suffix}")
    for table in tables:
        write_text(csv_of(table.values), out / f"{_slug(table.title)}.csv")
        write_text(table.latex(), out / f"{_slug(table.title)}.tex")
