"""The pictures that a model may be scored on."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cvae_fast.causal.variables import Variable
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_bytes
from cvae_fast.errors import InputError, listed
from cvae_fast.models.interface import ConceptModel
from cvae_fast.runs.format1 import pictures_seen


class HeldOut:
    """Every picture of `data` that the model has neither trained nor validated on: the test part of its own data,
    and all of a new set. Pictures and labels are in the model's own terms."""

    def __init__(self, model: ConceptModel, data: Data) -> None:
        if data.concepts != model.concepts:
            raise InputError(f"the model has the concepts {model.concepts}, but the data has {data.concepts}")
        seen, splits = model.seen, data.splits
        if seen is None and "digest" in model.origin and (seen := pictures_seen(data, model.origin["digest"])) is None:
            _check_unrelated(model, data)
        elif seen is None:  # one of the authors' checkpoints, which trained on the published split
            splits = [data.test]
        unseen = (~np.isin(split.keys, [] if seen is None else seen) for split in splits)
        self._parts = [(split, torch.from_numpy(np.flatnonzero(x))) for split, x in zip(splits, unseen, strict=True)]
        labels = torch.cat([split.labels[rows] for split, rows in self._parts])
        if not len(labels):
            raise InputError("the run has trained on every one of these pictures, so none is left to score")
        self.labels = torch.stack([*map(_translated, labels.T, data.variables, model.variables)], 1)
        self._own, self._wanted = data.preparation, model.preparation

    def chunks(self) -> Iterator[Tensor]:
        return (self._prepared(x) for split, rows in self._parts if len(rows) for x in split.chunks(rows))

    def sample(self, count: int) -> Split:
        """At most `count` of them, always the same ones."""
        chosen = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))[:count].sort().values
        images, first = [], 0
        for split, rows in self._parts:
            images.append(split.take(rows[chosen[(chosen >= first) & (chosen < first + len(rows))] - first])[0])
            first += len(rows)
        return Split(self._prepared(torch.cat(images)), self.labels[chosen])

    def _prepared(self, images: Tensor) -> Tensor:
        own, wanted = self._own.span, self._wanted.span
        if own and wanted and own != wanted:  # each set was scaled from its own range
            images = as_bytes(
                ((own[0] + images * ((own[1] - own[0]) / 255) - wanted[0]) / (wanted[1] - wanted[0])).clamp(0, 1)
            )
        return self._wanted.batch_of(images)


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
