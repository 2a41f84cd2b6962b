"""Fits a structural causal model's mechanisms and noise to labels, by maximum likelihood."""

import torch
from torch import Tensor

from cvae_fast.causal.family import Family, Levels, is_large
from cvae_fast.causal.mechanisms import Networks, Part, Wiring
from cvae_fast.causal.rows import best_labelled_first
from cvae_fast.causal.settings import Settings
from cvae_fast.causal.spread import fit_spread
from cvae_fast.causal.structure import StructuralModel
from cvae_fast.descent import Adam

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over 0..1, however many are taken


def fit_labels(model: StructuralModel, labels: Tensor) -> None:
    """`labels` `[N,n]` are in the units that `model` is calibrated to, and NaN where unknown. Random numbers
    come from torch's global generator."""
    rows = best_labelled_first(labels, torch.randperm(len(labels)))[: model.settings.most_rows]
    states = model.coding.states_of(labels[rows])
    states = states[~states.isnan().all(1)]
    usable, codes, mechanisms = model.usable(states), model.coding.codes_of(states), model.mechanisms
    model.rows.fill_(len(states))
    for i, k in model.place.items():
        counts = states[~states[:, i].isnan(), i].long().bincount(minlength=model.level_logits.shape[1])
        model.level_logits[k] = (counts + 0.5).log()
    effects = [i for i in model.order if mechanisms.parents[i] and usable[:, i].any()]
    if effects and isinstance(mechanisms, Networks):
        _descend(model, effects, states, usable)

    shortfall = torch.ones(len(model.order))  # of the errors on the rows that were fitted
    for i in effects:
        own = usable[:, i]
        inputs = torch.cat([codes[own, j, : mechanisms.widths[j]].T for j in mechanisms.parents[i]])
        family = Family(
            inputs,
            states[own, i],
            _levels_of(model, i),
            mechanisms.layers_of(i),
            mechanisms.wiring_of(i),
            model.settings,
        )
        mechanisms.set_layers(i, family.fit())
        if i not in model.discrete:
            model.variance[i], shortfall[i] = family.variance, family.shortfall
            if (
                isinstance(mechanisms, Networks)
                and (spread := fit_spread(family.hidden, family.errors, model.settings)) is not None
            ):
                mechanisms.set_spread(i, spread)
    fractions = (torch.arange(model.settings.quantiles) + 0.5) / model.settings.quantiles
    quantiles = torch.stack([column.nanquantile(fractions) for column in model.noise_of(states).T.contiguous()], 1)
    model.noise_quantiles.copy_((quantiles * shortfall).nan_to_num() * ~model.coding.discrete)


def _levels_of(model: StructuralModel, i: int) -> Levels | None:
    if i not in model.discrete:
        return None
    own = model.place[i], slice(len(model.discrete[i].levels))
    return Levels(model.coding.vectors[own][:, : model.coding.widths[i]], model.level_logits[own])


@torch.enable_grad()
def _descend(model: StructuralModel, effects: list[int], states: Tensor, usable: Tensor) -> None:
    """Adam, from random weights, on all the `effects` at once."""
    mechanisms, settings = model.mechanisms, model.settings
    part = mechanisms.part(effects)
    weights = mechanisms.weights_of(part)
    wirings = [mechanisms.wiring_of(i) for i in effects]
    mask = _initialise(weights, part, wirings, [len(mechanisms.parents[i]) for i in effects], settings)
    decay = 1 / len(states)  # a standard normal prior, which keeps a few rows from being fitted by a wild curve
    adam = Adam([x.requires_grad_() for x in weights.values()], (0.9, 0.98), decay, decoupled=False)
    codes, targets = model.coding.codes_of(states)[:, part.concepts], states[:, effects].nan_to_num()
    usable, fixed = usable[:, effects].float(), torch.ones(settings.batch_size, len(part.concepts), dtype=torch.bool)
    continuous = ~model.coding.discrete[effects]
    discrete = [(k, i) for k, i in enumerate(effects) if i in model.discrete]
    steps = settings.steps[
        any(is_large(mechanisms.layers_of(i), own, settings) for i, own in zip(effects, wirings, strict=True))
    ]
    for step, rows in enumerate(torch.randint(len(states), (steps, settings.batch_size))):
        outputs = mechanisms(part, codes[None, rows], fixed, weights)[1][0, :, part.inputs :]
        own, shares = targets[rows], usable[rows] / usable[rows].sum(0).clamp(min=1)
        variances = ((outputs[..., 0] - own).square() * shares).sum(0) + settings.least_variance
        loss = (variances.log() * continuous).sum() / 2
        for (k, i), output in zip(discrete, outputs[:, ~continuous].unbind(1) if discrete else (), strict=True):
            loss = loss - model.log_chances(i, output).gather(1, own[:, k, None].long())[:, 0] @ shares[:, k]
        loss.backward()
        weights["w1"].grad.mul_(mask)  # type: ignore[union-attr]
        adam.step(settings.learning_rate * min(1, 1.3 * (1 - step / steps)))
    mechanisms.store(part, weights)


def _initialise(
    weights: dict[str, Tensor], part: Part, wirings: list[Wiring], parent_counts: list[int], settings: Settings
) -> Tensor:
    """Returns the mask of `w1`. Units that read one number start as a spline's basis, with sharp bends along its
    whole range: descent would not make smooth ones sharp."""
    counts, groups = torch.tensor(parent_counts), torch.stack([own.groups for own in wirings])
    fan_ins = torch.stack([own.mask[:-1].sum(0) for own in wirings])
    is_knot = (groups > 0) & (fan_ins == 1)
    units, places = torch.arange(groups.shape[1]), torch.cat([torch.arange(count) for count in parent_counts])

    def for_each_edge(x: Tensor) -> Tensor:
        return x.repeat_interleave(counts, 0)[:, None]

    mask = (for_each_edge(groups) == 0) | (for_each_edge(groups) == 1 + places[:, None, None])
    w1, b1, w2 = weights["w1"].normal_(), weights["b1"].normal_()[:, part.inputs :], weights["w2"].normal_(0, 0.1)
    slopes = settings.knot_slope * b1[0].sign()
    w1.copy_(mask * torch.where(for_each_edge(is_knot), for_each_edge(slopes), w1 / for_each_edge(fan_ins).sqrt()))
    b1.copy_(torch.where(is_knot, slopes * (units // counts[:, None] * _GOLDEN % 1 - 0.5) * settings.knot_span, b1))
    w2[:, part.inputs :] /= torch.where(is_knot, settings.knot_slope, 1)[..., None]
    w2[..., -1] = 0
    weights["b2"].zero_()
    return mask.float()
