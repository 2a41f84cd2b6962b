"""Labelled pictures, split for training and testing."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.data.scenes import Scene

_BYTES_PER_CHUNK = 32 << 20


@dataclass(frozen=True)
class Split:
    images: Tensor  # uint8 [N,C,H,W]
    labels: Tensor  # float32 [N,n], NaN where unknown
    # Lets go of the pages of `images` that have been read, if it is mapped from a file.
    release: Callable[[], None] = field(default=lambda: None, repr=False)

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images.index_select(0, rows)
        self.release()
        return images, self.labels[rows]

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """At most `count` rows, always the same ones, spread at random."""
        return self.take(self._shuffled()[:count].sort().values)

    def best_labelled(self, count: int) -> Tensor:
        """The numbers of at most `count` rows: those with the most labels, and otherwise at random."""
        rows = self._shuffled()
        return rows[self.labels[rows].isnan().sum(1).argsort(stable=True)][:count].sort().values

    def chunks(self, rows: Tensor | None = None) -> Iterator[Tensor]:
        """The pictures in `rows`, by default all, a few at a time."""
        size = max(1, _BYTES_PER_CHUNK // self.images[0].numel())
        for chunk in self.images.split(size) if rows is None else (self.images[part] for part in rows.split(size)):
            yield chunk
            self.release()

    def _shuffled(self) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Data:
    concepts: list[str]
    train: Split
    test: Split
    scene: Scene | None = None  # the simulator, for scoring only
    origin: dict[str, Any] | None = None  # the arguments with which `load_data` reads it again

    @property
    def image_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.train.images.shape[1:]
        return channels, height, width

    @property
    def digest(self) -> str:
        """Tells data sets apart, by their concepts, their training labels and a sample of those pictures."""
        digest = hashlib.sha256(repr(self.concepts).encode())
        for tensor in (self.train.labels, self.train.sample(256)[0]):
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


def held_out_fifth(labels: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The same rows on every call: a fifth of the labelled ones, and a fifth of the others."""
    rows = np.random.default_rng(0).permutation(len(labels))
    held_out = np.zeros(len(labels), dtype=bool)
    held_out[rows[np.argsort(np.isnan(labels[rows]).all(1), kind="stable")][::5]] = True
    return held_out
