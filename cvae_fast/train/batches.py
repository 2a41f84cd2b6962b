"""Each step's inputs, as a function of the seed and the step alone."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.data.dataset import Split
from cvae_fast.models.recipe import Recipe

_CANDIDATES = 2048  # rows that a recipe may choose a batch from


class Batches:
    """Of the `rows` of `split`. Process `rank` of `world` gets its own slice of one batch, `world` times as large."""

    def __init__(
        self, split: Split, rows: Tensor, recipe: Recipe, seed: int, device: torch.device, rank: int = 0, world: int = 1
    ) -> None:
        self.split, self._seed, self.device, self._choose_rows = split, seed, device, recipe.choose_rows
        size, self._rows = recipe.batch_size, rows.numpy()
        self._shape, self._own = (size * world, recipe.noise_size), slice(rank * size, (rank + 1) * size)
        self._labelled = self._rows[~split.labels[rows].isnan().all(1).numpy()]
        self._shuffled = lru_cache(1)(lambda epoch: np.random.default_rng([seed, epoch, 1]).permutation(rows.numpy()))
        fits = device.type == "cuda" and split.images.nbytes < torch.cuda.mem_get_info(device)[0] / 2
        self._resident = (split.images.to(device), split.labels.to(device)) if fits else None

    def __call__(self, step: int, progress: float) -> tuple[Tensor, ...]:
        return self.gathered(*self.draw(step, progress))

    def gathered(self, numbers: Tensor, *rows_or_batch: Tensor) -> tuple[Tensor, ...]:
        """Images, labels, noise and progress. This part may be captured."""
        images, labels = (x[rows_or_batch[0]] for x in self._resident) if self._resident else rows_or_batch
        return images, labels, numbers[:-1].view(len(images), -1), numbers[-1]

    def draw(self, step: int, progress: float) -> tuple[Tensor, ...]:
        """What `gathered` takes, on the device. Nothing here waits for a GPU."""
        rng, size = np.random.default_rng([self._seed, step]), _CANDIDATES if self._choose_rows else self._shape[0]
        rows = rng.choice(self._rows, size) if self._choose_rows else self._in_turn(step * size, size)
        # Where labels are scarce, half of each batch still has them.
        if 2 * len(self._labelled) < len(self._rows):
            rows = np.where(rng.random(size) < 0.5, rng.choice(self._labelled, size), rows)
        noise = rng.standard_normal(self._shape, dtype=np.float32)
        if self._choose_rows:
            rows = self._choose_rows(rows, noise, rng)
        own_rows, numbers = map(torch.from_numpy, (rows[self._own], np.append(noise[self._own], np.float32(progress))))
        return tuple(map(self._send, (numbers, *([own_rows] if self._resident else self.split.take(own_rows)))))

    def _in_turn(self, first: int, count: int) -> NDArray[np.int64]:
        """Epoch after epoch, each shuffled anew. Drawn at random, some rows of a large set would never be seen."""
        size, last = len(self._rows), first + count - 1
        epochs = range(first // size, last // size + 1)
        parts = [self._shuffled(epoch)[max(0, first - epoch * size) : last + 1 - epoch * size] for epoch in epochs]
        return np.concatenate(parts)

    def _send(self, x: Tensor) -> Tensor:
        return x.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else x.to(self.device)
