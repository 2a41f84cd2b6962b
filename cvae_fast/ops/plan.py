"""A checked call with its backend chosen: allocates the results and runs the kernels."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from cvae_fast.ops import backends
from cvae_fast.ops.problem import Layout, Operator, Problem, describe
from cvae_fast.profiling import annotated

layout_of = attrgetter("shape", "dtype", "device", "__class__")

# The fields of the structs in csrc/math/problem.h.
_INPUTS = ("A", "x", "w1", "b1", "w2", "b2")
_FORWARD = (*_INPUTS, "z", "y", "h", "saved")
_BACKWARD = ("A", "z", "w1", "b1", "w2", "saved", *(f"grad_{name}" for name in ("z", "y", "h", *_INPUTS)))

_contiguous = Tensor.contiguous
# What torch.compile's own code allocates with. It skips the dispatcher, and so takes half the time.
_empty_on_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)


class Plan:
    """Everything about a call that depends only on layouts, worked out once. At the paper's sizes this
    Python costs more than the kernels, so it is written for few steps."""

    def __init__(
        self, operator: Operator, problem: Problem, scale: float | None, layouts: Sequence[Layout], eager: bool
    ) -> None:
        self.operator, self.scale, self.outputs, self.kept = operator, scale, operator.outputs, operator.kept
        kernels, results = backends.prepare(problem), problem.results()
        self._forward = annotated(f"{operator.name} forward", kernels.forward)
        self._backward = annotated(f"{operator.name} backward", kernels.backward)
        self._allocate = _allocator(problem.device, eager)
        self._results = [_dense(layout) for layout in results.values()]
        self._gradients = [_dense(layout) for layout in layouts]

        inputs, names = _INPUTS[: len(layouts)], tuple(results)
        self._as_forward = _arranger(_FORWARD, (*inputs, *names))
        saved = *(name if operator.solve or name != "x" else "z" for name in inputs), *names[self.kept]
        gradients = (f"grad_{name}" for name in (*names[: self.outputs], *inputs))
        self._as_backward = _arranger(_BACKWARD, (*saved, *gradients))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The operator's outputs, and then `saved` if there is one."""
        results = (*starmap(self._allocate, self._results),)
        self._forward(self._as_forward((*map(_contiguous, inputs), *results, None)))
        return results

    def backward(self, saved_and_grads: Sequence[Tensor], skips_batch: bool = False) -> list[Tensor | None]:
        """The inputs' gradients, from the inputs, the `kept` results and the outputs' gradients."""
        results: list[Tensor | None] = [*starmap(self._allocate, self._gradients)]
        if skips_batch:
            results[1] = None
        self._backward(self._as_backward((*map(_contiguous, saved_and_grads), *results, None)))
        return results


def _allocator(device: torch.device, eager: bool) -> Callable[..., Tensor]:
    if eager and device.type == "cpu" and _empty_on_cpu:
        return _empty_on_cpu
    # empty_strided parses its arguments in two thirds of the time that empty takes.
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _dense(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    shape = tuple(layout.shape)
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return shape, strides, layout.dtype


def _arranger(fields: Sequence[str], given: Sequence[str]) -> Callable[[Any], Any]:
    """Orders the `given` tensors as a struct's `fields`. The None that follows them fills the other fields."""
    return itemgetter(*(given.index(field) if field in given else -1 for field in fields))


@lru_cache(maxsize=1024)
def plan_for(operator: Operator, scale: float | None, backend: str, eager: bool, *layouts: Any) -> Plan | None:
    """From each input's `layout_of`. An `eager` call has none unless a kernel takes its tensors as they are."""
    own = [Layout(*layout[:3]) for layout in layouts]
    _, dtype, device = own[0]
    ordinary = all(kind in (Tensor, torch.nn.Parameter) and each == dtype for _, each, _, kind in layouts)
    if eager and (not ordinary or backends.uses_reference(backend, device, dtype)):
        return None
    return Plan(operator, describe(operator, own, scale, backend), scale, own, eager)
