"""Causal graphs as users give and get them: prior knowledge in; text, CSV, DOT and JSON out."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cvae_fast.errors import InputError, position_of
from cvae_fast.files import csv_of, write_text

if TYPE_CHECKING:
    Graph = nx.DiGraph[str]
else:
    Graph = nx.DiGraph

Edges = Iterable[Sequence[str]]
EDGE_FIELDS = ("weight", "confidence", "reverse_confidence", "uncertain", "joined", "direction", "given", "misfit")
# How each exported format starts.
SIGNATURES = {".csv": "cause,effect,weight,confidence,", ".dot": 'digraph {\n  "', ".json": '{\n  "concepts": [\n'}


@dataclass(frozen=True)
class Knowledge:
    """What the user knows, as `[n,n]` masks in which `[j, i]` stands for the edge j → i."""

    required: NDArray[np.bool_]
    allowed: NDArray[np.bool_]

    @classmethod
    def of(
        cls,
        concepts: Sequence[str],
        require: Edges = (),
        forbid: Edges = (),
        tiers: Iterable[Iterable[str]] = (),
        graph: Edges | Graph | None = None,
    ) -> "Knowledge":
        """`tiers` are groups in causal order: nothing causes a concept of an earlier tier. `graph` is every edge."""
        n = len(concepts)
        required, forbidden = _edge_mask(concepts, require), _edge_mask(concepts, forbid)
        if graph is not None:
            whole = _edge_mask(concepts, graph.edges if isinstance(graph, nx.DiGraph) else graph)
            required, forbidden = required | whole, forbidden | ~whole
        tier_of = np.full(n, np.nan)
        for tier, names in enumerate(tiers):
            for name in [names] if isinstance(names, str) else names:
                if not np.isnan(tier_of[position_of(name, concepts)]):
                    raise InputError(f"{name!r} is listed twice in the tiers")
                tier_of[concepts.index(name)] = tier
        forbidden |= tier_of[:, None] > tier_of
        known: nx.DiGraph[int] = nx.from_numpy_array(required, create_using=nx.DiGraph)
        if not nx.is_directed_acyclic_graph(known):
            cycle = [concepts[edge[0]] for edge in nx.find_cycle(known)]
            raise InputError(f"the required edges form a cycle: {' -> '.join([*cycle, cycle[0]])}")
        for cause, effect in np.argwhere(required & forbidden).tolist():
            raise InputError(f"{concepts[cause]} -> {concepts[effect]} is required, but also ruled out")
        downstream = nx.to_numpy_array(nx.transitive_closure_dag(known), nodelist=range(n)) > 0
        return cls(required, ~(forbidden | downstream.T | np.eye(n, dtype=bool)))

    def reordered(self, order: NDArray[np.intp]) -> "Knowledge":
        return Knowledge(self.required[np.ix_(order, order)], self.allowed[np.ix_(order, order)])


def _edge_mask(concepts: Sequence[str], edges: Edges) -> NDArray[np.bool_]:
    mask = np.zeros((len(concepts),) * 2, dtype=bool)
    for edge in edges:
        if isinstance(edge, str) or len(edge) != 2:
            raise InputError(f"an edge is a pair (cause, effect), got {edge!r}")
        mask[position_of(str(edge[0]), concepts), position_of(str(edge[1]), concepts)] = True
    return mask


def edge_records(graph: Graph) -> list[dict[str, Any]]:
    return [{"cause": cause, "effect": effect, **fields} for cause, effect, fields in graph.edges(data=True)]


def from_records(concepts: Sequence[str], records: Iterable[dict[str, Any]]) -> Graph:
    graph = Graph()
    graph.add_nodes_from(concepts)
    graph.add_edges_from(
        (edge["cause"], edge["effect"], {name: edge.get(name) for name in EDGE_FIELDS}) for edge in records
    )
    return graph


def strongest_edges(
    concepts: Sequence[str], weights: NDArray[Any], weakest: float, required: NDArray[np.bool_] | bool = False
) -> Graph:
    """The DAG in a learned A: the `required` edges and then the strongest, leaving out any that would close a cycle."""
    graph, strengths = from_records(concepts, []), np.where(required, np.inf, np.abs(weights))
    for j, i in sorted(np.argwhere(strengths >= weakest).tolist(), key=lambda edge: -strengths[*edge]):
        if not nx.has_path(graph, concepts[i], concepts[j]):
            fields = dict.fromkeys(EDGE_FIELDS) | {"weight": round(weights[j, i].item(), 3)}
            fields["given"] = bool(np.isinf(strengths[j, i]))
            graph.add_edge(concepts[j], concepts[i], **fields)
    return graph


def to_json(graph: Graph) -> str:
    return json.dumps({"concepts": list(graph), "edges": edge_records(graph)}, indent=2, ensure_ascii=False) + "\n"


def to_csv(graph: Graph) -> str:
    return csv_of(pd.DataFrame(edge_records(graph), columns=["cause", "effect", *EDGE_FIELDS]))


def to_dot(graph: Graph) -> str:
    # Graphviz keeps `weight` for layout, and wants an integer there.
    name = {node: json.dumps(node, ensure_ascii=False) for node in graph}
    edges = [
        f'{name[cause]} -> {name[effect]} [label="{edge["weight"]:+.2f}", confidence="{edge["confidence"]}"'
        f"{', given=true, arrowtail=dot, dir=both' if edge.get('given') else ''}"
        f"{', style=dashed' if edge['uncertain'] else ''}]"
        for cause, effect, edge in graph.edges(data=True)
    ]
    return "digraph {\n" + "".join(f"  {line};\n" for line in [*name.values(), *edges]) + "}\n"


def export(graph: Graph, path: str | Path) -> None:
    """Writes a .csv, .dot or .json file."""
    exporter(Path(path))(graph)


def exporter(path: Path) -> Callable[[Graph], object]:
    formats = {".csv": to_csv, ".dot": to_dot, ".json": to_json}
    if path.suffix.lower() not in formats:
        raise InputError(f"{path}: a graph is written as {', '.join(formats)}")
    return lambda graph: write_text(formats[path.suffix.lower()](graph), path)


def describe(graph: Graph) -> str:
    """One line for each edge, saying what is left for the user to settle."""
    lines = []
    width = max((len(cause) + len(effect) for cause, effect in graph.edges), default=0) + 4
    for cause, effect, edge in graph.edges(data=True):
        line = f"{f'{cause} -> {effect}':{width}}  weight {edge['weight']:+.2f}"
        if edge.get("given"):
            line += "  given"
        elif edge["confidence"] is not None:  # a learned A gives none
            line += f"  confidence {edge['confidence']:.2f}"
        if doubt := doubt_about(edge):
            line += f"  {doubt}" + f": settle it by requiring or forbidding {cause}:{effect}" * (not edge.get("given"))
        lines.append(line)
    return "\n".join(lines) or "no edges"


def doubt_about(edge: dict[str, Any]) -> str | None:
    """In a few words, from an edge's fields."""
    if not edge["uncertain"]:
        return None
    if edge.get("given"):
        return "not supported by the data"
    joined = edge["confidence"] + edge["reverse_confidence"]
    doubt = "direction uncertain" if edge["reverse_confidence"] >= 1 - joined else f"uncertain, joined at {joined:.2f}"
    return doubt + " (the noise fits neither way, as under a hidden common cause)" * bool(edge.get("misfit"))


def structural_hamming_distance(found: Edges, truth: Edges) -> int:
    """The number of pairs whose edge is extra, missing or reversed."""
    return len({frozenset(edge) for edge in set(map(tuple, found)) ^ set(map(tuple, truth))})
