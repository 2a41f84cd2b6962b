"""Decides each column's kind, and which columns are concepts at all."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cvae_fast.causal.cells import Cells, has_decimal_commas, have_units, is_text, read_cells
from cvae_fast.causal.rows import canonical_order
from cvae_fast.causal.variables import (
    KINDS,
    MOST_LEVELS,
    TRUTH,
    Binary,
    Categorical,
    Continuous,
    Numbers,
    Ordered,
    Variable,
)
from cvae_fast.errors import InputError, listed, position_of, raise_together

# A kind's name, or the levels of an ordered concept in their order.
Kinds = Mapping[str, str | Sequence[str]]
# For a column's position, some rows and what else is known of each: `[rows]` and `[rows,features]`.
Evidence = Callable[[int], tuple[NDArray[np.intp], NDArray[np.floating]]]

IDENTIFIER = re.compile(
    r"(.*[\W_])?(id|idx|index|no|nr|num|number|row|key|uuid|file|filename|name|path|image|img|picture|photo)s?\.?"
    r"|(image|img|row|file)(id|num|name|path)|#|unnamed: \d+|__index_level_\d+__|",
    re.IGNORECASE,
)
MOST_ORDERED_LEVELS = 12  # whole numbers in order with more are measurements, such as degrees or years
_EVIDENCE_ROWS = 8192


class Labels(NamedTuple):
    variables: list[Variable]
    values: Numbers  # [rows,n], NaN where unknown


def read_columns(table: pd.DataFrame, kinds: Kinds | None) -> dict[str, Cells]:
    """Raises one error for all the columns that cannot be read."""
    names, kinds = [str(name) for name in table.columns], kinds or {}
    for name, kind in kinds.items():
        position_of(name, names)
        if isinstance(kind, str) and kind not in KINDS:
            raise InputError(f"the kind of {name!r} must be one of {', '.join(KINDS)}, got {kind!r}")
    columns, problems = {}, [f"{name!r} names two columns" for i, name in enumerate(names) if name in names[:i]]
    commas = has_decimal_commas(table)
    for name, (_, column) in zip(names, table.items(), strict=True):
        try:
            columns[name] = read_cells(column, kinds.get(name, "continuous") != "continuous", name in kinds, commas)
        except InputError as error:
            problems.append(str(error))
    raise_together(problems)
    return columns


def declared_kinds(table: pd.DataFrame, kinds: Kinds | None) -> Kinds:
    """The user's, and those of pandas' categorical columns."""
    types = {str(name): x.dtype for name, x in table.items() if isinstance(x.dtype, pd.CategoricalDtype)}
    own = {name: [*map(str, x.categories)] if x.ordered else "categorical" for name, x in types.items()}
    return {**own, **(kinds or {})}


def labels_of(columns: dict[str, Cells], kinds: Kinds | None, evidence: Evidence | None = None) -> Labels:
    """Whole numbers are taken to be in order unless `evidence`, by default the other columns, says otherwise."""
    if not columns:
        raise InputError("the labels have no column that holds a concept")
    evidence = evidence or other_columns(np.stack([cells.numbers for cells in columns.values()], 1))
    found = [
        _variable_of(name, cells, (kinds or {}).get(name), lambda i=i: evidence(i))  # type: ignore[misc]
        for i, (name, cells) in enumerate(columns.items())
    ]
    return Labels([variable for variable, _ in found], np.stack([numbers for _, numbers in found], 1))


def read_labels(table: pd.DataFrame, kinds: Kinds | None = None) -> Labels:
    kinds = declared_kinds(table, kinds)
    return labels_of(read_columns(table, kinds), kinds)


def identifies_rows(column: "pd.Series[Any]") -> bool:
    """Whether it numbers, names or describes the rows, and so is no concept."""
    cells = column.dropna()
    if cells.dtype.kind not in "biuf" and any(isinstance(x, (list, dict, bytes, np.ndarray)) for x in cells.iloc[:10]):
        return True
    cells = cells[cells != ""]
    if len(distinct := cells.unique()) < 3:
        return len(distinct) == 1 and is_text(distinct[0]) and distinct[0].lower() not in TRUTH  # a remark
    if all(map(is_text, distinct[:50])):
        return len(distinct) > 0.9 * len(cells) and not have_units(distinct[:50].tolist())
    if len(distinct) < len(column):
        return re.fullmatch(r"unnamed: \d+|index|", str(column.name), re.IGNORECASE) is not None
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
    whole = bool((numbers == numbers.round()).all())
    counts = whole and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())
    return counts or (whole and IDENTIFIER.fullmatch(str(column.name)) is not None)


def other_columns(values: Numbers) -> Evidence:
    order = cache(lambda: canonical_order(values))

    def evidence(position: int) -> tuple[NDArray[np.intp], Numbers]:
        rows = order()[~np.isnan(values[order(), position])][:_EVIDENCE_ROWS]
        ranks = pd.DataFrame(np.delete(values[rows], position, 1)).rank(pct=True)
        return rows, ranks.fillna(0.5).to_numpy()

    return evidence


def evidence_rows(column: Numbers, most: int = _EVIDENCE_ROWS) -> NDArray[np.intp]:
    known = np.flatnonzero(~np.isnan(column))
    return np.sort(np.random.default_rng(0).permutation(known)[: min(most, _EVIDENCE_ROWS)])


def order_by_likeness(levels: NDArray[np.intp], features: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The `count` levels along the main axis of their rows' mean `features`."""
    means, sizes = _means(levels, features - features.mean(0), count)
    if not means.any():
        return np.arange(count)
    order = np.argsort(means @ np.linalg.svd(means * sizes[:, None] ** 0.5, full_matrices=False)[2][0], kind="stable")
    return order if order[0] < order[-1] else order[::-1]


