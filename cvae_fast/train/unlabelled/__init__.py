"""Values for the unlabelled pictures, where labels are too few to train a network. docs/method.md has the method."""

import statistics
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cvae_fast.causal.discovery.columns import FEWEST_ROWS
from cvae_fast.causal.structure import StructuralModel
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.descent import Adam
from cvae_fast.train.unlabelled.formulas import Committee
from cvae_fast.train.unlabelled.gauges import Gauges

MOST_LABELS = 256  # of a concept; with more, the encoder learns it better by itself
TRUSTED_ERROR = 0.15  # in deviations of the labels
_PALETTE_PICTURES, _SURVEYED_PICTURES, _GAUGED_TOGETHER = 64, 512, 16
_MOST_KURTOSIS = 12  # a gauge with more is nearly constant, and wild in a few pictures
_CLIPPED = 0.002  # at each end
_STEPS, _RATE, _FREEDOM = 80, 0.25, 4  # of the search for the likeliest values; and of Student's t for a reading


class Readings(NamedTuple):
    """In the labels' units. A label stands for itself, with no error; what cannot be read is NaN."""

    values: Tensor  # [N,n]
    errors: Tensor
    trusted: Tensor  # [n]

    def accepted(self, values: Tensor, concepts: Tensor) -> Tensor:
        return values.where(concepts | (self.errors == 0), torch.nan)


def read_unlabelled(data: Data) -> Readings | None:
    """None unless some continuous concept has few labels, and gauges read it well."""
    split, labels = data.train, data.train.labels.double()
    counts = (~labels.isnan()).sum(0).tolist()
    most = min(MOST_LABELS, len(split) // 2)
    scarce = [i for i, x in enumerate(data.variables) if not x.levels and FEWEST_ROWS <= counts[i] <= most]
    if not scarce:
        return None
    units, gauges = Units(data.variables), Gauges(as_floats(split.sample(_PALETTE_PICTURES)[0]))
    units.calibrate(labels)
    survey = _gauged(gauges, split.sample(_SURVEYED_PICTURES)[0])
    centre, scale = survey.mean(0), survey.std(0)
    useful = (scale > 1e-6) & (((survey - centre) / scale).pow(4).mean(0) < _MOST_KURTOSIS)

    def standard(images: Tensor) -> Tensor:
        return ((_gauged(gauges, images) - centre) / scale)[:, useful]

    rows, generator = (~labels[:, scarce].isnan()).any(1).nonzero()[:, 0], torch.Generator().manual_seed(0)
    seen, targets = torch.cat([*map(standard, split.chunks(rows))]), units.standardise(labels[rows]).double().T
    committees = {i: Committee(seen[known := ~targets[i].isnan()], targets[i, known], generator) for i in scarce}
    # Where gauges suit the pictures, a rougher reading still beats leaving one concept with too few rows for its edges.
    limit = TRUSTED_ERROR * (1 + (statistics.median(x.error for x in committees.values()) < TRUSTED_ERROR / 2))
    trusted = torch.tensor([i in committees and committees[i].error < limit for i in range(len(counts))])
    if not trusted.any():
        return None
    values, errors = labels.clone(), labels * 0
    parts = [[committee(x) for committee in committees.values()] for x in map(standard, split.chunks())]
    for i, own in zip(committees, zip(*parts, strict=True), strict=True):
        (read, disagreement), unknown = map(torch.cat, zip(*own, strict=True)), labels[:, i].isnan()
        read = read.clamp(*read.quantile(read.new_tensor([_CLIPPED, 1 - _CLIPPED])))
        values[unknown, i] = read[unknown] * units.scale[i] + units.centre[i]
        errors[unknown, i] = (
            disagreement[unknown].square() + committees[i].error ** 2 / 2 + 1e-6
        ).sqrt() * units.scale[i]
    return Readings(values, errors, trusted)


def under_prior(readings: Readings, model: StructuralModel) -> Tensor:
    """The likeliest values, given both the readings and the causal model. An effect that gauges read poorly is
    accepted too, if its causes are and they leave it little noise."""
    accepted = readings.trusted | (readings.errors == 0).all(0)
    for i in model.order:
        accepted[i] |= accepted[[*model.mechanisms.parents[i]]].all() & (model.variance[i] < TRUSTED_ERROR**2)
    parts = zip(*(x.split(model.chunk_rows) for x in (readings.values, readings.errors)), strict=True)
    return readings.accepted(torch.cat([_likeliest(model, values, errors) for values, errors in parts]), accepted)


def with_labels(data: Data, labels: Tensor) -> Data:
    split: Split = replace(data.train, labels=labels.to(data.train.labels.dtype))
    return replace(data, train=split)


def _gauged(gauges: Gauges, images: Tensor) -> Tensor:
    return torch.cat([gauges(as_floats(x)) for x in images.split(_GAUGED_TOGETHER)]).double()


def _likeliest(model: StructuralModel, values: Tensor, errors: Tensor) -> Tensor:
    """It searches over ε, whose prior is independent, and the solve gives z."""
    read, spreads = model.coding.states_of(values), (errors / model.coding.units.scale).float().nan_to_num()
    free, known = (spreads > 0) & model.usable(read), read.nan_to_num()
    start, shift = model.noise_of(read).where(free, known), torch.zeros_like(read, requires_grad=True)
    among = {i for i in model.order if i not in model.discrete}
    adam = Adam([shift], (0.8, 0.95))
    for step in range(_STEPS):
        noise = start + free * spreads * shift
        states = model.solve(noise, ~free, None, among)
        misses = (states - known) / spreads.where(free, 1)
        surprise = (_FREEDOM + 1) * (misses.square() / _FREEDOM).log1p() + free * noise.square() / model.variance
        surprise.sum().backward()
        adam.step(_RATE * (1 - step / _STEPS))
    return model.coding.units.restore(states.detach()).where(free, values)
