"""Likelihoods richer than additive Gaussian noise, which tell a cause from its effect. Tensors are `[families,N]`."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

Mean = Callable[[Tensor], Tensor]  # over the usable rows, for each bootstrap sample

_MARGINS = (0.002, 0.02)  # how far a limit may lie beyond the values seen, as a share of their range
_USUAL_GAIN, _STRICTNESS = 0.005, 10  # nats that Gaussian noise seems to gain by chance, and the price of more


def gains_over_gaussian(errors: Tensor, predictions: Tensor, usable: Tensor, mean: Mean) -> tuple[Tensor, Tensor]:
    """The nats gained by noise whose spread varies with the prediction, and then by noise of any shape."""

    def histogram(bins: Tensor, count: int, weights: Tensor) -> Tensor:
        return torch.zeros(len(errors), count).scatter_add_(1, bins, weights)

    def log_mean_square(x: Tensor) -> Tensor:
        return mean(x.square()).clamp(min=1e-8).log()

    overall = log_mean_square(errors)
    bins = (2 * predictions + 4).clamp(0, 7).long()
    # Each bin also gets some rows of average spread, which is all that a nearly empty one has to go on.
    totals, counts = histogram(bins, 8, errors.square() * usable), histogram(bins, 8, usable)
    local = ((totals + 30 * overall[:, :1].exp()) / (counts + 30)).gather(1, bins)
    u = errors * local.rsqrt()
    remaining = log_mean_square(u)
    spread = 0.5 * (overall - mean(local.log()) - remaining)

    width, grid = 0.08, torch.arange(128)
    bins = (u * (-remaining[:, :1] / 2).exp() / width + 64).clamp(0, 127).long()
    bandwidth = 0.7 * usable.shape[1] ** -0.2 / width
    kernel = (-0.5 * ((grid[:, None] - grid) / bandwidth).square()).softmax(1)
    density = histogram(bins, 128, usable) @ kernel / (width * counts.sum(1, keepdim=True).clamp(min=1))
    gaussian = -0.5 * (math.log(2 * math.pi * math.e) + remaining - remaining[:, :1])
    return spread, mean(density.clamp(min=1e-8).log().gather(1, bins)) - gaussian


def saturating_cost(inputs: Tensor, targets: Tensor, usable: Tensor, mean: Mean) -> Tensor:
    """The cost of low + (high − low)·σ(a linear function of `inputs` + Gaussian noise), on the scale on which
    additive Gaussian noise costs its log deviation. This is how an effect with limits commonly behaves."""
    design = torch.nn.functional.pad(inputs, (0, 1), value=1) * usable[..., None]
    inverse = torch.linalg.inv(design.mT @ design + 1e-2 * torch.eye(design.shape[2]))

    def straight_fit(y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The standardised line, its errors, and the share of the variance that it leaves."""
        centred = (y - mean(y)[:, :1]) * usable
        line = (centred[:, None] @ design @ inverse @ design.mT)[:, 0]
        left = (centred - line).square().sum(1) / centred.square().sum(1)
        return line / mean(line.square())[:, :1].sqrt().clamp(min=1e-6), centred - line, left

    low, high = targets.aminmax(dim=1, keepdim=True)
    fits = []
    for under, over in itertools.product(_MARGINS, repeat=2):
        rise, room = (targets - low + under * (high - low)).log(), (high - targets + over * (high - low)).log()
        line, errors, left = straight_fit(rise - room)
        slope = mean(rise + room) - ((1 + under + over) * (high - low)).log()
        fits.append((0.5 * mean(errors.square()).clamp(min=1e-8).log() + slope, line, errors, left))
    best = torch.stack([fit[0][:, 0] for fit in fits]).argmin(0), torch.arange(len(targets))
    cost, line, errors, left = (torch.stack(part)[best] for part in zip(*fits, strict=True))
    # A bounded cause read back from its effect looks much the same. But its logit does not straighten the
    # relation, or else the noise is not quite Gaussian.
    misfit = torch.add(*gains_over_gaussian(errors, line, usable, mean))[:, :1] - _USUAL_GAIN
    straightens = left < straight_fit(targets)[2]
    return torch.where(straightens[:, None], cost + _STRICTNESS * misfit.clamp(min=0), math.inf)
