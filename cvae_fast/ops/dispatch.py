"""Sends a call to the definition, the eager autograd node or the registered operator."""

from functools import lru_cache, reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from cvae_fast.ops import backends
from cvae_fast.ops.autograd import apply_eagerly
from cvae_fast.ops.plan import Plan, plan_for
from cvae_fast.ops.problem import Operator, check_tensors, describe

layout_of = attrgetter("shape", "dtype", "device", "__class__")


def is_eager() -> bool:
    return not (is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active())


def is_transformed(name: str, backend: str) -> bool:
    """Whether torch.func is at work, which only a reference supports."""
    transformed = not is_compiling() and _are_functorch_transforms_active()
    if transformed and backend != "auto":
        raise RuntimeError(f'{name}: under torch.func, backend must be "auto" or "reference"')
    return transformed


def call(operator: Operator, inputs: tuple[Tensor, ...], scale: float | None, backend: str) -> tuple[Tensor, ...]:
    if is_eager():
        try:
            plan = _eager_plan(operator, scale, backend, *map(layout_of, inputs))
        except AttributeError:  # not a tensor, which the general path reports by name
            plan = None
        if plan is not None:
            return apply_eagerly(plan, *inputs)
    return _call_generally(operator, inputs, scale, backend)


@lru_cache(maxsize=1024)
def _eager_plan(operator: Operator, scale: float | None, backend: str, *layouts: tuple[Any, ...]) -> Plan | None:
    """The plan for ordinary tensors of one dtype that a kernel will take; otherwise None."""
    _, dtype, device, _ = layouts[0]
    ordinary = all(kind in (Tensor, torch.nn.Parameter) and own == dtype for _, own, _, kind in layouts)
    if not ordinary or backends.uses_reference(backend, device, dtype):
        return None
    return plan_for(operator, scale, backend, *[layout[:3] for layout in layouts])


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
    results = getattr(torch.ops.cvae_fast, operator.name)(*inputs, scale=scale, backend=backend)
    return tuple(results[: operator.solve + operator.mix + operator.acyclicity])
