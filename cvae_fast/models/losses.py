"""Pieces of the models' objectives."""

import torch
from torch import Tensor

# The weight of the encoder's error on the labels, which would otherwise give way to thousands of pixels.
SUPERVISION = 20.0


def mean_total(terms: Tensor) -> Tensor:
    """The sum for each row, averaged over the batch."""
    return terms.sum() / len(terms)


def kl_to_standard(mean: Tensor, log_deviation: Tensor) -> Tensor:
    return 0.5 * (mean.square() + (2 * log_deviation).exp() - 1) - log_deviation


def gaussian_loss(error: Tensor, log_deviation: Tensor) -> Tensor:
    return 0.5 * (error * (-log_deviation).exp()).square() + log_deviation


def dependence(extra: Tensor, values: Tensor) -> Tensor:
    """A kernel estimate, unbiased, that is zero when E[extra | values] is. Pairs come from groups of 32 rows,
    so that a batch gives the same however it is shared among processes."""
    groups, n = torch.arange(len(values), device=values.device) // 32, values.shape[1]
    pairs = (groups[:, None] == groups).fill_diagonal_(False)
    kernel = values @ values.T + ((values[:, None] - values).square().sum(2) / -n).exp()
    return (pairs * kernel * (extra @ extra.T)).sum() / (len(values) * 31 * n**0.5)


def ramp(progress: Tensor, start: float) -> Tensor:
    """From 0 to 1 over a tenth of training. A term that came in at once would meet Adam unprepared."""
    return (10 * (progress - start)).clamp(0, 1).square()
