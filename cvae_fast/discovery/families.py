"""Scores families: a concept with one choice of parents. Thousands are fitted in one call, along the G axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from cvae_fast.discovery.columns import Columns
from cvae_fast.discovery.regression import RESOLUTION, Mechanism, Regressions, residuals

_STEPS, _BATCH, _RATE = 400, 128, 0.06
_FAMILIES_PER_CALL = 256
_BLOCKS = 32  # the bootstrap draws whole blocks of rows, so that only the blocks' sums are kept
# How far a fitted score may be from the best one, whatever the number of rows. In nats.
_FIT_ERROR = 0.008
_SHAPE = 1.0
_SPREAD = 1.0
_MISFIT = 0.2
_PEN = (0.005, 1.3)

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


class FamilyScorer:
    def __init__(
        self, columns: Columns, samples: int, mechanism: Mechanism, backend: str, generator: torch.Generator
    ) -> None:
        self._columns, self._mechanism, self._backend, self._generator = columns, mechanism, backend, generator
        self._seed = int(torch.randint(2**31, (), generator=generator))
        self._cache: dict[Family, tuple[Scores, ...]] = {}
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
        for size in {len(family.parents) for family in missing}:
            alike = [family for family in missing if len(family.parents) == size]
            for first in range(0, len(alike), _FAMILIES_PER_CALL):
                chunk = alike[first : first + _FAMILIES_PER_CALL]
                self._cache.update(zip(chunk, self._score(chunk), strict=True))
        return FamilyScores(*map(np.stack, zip(*(self._cache[family] for family in families), strict=True)))

    def parent_cost(self, rows: Tensor) -> Tensor:
        """What a parent must gain: more than a small network can fit by chance."""
        return _PEN[0] + _PEN[1] * rows.log() / rows + 250 / rows**2

    def _score(self, families: list[Family]) -> Iterable[tuple[Scores, ...]]:
        columns, size = self._columns, len(families[0].parents)
        effects = torch.tensor([family.effect for family in families])
        parents = torch.tensor([family.parents for family in families], dtype=torch.int64)
        usable = (columns.known[effects] & columns.known[parents].all(1)).float()
        targets, binary = self._targets[effects], columns.binary[effects, None]
        rows = usable.sum(1, keepdim=True).clamp(min=2)
        if size:
            predict = self._fit(columns.values[parents].mT, targets, usable, binary)
            plain, blurred = predict(columns.values[parents].mT), predict(self._blurred_inputs[parents].mT)
        else:
            average = (targets * usable).sum(1, keepdim=True) / rows
            plain = blurred = torch.where(binary, average.logit(1e-6), average).expand_as(targets)

        def mean(terms: Tensor) -> Tensor:
            return (terms * usable) @ self._row_counts / (usable @ self._row_counts).clamp(min=1)

        fit = 0.5 * (mean((plain - targets).square()) + RESOLUTION**2).log()
        errors = blurred - self._blurred_targets[effects]
        spread, shape = _gains_over_gaussian(errors, plain, usable, mean)
        credit = torch.rand(2, fit.shape[1], generator=torch.Generator().manual_seed(self._seed)) * 2
        credit[:, 0] = 1
        direction = 0.5 * mean(errors.square()).clamp(min=1e-4).log() - _SPREAD * credit[0] * spread - _SHAPE * credit[1] * shape
        misfit = (spread + shape)[:, :1] * ~binary
        if binary.any():
            surprise = mean(binary_cross_entropy_with_logits(plain, targets, reduction="none"))
            fit, direction = torch.where(binary, surprise, fit), torch.where(binary, surprise, direction)
        error = torch.randn(fit.shape, generator=self._generator) * (_FIT_ERROR + 4 / rows) * (size > 0)
        error[:, 0] = 0
        cost = size * self.parent_cost(rows)
        return zip((fit + cost + error + _MISFIT * size * misfit).numpy(), (direction + cost + error).numpy(), fit[:, 0].numpy(), strict=True)

    def _fit(self, inputs: Tensor, targets: Tensor, usable: Tensor, binary: Tensor) -> Callable[[Tensor], Tensor]:
        """Trains one regression for each family on inputs `[F,N,parents]`."""
        count, rows, size = inputs.shape
        generator = torch.Generator().manual_seed(self._seed)
        regressions, A = Regressions(count, 1, size, self._mechanism, self._backend, generator), torch.ones(count, 1, 1)
        optimiser = torch.optim.Adam(regressions.parameters, lr=_RATE, betas=(0.9, 0.98), fused=True)
        pieces = (x.tensor_split(math.ceil(rows / _BATCH), 1) for x in (inputs, targets, usable))
        batches = [[x.unsqueeze(2).contiguous() for x in batch] for batch in zip(*pieces, strict=True)]
        steps = _STEPS * (3 if len(self._targets) <= 6 else 1)
        for step in range(steps):
            x, y, weight = batches[step % len(batches)]
            predictions = regressions(A, x)
            optimiser.zero_grad()
            predictions.backward(residuals(predictions.detach(), y, binary[..., None]).mul_(weight))
            optimiser.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
            optimiser.step()
        return torch.no_grad()(lambda x: regressions(A, x.unsqueeze(2)).squeeze(2))


def _gains_over_gaussian(
    errors: Tensor, predictions: Tensor, usable: Tensor, mean: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The nats gained by noise whose spread varies with the prediction, and then by its shape (Hyvärinen, 1998)."""
    squares = errors.square()
    variance = mean(squares).clamp(min=1e-4)
    bins = torch.bucketize(predictions.contiguous(), torch.linspace(-1.5, 1.5, 7))
    totals, counts = (torch.zeros(len(errors), 8).scatter_add_(1, bins, x) for x in (squares * usable, usable))
    local = ((totals + 20 * variance[:, :1]) / (counts + 20)).gather(1, bins)
    u = errors / local.sqrt()
    spread = 0.5 * (variance.log() - mean(local.log()) - mean(u.square()).clamp(min=1e-4).log())
    u = u / mean(u.square())[:, :1].clamp(min=1e-4).sqrt()
    # The last term removes, to first order, the effect of a resample's variance differing from one.
    log_cosh = softplus(2 * u) - u - math.log(2) - 0.30285 * (u.square() - 1)
    shape = 79.047 * (mean(log_cosh) - 0.37457).square() + 7.4129 * mean(u * (-u.square() / 2).exp()).square()
    return spread, shape
