"""Muon for the hidden matrices, and AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor

from cvae_fast.models.recipe import Recipe

MUON = {"momentum": 0.9, "iterations": 4, "polynomial": (3.4445, -4.775, 2.0315)}


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, made nearly orthogonal by Newton–Schulz iterations (Jordan et al., 2024).

    torch's own takes no convolutions, and iterates in bfloat16, which many processors have to emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"weight_decay": 0.0, **MUON})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (x for x in group["params"] if x.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                average = state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                # With channels last, this order of a kernel's axes needs no copy.
                update = weight.grad.lerp(average, group["momentum"]).movedim(1, -1)
                matrix = update.flatten(1)
                direction = _orthogonalised(matrix, group).reshape_as(update).movedim(-1, 1)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcmul_(direction, group["lr"], value=-(max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5))


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, group).T
    (a, b, c), x = group["polynomial"], matrix / (matrix.norm() + 1e-12)
    for _ in range(group["iterations"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimisers:
    """A recipe's, as one. Each group's rate is a view of one tensor, which a captured step can change."""

    def __init__(self, recipe: Recipe, device: torch.device, distributed: bool) -> None:
        groups, on_gpu = [group for group in recipe.stages[-1].groups if group["params"]], device.type == "cuda"
        self._ramps, self._peaks = recipe.ramps, torch.tensor([group["lr"] for group in groups], device=device)
        self._rates = self._peaks.clone()
        groups = [group | {"lr": rate} for group, rate in zip(groups, self._rates, strict=True)]
        hidden, others = ([x for x in groups if x.get("orthogonal", False) == flag] for flag in (True, False))
        self._all: list[torch.optim.Optimizer] = [
            recipe.local_optimiser()
            if recipe.local_optimiser and not (on_gpu or distributed)
            else torch.optim.AdamW(others, betas=recipe.betas, weight_decay=0, fused=True, capturable=on_gpu),
            *([Muon(hidden)] if hidden else []),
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
