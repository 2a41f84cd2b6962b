"""Many small nonlinear regressions in closed form: fixed features, under the prior that the evidence favours."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from cvae_fast.causal.algebra import ridged_cholesky
from cvae_fast.causal.discovery.regression import RESOLUTION, Mechanism

_KNOTS, _JOINT_UNITS = 8, 32  # features that read one parent each, and those that read all
# Prior variances for the weights of those two kinds of feature: from a straight line to a rough surface.
_PRIORS = ((1e-5, 1e-5), (0.05, 1e-5), (4.0, 1e-5), (0.12, 0.12), (4.0, 4.0))
_LINE_PRIOR = 1.0
_NEWTON_STEPS, _LOGIT_SCALE = 7, 32.0


class Fit(NamedTuple):
    weights: Tensor  # [F,1,features]
    predictions: Tensor  # [F,N]; logits for a binary target
    complexity: Tensor  # [F,1]: the nats by which the evidence is worse than the fit


@cache
def _layer(size: int) -> Tensor:
    """From a one and the inputs to the curves' arguments."""
    generator, knots = torch.Generator().manual_seed(size), torch.linspace(-2, 2, _KNOTS)
    joint = torch.randn(_JOINT_UNITS * (size > 1), size, generator=generator)
    slopes = torch.cat([1.5 * torch.eye(size).repeat_interleave(_KNOTS, 0), joint / joint.norm(dim=1, keepdim=True)])
    offsets = torch.cat([1.5 * knots.repeat(size), torch.linspace(-1.5, 1.5, len(joint))])
    return 2 * torch.cat([offsets[:, None], slopes], 1)


def features_of(inputs: Tensor, mechanism: Mechanism) -> Tensor:
    """`[F,features,N]` from standardised `inputs` `[F,parents,N]`: a one, the inputs, and then logistic curves."""
    lines = pad(inputs, (0, 0, 1, 0), value=1)
    if mechanism == "linear" or not inputs.shape[1]:
        return lines
    layer = pad(_layer(inputs.shape[1]), (0, 0, lines.shape[1], 0))
    features = torch.bmm(layer.expand(len(inputs), -1, -1), lines).sigmoid_().sub_(0.5)
    features[:, : lines.shape[1]] = lines
    return features


def fit(features: Tensor, size: int, targets: Tensor, usable: Tensor, binary: bool) -> Fit:
    """Of `targets` `[F,N]` on the features of `size` parents."""
    counts = torch.tensor([1 + size, size * _KNOTS, features.shape[1]])
    priors = torch.tensor([(_LINE_PRIOR, *each) for each in _PRIORS], dtype=torch.float64)
    priors = priors.repeat_interleave(counts, 1)[: len(_PRIORS) if counts[2] > counts[0] else 1, : counts[2]]
    weighted, rows = features if usable.all() else features * usable[:, None], usable.sum(1, keepdim=True).clamp(min=2)
    gram, shown = (weighted @ features.mT).double(), (weighted @ targets[..., None]).double()
    total = (targets.square() * usable).sum(1, keepdim=True).double()
    floor = RESOLUTION**2 * (0.25 if binary else 1)

    def under(prior: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        """The weights, the noise's variance, the complexity and the evidence's cost."""
        factor = ridged_cholesky(gram, variance / prior)
        weights = torch.cholesky_solve(shown, factor)[..., 0]
        norm = (weights.square() / prior).sum(1, keepdim=True)
        left = (total - (weights * shown[..., 0]).sum(1, keepdim=True) - variance * norm).clamp(min=0) / rows
        volume = (factor.diagonal(0, 1, 2).square() * prior / variance).log().sum(1, keepdim=True)
        noise, complexity = left + floor, (volume + norm) / 2
        return weights, noise, complexity, rows * noise.log() / 2 + complexity

    roughest = under(priors[-1], total / rows / 10 + floor)[1]
    trials = [under(prior, roughest * (1 + 20 / rows)) for prior in priors]
    best = torch.cat([trial[3] for trial in trials], 1).argmin(1), torch.arange(len(gram))
    weights, _, complexity, _ = (torch.stack(part)[best] for part in zip(*trials, strict=True))
    if binary:  # a threshold needs curves as a mean, but only a line as a logit
        curved = _logistic(features, targets, usable, _LOGIT_SCALE * priors[best[0]])
        straight = _logistic(features[:, : 1 + size], targets, usable, _LOGIT_SCALE * priors[best[0], : 1 + size])
        straight = straight._replace(weights=pad(straight.weights, (0, features.shape[1] - 1 - size)))
        costs = [
            binary_cross_entropy_with_logits(x.predictions, targets, usable, reduction="none").sum(1)
            + x.complexity[:, 0]
            for x in (curved, straight)
        ]
        best = torch.stack(costs).argmin(0), best[1]
        return Fit(*(torch.stack(part)[best] for part in zip(curved, straight, strict=True)))
    return Fit(weights := weights[:, None].float(), (weights @ features)[:, 0], complexity.float())


def predictions(inputs: Tensor, targets: Tensor, mechanism: Mechanism) -> Tensor:
    """For one family: `targets` `[N]` from `inputs` `[parents,N]`."""
    features = features_of(inputs[None], mechanism)
    return fit(features, len(inputs), targets[None], torch.ones_like(targets[None]), False).predictions[0]


def spreads(inputs: Tensor, errors: Tensor) -> Tensor:
    """Likewise, the size of `errors` `[N]` over their average size."""
    return 1 + predictions(inputs, errors.abs() / errors.abs().mean().clamp(min=1e-9) - 1, "nonlinear")


def _logistic(features: Tensor, targets: Tensor, usable: Tensor, prior: Tensor) -> Fit:
    """By Newton's method, with Laplace's approximation for the evidence."""
    weights = torch.zeros_like(prior)
    for _ in range(_NEWTON_STEPS):
        chances = (weights[:, None].float() @ features)[:, 0].sigmoid()
        curvature = ((features * (usable * chances * (1 - chances))[:, None]) @ features.mT).double()
        slope = (features @ (usable * (targets - chances))[..., None]).double() - (weights / prior)[..., None]
        factor = ridged_cholesky(curvature, 1 / prior)
        weights = weights + torch.cholesky_solve(slope, factor)[..., 0]
    complexity = ((factor.diagonal(0, 1, 2).square() * prior).log() + weights.square() / prior).sum(1, keepdim=True) / 2
    return Fit(weights := weights[:, None].float(), (weights @ features)[:, 0], complexity.float())
