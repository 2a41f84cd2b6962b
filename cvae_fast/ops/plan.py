"""A checked call with its backend chosen: allocates the results and runs the kernels."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from cvae_fast.ops import backends
from cvae_fast.ops.problem import Layout, Operator, Problem, compute_dtype, describe
from cvae_fast.profiling import annotated

Forwarded = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # z, y, h, saved
_ABSENT = (None,) * 5


class Allocator:
    """Makes a problem's results, uninitialised. Under tracing, that is all there is to do."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._y_shape, self._saved_shape = problem.y_shape, problem.saved_shape
        self._saved_dtype = compute_dtype(problem.dtype)

    def results(self, A: Tensor, x: Tensor | None) -> Forwarded:
        problem = self.problem
        return (
            torch.empty_like(x) if problem.solve and x is not None else None,
            A.new_empty(self._y_shape) if problem.mix else None,
            A.new_empty(problem.leading) if problem.acyclicity else None,
            A.new_empty(self._saved_shape, dtype=self._saved_dtype) if problem.solve or problem.acyclicity else None,
        )


class Plan(Allocator):
    """Everything about a call that depends only on layouts, worked out once."""

    def __init__(self, operator: Operator, problem: Problem, scale: float | None, backend: str) -> None:
        super().__init__(problem)
        self.operator, self.scale = operator, scale
        kernels = backends.prepare(backend, problem)
        self._forward = annotated(f"{operator.name} forward", kernels.forward)
        self._backward = annotated(f"{operator.name} backward", kernels.backward)
        self._padding = _ABSENT[len(operator.arguments) - 1 :]

    def forward(self, inputs: Sequence[Tensor]) -> Forwarded:
        dense = (*map(Tensor.contiguous, inputs), *self._padding)
        results = self.results(dense[0], dense[1])  # type: ignore[arg-type]
        self._forward(dense + results)
        return results

    def backward(
        self, inputs: Sequence[Tensor], z: Tensor | None, saved: Tensor | None, grads: Sequence[Tensor], needs_x: bool
    ) -> tuple[Tensor | None, ...]:
        """The inputs' gradients. Mixing alone skips its batch's gradient unless `needs_x`."""
        problem = self.problem
        dense = [*map(Tensor.contiguous, inputs)]
        results: list[Tensor | None] = [*map(torch.empty_like, dense)]
        if not needs_x and problem.mix and not problem.solve:
            results[1] = None
        A, x, w1, b1, w2, _ = *dense, *self._padding
        grad_z = grads[0].contiguous() if problem.solve else None
        grad_y = grads[problem.solve].contiguous() if problem.mix else None
        grad_h = grads[-1].contiguous() if problem.acyclicity else None
        self._backward((A, x if z is None else z, w1, b1, w2, saved, grad_z, grad_y, grad_h, *results, *self._padding))
        return tuple(results)


@lru_cache(maxsize=1024)
def plan_for(
    operator: Operator, scale: float | None, backend: str, *layouts: tuple[torch.Size, torch.dtype, torch.device]
) -> Plan:
    return Plan(operator, describe(operator, [Layout(*layout) for layout in layouts], scale), scale, backend)
