"""Fits one concept to its parents by Gauss–Newton, with the weight decays that the evidence favours (MacKay, 1992)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import elu, pad

from cvae_fast.causal.algebra import ridged_cholesky
from cvae_fast.causal.mechanisms import Layers, Wiring
from cvae_fast.causal.settings import Settings

_TRIES = 6  # of more damping, for one step
_REFITTED_ROWS = 512


class Levels(NamedTuple):
    """What turns a discrete concept's outputs into logits."""

    vectors: Tensor
    offsets: Tensor


class _Point(NamedTuple):
    weights: Tensor  # those that are fitted, flat
    layers: Layers
    features: Tensor  # [hidden + 1,N]
    outputs: Tensor  # [width,N]
    misfit: float  # half the squared error, or the nats


class Family:
    """`inputs` `[K,N]` are the parents' codes, and `targets` `[N]` the concept's states. `fit` starts from `layers`."""

    def __init__(
        self, inputs: Tensor, targets: Tensor, levels: Levels | None, layers: Layers, wiring: Wiring, settings: Settings
    ) -> None:
        self._inputs, self._targets, self._levels, self._settings = _with_ones(inputs), targets, levels, settings
        self._start, self._generator, width = layers, torch.Generator().manual_seed(0), layers.outer.shape[1]
        self._sources, self._units = (wiring.mask & ~torch.tensor(is_large(layers, wiring, settings))).nonzero().T
        # Each group of units has one decay for its inputs and one for its outputs, and the last bias has its own.
        outer = pad(2 * wiring.groups + 2, (0, 1)).repeat_interleave(width)
        self._groups = torch.cat([2 * wiring.groups[self._units] + 1, outer])
        inner = [] if layers.inner is None else [layers.inner[self._sources, self._units]]
        self._point = self._at(torch.cat([*inner, layers.outer.flatten()]))
        self._decays, self._fitted = torch.ones(len(self._groups), dtype=torch.float64), 0.0

    @property
    def variance(self) -> float:
        """Of a continuous concept's noise."""
        return 2 * self._point.misfit / (len(self._targets) - self._fitted) + self._settings.least_variance

    @property
    def shortfall(self) -> float:
        """How many times as large the noise is as the errors on these rows."""
        return (1 - self._fitted / len(self._targets)) ** -0.5

    @property
    def hidden(self) -> Tensor:
        return self._point.features[:-1]

    @property
    def errors(self) -> Tensor:
        return self._point.outputs[0] - self._targets

    def fit(self) -> Layers:
        """The best weights, and then the bootstrap replicas, along a new first axis."""
        settings, size, damping = self._settings, len(self._groups), 1.0
        for iteration in range(1, settings.iterations[1] + 1):
            curvature = self._curvature(settings.rows_for_each_weight * size)
            gradient = (self._gradient(self._slopes()) + self._decays * self._point.weights)[:, None]
            for _ in range(_TRIES):
                step = torch.cholesky_solve(gradient, ridged_cholesky(curvature, self._decays + damping))[:, 0]
                trial = self._at(self._point.weights - step.float())
                if (gain := self._cost(self._point) - self._cost(trial)) > 0:
                    self._point, damping = trial, damping / 4
                    break
                damping = 5 * max(damping, 0.25)
            if iteration > settings.reweighing[0] and iteration % settings.reweighing[1]:
                continue
            fitted = self._fitted
            self._reweigh(curvature)
            if max(gain, abs(self._fitted - fitted)) < (
                settings.least_gain if iteration < settings.iterations[0] else settings.fair_gain
            ):
                break
        return self._with_replicas()

    def _at(self, weights: Tensor) -> _Point:
        layers = self._layers_of(weights)
        features = self._inputs if layers.inner is None else _with_ones(elu(layers.inner.T @ self._inputs))
        outputs = layers.outer.T @ features
        if self._levels is None:
            misfit = (outputs[0] - self._targets).square().sum() / 2
        else:
            misfit = -self._log_chances(outputs).gather(0, self._targets[None].long()).sum()
        return _Point(weights, layers, features, outputs, misfit.item())

    def _layers_of(self, weights: Tensor) -> Layers:
        (inner, outer), (first, last) = self._start, weights.tensor_split([len(self._units)], -1)
        if inner is not None:
            inner = inner.repeat(*weights.shape[:-1], 1, 1)
            inner[..., self._sources, self._units] = first
        return Layers(inner, last.unflatten(-1, outer.shape))

    def _log_chances(self, outputs: Tensor) -> Tensor:
        assert self._levels
        return torch.addmm(self._levels.offsets[:, None], self._levels.vectors, outputs).log_softmax(0)

    def _cost(self, point: _Point) -> float:
        return (
            point.misfit / (1 if self._levels else self.variance)
            + (self._decays @ point.weights.double().square()).item() / 2
        )

    def _slopes(self) -> Tensor:
        """Of each row's nats, in its outputs."""
        if self._levels is None:
            return self.errors[None] / self.variance
        vectors = self._levels.vectors.T
        return vectors @ self._log_chances(self._point.outputs).exp() - vectors[:, self._targets.long()]

    def _curvature(self, most_rows: int) -> Tensor:
        """The Fisher information, as the first rows estimate it. Random signs stand in for a sum over the levels."""
        outputs = self._point.outputs[:, :most_rows]
        if self._levels is None:
            directions = torch.full_like(outputs, self.variance**-0.5)
        else:
            chances, vectors = self._log_chances(outputs).exp(), self._levels.vectors.T
            signed = chances.sqrt() * torch.randn(chances.shape, generator=self._generator).sign()
            directions = vectors @ (signed - signed.sum(0) * chances)
        rows = self._row_gradients(directions)
        return (rows @ rows.T).double() * (len(self._targets) / rows.shape[1])

    def _back(self, directions: Tensor) -> Tensor:
        return (self._point.layers.outer[:-1] @ directions).mul_(
            self.hidden[:, : directions.shape[1]].clamp(max=0).add_(1)
        )

    def _gradient(self, directions: Tensor) -> Tensor:
        first = (self._inputs @ self._back(directions).T)[self._sources, self._units]
        return torch.cat([first, (self._point.features @ directions.T).flatten()])

    def _row_gradients(self, directions: Tensor) -> Tensor:
        """`[P,rows]`: the terms of `_gradient` for the first rows."""
        rows = directions.shape[1]
        first, last = (result := directions.new_empty(len(self._groups), rows)).tensor_split([len(self._units)])
        torch.mul(self._point.features[:, None, :rows], directions, out=last.view(-1, *directions.shape))
        torch.index_select(self._back(directions), 0, self._units, out=first).mul_(
            self._inputs[:, :rows].index_select(0, self._sources)
        )
        return result

    def _reweigh(self, curvature: Tensor) -> None:
        """Each group's decay becomes the number of its weights that the data determine, over their squared size."""
        determined = 1 - self._decays * torch.cholesky_inverse(ridged_cholesky(curvature, self._decays)).diagonal()
        counts, sizes = (self._groups.bincount(x) for x in (determined, self._point.weights.double().square()))
        self._fitted = min(determined.sum().item(), 0.8 * len(self._targets))
        inner = torch.arange(len(counts)) % 2 == 1
        decays = (counts + self._settings.decay_prior) / (
            sizes + self._settings.decay_prior * torch.where(inner, 1, 1e-3)
        )
        self._decays = decays.clamp(min=1e-2)[self._groups]

    def _with_replicas(self) -> Layers:
        """Each takes one Newton step for a random reweighting of the rows (Kline and Santos, 2012), and a random
        shift of the prior. The step is only right to first order, so the last layer then makes up the difference."""
        point, count = self._point, self._settings.replicas
        curvature, multipliers = (
            self._curvature(4 * self._settings.rows_for_each_weight * len(self._groups)),
            torch.randn(len(self._targets), count),
        )
        gradients = (self._row_gradients(self._slopes()) @ multipliers).double() * self.shortfall**2
        gradients += self._decays.sqrt()[:, None] * torch.randn(gradients.shape)
        steps = torch.cholesky_solve(gradients, ridged_cholesky(curvature, self._decays)).T.float()
        inner, outer = self._layers_of(point.weights + pad(steps, (0, 0, 1, 0)))
        if inner is not None and len(self._units):
            inputs, features = self._inputs[:, :_REFITTED_ROWS], point.features[:, :_REFITTED_ROWS]
            before = inner.mT @ inputs
            moved, linear = _with_ones(elu(before)), (before - before[0]) * (features[:-1].clamp(max=0) + 1)
            missed = outer.mT @ (features - moved) + outer[0, :-1].T @ linear
            ridge = self._decays[-outer[0].numel() :: outer.shape[2]] * (1 if self._levels else self.variance)
            gram = (moved @ moved.mT).double()
            gram += torch.diag_embed(ridge + 1e-6 * gram.diagonal(0, 1, 2))
            outer = outer + torch.linalg.solve(gram, (moved @ missed.mT).double()).float()
        return Layers(inner, outer)


def is_large(layers: Layers, wiring: Wiring, settings: Settings) -> bool:
    return bool(wiring.mask.sum() + layers.outer.numel() > settings.most_weights)


def _with_ones(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, 1), value=1)
