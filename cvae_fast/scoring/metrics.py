"""MIC and TIC (Reshef et al., 2011), F1, the Fréchet distance, and picture errors."""

import math
from bisect import bisect_left

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cvae_fast.errors import InputError

_GRID_EXPONENT = 0.6  # α: grids have at most N^α cells
_CLUMPS_PER_COLUMN = 15  # c: how finely an axis is searched
_BLOCK = 96  # cuts handled together; small blocks skip most of the empty triangle and stay in cache

Integers = NDArray[np.intp]


def as_numbers(values: ArrayLike | Tensor) -> NDArray[np.float64]:
    return np.asarray(values.detach().cpu().double() if isinstance(values, Tensor) else values, dtype=np.float64)


def mic_tic(x: ArrayLike | Tensor, y: ArrayLike | Tensor) -> tuple[float, float]:
    """The largest and the mean entry of the characteristic matrix of two vectors, both in 0..1."""
    x, y = as_numbers(x), as_numbers(y)
    if x.ndim != 1 or x.shape != y.shape or len(x) < 2:
        raise InputError(f"mic_tic takes two vectors of one length, at least 2, got shapes {x.shape} and {y.shape}")
    if np.isnan(x).any() or np.isnan(y).any():
        raise InputError("mic_tic cannot rank NaN")
    cells = max(len(x) ** _GRID_EXPONENT, 4)
    matrix = np.maximum(_characteristic(x, y, cells), _characteristic(y, x, cells).T)
    sizes = np.arange(2, len(matrix) + 2)
    entries = matrix[np.outer(sizes, sizes) <= cells].clip(0, 1)
    return float(entries.max()), float(entries.mean())


def _characteristic(x: NDArray[np.float64], y: NDArray[np.float64], cells: float) -> NDArray[np.float64]:
    """Normalised information `[rows - 2, columns - 2]`, with y cut evenly into rows and x's columns optimised."""
    count, most = len(x), int(cells / 2)
    by_x = np.argsort(x, kind="stable")
    tie_starts = np.flatnonzero(np.r_[True, x[by_x][1:] != x[by_x][:-1]])
    _, y_rank, y_ties = np.unique(y[by_x], return_inverse=True, return_counts=True)
    y_ends = np.cumsum(y_ties)
    counts = np.arange(count + 1)
    x_log_x = (counts * np.log(np.maximum(counts, 1)) / count).astype(np.float32)
    matrix = np.zeros((most - 1, most - 1))
    for rows in range(2, most + 1):
        columns = int(cells / rows)
        row_ends = _equipartition(y_ends, rows)
        row_of = np.searchsorted(row_ends, y_ends)[y_rank]
        ends = _clump_ends(row_of, tie_starts)
        if len(ends) > _CLUMPS_PER_COLUMN * columns:
            ends = _equipartition(ends, _CLUMPS_PER_COLUMN * columns)
        if len(ends) > 1 and len(row_ends) > 1:
            information = _best_columns(row_of, len(row_ends), ends, columns, x_log_x)
            matrix[rows - 2, : columns - 1] = information / np.log(np.minimum(np.arange(2, columns + 1), len(row_ends)))
    return matrix


def _equipartition(ends: Integers, parts: int) -> Integers:
    """Picks among the ends of indivisible groups so that at most `parts` parts are about equally large."""
    # A group starts a new part once its middle lies at or past the part's fair end.
    middles = ((ends + np.r_[0, ends[:-1]]) / 2).tolist()
    places, chosen, group, start = ends.tolist(), list[int](), 0, 0
    while group < len(places):
        group = bisect_left(middles, start + (places[-1] - start) / (parts - len(chosen)), group + 1)
        start = places[group - 1]
        chosen.append(start)
    return np.array(chosen)


def _clump_ends(row_of: Integers, tie_starts: Integers) -> Integers:
    """Where a column may end: between points of different rows, and never among points with equal x."""
    lowest, highest = np.minimum.reduceat(row_of, tie_starts), np.maximum.reduceat(row_of, tie_starts)
    mixed = lowest != highest
    return np.r_[tie_starts[1:][mixed[1:] | mixed[:-1] | (lowest[1:] != lowest[:-1])], len(row_of)]


def _best_columns(
    row_of: Integers, rows: int, ends: Integers, columns: int, x_log_x: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The most mutual information that 2, 3, .. `columns` columns reach, by dynamic programming over the cuts."""
    cuts = np.r_[0, ends]
    clump_of = np.repeat(np.arange(1, len(cuts)), np.diff(cuts))
    before = np.bincount(row_of * len(cuts) + clump_of, minlength=rows * len(cuts)).reshape(rows, -1).cumsum(1)
    # least[l, t] is the least H(row | column) of the points before cut t, in at most l + 1 columns.
    least = np.empty((columns, len(cuts)), dtype=np.float32)
    for first in range(0, len(cuts), _BLOCK):
        last = min(first + _BLOCK, len(cuts))
        sizes = cuts[first:last, None] - cuts[:last]
        cost = x_log_x.take(sizes, mode="clip")
        cost -= x_log_x.take(before[:, first:last, None] - before[:, None, :last], mode="clip").sum(0)
        cost[sizes < 0] = np.inf
        least[0, first:last] = cost[:, 0]
        for level in range(1, columns):
            least[level, first:last] = (cost + least[level - 1, :last]).min(1)
    return least[0, -1] - least[1:, -1]


def f1(predicted: ArrayLike | Tensor, truth: ArrayLike | Tensor) -> float:
    """The mean over the levels of 2·hits / (predicted + true), so that a rare level counts as much as a common one."""
    predicted, truth = as_numbers(predicted), as_numbers(truth)
    if predicted.ndim != 1 or predicted.shape != truth.shape or not len(truth):
        raise InputError(f"f1 takes two vectors of one length, got shapes {predicted.shape} and {truth.shape}")
    levels, places = np.unique(np.concatenate([predicted, truth]), return_inverse=True)
    hits = np.bincount(places[: len(truth)], predicted == truth, len(levels))
    return float(np.mean(2 * hits / np.bincount(places)))


def frechet_distance(first: ArrayLike | Tensor, second: ArrayLike | Tensor) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½) between two sets of features `[N,k]` and `[M,k]`, as in FID."""
    first, second = as_numbers(first), as_numbers(second)
    if first.ndim != 2 or first.shape[1:] != second.shape[1:] or min(len(first), len(second)) < 2:
        raise InputError(f"frechet_distance takes features [N,k] and [M,k], got {first.shape} and {second.shape}")
    # With Σ = RᵀR, the trace of the root is the sum of the singular values of R₁R₂ᵀ, whatever the ranks.
    a, b = (np.asarray(np.linalg.qr(x - x.mean(0), mode="r")) / math.sqrt(len(x) - 1) for x in (first, second))
    spreads = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(np.square(first.mean(0) - second.mean(0)).sum() + spreads))


def psnr(images: Tensor, truth: Tensor) -> float:
    """In dB, for pictures in 0..1."""
    return -10 * math.log10(max((images - truth).square().mean().item(), 1e-12))


def error_ratio(predicted: Tensor, truth: Tensor, unchanged: Tensor) -> float:
    """Squared error against the true counterfactual pictures: 0 is perfect, and doing nothing scores 1."""
    return ((predicted - truth).square().sum() / (unchanged - truth).square().sum()).item()
