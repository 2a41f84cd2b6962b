"""Random nonlinear structural causal models, for measuring graph learning."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Values = NDArray[np.float64]


def _network(parents: Values, rng: np.random.Generator) -> Values:
    """One hidden layer of 100 sigmoids with weights of size 0.5 to 2."""
    first, second = (rng.uniform(0.5, 2, size) * rng.choice([-1, 1], size) for size in ((parents.shape[1], 100), 100))
    return (0.5 + np.tanh(parents @ first / 2) / 2) @ second


def _additive(parents: Values, rng: np.random.Generator) -> Values:
    """A sum of one Gaussian-process draw for each parent, with unit length scale, from random features."""
    shape = (parents.shape[1], 100)
    waves = np.cos(parents[..., None] * rng.normal(size=shape) + rng.uniform(0, 2 * np.pi, shape))
    return (waves * rng.normal(size=shape)).sum((1, 2)) * (2 / 100) ** 0.5


KINDS = {"network": _network, "additive": _additive}


def random_model(n: int, kind: str, seed: int, rows: int = 1000) -> tuple[pd.DataFrame, set[tuple[str, str]]]:
    """Standardised samples in shuffled column order, and the true edges: 2n of them, or n if n is under 10."""
    rng = np.random.default_rng([n, seed])
    pairs = np.transpose(np.triu_indices(n, 1))
    edges = pairs[rng.choice(len(pairs), 2 * n if n >= 10 else n, replace=False)]
    values = rng.normal(size=(rows, n))
    for effect in np.unique(edges[:, 1]):
        values[:, effect] += KINDS[kind](values[:, edges[edges[:, 1] == effect, 0]], rng)
    names = [f"x{i}" for i in rng.permutation(n)]
    table = pd.DataFrame((values - values.mean(0)) / values.std(0), columns=names)
    return table[sorted(names)], {(names[cause], names[effect]) for cause, effect in edges}
