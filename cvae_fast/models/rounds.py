"""How long CausalVAE trains: a short round for the concepts alone, and a second only if the pictures need it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cvae_fast.causal.algebra import standardised
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import HeldBackError
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.standard import StandardDecoder

if TYPE_CHECKING:
    from cvae_fast.models.causal_vae import CausalVAE

_PROBES, _CANDIDATES = 64, 16384


def rounds_of(model: "CausalVAE", whole: Recipe, split: Split, error_of: HeldBackError | None) -> Iterator[Recipe]:
    """Exact effects need the first round, or the extra latents would stand in for the concepts while the gates are
    chosen. Other sets try it if their labels seem to decide the pictures."""
    budget, decoder, variance = model.config.budget, model.decoder, model.encoder.contrast.item() ** 2
    first, second = budget.first_steps, round(budget.second_share * whole.steps)
    if not error_of:
        fewest, most = (int(share * whole.steps) for share in budget.first_share)
        first = min(max(first, fewest), most)
        second = whole.steps - first
    is_possible = first and model.guards_effects and model.config.extra
    if not (is_possible and isinstance(decoder, StandardDecoder)) or not (
        model.exact.any() or (error_of and _neighbours_error(split) < budget.neighbours_error * variance)
    ):
        yield whole
        return

    model.uses_extras.fill_(False)
    decoder.patches.sharpen()
    yield replace(
        whole,
        terms=model.terms(extras_start=None),
        groups=[*model.encoder.concept_groups(), *decoder.patches.concept_groups()],
        steps=first,
        betas=budget.first_betas,
        later_terms=("kl_extra", "leakage", *whole.later_terms),
        later_steps=0 if error_of else second,
    )
    # A run that resumes in the second round has been given its flag back by now.
    plain = replace(whole, error=model.squared_error)
    if not model.uses_extras and error_of and error_of(plain) < budget.enough_error * variance:
        return

    model.uses_extras.fill_(True)
    start = model.config.networks.gates.closing
    with_extras = model.terms(extras_start=start)

    def after_closing(images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        return with_extras(images, labels, noise, start + (1 - start) * progress)

    yield replace(whole, terms=after_closing, steps=second, ramps=budget.second_ramps)


def _neighbours_error(split: Split) -> float:
    """The mean squared difference between a picture and the other one whose labels are nearest to its own."""
    rows = split.by_labels()[:_CANDIDATES]
    rows = rows[~split.labels[rows].isnan().any(1)]
    if len(rows) < _PROBES:
        return math.inf
    labels = standardised(split.labels[rows].double())
    nearest = torch.cdist(labels[:_PROBES], labels).fill_diagonal_(torch.inf).argmin(1)
    pictures, others = (as_floats(split.take(x)[0]) for x in (rows[:_PROBES], rows[nearest]))
    return (pictures - others).square().mean().item()
