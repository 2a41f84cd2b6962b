"""A recipe's update rules and their rates, as one optimiser."""

import torch
from torch import Tensor

from cvae_fast.descent import Adam
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.parts import Groups
from cvae_fast.train.matrices import Muon, Whitening

Rule = Adam | Muon | Whitening


class Optimisers:
    """Each group's rate is a view of one tensor, which a captured step can change."""

    def __init__(self, recipe: Recipe, device: torch.device, distributed: bool, together: bool = False) -> None:
        groups, on_gpu = _merged(recipe.groups), device.type == "cuda"
        self._ramps, self._peaks = recipe.ramps, torch.tensor([peak for _, peak in groups], device=device)
        self._rates = self._peaks.clone()
        self._rules: list[Rule | _Local] = (
            [_Local(recipe.local_optimiser())]
            if recipe.local_optimiser and not (on_gpu or distributed)
            else [_rule_for(name, own, recipe.betas, together or on_gpu) for (name, _), own in groups.items()]
        )

    def step(self, progress: Tensor) -> None:
        """Uses up the gradients."""
        if self._ramps:
            warm_up, decay = self._ramps
            fraction = torch.minimum(progress / warm_up + 0.01, (1 - progress) / decay).clamp(max=1)
            torch.mul(self._peaks, fraction, out=self._rates)
        for rule, rate in zip(self._rules, self._rates, strict=False):
            rule.step(rate)

    def states(self) -> list[dict[str, Tensor]]:
        """Each parameter's, which may be changed in place."""
        return [state for rule in self._rules for state in rule.state.values()]


class _Local:
    """A recipe's own optimiser, at its own rate."""

    def __init__(self, optimiser: torch.optim.Optimizer) -> None:
        self._optimiser = optimiser
        self.state = {x: optimiser.state[x] for group in optimiser.param_groups for x in group["params"]}

    def step(self, rate: Tensor) -> None:
        self._optimiser.step()
        self._optimiser.zero_grad()


def _rule_for(name: str, weights: dict[Tensor, float], betas: tuple[float, float], together: bool) -> Rule:
    if name == "muon":
        return Muon(weights, together)
    return Whitening([*weights]) if name == "whitening" else Adam(weights, betas)


def _merged(groups: Groups) -> dict[tuple[str, float], dict[Tensor, float]]:
    """The weights and their decays, for each rule and peak rate, since each of those costs launches of its own."""
    merged: dict[tuple[str, float], dict[Tensor, float]] = {}
    for group in groups:
        for weight in group["params"]:
            merged.setdefault((group.get("rule", "adam"), group["lr"]), {})[weight] = group.get("weight_decay", 0)
    return merged
