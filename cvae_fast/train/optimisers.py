"""Muon for the hidden matrices, and AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor

from cvae_fast.models.recipe import Recipe
from cvae_fast.nets.parts import Groups

MUON = {"momentum": 0.9, "iterations": 4, "polynomial": (3.4445, -4.775, 2.0315)}


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, made nearly orthogonal by Newton–Schulz iterations (Jordan et al., 2024).

    torch's own takes no convolutions, and iterates in bfloat16, which many processors have to emulate.
    """

    def __init__(self, groups: list[dict[str, Any]], together: bool) -> None:
        """Padding the matrices `together` costs arithmetic, and saves a GPU most of its launches."""
        super().__init__(groups, {"weight_decay": 0.0, **MUON})
        self._together = together

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        trained = [(x, group) for group in self.param_groups for x in group["params"] if x.grad is not None]
        if not trained:
            return
        weights, momentum = [x for x, _ in trained], self.defaults["momentum"]
        for x in (x for x in weights if not self.state[x]):
            self.state[x]["momentum"] = torch.zeros_like(x)
        grads, averages = [x.grad for x in weights], [self.state[x]["momentum"] for x in weights]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        updates = torch._foreach_lerp(grads, averages, momentum)
        # With channels last, this order of a kernel's axes needs no copy.
        matrices = [x.movedim(1, -1).flatten(1) for x in updates]
        batches = [matrices] if self._together else [[x] for x in matrices]
        directions = [x for batch in batches for x in _orthogonalised(batch, self.defaults)]
        for group in self.param_groups:
            if own := [x for x in group["params"] if x.grad is not None]:
                torch._foreach_mul_(own, 1 - group["lr"] * group["weight_decay"])
        for (weight, group), direction in zip(trained, directions, strict=True):
            shaped = direction.view(weight.movedim(1, -1).shape).movedim(-1, 1)
            weight.addcmul_(shaped, group["lr"], value=-(max(1, direction.shape[0] / direction.shape[1]) ** 0.5))


def _orthogonalised(matrices: list[Tensor], settings: dict[str, Any]) -> list[Tensor]:
    """As one batch. Padding with zeros changes nothing."""
    tall = [x.shape[0] > x.shape[1] for x in matrices]
    lying = [x.T if turn else x for x, turn in zip(matrices, tall, strict=True)]
    x = lying[0].new_zeros(len(lying), *map(max, zip(*(own.shape for own in lying), strict=True)))
    places = [(k, slice(own.shape[0]), slice(own.shape[1])) for k, own in enumerate(lying)]
    for place, own in zip(places, lying, strict=True):
        x[place] = own
    (a, b, c), x = settings["polynomial"], x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(settings["iterations"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return [x[place].T if turn else x[place] for place, turn in zip(places, tall, strict=True)]


def _merged(groups: Groups) -> Groups:
    """Those with the same settings as one, since each costs launches of its own."""
    merged: dict[frozenset[tuple[str, Any]], list[Tensor]] = {}
    for group in groups:
        merged.setdefault(frozenset(x for x in group.items() if x[0] != "params"), []).extend(group["params"])
    return [dict(settings, params=own) for settings, own in merged.items() if own]


class Optimisers:
    """A recipe's, as one. Each group's rate is a view of one tensor, which a captured step can change."""

    def __init__(self, recipe: Recipe, device: torch.device, distributed: bool, together: bool = False) -> None:
        groups, on_gpu = _merged(recipe.stages[-1].groups), device.type == "cuda"
        self._ramps, self._peaks = recipe.ramps, torch.tensor([group["lr"] for group in groups], device=device)
        self._rates = self._peaks.clone()
        groups = [group | {"lr": rate} for group, rate in zip(groups, self._rates, strict=True)]
        hidden, others = ([x for x in groups if x.get("orthogonal", False) == flag] for flag in (True, False))
        self._all: list[torch.optim.Optimizer] = [
            recipe.local_optimiser()
            if recipe.local_optimiser and not (on_gpu or distributed)
            else torch.optim.AdamW(others, betas=recipe.betas, weight_decay=0, fused=True, capturable=on_gpu),
            *([Muon(hidden, together or on_gpu)] if hidden else []),
        ]

    def zero_grad(self) -> None:
        for optimiser in self._all:
            optimiser.zero_grad()

    def step(self, progress: Tensor) -> None:
        if self._ramps:
            warm_up, decay = self._ramps
            torch.mul(
                self._peaks,
                torch.minimum(progress / warm_up + 0.01, (1 - progress) / decay).clamp(max=1),
                out=self._rates,
            )
        for optimiser in self._all:
            optimiser.step()

    def states(self) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter with its state, which may be changed in place."""
        return [(x, own.state[x]) for own in self._all for group in own.param_groups for x in group["params"]]