def _variable_of(
    name: str, cells: Cells, kind: str | Sequence[str] | None, evidence: Callable[[], Any]
) -> tuple[Variable, Numbers]:
    numbers, words = cells
    distinct = np.unique(numbers[~np.isnan(numbers)])
    whole = bool(np.isfinite(distinct).all() and (distinct == distinct.round()).all())
    if kind == "continuous" or (kind is None and len(distinct) != 2 and not (words or whole)):
        return Continuous(name), numbers
    if len(distinct) > MOST_LEVELS and (kind or words):
        raise InputError(
            f"{name!r} has {len(distinct):,} different values, and a concept may have {MOST_LEVELS:,} levels"
        )
    if kind == "binary" and len(distinct) > 2:
        raise InputError(f"{name!r} has {len(distinct)} different values, so it is not binary")
    if len(distinct) > MOST_LEVELS or (len(distinct) < 2 and not words):
        return Continuous(name), numbers
    levels = (
        tuple(words[int(i)] for i in distinct)
        if words
        else tuple((distinct.astype(int) if whole else distinct).tolist())
    )
    places = np.searchsorted(distinct, numbers)
    if words:
        order = np.arange(len(levels))
        if kind and not isinstance(kind, str):
            if missing := [str(word) for word in levels if word not in kind]:
                raise InputError(f"the order given for {name!r} lacks {listed(missing)}")
            order = np.argsort([kind.index(word) for word in levels])
        elif kind == "ordered":
            rows, features = evidence()
            order = order_by_likeness(places[rows], features, len(levels))
        levels, numbers = tuple(levels[i] for i in order), np.append(np.argsort(order), np.nan)[places]
    if len(levels) == 2:
        return Binary(name, levels), numbers
    if kind or words:
        return (Categorical if kind in (None, "categorical") else Ordered)(name, levels), numbers
    if distinct[0] >= -1:  # class codes go no lower
        rows, features = evidence()
        if _neighbours_differ(places[rows], features, len(levels)):
            return Categorical(name, levels), numbers
    return (Ordered(name, levels) if len(levels) <= MOST_ORDERED_LEVELS else Continuous(name)), numbers


def _neighbours_differ(levels: NDArray[np.intp], features: NDArray[np.floating], count: int) -> bool:
    """Whether consecutive levels are clearly about as unlike as any two, as class codes are.

    Squared distances between the levels' means are products over two halves of the rows, which has no bias.
    """
    by_level = np.argsort(levels, kind="stable")
    (first, sizes), (second, other_sizes) = (
        _means(levels[x], features[x], count) for x in (by_level[::2], by_level[1::2])
    )
    present = np.minimum(sizes, other_sizes) > 0
    if present.sum() < 3 or not features.size:
        return False
    first, second, sizes = first[present], second[present], np.minimum(sizes, other_sizes)[present]
    weights = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    near = np.average((np.diff(first, axis=0) * np.diff(second, axis=0)).sum(1), weights=weights)
    centred = [x - np.average(x, axis=0, weights=sizes) for x in (first, second)]
    apart = 2 * np.average((centred[0] * centred[1]).sum(1), weights=sizes) / (1 - ((sizes / sizes.sum()) ** 2).sum())
    noise = features - _means(levels, features, count)[0][levels]
    chance = np.linalg.norm(noise.T @ noise) / len(noise) * (1.5 * len(weights)) ** 0.5 / weights.sum()
    # On a straight line the ratio is 0.5 for three levels, and falls with their square.
    return bool(near > 4 * chance and near > (0.4 + 1.1 / len(sizes)) * apart)


def _means(levels: NDArray[np.intp], features: NDArray[np.floating], count: int) -> tuple[Numbers, NDArray[np.intp]]:
    means = pd.DataFrame(features).groupby(levels).mean().reindex(range(count), fill_value=0)
    return means.to_numpy(np.float64), np.bincount(levels, minlength=count)
