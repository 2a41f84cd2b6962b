"""Random nonlinear structural causal models, for measuring graph learning and the SCM."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Values = NDArray[np.float64]
Function = Callable[[Values], Values]


def _network(count: int, rng: np.random.Generator) -> Function:
    """One hidden layer of 100 sigmoids with weights of size 0.5 to 2."""
    first, second = (rng.uniform(0.5, 2, size) * rng.choice([-1, 1], size) for size in ((count, 100), 100))
    return lambda parents: (0.5 + np.tanh(parents @ first / 2) / 2) @ second


def _additive(count: int, rng: np.random.Generator) -> Function:
    """A sum of one Gaussian-process draw for each parent, with unit length scale, from random features."""
    shape = (count, 100)
    rates, phases, weights = rng.normal(size=shape), rng.uniform(0, 2 * np.pi, shape), rng.normal(size=shape)
    return lambda parents: (np.cos(parents[..., None] * rates + phases) * weights).sum((1, 2)) * (2 / 100) ** 0.5


KINDS = {"network": _network, "additive": _additive}


class RandomModel:
    """It has 2n edges, or n if n is under 10, and standard normal noise. Its concepts are in causal order."""

    def __init__(self, n: int, kind: str, seed: int, rows: int = 1000, chain: bool = False) -> None:
        self.rng = rng = np.random.default_rng([n, seed])
        pairs = np.transpose(np.triu_indices(n, 1))
        chosen = rng.choice(len(pairs), 2 * n if n >= 10 else n, replace=False)
        edges = np.array([*pairwise(range(n))]) if chain else pairs[chosen]
        self.noise = rng.normal(size=(rows, n))
        self._parents = {int(effect): edges[edges[:, 1] == effect, 0] for effect in np.unique(edges[:, 1])}
        self._functions = {effect: KINDS[kind](len(own), rng) for effect, own in self._parents.items()}
        self.names = [f"x{i}" for i in rng.permutation(n)]
        self.edges = {(self.names[cause], self.names[effect]) for cause, effect in edges}

    def solve(self, noise: Values, do: Mapping[str, float | Values] | None = None) -> pd.DataFrame:
        """In shuffled column order."""
        values = noise.copy()
        for i, name in enumerate(self.names):
            if do and name in do:
                values[:, i] = do[name]
            elif i in self._parents:
                values[:, i] += self._functions[i](values[:, self._parents[i]])
        return pd.DataFrame(values, columns=self.names)[sorted(self.names)]


def random_model(n: int, kind: str, seed: int, rows: int = 1000) -> tuple[pd.DataFrame, set[tuple[str, str]]]:
    """Standardised samples, and the true edges."""
    model = RandomModel(n, kind, seed, rows)
    table = model.solve(model.noise)
    return (table - table.mean()) / table.std(ddof=0), model.edges
