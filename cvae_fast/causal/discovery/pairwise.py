"""Likelihoods of one cause and one effect, to compare with the same turned round. Each variable is `[N]`."""

import math
from collections.abc import Callable
from itertools import product
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import ndtr, ndtri

from cvae_fast.causal.algebra import standardised
from cvae_fast.causal.discovery import ridge
from cvae_fast.causal.discovery.columns import PILED_UP, is_fine, normal_scores
from cvae_fast.causal.discovery.noise import gains_over_gaussian
from cvae_fast.causal.kinds import MOST_ORDERED_LEVELS

_OUTLYING = 0.005  # of the rows, at each end
_MARGINS = (0.002, 0.02)  # how far a limit may lie beyond the values seen, as a fraction of their range
_USUAL_GAIN, _STRICTNESS = 0.005, 10  # nats that Gaussian noise seems to gain by chance, and the price of more
_VARYING_SPREAD = 0.03  # nats that it must gain; with it for nothing, any dependence on levels fits both ways
_ANY_CURVE = 0.006  # nats against levels as the effect: a curve fits them whichever is the cause, so a tie says little
_LEAST_SPREAD = 0.15  # of the average one


def costs(cause: Tensor, effect: Tensor) -> Tensor:
    """Three for measurements, which err on different tables. The entropies of the cause and of location-scale noise;
    the error as a fraction of the effect's range; and the absolute error between normal scores."""
    inputs, ranked, effect = normal_scores(cause)[None], normal_scores(effect), standardised(effect)
    errors = residuals(inputs, effect)
    low, high = effect.quantile(torch.tensor([_OUTLYING, 1 - _OUTLYING]))
    entropy = _entropy(standardised(cause), trimmed=True) + _scaled_entropy(inputs, errors, trimmed=True)
    scatter = residuals(inputs, ranked).abs().mean() / ranked.abs().mean()
    return torch.stack([entropy, (errors.std() / (high - low)).log(), scatter]).nan_to_num()


def saturates(cause: Tensor, effect: Tensor) -> bool:
    """Whether a line with Gaussian noise, squashed between two limits, fits better than any curve with noise added."""
    cause, effect = standardised(cause), standardised(effect)
    low, high = effect.aminmax()

    def unexplained(targets: Tensor) -> Tensor:
        return targets - ridge.predictions(cause[None], targets, "linear")

    def fit(under: float, over: float) -> tuple[float, Tensor]:
        rise, room = (effect - low + under * (high - low)).log(), (high - effect + over * (high - low)).log()
        slope = (rise + room).mean() - ((1 + under + over) * (high - low)).log()
        return (unexplained(rise - room).std().log() + slope).item(), standardised(rise - room)

    surprise, logits = min((fit(*margins) for margins in product(_MARGINS, repeat=2)), key=itemgetter(0))
    errors = residuals(cause[None], effect)
    # A bounded cause read back from its effect looks much the same. But its logit does not straighten the
    # relation, or else the noise is not quite Gaussian.
    surprise += _STRICTNESS * max(0, _beyond_gaussian(unexplained(logits), logits) - _USUAL_GAIN)
    straightens = unexplained(logits).std() < unexplained(effect).std()
    return bool(straightens and surprise < errors.std().log() - _beyond_gaussian(errors, effect))


def gain(cause: Tensor, effect: Tensor, others: Tensor, is_measured: bool) -> float:
    """The nats for each row that `cause` saves beside the `others` `[k,N]`, by the likelihood for the effect's kind."""
    surprise, effect = _additive_surprise if is_measured else _surprise_at_levels, standardised(effect)
    saved = surprise(others, effect) - surprise(torch.cat([others, standardised(cause)[None]]), effect)
    return saved - _ANY_CURVE * (not is_measured)


def residuals(inputs: Tensor, targets: Tensor) -> Tensor:
    return targets - ridge.predictions(inputs, targets, "nonlinear")


def _beyond_gaussian(errors: Tensor, targets: Tensor) -> float:
    usable = torch.ones_like(errors[None])
    gains = gains_over_gaussian(errors[None], targets - errors[None], usable, lambda x: x.mean(1, keepdim=True))
    return torch.add(*gains).item()


def _additive_surprise(inputs: Tensor, effect: Tensor) -> float:
    errors = residuals(inputs, effect + _unrounding(effect))
    return min(_entropy(errors), _scaled_entropy(inputs, errors) + _VARYING_SPREAD).item()


def _scaled_entropy(inputs: Tensor, errors: Tensor, trimmed: bool = False) -> Tensor:
    spreads = ridge.spreads(inputs, errors).clamp(min=_LEAST_SPREAD)
    return _entropy(errors / spreads, trimmed) + spreads.log().mean()


def _surprise_at_levels(inputs: Tensor, effect: Tensor) -> float:
    """An amount that is often zero has two parts: whether it is, and how much it is otherwise."""
    others = effect != effect.mode().values
    if not is_fine(effect) or others.float().mean() > 1 - PILED_UP:
        return _ordinal_surprise(inputs, effect)
    amount = _ordinal_surprise(inputs[:, others], effect[others])
    return _ordinal_surprise(inputs, others.float()) + others.float().mean().item() * amount


def _ordinal_surprise(inputs: Tensor, effect: Tensor) -> float:
    """An ordered probit. Classes are in order of likeness, and many levels are merged."""
    effect = (MOST_ORDERED_LEVELS * ndtr(normal_scores(effect))).floor() if is_fine(effect) else effect
    _, levels, counts = effect.unique(return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return 0
    cuts = ndtri(counts.double().cumsum(0)[:-1] / len(levels))
    curve = ridge.predictions(inputs, standardised(effect), "nonlinear")
    design = torch.cat([inputs, torch.stack([curve, curve**3])]).double()

    def surprise(numbers: Tensor) -> Tensor:
        weights, first, gaps = numbers.split([len(design), 1, len(cuts) - 1])
        below = ndtr(torch.cat([first, gaps.exp()]).cumsum(0)[:, None] - weights @ design)
        chances = pad(pad(below, (0, 0, 1, 0)), (0, 0, 0, 1), value=1).diff(dim=0)
        return -(chances.gather(0, levels[None]) + 1e-4).log().mean()

    return _least(surprise, torch.cat([design.new_zeros(len(design)), cuts[:1], cuts.diff().log()]))


def _least(cost: Callable[[Tensor], Tensor], start: Tensor) -> float:
    search = torch.optim.LBFGS([start.requires_grad_()], max_iter=30, line_search_fn="strong_wolfe")

    def descend() -> float:
        search.zero_grad()
        (value := cost(start)).backward()
        return value.item()

    search.step(descend)
    return descend()


def _entropy(x: Tensor, trimmed: bool = False) -> Tensor:
    """From the spacings of sorted values. If `trimmed` it is coarser, and the tails count for less."""
    x, reach = (x + _unrounding(x)).sort().values, math.ceil(len(x) ** (0.5 if trimmed else 0.4) / 2)
    places = torch.arange(trimmed * reach, len(x) - trimmed * reach)
    low, high = (places - reach).clamp(min=0), (places + reach).clamp(max=len(x) - 1)
    return ((x[high] - x[low]).clamp(min=1e-4) * len(x) / (high - low)).log().mean()


def _unrounding(x: Tensor) -> Tensor:
    """Spreads rounded values over their step."""
    return x.unique().diff().nanmedian().nan_to_num() * torch.rand(len(x), generator=torch.Generator().manual_seed(0))
