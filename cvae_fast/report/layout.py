"""Places a graph in layers, causes above their effects (Sugiyama et al., 1981).

An edge holds a place of its own in every layer that it passes, and its label is in the first. So no edge runs
behind a box, and no label lies on another edge.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from cvae_fast.causal.graph import Graph
from cvae_fast.report.text import width_of, wrapped

Point = tuple[float, float]
Item = str | tuple[str, str, int]  # a concept, or an edge's place in a layer

# In pixels, for text of 13.
_LETTER, _LINE, _PADDING, _LABEL, _ACROSS, _DOWN = 7.6, 16, 8, (38, 16), 10, 26
_NAME_WIDTH, _SWEEPS, _LONE_IN_A_ROW = 18, 8, 4


class Box(NamedTuple):
    name: str
    lines: list[str]
    x: float  # of its centre
    y: float
    width: float
    height: float


class Arrow(NamedTuple):
    cause: str
    effect: str
    curve: list[Point]  # its start, and then three points for each cubic Bézier piece
    label: str
    place: Point
    dashed: bool


class Layout(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    width: float
    height: float


def layout_of(graph: Graph) -> Layout:
    lines = {name: wrapped(name, _NAME_WIDTH) or [""] for name in graph}
    depth, routes = _depths(graph), dict[tuple[str, str], list[Item]]()
    links: nx.Graph[Item] = nx.Graph()
    for name, own in lines.items():
        size = _LETTER * max(map(width_of, own)) + 2 * _PADDING, _LINE * len(own) + 1.5 * _PADDING
        links.add_node(name, layer=depth[name], size=size)
    for cause, effect in graph.edges:
        between = range(depth[cause] + 1, depth[effect])
        for layer in between:
            links.add_node((cause, effect, layer), layer=layer, size=_LABEL if layer == between[0] else (0, 0))
        routes[cause, effect] = [cause, *((cause, effect, layer) for layer in between), effect]
        nx.add_path(links, routes[cause, effect])
    layers = [[x for x in links if links.nodes[x]["layer"] == layer] for layer in range(max(depth.values()) + 1)]
    sizes, x = {item: links.nodes[item]["size"] for item in links}, _across(links, layers)
    heights = np.array([max(sizes[item][1] for item in layer) for layer in layers])
    tops = np.cumsum(heights + _DOWN) - heights - _DOWN + _PADDING
    band = {item: (tops[i], tops[i] + heights[i]) for i, layer in enumerate(layers) for item in layer}

    def end(name: str, towards: Item, side: int) -> list[Point]:
        """Where an edge meets a box, and the rim of its layer. Edges are spread along the box's side."""
        beside = sorted((item for item in links[name] if band[item] == band[towards]), key=x.__getitem__)
        across = x[name] + sizes[name][0] * ((beside.index(towards) + 1) / (len(beside) + 1) - 0.5)
        return [(across, sum(band[name]) / 2 + (side - 0.5) * sizes[name][1]), (across, band[name][side])]

    arrows = []
    for (cause, effect), (_, *passed, _) in routes.items():
        middle = [(x[item], y) for item in passed for y in band[item]]
        points, edge = (
            [*end(cause, passed[0], 1), *middle, *end(effect, passed[-1], 0)[::-1]],
            graph.edges[cause, effect],
        )
        place = x[passed[0]], sum(band[passed[0]]) / 2
        arrows.append(Arrow(cause, effect, _smooth(points), _label_of(edge), place, bool(edge["uncertain"])))
    boxes = [Box(name, own, x[name], sum(band[name]) / 2, *sizes[name]) for name, own in lines.items()]
    width = max(x[item] + sizes[item][0] / 2 for item in links) + _PADDING
    return Layout(boxes, arrows, width, tops[-1] + heights[-1] + _PADDING)


def _depths(graph: Graph) -> dict[str, int]:
    """Odd layers are for the labels. Concepts without an edge come last, a few to a row."""
    lone = [*nx.isolates(graph)]
    generations = nx.topological_generations(graph.subgraph(set(graph) - set(lone)))
    depth = {name: 2 * i for i, names in enumerate(generations) for name in names}
    for name in (name for name in graph if depth.get(name) == 0):  # a root moves down to its first effect
        depth[name] = min(depth[effect] for effect in graph.successors(name)) - 2
    return depth | {name: max(depth.values(), default=-1) + 1 + i // _LONE_IN_A_ROW for i, name in enumerate(lone)}


def _across(links: "nx.Graph[Item]", layers: list[list[Item]]) -> dict[Item, float]:
    """Each item goes towards the mean of its neighbours, above and below in turn, as far as those beside it allow."""
    x = dict.fromkeys(links, 0.0)
    for sweep in range(_SWEEPS):
        direction = -1 if sweep % 2 else 1
        for i, layer in [*enumerate(layers)][::direction]:
            wanted = {
                item: np.mean([x[n] for n in links[item] if links.nodes[n]["layer"] == i - direction] or [x[item]])
                for item in layer
            }
            layer.sort(key=wanted.__getitem__)
            widths = np.array([links.nodes[item]["size"][0] + _ACROSS for item in layer])
            packed = widths.cumsum() - widths / 2
            slack = np.array([wanted[item] for item in layer]) - packed
            shifts = (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
            x.update(zip(layer, (packed + shifts).tolist(), strict=True))
    left = min(x[item] - links.nodes[item]["size"][0] / 2 for item in links) - _PADDING
    return {item: place - left for item, place in x.items()}


def _smooth(points: list[Point]) -> list[Point]:
    """Through the points, and upright at each."""
    pieces = (
        [(a[0], (a[1] + b[1]) / 2), (b[0], (a[1] + b[1]) / 2), b] for a, b in pairwise(points) if b[1] - a[1] > 0.1
    )
    return [points[0], *(point for piece in pieces for point in piece)]


def _label_of(edge: dict[str, Any]) -> str:
    return "given" if edge["given"] else "" if edge["confidence"] is None else f"{edge['confidence']:.2f}"
