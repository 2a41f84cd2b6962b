"""The labels as graph learning sees them: checked, free of units, and in an order that the user did not choose."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cvae_fast.causal.algebra import standardised
from cvae_fast.causal.kinds import MOST_ORDERED_LEVELS, Labels, order_by_likeness, other_columns
from cvae_fast.causal.rows import canonical_order
from cvae_fast.causal.variables import Categorical
from cvae_fast.errors import InputError, raise_together

FEWEST_ROWS = 20
MOST_COLUMNS = 1024
# More rows than this change the scores by less than the small networks' own fitting error.
_MOST_ROWS = 4096
_RARE_ROWS = 256  # of a binary column's rarer level are kept, if there are that many
PILED_UP = 0.25  # of the rows, on one value
_HEAVY_TAILED = 0.85  # correlation with its own normal scores; an exponential has 0.9, a log-normal 0.76


def check_columns(values: NDArray[np.float64], names: Sequence[str], allow_twins: bool = False) -> None:
    """Raises one error for all the columns of `values` `[N,n]` that nothing can be learned from."""
    if not 0 < len(names) <= MOST_COLUMNS:
        raise InputError(f"there must be 1 to {MOST_COLUMNS} concepts, got {len(names)}")
    problems = [f"{name!r} names two columns" for i, name in enumerate(names) if name in names[:i]]
    seen: dict[bytes, str] = {}
    for name, column in zip(names, values.T, strict=True):
        known = column[~np.isnan(column)]
        if len(known) < FEWEST_ROWS:
            problems.append(f"too few rows: {name!r} has {len(known)} values, and needs {FEWEST_ROWS}")
        elif np.isinf(known).any():
            problems.append(f"{name!r} holds an infinite value")
        elif known.min() == known.max():
            problems.append(f"{name!r} is constant")
        elif not allow_twins:
            # Ranks would also match a rising function of the column, which is a legitimate effect.
            shape = np.nan_to_num(standardised(column), nan=np.pi)
            if (twin := seen.setdefault(hashlib.sha1((shape.round(7) + 0).tobytes()).digest(), name)) != name:
                problems.append(f"{name!r} duplicates {twin!r}")
    raise_together(problems)


def is_fine(values: ArrayLike) -> bool:
    """Whether there are enough different ones to show the shape of their noise."""
    return len(np.unique(values)) > MOST_ORDERED_LEVELS


def with_classes_in_order(labels: Labels) -> NDArray[np.float64]:
    """The values, with each categorical column renumbered so that like classes are neighbours. Then nothing depends
    on their names, and the stages that take every column for a number see a smooth dependence."""
    classes = [i for i, variable in enumerate(labels.variables) if isinstance(variable, Categorical)]
    values = labels.values.copy()
    for i in classes:  # by frequency, which neither renaming nor the rows' order changes
        known = ~np.isnan(values[:, i])
        _, level, counts = np.unique(values[known, i], return_inverse=True, return_counts=True)
        values[known, i] = np.argsort(np.argsort(counts, kind="stable"))[level]
    for i in classes:
        rows, features = other_columns(values)(i)
        known = ~np.isnan(values[:, i])
        order = order_by_likeness(values[rows, i].astype(np.intp), features, int(values[known, i].max()) + 1)
        values[known, i] = np.argsort(order)[values[known, i].astype(np.intp)]
    return values


@dataclass(frozen=True)
class Columns:
    """Every tensor is `[n,N]`, or `[n]`. An unknown value is 0 in `values`."""

    order: NDArray[np.intp]  # the user's position of each column
    first: Tensor  # [N]: the first row of each object, where objects have several
    values: Tensor  # standardised, and as normal scores if heavy-tailed
    raw: Tensor  # only standardised
    known: Tensor
    binary: Tensor
    step: Tensor  # the gap between a rounded column's levels
    categorical: Tensor
    classes: Tensor  # a categorical column's, numbered from 0; otherwise 0
    fine: Tensor  # whether it is a number that `is_fine`
    measured: Tensor  # and is not piled up on one of them
    repeated: Tensor  # whether it describes such objects

    @property
    def targets(self) -> Tensor:
        """`values`, with binary columns as 0 and 1."""
        return torch.where(self.binary[:, None], (self.values > 0).float(), self.values)

    @classmethod
    def of(cls, values: NDArray[np.float64], categorical: NDArray[np.bool_], rng: np.random.Generator) -> "Columns":
        values = values[_chosen_rows(values, rng)]
        scores = np.stack([_normal_scores_if_heavy_tailed(column) for column in values.T], axis=1)
        centred, raw = standardised(scores), standardised(values)
        known = ~np.isnan(centred)
        levels = [np.unique(column[mask]) for column, mask in zip(centred.T, known.T, strict=True)]
        binary = np.array([len(level) == 2 for level in levels])
        step = np.array([np.median(np.diff(level)) if len(level) > 2 else 0 for level in levels])
        scaled = np.nan_to_num(centred)
        # One random projection fixes each column's sign and place, whatever they were in the user's table.
        key = rng.normal(size=len(scaled)) @ scaled
        order = np.argsort(np.abs(key))
        signed, raw = ((np.nan_to_num(x) * np.where(key < 0, -1, 1)).round(5) for x in (centred, raw))
        classes = np.where(categorical & known, values, 0).astype(np.int64)
        # A column with many rows on one value, as an amount that is often zero, is no measurement with added noise.
        commonest = np.array(
            [np.unique(x[own], return_counts=True)[1].max(initial=0) for x, own in zip(values.T, known.T, strict=True)]
        )
        fine = ~categorical & np.array([*map(is_fine, levels)])
        measured = fine & (commonest < PILED_UP * known.sum(0))
        repeated, first = _repeats(values, measured)
        arrays = signed, raw, known, binary, step, categorical, classes, fine, measured, repeated
        tensors = (torch.tensor(np.ascontiguousarray(x.T[order])) for x in arrays)
        return cls(order, torch.from_numpy(first), *(x.float() if x.is_floating_point() else x for x in tensors))

    def usable(self, effects: Tensor, parents: Tensor) -> Tensor:
        """`[F,N]`: one for the rows that count for each family, and zero for the others."""
        of_objects = self.repeated[effects] & self.repeated[parents].any(1)
        return (self.known[effects] & self.known[parents].all(1) & (self.first | ~of_objects[:, None])).float()

    def rows_of(self, effect: int, parents: Sequence[int]) -> Tensor:
        """Likewise for one family, as a mask `[N]`."""
        return self.usable(torch.tensor([effect]), torch.tensor([parents], dtype=torch.int64))[0] > 0


def _chosen_rows(values: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.intp]:
    """In random order. If there are too many: some of each rare level, and then the best-labelled."""
    rows = canonical_order(values)[rng.permutation(len(values))]
    rank = np.isnan(values).sum(1)[rows]
    count, rare = min(_MOST_ROWS, (rank < values.shape[1]).sum()), []
    for column in values[rows].T if count == _MOST_ROWS else ():
        sides = [np.flatnonzero(column == end) for end in (np.nanmin(column), np.nanmax(column))]
        if sum(map(len, sides)) == np.isfinite(column).sum() and min(map(len, sides)) * count < _RARE_ROWS * len(rows):
            rare.append(min(sides, key=len))
    for places in rare:
        rank[places[: min(_RARE_ROWS, count // (4 * len(rare)))]] = -1
    return rows[np.sort(np.argsort(rank, kind="stable")[:count])]


def _repeats(values: NDArray[np.float64], measured: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which columns describe objects that have several rows each, and the first row of each object. A measurement
    that recurs gives them away, if the same values of other columns come with it."""
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in values.T])
    counts, first = codes.max(1) + 1, np.ones(len(values), dtype=bool)
    for anchor in sorted(np.flatnonzero(measured & (2 * counts <= len(values))), key=lambda i: -counts[i])[:8]:
        pairs = np.array([len(np.unique(own * counts[anchor] + codes[anchor])) for own in codes])
        if (together := pairs <= 1.25 * counts[anchor]).sum() > 1:
            first[:] = False
            first[np.unique(codes[together], axis=1, return_index=True)[1]] = True
            return together, first
    return np.zeros_like(measured), first


def _normal_scores_if_heavy_tailed(column: NDArray[np.float64]) -> NDArray[np.float64]:
    """A heavy-tailed column becomes its normal scores, or a few rows would decide every fit. Others stay."""
    known = ~np.isnan(column)
    if len(np.unique(column[known])) <= 2:
        return column
    scores = np.full_like(column, np.nan)
    scores[known] = normal_scores(torch.from_numpy(column[known])).numpy()
    return scores if np.corrcoef(scores[known], column[known])[0, 1] < _HEAVY_TAILED else column


def normal_scores(x: Tensor) -> Tensor:
    _, level, counts = x.unique(return_inverse=True, return_counts=True)
    return torch.special.ndtri((counts.cumsum(0) - counts.double() / 2) / len(x)).to(x.dtype)[level]
