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
        means, squares, steps = ([self.state[x][name] for x in trained] for name in ("mean", "square", "step"))
        adam(
            trained,
            [x.grad for x in trained],  # type: ignore[misc]
            means,
            squares,
            [],
            steps,
            fused=True,
            decoupled_weight_decay=self._decoupled,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for x in trained:
            x.grad = None
