"""Which directions follow from a graph's independences alone."""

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


def is_covered(edges: Mask, cause: int, effect: int) -> bool:
    """Whether the two have the same other parents, so that turning this edge round gives an equivalent DAG."""
    return bool(edges[cause, effect] and (edges[:, cause] != edges[:, effect]).sum() == 1)
