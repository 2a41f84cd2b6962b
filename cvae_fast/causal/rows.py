"""Orders of a table's rows."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.causal.algebra import standardised


def canonical_order(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """As good as random, but the same in whatever order the rows came. Except among rows that tie, it does not
    depend on the columns' units or order either."""
    sizes = np.nan_to_num(np.abs(standardised(np.where(np.isfinite(values), values, np.nan))))
    key = np.sqrt(sizes + 0.1).sum(1).astype(np.float32)  # whose rounding hides that of the sums
    order = np.argsort(key)
    if (np.diff(key[order]) == 0).any():
        order = np.lexsort((*values.T, key))
    return order[np.random.default_rng(0).permutation(len(order))]


def best_labelled_first(labels: Tensor, rows: Tensor) -> Tensor:
    """The `rows` with the most known `labels` first, and otherwise in their order."""
    return rows[labels[rows].isnan().sum(1).argsort(stable=True)]
