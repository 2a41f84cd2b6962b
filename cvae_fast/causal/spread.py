"""Whether a concept's noise has a spread that varies with its parents, and how."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cvae_fast.causal.settings import Settings
from cvae_fast.ops.reference import SPREAD_GAIN, spread_of

_ITERATIONS = 8


def fit_spread(hidden: Tensor, errors: Tensor, settings: Settings) -> Tensor | None:
    """Weights on the `hidden` layer `[H,N]`, and a bias, for the spread's output; None unless the errors' size
    clearly varies. It is a ridge regression, with the ridge that the evidence favours."""
    sizes = (errors.square() + settings.least_spread**2).sqrt().double()
    sizes, centre, rows = sizes / sizes.mean(), hidden.mean(1).double(), len(sizes)
    centred = hidden - centre[:, None]
    powers, axes = torch.linalg.eigh(centred @ centred.T)
    ridges, shown = rows * torch.logspace(-5, 1, 13, dtype=torch.float64)[:, None], centred @ (sizes - 1) @ axes
    unexplained = 1 - (shown.square() / (powers + ridges)).sum(1) / (sizes - 1).square().sum()
    gains = -0.5 * (rows * unexplained.log() + (1 + powers / ridges).log().sum(1))
    if not gains.max() > settings.spread_evidence[0] + settings.spread_evidence[1] * rows:
        return None
    design, weights = pad(centred, (0, 0, 0, 1), value=1), centre.new_zeros(len(centre) + 1)
    ridge = pad(ridges[gains.argmax()].expand(len(centre)), (0, 1), value=1).diag()
    for _ in range(_ITERATIONS):  # Fisher scoring, for errors that grow with the spread
        spread = spread_of(outputs := weights @ design)
        jacobian, misses = (
            design * (SPREAD_GAIN * outputs.clamp(max=0).exp() / spread),
            (sizes / spread - 1).clamp(max=4),
        )
        step = torch.linalg.solve(jacobian @ jacobian.T + ridge, jacobian @ misses - ridge @ weights)
        weights += step / (step @ design).abs().quantile(0.95).clamp(min=1)
    weights[-1] -= centre @ weights[:-1]
    return weights.float()
