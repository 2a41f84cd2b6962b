"""True pairs: real pictures that differ only in one concept and its descendants, as in a set shot on a grid."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.data.pixels import as_floats
from cvae_fast.scoring.held_out import HeldOut

_FEWEST = 16
_DISTINCT = 0.9  # of the rows of labels
_REPEATS = 4  # of each value, on average
_PROBES, _MOST_PARTNERS, _CLOSER = 24, 32, 0.75


class Pairs:
    """`downstream` `[n,n]` marks in row `i` the concept `i` and its descendants."""

    def __init__(self, held_out: HeldOut, downstream: Tensor) -> None:
        self._held_out, self._rng = held_out, np.random.default_rng(0)
        self._table = pd.DataFrame(held_out.labels.numpy()).dropna()
        self._are_true = self._tell_apart([*self._table])
        if self._are_true:
            self._groups = [self._grouped(i, np.flatnonzero(~own).tolist()) for i, own in enumerate(downstream.numpy())]
            self._are_true = self._labels_decide_pictures()

    def of(self, concept: int, rows: Tensor) -> tuple[Tensor, Tensor] | None:
        """Those of the `rows` that have a partner, and one for each: a held-out one if there is any."""
        found, unseen = {}, self._held_out.rows.numpy()
        for row in rows.tolist() if self._are_true else ():
            if len(partners := self._partners(concept, row)):
                new = partners[np.isin(partners, unseen)]
                found[row] = int(self._rng.choice(new if len(new) else partners))
        return (torch.tensor([*found]), torch.tensor([*found.values()])) if len(found) >= _FEWEST else None

    def _grouped(self, concept: int, staying: list[int]) -> "pd.Series[int]":
        """Partners share a number. Descendants may differ only if the other labels alone tell the pictures apart."""
        if not self._tell_apart([concept, *staying]):
            staying = [column for column in range(self._table.shape[1]) if column != concept]
        on_a_grid = staying and _REPEATS * self._table[concept].nunique() <= len(self._table)
        return self._table.groupby(staying).ngroup() if on_a_grid else self._table.index.to_series()

    def _tell_apart(self, columns: list[int]) -> bool:
        return bool((~self._table.duplicated(columns)).sum() > _DISTINCT * len(self._table))

    def _partners(self, concept: int, row: int) -> NDArray[np.intp]:
        if row not in self._table.index:
            return np.empty(0, np.intp)
        groups, values = self._groups[concept], self._table[concept]
        return groups.index.to_numpy()[(groups.to_numpy() == groups[row]) & (values.to_numpy() != values[row])]

    def _labels_decide_pictures(self) -> bool:
        """If much varies that has no label, a picture's nearest partner is no nearer than the nearest of as many
        random pictures."""
        ratios = []
        for row in self._rng.permutation(self._table.index)[:_PROBES].tolist():
            partners = np.concatenate([self._partners(i, row) for i in range(len(self._groups))])
            if count := len(partners := self._rng.permutation(partners)[:_MOST_PARTNERS]):
                others = self._rng.choice(self._table.index.drop(row), count)
                images = as_floats(self._held_out.take(torch.from_numpy(np.r_[row, partners, others])).images)
                paired, random = (images[1:] - images[0]).square().sum((1, 2, 3)).view(2, -1).amin(1)
                ratios.append(paired < _CLOSER * random)
        return 2 * sum(ratios) > len(ratios)
