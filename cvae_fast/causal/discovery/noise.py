"""Likelihoods richer than additive Gaussian noise, which tell a cause from its effect. Tensors are `[families,N]`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Mean = Callable[[Tensor], Tensor]  # over the usable rows, for each bootstrap sample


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
