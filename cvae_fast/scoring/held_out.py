"""The pictures that a model may be scored on."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cvae_fast.causal.variables import Numbers, Variable
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_bytes
from cvae_fast.errors import InputError, listed
from cvae_fast.models.interface import ConceptModel
from cvae_fast.runs.format1 import pictures_seen


class HeldOut:
    """The pictures of `data` in the model's own terms, numbered through all its parts.

    `rows` are those that the model has neither trained nor validated on: the test part of its own data, and all of
    a new set. `training` are those of the training part, which a judge may learn from.
    """

    def __init__(self, model: ConceptModel, data: Data) -> None:
        if data.concepts != model.concepts:
            raise InputError(f"the model has the concepts {model.concepts}, but the data has {data.concepts}")
        seen, keys = model.seen, np.concatenate([split.keys for split in data.splits])
        if seen is None and "digest" in model.origin and (seen := pictures_seen(data, model.origin["digest"])) is None:
            _check_unrelated(model, data)
        unseen = ~np.isin(keys, [] if seen is None else seen)
        if seen is None and "digest" not in model.origin:  # the authors' checkpoints trained on the published split
            unseen[: len(keys) - len(data.test)] = False
        self.rows, self.training = torch.from_numpy(np.flatnonzero(unseen)), torch.arange(len(data.train))
        if not len(self.rows):
            raise InputError("the run has trained on every one of these pictures, so none is left to score")
        labels = torch.cat([split.labels for split in data.splits])
        self.labels = torch.stack([*map(_translated, labels.T, data.variables, model.variables)], 1)
        self._splits, self._own, self._wanted = data.splits, data.preparation, model.preparation

    def chunks(self, rows: Tensor) -> Iterator[Tensor]:
        """The pictures in `rows`, which are in rising order, a few at a time."""
        for split in self._splits:
            if len(own := rows[(rows >= 0) & (rows < len(split))]):
                yield from map(self._prepared, split.chunks(own))
            rows = rows - len(split)

    def take(self, rows: Tensor) -> Split:
        distinct, places = rows.unique(return_inverse=True)
        return Split(torch.cat([*self.chunks(distinct)])[places], self.labels[rows])

    def choose(self, count: int, evenly: Tensor | None = None) -> Tensor:
        """At most `count` of `rows`, always the same ones, and as few as can be that a judge has learned from.
        `evenly` is a column of `labels`, whose levels are then about equally common."""
        rows = self.rows[torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(0))]
        rows = rows if evenly is None else rows[turns_of(evenly[rows]).argsort(stable=True)]
        return rows[(rows < len(self.training)).byte().argsort(stable=True)][:count].sort().values

    def sample(self, count: int) -> Split:
        return self.take(self.choose(count))

    def _prepared(self, images: Tensor) -> Tensor:
        own, wanted = self._own.span, self._wanted.span
        if own and wanted and own != wanted:  # each set was scaled from its own range
            images = as_bytes(
                ((own[0] + images * ((own[1] - own[0]) / 255) - wanted[0]) / (wanted[1] - wanted[0])).clamp(0, 1)
            )
        return self._wanted.batch_of(images)


def spread[Rows: (Tensor, Numbers)](rows: Rows, most: int) -> Rows:
    """At most so many, at even steps."""
    return rows[:: max(1, -(-len(rows) // most))]


def turns_of(levels: Tensor) -> Tensor:
    """How many earlier rows have each row's level; infinite where that is unknown."""
    turns = pd.Series(levels.numpy()).groupby(levels.numpy()).cumcount()
    return torch.tensor(turns.to_numpy(np.float64)).nan_to_num(torch.inf)


def _check_unrelated(model: ConceptModel, data: Data) -> None:
    """For a run of format 1, and data that is not exactly what it trained on."""
    place = (model.origin["data"] or {}).get("source")
    if place and data.origin and Path(place) == Path(data.origin.get("source", "")).expanduser():
        raise InputError(f"{place} has changed, and this run of format 1 does not record which pictures it trained on")
    warnings.warn("a run of format 1 does not record its pictures; these are all taken to be new", stacklevel=2)


def _translated(labels: Tensor, own: Variable, wanted: Variable) -> Tensor:
    """Another set may have fewer words, and so other numbers for them."""
    if not (own.in_words or wanted.in_words):
        return labels
    if unknown := [str(level) for level in own.levels or ["numbers"] if level not in wanted.levels]:
        raise InputError(f"the model has no such levels of {own.name!r}: {listed(unknown)}")
    numbers = labels.new_tensor([*map(wanted.levels.index, own.levels), torch.nan])
    return numbers[labels.nan_to_num(-1).long()]
