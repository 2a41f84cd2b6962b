"""How well `codes` `[N,k]` match the true `factors` `[N,n]`, one to one."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from cvae_fast.causal.algebra import standardised
from cvae_fast.causal.variables import Numbers
from cvae_fast.errors import InputError
from cvae_fast.scoring.metrics import as_numbers

FEWEST_ROWS = 4
_LASSO_PENALTY, _MOST_SWEEPS = 0.02, 2000


class DCI(NamedTuple):
    disentanglement: float  # each code matters to one factor
    completeness: float  # each factor needs one code
    informativeness: float  # R², on rows that the regression has not seen


def mcc(codes: ArrayLike | Tensor, factors: ArrayLike | Tensor) -> float:
    """The mean absolute correlation of each factor with its own code, under the best assignment."""
    codes, factors = _standardised(codes, factors)
    correlations = np.abs(factors.T @ codes) / len(codes)
    return float(sum(correlations[pair] for pair in best_pairs(correlations)) / len(correlations))


def dci(codes: ArrayLike | Tensor, factors: ArrayLike | Tensor) -> DCI:
    """Eastwood and Williams (2018), with the lasso's weights as importances. Each is in 0..1, and best at 1."""
    codes, factors = _standardised(codes, factors)
    weights = _lasso(codes[::2], factors[::2])
    unexplained = np.square(codes[1::2] @ weights - factors[1::2]).mean(0) / factors[1::2].var(0).clip(min=1e-12)
    return DCI(_focus(np.abs(weights)), _focus(np.abs(weights).T), float((1 - unexplained).clip(min=0).mean()))


def best_pairs(gains: Numbers) -> list[tuple[int, int]]:
    """Rows paired with different columns, so that their gains have the largest sum."""
    rows, graph = len(gains), nx.Graph()  # type: ignore[var-annotated]
    graph.add_weighted_edges_from((i, rows + j, float(gain)) for (i, j), gain in np.ndenumerate(gains))
    return sorted((min(pair), max(pair) - rows) for pair in nx.max_weight_matching(graph, maxcardinality=True))


def _standardised(codes: ArrayLike | Tensor, factors: ArrayLike | Tensor) -> tuple[Numbers, Numbers]:
    codes, factors = as_numbers(codes), as_numbers(factors)
    if codes.ndim != 2 or factors.ndim != 2 or not FEWEST_ROWS <= len(codes) == len(factors):
        raise InputError(f"codes and factors must be [N,k] and [N,n], N ≥ 4, got {codes.shape} and {factors.shape}")
    if not (np.isfinite(codes).all() and np.isfinite(factors).all()):
        raise InputError("codes and factors must be finite")
    return standardised(codes), standardised(factors)


def _lasso(inputs: Numbers, targets: Numbers) -> Numbers:
    """The weights `[k,n]`, by coordinate descent."""
    gram, products = inputs.T @ inputs / len(inputs), inputs.T @ targets / len(inputs)
    weights = np.zeros_like(products)
    for _ in range(_MOST_SWEEPS):
        before = weights.copy()
        for i in np.flatnonzero(gram.diagonal()):
            own = products[i] - gram[i] @ weights + gram[i, i] * weights[i]
            weights[i] = (own - own.clip(-_LASSO_PENALTY, _LASSO_PENALTY)) / gram[i, i]
        if np.allclose(weights, before, atol=1e-6):
            break
    return weights


def _focus(importances: Numbers) -> float:
    """One less the entropy of each row, averaged by the rows' weight."""
    totals = importances.sum(1)
    if not totals.any():
        return 0.0
    shares = importances / totals[:, None].clip(min=1e-300)
    entropies = -(shares * np.log(shares.clip(min=1e-300))).sum(1) / np.log(max(2, shares.shape[1]))
    return float(np.average(1 - entropies, weights=totals))
