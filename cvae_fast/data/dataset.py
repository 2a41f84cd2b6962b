"""Labelled pictures, split for training and testing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from cvae_fast.causal.rows import best_labelled_first
from cvae_fast.causal.variables import Level, Variable, levels_of
from cvae_fast.data.pixels import ImageShape
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.scenes import Scene
from cvae_fast.data.splits import Keys, keys_of

_BYTES_PER_CHUNK = 32 << 20


@dataclass(frozen=True)
class Split:
    images: Tensor  # uint8 [N,C,H,W]
    labels: Tensor  # [N,n], NaN where unknown; float32 unless that would lose their resolution
    # Lets go of the pages of `images` that have been read, if it is mapped from a file.
    release: Callable[[], None] = field(default=lambda: None, repr=False)
    # [N,2]: each picture's hash before it was prepared, and its place in the source.
    sources: Keys | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def keys(self) -> Keys:
        """Tell the pictures apart, at whatever size they were loaded."""
        return self.sources[:, 0] if self.sources is not None and len(self.sources) == len(self) else self.pixel_keys()

    def pixel_keys(self) -> Keys:
        return np.concatenate([keys_of(chunk.numpy()) for chunk in self.chunks()])

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images.index_select(0, rows)
        self.release()
        return images, self.labels[rows]

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """At most `count` rows, always the same ones, spread at random."""
        return self.take(self._shuffled()[:count].sort().values)

    def by_labels(self) -> Tensor:
        """The rows with the most labels first, and otherwise at random."""
        return best_labelled_first(self.labels, self._shuffled())

    def chunks(self, rows: Tensor | None = None) -> Iterator[Tensor]:
        """The pictures in `rows`, by default all, a few at a time."""
        size = max(1, _BYTES_PER_CHUNK // self.images.shape[1:].numel())
        for chunk in self.images.split(size) if rows is None else (self.images[part] for part in rows.split(size)):
            yield chunk
            self.release()

    def _shuffled(self) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Data:
    variables: list[Variable]
    train: Split
    test: Split
    preparation: Preparation
    validation: Split | None = None  # only where the source has all three parts
    scene: Scene | None = None  # the simulator, for scoring only
    origin: dict[str, Any] | None = None  # the arguments with which `load_data` reads it again
    left_out: tuple[str, ...] = ()  # columns that number, name or describe the rows

    @property
    def concepts(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def levels(self) -> dict[str, list[Level]]:
        return levels_of(self.variables)

    @property
    def image_shape(self) -> ImageShape:
        return self.preparation.shape

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.validation, self.test) if split is not None]

    def without_constants(self) -> "Data":
        """Without the concepts that have one value throughout, unless all have."""
        labels = torch.cat([split.labels for split in self.splits])
        kept = [i for i, column in enumerate(labels.T) if len(column[~column.isnan()].unique()) != 1]
        if len(kept) in (0, len(self.variables)):
            return self
        parts = {name: getattr(self, name) for name in ("train", "validation", "test")}
        return replace(
            self,
            variables=[self.variables[i] for i in kept],
            left_out=(*self.left_out, *(name for i, name in enumerate(self.concepts) if i not in kept)),
            **{name: split and replace(split, labels=split.labels[:, kept]) for name, split in parts.items()},
        )

    @property
    def digest(self) -> str:
        """Of the concepts, and of every label and pixel in every part."""
        digest = xxhash.xxh3_128(repr([self.variables, [split.images.shape for split in self.splits]]).encode())
        for split in self.splits:
            digest.update(split.labels.contiguous().numpy().data)
            for chunk in split.chunks():
                digest.update(chunk.contiguous().numpy().data)
        return digest.hexdigest()
