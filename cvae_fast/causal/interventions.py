"""What a user asks to set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cvae_fast.causal.variables import Numbers, Variable
from cvae_fast.errors import InputError, position_of

Settings = Mapping[str, Any]


def settings_of(do: Settings, variables: Sequence[Variable], count: int, partial: bool = False) -> dict[int, Numbers]:
    """The `count` values to set, under each concept's position. If `partial`, `do` may hold NaN too."""
    settings, names = {}, [variable.name for variable in variables]
    for name, value in do.items():
        variable = variables[column := position_of(str(name), names)]
        given = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else np.asarray(value)
        if given.size not in (1, count):
            raise InputError(f"{name!r} needs one value or {count}, one for each image or row; got {given.size}")
        given = given.flatten()
        if given.dtype.kind not in "biuf":
            given = np.array([np.nan if pd.isna(x) else variable.number_of(x) for x in given.tolist()])
        numbers = given.astype(np.float64)
        if np.isinf(numbers).any() or (np.isnan(numbers).any() and not partial):
            raise InputError(f"the value for {name!r} is not a finite number")
        numbers[~np.isnan(numbers)] = variable.settable(numbers[~np.isnan(numbers)])
        settings[column] = numbers if len(numbers) == count else numbers.repeat(count)
    return settings


def settings_table(do: Settings, variables: Sequence[Variable], count: int, partial: bool = False) -> Tensor:
    """float64 `[count,n]` with the values to set, and NaN elsewhere."""
    table = np.full((count, len(variables)), np.nan)
    for column, numbers in settings_of(do, variables, count, partial).items():
        table[:, column] = numbers
    return torch.from_numpy(table)


def labels_table(labels: Any, variables: Sequence[Variable], count: int) -> Tensor:
    """Likewise, from a DataFrame, a dict or `[count,n]` numbers."""
    names = [variable.name for variable in variables]
    if isinstance(labels, pd.DataFrame) and set(labels) & set(names):
        labels = {name: labels[name] for name in names if name in labels}
    elif not isinstance(labels, (Mapping, pd.DataFrame)):
        labels = torch.as_tensor(labels, dtype=torch.float64)
        if labels.shape != (count, len(names)):
            raise InputError(f"labels must have shape [{count}, {len(names)}], got {list(labels.shape)}")
        labels = dict(zip(names, labels.T, strict=True))
    return settings_table(labels, variables, count, partial=True)


def table_of(values: Any, variables: Sequence[Variable]) -> pd.DataFrame:
    numbers = np.atleast_2d(torch.as_tensor(values, dtype=torch.float64).detach().cpu().numpy())
    if numbers.shape[1:] != (len(variables),):
        raise InputError(f"values must have shape [B, {len(variables)}], got {list(numbers.shape)}")
    return pd.DataFrame({x.name: x.shown(column) for x, column in zip(variables, numbers.T, strict=True)})
