"""Scores families: a concept with one choice of parents. Thousands are fitted in one call, along the G axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cvae_fast.causal.discovery.classes import class_means, class_surprise
from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.noise import gains_over_gaussian, saturating_cost
from cvae_fast.causal.discovery.regression import RESOLUTION, Mechanism, Regressions, residuals

_STEPS, _BATCH, _RATE = 500, 128, 0.06
_MOST_EPOCHS = 80
_FAMILIES_PER_CALL = 256
_BLOCKS = 32  # the bootstrap draws whole blocks of rows, which errs towards doubt when they are few
_FIT_ERROR = 0.008  # nats: how far a fitted score may be from the best one, however many rows there are
_PARENT_COST = 0.006  # nats that a parent must gain, beyond what it would by chance
_CHANCE = 1.3  # times the gain measured on noise, to cover its scatter
_SPREAD = 0.75  # credit for a varying spread; in full, it would also excuse additive noise read backwards
_CHANCE_FITS = 8
_FREE_NUMBER = 0.75  # nats for each class's mean, which gains 0.5 by chance
_MOST_SATURATION = 0.06  # nats; with next to no noise, any gain is only a closer approximation

Scores = NDArray[np.float32]


class Family(NamedTuple):
    effect: int
    parents: tuple[int, ...]


class FamilyScores(NamedTuple):
    """Negative log-likelihoods for each row, in nats. Entry 0 uses all rows; the others are bootstrap samples."""

    fit: Scores  # under Gaussian noise: decides which parents earn their place
    # With every column blurred by RESOLUTION, and crediting noise that is not Gaussian: decides directions.
    # Blurring the parents too makes a deterministic relation cost the same read in either direction.
    direction: Scores
    plain: Scores  # `fit` on all rows, without the cost for parents
    misfit: Scores  # the gain to distrust, because the residuals are not Gaussian noise of one spread


class FamilyScorer:
    def __init__(
        self, columns: Columns, samples: int, mechanism: Mechanism, backend: str, generator: torch.Generator
    ) -> None:
        self._columns, self._mechanism, self._backend, self._generator = columns, mechanism, backend, generator
        self._seed = int(torch.randint(2**31, (), generator=generator))
        self._cache: dict[Family, tuple[Scores, ...]] = {}
        self._chance: dict[int, float] = {}
        # Each sample trusts the richer noise models to its own degree, so where they disagree there is doubt.
        self._trust = torch.cat([torch.ones(3, 1), 2 * torch.rand(3, samples, generator=generator)], 1)
        n, rows = columns.values.shape
        blur = RESOLUTION * torch.randn(n, rows, generator=generator) * ~columns.binary[:, None]
        unrounding = columns.step[:, None] * (torch.rand(n, rows, generator=generator) - 0.5)
        self._targets = columns.targets
        self._blurred_inputs, self._blurred_targets = columns.values + blur, self._targets + blur + unrounding
        draws = torch.randint(_BLOCKS, (samples, _BLOCKS), generator=generator)
        counts = torch.zeros(samples, _BLOCKS).scatter_add_(1, draws, torch.ones(samples, _BLOCKS))
        self._row_counts = torch.cat([torch.ones(1, _BLOCKS), counts])[:, torch.arange(rows) % _BLOCKS].T.contiguous()

    def __call__(self, families: Sequence[Family]) -> FamilyScores:
        """`[families, 1 + samples]`, with each family's cost for its parents included."""
        missing = sorted({family for family in families if family not in self._cache})
        for key in sorted({*map(self._kind_of, missing)}):
            alike = [family for family in missing if self._kind_of(family) == key]
            for first in range(0, len(alike), _FAMILIES_PER_CALL):
                chunk = alike[first : first + _FAMILIES_PER_CALL]
                self._cache.update(
                    zip(chunk, self._score_classes(chunk) if key[1] else self._score(chunk), strict=True)
                )
        return FamilyScores(*map(np.stack, zip(*(self._cache[family] for family in families), strict=True)))

    def _kind_of(self, family: Family) -> tuple[int, bool]:
        return len(family.parents), bool(self._columns.categorical[family.effect])

    def _gain_by_chance(self, size: int) -> float:
        """The nats, summed over rows, that `size` parents gain on a target which has nothing to do with them."""
        if size not in self._chance:
            rows = self._targets.shape[1]
            inputs, targets = torch.randn(_CHANCE_FITS, rows, size + 1, generator=self._generator).split([size, 1], 2)
            targets, binary = targets[..., 0], torch.zeros(_CHANCE_FITS, 1, dtype=torch.bool)
            errors = self._fit(inputs, targets, torch.ones_like(targets), binary)(inputs) - targets
            self._chance[size] = rows * 0.5 * (targets.var(1) / errors.var(1)).log().mean().item()
        return self._chance[size]

    def _score(self, families: list[Family]) -> Iterable[tuple[Scores, ...]]:
        columns, size = self._columns, len(families[0].parents)
        effects = torch.tensor([family.effect for family in families])
        parents = torch.tensor([family.parents for family in families], dtype=torch.int64)
        usable = (columns.known[effects] & columns.known[parents].all(1)).float()
        targets, binary = self._targets[effects], columns.binary[effects, None]
        counts = (usable @ self._row_counts).clamp(min=1)
        rows = counts[:, :1]
        if size:
            inputs, free = class_means(columns, parents, targets, usable)
            predict = self._fit(inputs, targets, usable, binary)
            plain = predict(inputs)
            blurred = predict(
                torch.where(columns.categorical[parents][:, None], inputs, self._blurred_inputs[parents].mT)
            )
        else:
            average = (targets * usable).sum(1, keepdim=True) / rows
            plain = blurred = torch.where(binary, average.logit(1e-6), average).expand_as(targets)

        def mean(terms: Tensor) -> Tensor:
            return (terms * usable) @ self._row_counts / counts

        fit = 0.5 * (mean((plain - targets).square()) + RESOLUTION**2).log()
        spread, shape = gains_over_gaussian(plain - targets, plain, usable, mean)
        misfit = ((2 * spread).clamp(0, 0.1) + shape.clamp(0, 0.05))[:, 0] * ~binary[:, 0]
        saturation = torch.zeros(())
        if size and self._mechanism == "nonlinear":
            additive = 0.5 * mean((plain - targets).square()).clamp(min=1e-8).log() - _SPREAD * spread - shape
            gain = additive - saturating_cost(inputs, targets, usable, mean)
            saturation = gain.clamp(0, _MOST_SATURATION) * (columns.step[effects, None] < RESOLUTION)
        errors = blurred - self._blurred_targets[effects]
        spread, shape = gains_over_gaussian(errors, plain, usable, mean)
        direction = (
            0.5 * mean(errors.square()).clamp(min=1e-6).log()
            - _SPREAD * self._trust[0] * spread
            - self._trust[1] * shape
            - self._trust[2] * saturation
        )
        if binary.any():
            surprise = mean(binary_cross_entropy_with_logits(plain, targets, reduction="none"))
            fit, direction = torch.where(binary, surprise, fit), torch.where(binary, surprise, direction)
        cost = self._cost(fit, rows, size) + (_FREE_NUMBER * free / rows if size else 0)
        return zip(*(x.numpy() for x in (fit + cost, direction + cost, fit[:, 0], misfit)), strict=True)

    def _score_classes(self, families: list[Family]) -> Iterable[tuple[Scores, ...]]:
        columns, effects = self._columns, torch.tensor([family.effect for family in families])
        parents = torch.tensor([family.parents for family in families], dtype=torch.int64)
        usable = (columns.known[effects] & columns.known[parents].all(1)).float()
        counts = (usable @ self._row_counts).clamp(min=1)
        surprises = class_surprise(
            columns, self._blurred_inputs, effects, parents, usable, self._mechanism, self._backend, self._seed
        )
        fit, direction = ((surprise * usable) @ self._row_counts / counts for surprise in surprises)
        cost = self._cost(fit, counts[:, :1], parents.shape[1])
        return zip(*(x.numpy() for x in (fit + cost, direction + cost, fit[:, 0], torch.zeros(len(fit)))), strict=True)

    def _cost(self, fit: Tensor, rows: Tensor, size: int) -> Tensor:
        """Of having `size` parents, and the scatter of refitting."""
        cost = torch.randn(fit.shape, generator=self._generator) * (_FIT_ERROR + 4 / rows) * (size > 0)
        cost[:, 0] = 0
        return cost + size * (_PARENT_COST + 4 / rows) + _CHANCE * self._gain_by_chance(size) / rows if size else cost

    def _fit(self, inputs: Tensor, targets: Tensor, usable: Tensor, binary: Tensor) -> Callable[[Tensor], Tensor]:
        """Trains one regression for each family on inputs `[F,N,parents]`."""
        count, rows, size = inputs.shape
        generator = torch.Generator().manual_seed(self._seed)
        regressions, A = Regressions(count, 1, size, self._mechanism, self._backend, generator), torch.ones(count, 1, 1)
        optimiser = torch.optim.Adam(regressions.parameters, lr=_RATE, betas=(0.9, 0.98), fused=True)
        pieces = (x.tensor_split(math.ceil(rows / _BATCH), 1) for x in (inputs, targets, usable))
        batches = [[x.unsqueeze(2).contiguous() for x in batch] for batch in zip(*pieces, strict=True)]
        steps = min(_STEPS * (3 if len(self._targets) <= 6 else 1), _MOST_EPOCHS * len(batches))
        for step in range(steps):
            x, y, weight = batches[step % len(batches)]
            predictions = regressions(A, x)
            optimiser.zero_grad()
            predictions.backward(residuals(predictions.detach(), y, binary[..., None]).mul_(weight))
            optimiser.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
            optimiser.step()
        return torch.no_grad()(lambda x: regressions(A, x.unsqueeze(2)).squeeze(2))
