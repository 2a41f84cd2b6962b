"""Which directions follow from a graph's independences alone."""

from collections.abc import Callable

import numpy as np

from cvae_fast.causal.discovery.orders import Mask


def compelled(edges: Mask, known: Mask) -> Mask:
    """The edges that all equivalent DAGs share, given that those in `known` cannot be turned round: the ones into
    colliders, and what Meek's first two rules add."""
    apart = ~(edges | edges.T | np.eye(len(edges), dtype=bool))
    found = edges & (known | _product(apart, edges))
    while (more := edges & ~found & (_product(found.T, apart) | _product(found, found))).any():
        found |= more
    return found


def _product(left: Mask, right: Mask) -> Mask:
    return left.astype(np.float32) @ right.astype(np.float32) > 0


def turned_where(edges: Mask, allowed: Mask, should_turn: Callable[[Mask, int, int], bool]) -> Mask:
    """An equivalent DAG. Turning an edge round gives one if its two ends have the same other parents."""
    for _ in edges:
        before = edges
        for j, i in np.argwhere(edges & allowed.T).tolist():
            if (edges[:, j] != edges[:, i]).sum() == 1 and should_turn(edges, j, i):
                edges = turned(edges, j, i)
        if edges is before:
            break
    return edges


def turned(edges: Mask, cause: int, effect: int) -> Mask:
    edges = edges.copy()
    edges[cause, effect], edges[effect, cause] = False, True
    return edges
