"""Whether the noise that a family leaves is independent of its parents, as it is in a structural causal model."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from cvae_fast.causal.discovery import ridge
from cvae_fast.causal.discovery.classes import class_means
from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.families import Family, tensors_of
from cvae_fast.causal.discovery.regression import RESOLUTION, Mechanism

_DEGREE = 4
_BY_CHANCE, _PLAIN_Z = 4.0, 10.0  # standard deviations
_NEARLY = 0.03  # nats for each row, which a rough mechanism may leave
_NEGLIGIBLE, _MISSED = 0.02, 0.05  # nats for each row: an approximate fit leaves the first, and a missing parent more


class Dependence(NamedTuple):
    nats: float  # for each row, beyond what chance gives
    z: float  # the same in standard deviations of chance

    @property
    def is_negligible(self) -> bool:
        return self.z < _BY_CHANCE or self.nats < _NEGLIGIBLE

    def is_clearly_above(self, other: "Dependence") -> bool:
        return self.z > _BY_CHANCE and self.nats > 2 * other.nats


class LeftInNoise(NamedTuple):
    additive: Dependence
    scaled: Dependence  # with a spread that the parents set too
    size: float  # the noise's standard deviation

    @property
    def is_additive(self) -> bool:
        return self.additive.is_negligible or self.is_exact

    @property
    def nearly_fits(self) -> bool:
        return self.scaled.nats < _NEARLY

    @property
    def is_exact(self) -> bool:
        """With next to no noise, any dependence is only the error of the fit."""
        return self.size < RESOLUTION


class NoiseTests:
    def __init__(self, columns: Columns, mechanism: Mechanism) -> None:
        self._columns, self._mechanism, generator = columns, mechanism, torch.Generator().manual_seed(0)
        rows = columns.values.shape[1]
        self._blur = RESOLUTION * torch.randn(rows, generator=generator)
        self._unrounding = torch.rand(rows, generator=generator) - 0.5
        self._fit, self.left_in_noise = cache(self._fitted), cache(self._left_in_noise)

    def can_test(self, i: int) -> bool:
        """Levels are too coarse to show noise."""
        return bool(self._columns.fine[i])

    def are_measured(self, *concepts: int) -> bool:
        return bool(self._columns.measured[[*concepts]].all())

    @cached_property
    def plain_dependences(self) -> NDArray[np.float32]:
        """`[n,n]`: the z of each pair whose dependence is beyond doubt, and zero for the others."""
        columns = self._columns
        nats, z = between_all(columns.values[:, columns.first])
        numbers = columns.known.all(1) & ~columns.categorical
        return (z * ((z > _PLAIN_Z) & (nats > _NEGLIGIBLE) & numbers & numbers[:, None])).numpy()

    def _left_in_noise(self, family: Family) -> LeftInNoise:
        """The noise's dependence on the parents."""
        inputs, centres, errors = self._fit(family)
        if errors.shape[1] < 2 * _DEGREE:
            return LeftInNoise(Dependence(0, 0), Dependence(0, 0), 1)
        size, errors = errors.std().item(), errors + self._blur[: errors.shape[1]]
        spreads = ridge.spreads(inputs, errors[0])
        causes = _basis(inputs if len(inputs) == 1 else torch.cat([inputs, centres]))
        additive, scaled = (_dependence(_basis(x), causes) for x in (errors, errors / spreads.clamp(min=0.2)))
        return LeftInNoise(additive, scaled, size)

    def is_one_way(self, forward: Family, backward: Family) -> bool:
        """Whether the noise fits with an edge as it is, and not with it turned round."""
        ahead, back = self.left_in_noise(forward), self.left_in_noise(backward)
        if ahead.scaled.is_negligible and back.scaled.is_clearly_above(ahead.scaled):
            return True
        # Additive noise is the stronger claim, so it need only fit better than the other way's best.
        is_additive = ahead.additive.is_negligible and ahead.additive.z < back.scaled.z - 1
        return is_additive and back.additive.is_clearly_above(ahead.additive)

    def is_complete(self, family: Family, earlier: list[int]) -> bool:
        """Whether a measurement's noise is free of the concepts that it does not cause. Where the search ran out of
        candidates or of resolution, it is not."""
        if not self._columns.measured[family.effect] or len(earlier) == len(family.parents):
            return True
        errors, rows = self._fit(family)[2], self._columns.rows_of(*family)
        if errors.shape[1] < 2 * len(earlier):
            return True
        left = _dependence(_orthonormal(errors), _orthonormal(self._columns.values[earlier][:, rows]))
        return left.z < _BY_CHANCE or left.nats < _MISSED

    def _fitted(self, family: Family) -> tuple[Tensor, Tensor, Tensor]:
        """On the usable rows: the inputs, the predictions and the errors."""
        (effects, parents), rows, columns = tensors_of([family]), self._columns.rows_of(*family), self._columns
        inputs = class_means(columns, parents, columns.values[effects], rows[None].float())[0][0].T[:, rows]
        targets = columns.values[effects][:, rows]
        centres = ridge.predictions(inputs, targets[0], self._mechanism)[None]
        return inputs, centres, targets - centres + columns.step[effects] * self._unrounding[rows]


def between_all(variables: Tensor) -> tuple[Tensor, Tensor]:
    """The nats and the z `[k,k]` of each two among `variables` `[k,N]`."""
    (count, rows), bases = variables.shape, [_basis(own[None]).float() for own in variables]
    stacked = torch.cat([pad(own, (0, 0, 0, _DEGREE - len(own))) for own in bases])
    sizes = torch.tensor([*map(len, bases)])
    squares = (stacked @ stacked.T).square_().view(count, _DEGREE, count, _DEGREE).sum((1, 3)).fill_diagonal_(0)
    excess = rows * squares - (freedom := sizes * sizes[:, None])
    return excess / (2 * rows), excess / (2 * freedom.clamp(min=1)).sqrt()


def _dependence(left: Tensor, right: Tensor) -> Dependence:
    """A χ² test between two orthonormal sets."""
    excess = left.shape[1] * (left @ right.T).square().sum().item() - (freedom := len(left) * len(right))
    return Dependence(excess / (2 * left.shape[1]), excess / (2 * max(1, freedom)) ** 0.5)


def _basis(variables: Tensor) -> Tensor:
    """Polynomials of their ranks. Equal values share one."""
    variables = variables.contiguous()
    below, up_to = (torch.searchsorted(variables.sort(1).values, variables, right=side) for side in (False, True))
    ranks = (below + up_to).double() / variables.shape[1] - 1
    return _orthonormal(torch.cat([ranks**power for power in range(1, _DEGREE + 1)]))


def _orthonormal(rows: Tensor) -> Tensor:
    """With the same span, apart from the mean."""
    centred = rows.double() - rows.double().mean(1, keepdim=True)
    sizes, axes = torch.linalg.eigh(centred @ centred.T)
    kept = sizes > 1e-11 * rows.shape[1]
    return (axes[:, kept] / sizes[kept].sqrt()).T @ centred
