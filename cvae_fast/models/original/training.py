"""The authors' recipe, without ever storing the gradient of a wide layer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cvae_fast.models.original.network import CausalVAE
from cvae_fast.models.original.wide import WideLinear
from cvae_fast.ops import wide
from cvae_fast.profiling import span

PRECISIONS = {"float32": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam(model.parameters())`, applied to each block of a wide layer as its gradient is formed.

    While this optimiser lives, those layers' `weight.grad` stays None, so gradient clipping does not see them.
    """

    def __init__(
        self, model: nn.Module, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("this Adam takes the model itself, not its parameters")
        super().__init__(model.parameters(), {"lr": lr, "betas": betas, "eps": eps})
        self._wide = {layer.weight: layer for layer in model.modules() if isinstance(layer, WideLinear)}
        for layer in self._wide.values():
            layer.factors = []
            weakref.finalize(self, _release, layer, layer.factors)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for layer in self._wide.values():
            if layer.factors:
                layer.factors.clear()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for weights in group["params"]:
                self._update(weights, float(group["lr"]), group["betas"], group["eps"])
        return loss

    def _update(self, weights: Tensor, lr: float, betas: tuple[float, float], eps: float) -> None:
        layer = self._wide.get(weights)
        factors = layer.factors if layer else None
        if weights.grad is None and not factors:
            return
        state = self.state[weights]
        if not state:
            state.update(
                step=torch.tensor(0.0), exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights)
            )
        step = wide.AdamStep.at(int(state["step"].add_(1)), lr, betas, eps)
        moments = state["exp_avg"], state["exp_avg_sq"]
        if layer and factors:
            # Several backward passes add up, as one longer batch would.
            grads, inputs = (
                torch.cat(x, axis) if len(x) > 1 else x[0]
                for x, axis in zip(zip(*factors, strict=True), (1, 0), strict=True)
            )
            if weights.grad is None:
                wide.adam(weights, *moments, grads, inputs, step, layer.precision)
                return
            weights.grad.addmm_(grads, inputs)  # another term, such as a penalty, has made a whole gradient anyway
            factors.clear()
        if weights.grad is not None:
            step.apply(weights, *moments, weights.grad)


def _release(layer: WideLinear, factors: list[tuple[Tensor, Tensor]]) -> None:
    if layer.factors is factors:  # and not a later optimiser's
        layer.factors = None


class Trainer:
    """One call for the whole of the authors' training step. `precision` is "float32", or "bf16" for the wide
    products, with float32 weights."""

    def __init__(
        self, model: CausalVAE, lr: float = 1e-3, lambdav: float = 0.001, precision: str | torch.dtype = "float32"
    ) -> None:
        dtype = PRECISIONS.get(str(precision).removeprefix("torch."))
        if dtype is None:
            raise ValueError(f'precision must be "float32" or "bf16", got {precision!r}')
        self.model, self.optimiser, self.lambdav = model, Adam(model, lr), lambdav
        for layer in model.modules():
            if isinstance(layer, WideLinear):
                layer.precision = dtype

    def step(self, x: Tensor, label: Tensor) -> Tensor:
        """Returns the objective before the update."""
        self.optimiser.zero_grad()
        with span("forward"):
            loss = self.model.negative_elbo_bound(x, label, lambdav=self.lambdav)[0] + self.model.acyclicity_penalty()
        with span("backward"):
            loss.backward()
        with span("optimiser"):
            self.optimiser.step()
        return loss.detach()
