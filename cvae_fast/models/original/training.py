"""The authors' recipe, without ever storing the gradient of a wide layer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cvae_fast.branching import can_branch
from cvae_fast.capture import Captured
from cvae_fast.descent import fused_adam
from cvae_fast.models.original.network import CausalVAE
from cvae_fast.models.original.wide import WideLinear
from cvae_fast.ops import wide
from cvae_fast.profiling import span

PRECISIONS = {"float32": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
_MOST_GRAPHS = 2  # for the usual batch, and the last of an epoch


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
            lr, betas, eps = float(group["lr"]), group["betas"], group["eps"]
            for weights in (x for x in group["params"] if x in self._wide):
                self._update_wide(weights, lr, betas, eps)
            plain = [x for x in group["params"] if x.grad is not None]
            fused_adam(plain, map(self._state_of, plain), lr, betas, eps)
        return loss

    def _state_of(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not (state := self.state[weights]):
            state.update(exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights), step=torch.zeros(()))
        state["step"] = state["step"].to(weights.device, torch.float32)  # a loaded one is on the CPU
        return state["exp_avg"], state["exp_avg_sq"], state["step"]

    def _update_wide(self, weights: Tensor, lr: float, betas: tuple[float, float], eps: float) -> None:
        layer = self._wide[weights]
        if not layer.factors:
            return
        # Several backward passes add up, as one longer batch would.
        grads, inputs = (
            torch.cat(x, axis) if len(x) > 1 else x[0]
            for x, axis in zip(zip(*layer.factors, strict=True), (1, 0), strict=True)
        )
        if weights.grad is None:
            mean, square, count = self._state_of(weights)
            wide.adam(
                weights, mean, square, grads, inputs, wide.AdamStep.at(count.add_(1), lr, betas, eps), layer.precision
            )
        else:  # another term, such as a penalty, has made a whole gradient anyway
            weights.grad.addmm_(grads, inputs)
            layer.factors.clear()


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
        self._captured: dict[object, Captured] = {}
        self._fixed: object = None
        for layer in model.modules():
            if isinstance(layer, WideLinear):
                layer.precision = dtype

    def step(self, x: Tensor, label: Tensor) -> Tensor:
        """Returns the objective before the update. On a GPU it becomes a CUDA graph after a few calls."""
        if not x.is_cuda:
            return self._step(x, label)
        if self._fixed != (fixed := self._what_a_graph_fixes()):
            self._captured, self._fixed = {}, fixed
        label = label.to(x.device)
        layouts = x.shape, x.dtype, label.shape, label.dtype
        with torch.cuda.device(x.device):
            if layouts not in self._captured and len(self._captured) < _MOST_GRAPHS:
                self._captured[layouts] = Captured(self._step, branching=can_branch(self.model))
            return self._captured.get(layouts, self._step)(x, label).clone()

    def _what_a_graph_fixes(self) -> object:
        """A scheduler or a loaded checkpoint changes these, and a replay would not notice."""
        groups = [(float(x["lr"]), x["betas"], x["eps"]) for x in self.optimiser.param_groups]
        states = [x for state in self.optimiser.state.values() for x in state.values()]
        tensors = [*self.model.parameters(), *self.model.label_scales(), *states]
        return groups, self.lambdav, [(x.data_ptr(), x.requires_grad) for x in tensors]

    def _step(self, x: Tensor, label: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        with span("forward"):
            loss = self.model.negative_elbo_bound(x, label, lambdav=self.lambdav)[0] + self.model.acyclicity_penalty()
        with span("backward"):
            loss.backward()
        with span("optimiser"):
            self.optimiser.step()
        return loss.detach()
