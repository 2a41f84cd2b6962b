"""A method's recipe, with the user's learning rate and loss weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cvae_fast.errors import InputError
from cvae_fast.models.recipe import Recipe

_USUAL_RATE = 1e-3  # every method's, for its encoder


def adjusted(
    recipe: Recipe, learning_rate: float | None, weights: Mapping[str, float] | None, is_first: bool
) -> Recipe:
    """Each group's rate is tuned against the others', so all move in proportion. Weights multiply the method's own."""
    factor, make_local = (learning_rate or _USUAL_RATE) / _USUAL_RATE, recipe.local_optimiser

    def local_optimiser() -> torch.optim.Optimizer:
        assert make_local
        optimiser = make_local()
        for group in optimiser.param_groups:
            group["lr"] *= factor
        return optimiser

    return replace(
        recipe,
        terms=partial(_weighted, recipe, weights, is_first) if weights else recipe.terms,
        groups=[group | {"lr": group["lr"] * factor} for group in recipe.groups],
        local_optimiser=make_local and local_optimiser,
    )


def _weighted(recipe: Recipe, weights: Mapping[str, float], is_first: bool, *batch: Tensor) -> dict[str, Tensor]:
    found = recipe.terms(*batch)
    names = [*found, *recipe.later_terms]
    for name in weights.keys() - names if is_first else ():
        raise InputError(f"this run's loss has no term {name!r}; its terms are {', '.join(names)}")
    return {name: weights.get(name, 1) * term for name, term in found.items()}
