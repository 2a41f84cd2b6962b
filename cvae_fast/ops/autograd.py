"""The kernels as autograd nodes: a light one for eager mode, and registered operators for tracing.

At the paper's sizes a registered operator's dispatch costs more than the kernel, so eager mode avoids it.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cvae_fast.ops.plan import Plan, layout_of, plan_for
from cvae_fast.ops.problem import MASKED_MIX, OPERATORS, Operator, describe


def differentiable_gradients(
    definition: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, which the kernels' cannot: those of the definition."""
    # Views keep apart two arguments that are one tensor, or of which one was computed from the other.
    views = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    found = torch.autograd.grad(definition(*views), views, grads, create_graph=True)
    return [grad if x.requires_grad else None for grad, x in zip(found, inputs, strict=True)]


class CausalKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> Any:
        results = plan.forward(inputs)
        ctx.plan = plan
        ctx.save_for_backward(*inputs, *results[plan.kept])
        return results[: plan.outputs]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_by_definition(plan.operator, plan.scale, saved, grads)
        return None, *plan.backward(saved + grads, plan.operator is MASKED_MIX and not ctx.needs_input_grad[2])


# Function.apply only adds support for torch.func, which never gets here, and costs a microsecond or two.
apply_eagerly = super(torch.autograd.Function, CausalKernel).apply
# Likewise the node's own `apply` only looks for `backward`.
CausalKernel._backward_cls.apply = CausalKernel.backward  # type: ignore[attr-defined]


def _by_definition(
    operator: Operator, scale: float | None, saved: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    inputs = saved[: len(operator.arguments)]
    return differentiable_gradients(lambda *x: operator.by_definition(x, scale), inputs, grads)


def _plan(operator: Operator, inputs: Sequence[Tensor], scale: float | None, backend: str) -> Plan:
    return cast(Plan, plan_for(operator, scale, backend, False, *map(layout_of, inputs)))


def _backward(
    name: str,
    inputs: list[Tensor],
    z: Tensor | None,
    saved: Tensor | None,
    grads: list[Tensor],
    scale: float | None,
    backend: str,
) -> list[Tensor | None]:
    kept = [x for x in (z, saved) if x is not None]
    return _plan(OPERATORS[name], inputs, scale, backend).backward(inputs + kept + grads)


def _fake_backward(name: str, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


_library = torch.library.Library("cvae_fast", "DEF")
_library.define(
    "backward(str operator, Tensor[] inputs, Tensor? z, Tensor? saved, Tensor[] grads, float? scale, str backend)"
    " -> Tensor[]"
)
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("cvae_fast::backward", _fake_backward, lib=_library)


def _register(operator: Operator) -> None:
    """Defines `torch.ops.cvae_fast.<name>`. It returns the operator's outputs, then what backward needs."""
    outputs = operator.outputs
    tensors = ", ".join(f"Tensor {name}" for name in operator.arguments)
    options = 'float? scale=None, str backend="auto", int version=0'
    _library.define(f"{operator.name}({tensors}, *, {options}) -> Tensor[]")

    def forward(*inputs: Tensor, scale: float | None = None, backend: str = "auto", version: int = 0) -> list[Tensor]:
        return [*_plan(operator, inputs, scale, backend).forward(inputs)]

    def fake(*inputs: Tensor, scale: float | None = None, backend: str = "auto", version: int = 0) -> list[Tensor]:
        results = describe(operator, inputs, scale, backend).results().values()
        return [inputs[0].new_empty(layout.shape, dtype=layout.dtype) for layout in results]

    def setup_context(ctx: Any, inputs: Sequence[Tensor], keyword_only_inputs: Any, output: list[Tensor]) -> None:
        ctx.options = keyword_only_inputs["scale"], keyword_only_inputs["backend"]
        ctx.mark_non_differentiable(*output[outputs:])
        saved = output[-1] if len(output) > outputs else None
        ctx.save_for_backward(output[0] if operator.solve else None, saved, *inputs)

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        z, saved, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(_by_definition(operator, ctx.options[0], inputs, grads[:outputs]))
        return tuple(torch.ops.cvae_fast.backward(operator.name, inputs, z, saved, grads[:outputs], *ctx.options))

    name = f"cvae_fast::{operator.name}"
    _library.impl(operator.name, forward, "CompositeExplicitAutograd")
    torch.library.register_fake(name, fake, lib=_library)
    torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_library)


for _operator in OPERATORS.values():
    _register(_operator)
