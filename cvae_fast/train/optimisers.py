"""A recipe's update rules and their rates, as one optimiser."""

from typing import Any

import torch
from torch import Tensor

from cvae_fast.descent import Adam
from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.parts import Groups
from cvae_fast.train.matrices import Muon, Whitening


class Optimisers:
    """Each group's rate is a view of one tensor, which a captured step can change."""

    def __init__(self, recipe: Recipe, device: torch.device, distributed: bool, together: bool = False) -> None:
        groups, on_gpu = _merged(recipe.groups), device.type == "cuda"
        self._ramps, self._peaks = recipe.ramps, torch.tensor([group["lr"] for group in groups], device=device)
        self._rates = self._peaks.clone()
        self._rules: list[Adam | Muon | Whitening | _Local] = (
            [_Local(recipe.local_optimiser())]
            if recipe.local_optimiser and not (on_gpu or distributed)
            else [_rule_for(group, recipe.betas, together or on_gpu) for group in groups]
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


def _rule_for(group: dict[str, Any], betas: tuple[float, float], together: bool) -> Adam | Muon | Whitening:
    if group.get("rule") == "muon":
        return Muon(group["params"], group["weight_decay"], together)
    return Whitening(group["params"]) if group.get("rule") == "whitening" else Adam(group["params"], betas)


def _merged(groups: Groups) -> Groups:
    """Those with the same settings as one, since each costs launches of its own."""
    merged: dict[frozenset[tuple[str, Any]], list[Tensor]] = {}
    for group in groups:
        merged.setdefault(frozenset(x for x in group.items() if x[0] != "params"), []).extend(group["params"])
    return [dict(settings, params=own) for settings, own in merged.items() if own]
