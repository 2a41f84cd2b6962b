"""Scores families: a concept with one choice of parents. Many are fitted in one call."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, groupby, repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cvae_fast.causal.discovery import ridge
from cvae_fast.causal.discovery.classes import class_means, class_surprise
from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.noise import gains_over_gaussian
from cvae_fast.causal.discovery.regression import RESOLUTION, Mechanism

_CLASS_FAMILIES_PER_CALL, _ROWS_PER_CALL = 256, 64_000
_BLOCKS = 32  # the bootstrap draws whole blocks of rows, which errs towards doubt when they are few
_FIT_ERROR = 0.002  # nats: how far a fitted score may be from the best one, however many rows there are
_NEARLY_STANDS = 0.008  # nats; some bootstrap samples may still choose such a family
_PARENT_COST = 0.001  # nats that a parent must gain, beyond what it would by chance
_SPREAD = 0.75  # credit for a varying spread; in full, it would also excuse additive noise read backwards
_MISFIT = 0.2  # of the gain from richer noise, which a further parent must also exceed
_FREE_NUMBER = 0.75  # nats for each class's mean, which gains 0.5 by chance
_CLASS_PARENT = 8.0  # nats for a parent of a class, to cover the luck of its network

Scores = NDArray[np.float32]
Key = tuple[int, tuple[int, ...]]  # equal to a Family, and quicker to make


class Family(NamedTuple):
    effect: int
    parents: tuple[int, ...]

    def without(self, parent: int) -> "Family":
        return Family(self.effect, tuple(k for k in self.parents if k != parent))

    def parts(self) -> Iterator[Key]:
        """Without each parent in turn."""
        return zip(repeat(self.effect), combinations(self.parents, len(self.parents) - 1) if self.parents else ())


def tensors_of(families: Sequence[Family]) -> tuple[Tensor, Tensor]:
    """The effects `[F]` and the parents `[F,size]` of families of one size."""
    effects, parents = zip(*families, strict=True)
    return torch.tensor(effects), torch.tensor(parents, dtype=torch.int64)


def family_of(edges: NDArray[np.bool_], effect: int, *others: int) -> Family:
    return Family(effect, tuple(sorted([*np.flatnonzero(edges[:, effect]).tolist(), *others])))


class FamilyScores(NamedTuple):
    """Negative log-likelihoods for each row, in nats. Entry 0 uses all rows; the others are bootstrap samples."""

    fit: Scores  # under Gaussian noise: decides which parents earn their place
    # With every column blurred by RESOLUTION, and crediting noise that is not Gaussian: decides directions.
    # Blurring the parents too makes a deterministic relation cost the same read in either direction.
    direction: Scores
    plain: Scores  # `fit` on all rows, without the cost for parents
    marginal: Scores  # `plain`, with the weights integrated out
    misfit: Scores  # the gain to distrust, because the residuals are not Gaussian noise of one spread


class FamilyScorer:
    def __init__(
        self, columns: Columns, samples: int, mechanism: Mechanism, backend: str, generator: torch.Generator
    ) -> None:
        self._columns, self._mechanism, self._backend, self._generator = columns, mechanism, backend, generator
        self._seed = int(torch.randint(2**31, (), generator=generator))
        self._cache: dict[Family, FamilyScores] = {}
        # Each sample trusts the richer noise models to its own degree, so where they disagree there is doubt.
        self._trust = torch.cat([torch.ones(2, 1), 2 * torch.rand(2, samples, generator=generator)], 1)
        n, rows = columns.values.shape
        blur = RESOLUTION * torch.randn(n, rows, generator=generator) * ~columns.binary[:, None]
        unrounding = columns.step[:, None] * (torch.rand(n, rows, generator=generator) - 0.5)
        self._targets = columns.targets
        self._blurred_inputs, self._blurred_targets = columns.values + blur, self._targets + blur + unrounding
        draws = torch.randint(_BLOCKS, (samples, _BLOCKS), generator=generator)
        counts = torch.zeros(samples, _BLOCKS).scatter_add_(1, draws, torch.ones(samples, _BLOCKS))
        self._row_counts = torch.cat([torch.ones(1, _BLOCKS), counts])[:, torch.arange(rows) % _BLOCKS].T.contiguous()

    def __call__(self, families: Sequence[Family]) -> FamilyScores:
        """`[families, 1 + samples]`, with each family's cost for its parents included. A family is not fitted, and
        costs infinitely much, if in most of its parts among `families` some parent already fails to earn its place."""
        offered, least, stands = set(families), dict[Key, float](), set[Key]()
        for _, alike in groupby(sorted(offered, key=lambda x: len(x.parents)), lambda x: len(x.parents)):
            parts = {family: [part for part in family.parts() if part in offered] for family in alike}
            promising = [x for x, own in parts.items() if len(own) < 3 or 2 * len(stands.intersection(own)) > len(own)]
            self.fit(promising)
            for family, own in parts.items():
                score = self._cache[family].fit[0] if family in self._cache else np.inf
                within = min((least[part] for part in own), default=np.inf)
                least[family] = min(score, within)
                if score < within + _NEARLY_STANDS:
                    stands.add(family)
        unfitted = (*np.full((2, self._row_counts.shape[1]), np.inf, dtype=np.float32), np.inf, np.inf, 0)
        return FamilyScores(*map(np.array, zip(*(self._cache.get(x, unfitted) for x in families), strict=True)))

    def gain_from(self, parent: int, family: Family) -> float:
        """In nats for each row. The family must be fitted, with and without it."""
        return float(self._cache[family.without(parent)].plain - self._cache[family].plain)

    def evidence_for(self, parent: int, family: Family) -> float:
        """Likewise, the log of the Bayes factor."""
        rows = self._columns.rows_of(*family).sum().item()
        return rows * float(self._cache[family.without(parent)].marginal - self._cache[family].marginal)

    def fit(self, families: Iterable[Family]) -> None:
        missing = sorted(
            {family for family in families if family not in self._cache}, key=lambda x: (self._kind_of(x), x)
        )
        for (_, classes, _), group in groupby(missing, self._kind_of):
            alike = list(group)
            count = _CLASS_FAMILIES_PER_CALL if classes else max(1, _ROWS_PER_CALL // self._targets.shape[1])
            for chunk in (alike[first : first + count] for first in range(0, len(alike), count)):
                self._cache.update(zip(chunk, (self._score_classes if classes else self._score)(chunk), strict=True))

    def _kind_of(self, family: Family) -> tuple[int, bool, bool]:
        return (
            len(family.parents),
            bool(self._columns.categorical[family.effect]),
            bool(self._columns.binary[family.effect]),
        )

    def _score(self, families: list[Family]) -> Iterable[FamilyScores]:
        columns, size = self._columns, len(families[0].parents)
        effects, parents = tensors_of(families)
        usable = columns.usable(effects, parents)
        targets, binary = self._targets[effects], columns.binary[effects, None]
        counts = (usable @ self._row_counts).clamp(min=1)
        rows = counts[:, :1]
        inputs, free = class_means(columns, parents, targets, usable)
        features = ridge.features_of(inputs.mT, self._mechanism)
        weights, plain, complexity = ridge.fit(features, size, targets, usable, bool(binary.any()))
        blurred = torch.where(columns.categorical[parents][..., None], inputs.mT, self._blurred_inputs[parents])
        blurred = (weights @ ridge.features_of(blurred, self._mechanism))[:, 0]

        def mean(terms: Tensor) -> Tensor:
            return (terms * usable) @ self._row_counts / counts

        fit = 0.5 * (mean((plain - targets).square()) + RESOLUTION**2).log()
        spread, shape = gains_over_gaussian(plain - targets, plain, usable, mean)
        misfit = _MISFIT * ((2 * spread).clamp(0, 0.1) + shape.clamp(0, 0.05))[:, 0] * ~binary[:, 0] * (size > 1)
        errors = blurred - self._blurred_targets[effects]
        spread, shape = gains_over_gaussian(errors, plain, usable, mean)
        direction = (
            0.5 * mean(errors.square()).clamp(min=1e-6).log()
            - _SPREAD * self._trust[0] * spread
            - self._trust[1] * shape
        )
        if binary.any():
            surprise = mean(binary_cross_entropy_with_logits(plain, targets, reduction="none"))
            fit, direction = torch.where(binary, surprise, fit), torch.where(binary, surprise, direction)
        complexity = (complexity + _FREE_NUMBER * free) / rows
        cost = self._cost(fit, rows, size) + complexity
        scores = fit + cost, direction + cost, fit[:, 0], (fit + complexity)[:, 0], misfit
        return map(FamilyScores, *(x.numpy() for x in scores))

    def _score_classes(self, families: list[Family]) -> Iterable[FamilyScores]:
        columns, (effects, parents) = self._columns, tensors_of(families)
        usable = columns.usable(effects, parents)
        counts = (usable @ self._row_counts).clamp(min=1)
        surprises = class_surprise(
            columns, self._blurred_inputs, effects, parents, usable, self._mechanism, self._backend, self._seed
        )
        fit, direction = ((surprise * usable) @ self._row_counts / counts for surprise in surprises)
        cost = self._cost(fit, counts[:, :1], parents.shape[1]) + _CLASS_PARENT * parents.shape[1] / counts[:, :1]
        scores = fit + cost, direction + cost, fit[:, 0], fit[:, 0], torch.zeros(len(fit))  # they are held out already
        return map(FamilyScores, *(x.numpy() for x in scores))

    def _cost(self, fit: Tensor, rows: Tensor, size: int) -> Tensor:
        """Of having `size` parents, and the scatter of refitting."""
        cost = torch.randn(fit.shape, generator=self._generator) * (2 / rows).clamp(min=_FIT_ERROR) * (size > 0)
        cost[:, 0] = 0
        return cost + size * (_PARENT_COST + 2 / rows)
