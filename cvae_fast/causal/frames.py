"""A user's DataFrame as the numbers of known concepts, and back in the user's own spelling."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cvae_fast.causal.cells import has_decimal_commas, is_unknown, read_cells
from cvae_fast.causal.variables import Numbers, Variable
from cvae_fast.errors import InputError, listed


def check_table(table: object) -> None:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be a pandas DataFrame, got {type(table).__name__}")


class Frame:
    """`numbers` is `[n,rows]`, with NaN where unknown. The table may have other columns too, in any order."""

    def __init__(self, table: pd.DataFrame, variables: Sequence[Variable]) -> None:
        check_table(table)
        names = [str(name) for name in table.columns]
        if wrong := [repr(x.name) for x in variables if names.count(x.name) != 1]:
            raise InputError(f"the table needs exactly one column for {listed(wrong)}")
        self._table, self._variables, self._places = table, variables, [names.index(x.name) for x in variables]
        self._columns = [column for _, column in table.items()]
        commas = any(column.dtype.kind == "O" for column in self._columns) and has_decimal_commas(table)
        self.numbers = np.stack(
            [_numbers_of(self._columns[k], x, commas) for k, x in zip(self._places, variables, strict=True)]
        )

    def with_numbers(self, changed: Mapping[int, Numbers]) -> pd.DataFrame:
        """A copy of the table, with new numbers for some concepts."""
        columns: dict[int, Any] = dict(enumerate(self._columns))
        for i, numbers in changed.items():
            columns[self._places[i]] = _like(columns[self._places[i]], self.numbers[i], numbers, self._variables[i])
        arrays = {k: x.array if isinstance(x, pd.Series) else x for k, x in columns.items()}
        return pd.DataFrame(arrays, self._table.index).set_axis(self._table.columns, axis=1)

    def of_concepts(self, numbers: Numbers) -> pd.DataFrame:
        """With the table's index, and its names for the concepts."""
        return pd.DataFrame(numbers, self._table.index, self._table.columns[self._places])


def _numbers_of(column: "pd.Series[Any]", variable: Variable, commas: bool) -> Numbers:
    if variable.in_words:
        codes, cells = pd.factorize(column)
        known = [
            np.nan if is_unknown(cell) and cell not in variable.levels else variable.number_of(str(cell))
            for cell in cells
        ]
        return np.array([*known, np.nan])[codes]
    numbers = read_cells(column, False, True, commas).numbers
    if np.isinf(numbers).any():
        raise InputError(f"{variable.name!r} holds an infinite value")
    if variable.levels:
        numbers = numbers.copy()
        numbers[~np.isnan(numbers)] = variable.settable(numbers[~np.isnan(numbers)])
    return numbers


def _like(column: "pd.Series[Any]", old: Numbers, new: Numbers, variable: Variable) -> Any:
    if column.dtype.kind == "M":
        return pd.Series(pd.to_datetime(new, unit="s", utc=True)).dt.tz_convert(column.dt.tz)
    if not variable.levels:
        return new
    # Each level as the column first spells it, such as True or "yes" for 1.
    seen, first = np.unique(old, return_index=True)
    spellings = dict(zip(variable.numbers, variable.levels, strict=True)) | dict(
        zip(seen, column.iloc[first], strict=True)
    )
    if column.dtype.kind == "b":
        return pd.Series(new).astype("boolean" if np.isnan(new).any() else column.dtype)
    cells = pd.Series(new).map(spellings)
    if isinstance(column.dtype, pd.CategoricalDtype) and cells.dropna().isin(column.dtype.categories).all():
        return cells.astype(column.dtype)
    return cells
