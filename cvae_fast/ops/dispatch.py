"""Sends a call to the definition, the eager autograd node or the registered operator."""

from functools import reduce

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.compiler import is_compiling, is_dynamo_compiling

from cvae_fast.ops import backends
from cvae_fast.ops.autograd import apply_eagerly
from cvae_fast.ops.plan import layout_of, plan_for
from cvae_fast.ops.problem import RESULTS_VERSION, Operator, check_tensors, describe


def is_eager() -> bool:
    """Every tracer but Dynamo works through a dispatch mode."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active())


def is_transformed(name: str, backend: str) -> bool:
    """Whether torch.func is at work, which only a reference supports."""
    transformed = not is_compiling() and _are_functorch_transforms_active()
    if transformed and backend != "auto":
        raise RuntimeError(f'{name}: under torch.func, backend must be "auto" or "reference"')
    return transformed


def call(operator: Operator, inputs: tuple[Tensor, ...], scale: float | None, backend: str) -> tuple[Tensor, ...]:
    if is_eager():
        try:
            plan = plan_for(operator, scale, backend, True, *map(layout_of, inputs))
        except AttributeError:  # not a tensor, which the general path reports by name
            plan = None
        if plan is not None:
            return apply_eagerly(plan, *inputs)
    return _call_generally(operator, inputs, scale, backend)


def _call_generally(
    operator: Operator, inputs: tuple[Tensor, ...], scale: float | None, backend: str
) -> tuple[Tensor, ...]:
    check_tensors(operator.name, operator.arguments, inputs)
    A = inputs[0]
    mixed = any(x.dtype != A.dtype for x in inputs) and all(x.is_floating_point() for x in inputs)
    if mixed and torch.is_autocast_enabled(A.device.type):
        # Float32 parameters meet 16-bit activations: z and y follow the activations, and h follows A.
        widest = reduce(torch.promote_types, [x.dtype for x in inputs])
        outputs = call(operator, tuple(x.to(widest) for x in inputs), scale, backend)
        return tuple(x.to(inputs[1].dtype if x.dim() > 1 else A.dtype) for x in outputs)
    describe(operator, inputs, scale, backend)
    if backends.uses_reference(backend, A.device, A.dtype) or is_transformed(operator.name, backend):
        return operator.by_definition(inputs, scale)
    results = getattr(torch.ops.cvae_fast, operator.name)(
        *inputs, scale=scale, backend=backend, version=RESULTS_VERSION
    )
    return tuple(results[: operator.outputs])
