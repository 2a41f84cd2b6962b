"""Adam, for every fit in the package."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """torch's fused AdamW, called as a function: making any `torch.optim.Optimizer` imports the compiler, which takes
    longer than most of our fits. Unless `decoupled`, the weight decay is a Gaussian prior's gradient."""

    def __init__(
        self, parameters: Iterable[Tensor], betas: tuple[float, float], weight_decay: float = 0, decoupled: bool = True
    ) -> None:
        self._betas, self._weight_decay, self._decoupled = betas, weight_decay, decoupled
        self.state = {
            x: {"mean": torch.zeros_like(x), "square": torch.zeros_like(x), "step": x.new_zeros((), dtype=torch.float)}
            for x in parameters
        }

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        """Uses up the gradients."""
        trained = [x for x in self.state if x.grad is not None]
        states = [[self.state[x][name] for name in ("mean", "square", "step")] for x in trained]
        fused_adam(trained, states, rate, self._betas, weight_decay=self._weight_decay, decoupled=self._decoupled)
        for x in trained:
            x.grad = None


def fused_adam(
    parameters: list[Tensor],
    states: Iterable[Iterable[Tensor]],
    rate: float | Tensor,
    betas: tuple[float, float],
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled: bool = True,
) -> None:
    """One step in place. Each parameter has a gradient, and as its state a mean, a mean square and a count of steps."""
    if not parameters:
        return
    means, squares, steps = map(list, zip(*states, strict=True))
    adam(
        parameters,
        [x.grad for x in parameters],  # type: ignore[misc]
        means,
        squares,
        [],
        steps,
        fused=True,
        decoupled_weight_decay=decoupled,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )
