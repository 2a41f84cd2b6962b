"""A checked call with its backend chosen: allocates the results and runs the kernels."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, empty_like

from cvae_fast.ops import backends
from cvae_fast.ops.problem import Layout, Operator, Problem, compute_dtype, describe
from cvae_fast.profiling import annotated

Forwarded = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # z, y, h, saved
_ABSENT = (None,) * 5
_contiguous = Tensor.contiguous


class Allocator:
    """Makes a problem's results, uninitialised. Under tracing, that is all there is to do."""

    def __init__(self, problem: Problem) -> None:
        self._solve, self._mix, self._acyclicity = problem.solve, problem.mix, problem.acyclicity
        self.outputs = slice(
            0 if problem.solve else 1 if problem.mix else 2, 3 if problem.acyclicity else 1 + problem.mix
        )
        self._y, self._h = self._maker(problem, problem.y_shape), self._maker(problem, problem.leading)
        self._saved = problem.saved_shape and self._maker(
            problem._replace(dtype=compute_dtype(problem.dtype)), problem.saved_shape
        )

    def results(self, x: Any) -> Forwarded:
        return (
            empty_like(x) if self._solve else None,
            self._y() if self._mix else None,
            self._h() if self._acyclicity else None,
            self._saved() if self._saved else None,
        )

    def _maker(self, problem: Problem, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        # empty_strided parses its arguments in two thirds of the time that empty takes.
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return partial(torch.empty_strided, shape, strides, dtype=problem.dtype, device=problem.device)


class Plan(Allocator):
    """Everything about a call that depends only on layouts, worked out once. At the paper's sizes this
    Python costs as much as the kernels, so it is written for few steps."""

    def __init__(self, operator: Operator, problem: Problem, scale: float | None) -> None:
        super().__init__(problem)
        self.operator, self.scale = operator, scale
        kernels = backends.prepare(problem)
        self._forward = annotated(f"{operator.name} forward", kernels.forward)
        self._backward = annotated(f"{operator.name} backward", kernels.backward)
        self._no_inputs = _ABSENT[len(operator.arguments) - 1 :]
        self._before, self._after = _ABSENT[: self.outputs.start], _ABSENT[self.outputs.stop : 3]

    def forward(self, inputs: Sequence[Tensor]) -> Forwarded:
        dense = (*map(_contiguous, inputs), *self._no_inputs)
        results = self.results(dense[1])
        self._forward(dense + results)
        return results

    def backward(
        self,
        inputs: Sequence[Tensor],
        z: Tensor | None,
        saved: Tensor | None,
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The inputs' gradients. Mixing alone skips its batch's gradient unless that is `needed`."""
        dense = [*map(_contiguous, inputs)]
        results: list[Tensor | None] = [*map(empty_like, dense)]
        if self._mix and not (self._solve or needed[1]):
            results[1] = None
        padded = *dense, *self._no_inputs
        A, x, w1, b1, w2, _ = padded
        upstream = *self._before, *map(_contiguous, grads), *self._after
        self._backward((A, x if z is None else z, w1, b1, w2, saved, *upstream, *results, *self._no_inputs))
        return results


@lru_cache(maxsize=1024)
def plan_for(
    operator: Operator, scale: float | None, backend: str, *layouts: tuple[torch.Size, torch.dtype, torch.device]
) -> Plan:
    return Plan(operator, describe(operator, [Layout(*layout) for layout in layouts], scale, backend), scale)
