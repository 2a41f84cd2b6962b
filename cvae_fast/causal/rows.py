"""An order of a table's rows that does not depend on the one that they came in."""

import numpy as np
from numpy.typing import NDArray


def canonical_order(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """As good as random. Except among rows that tie, it does not depend on the columns' units or order either."""
    finite = np.isfinite(values)
    known, counts = np.where(finite, values, 0), finite.sum(0).clip(min=1)
    centred = (known - known.sum(0) / counts) * finite
    sizes = np.abs(centred) / np.sqrt((centred**2).sum(0) / counts).clip(min=1e-300)
    key = np.sqrt(sizes + 0.1).sum(1).astype(np.float32)  # whose rounding hides that of the sums
    order = np.argsort(key)
    if (np.diff(key[order]) == 0).any():
        order = np.lexsort((*values.T, key))
    return order[np.random.default_rng(0).permutation(len(order))]
