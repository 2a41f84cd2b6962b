"""`structural_solve` from its arguments to its kernels: checks, an eager autograd node and a registered operator."""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, empty_like

from cvae_fast.ops import backends, reference
from cvae_fast.ops.autograd import differentiable_gradients
from cvae_fast.ops.dispatch import is_eager, is_transformed
from cvae_fast.ops.plan import layout_of
from cvae_fast.ops.problem import DTYPES, Layout, Problem, by_definition, check_like, check_tensors
from cvae_fast.ops.reference import Parents
from cvae_fast.profiling import annotated

NAME, _ARGUMENTS = "structural_solve", ("x", "fixed", "w1", "b1", "w2", "b2")
_AXES = ("B", "n", "d"), ("B", "n"), ("E", "d", "H"), ("n", "H"), ("n", "H", "d + 1"), ("n", "d + 1")
_contiguous = Tensor.contiguous


def describe(parents: Parents, arguments: Sequence[Layout | Tensor], backend: str) -> Problem:
    """Checks the arguments, and names the first that is wrong."""
    x, fixed = arguments[:2]
    for i, own in enumerate(parents):
        if len(set(own)) < len(own) or not all(0 <= j < i for j in own):
            raise ValueError(f"{NAME}: parents[{i}] must be different concepts before {i}, got {list(own)}")
    if x.dtype not in DTYPES:
        raise TypeError(f"{NAME}: x must be float32, float64, bfloat16 or float16, got {x.dtype}")
    if fixed.dtype != torch.bool:
        raise TypeError(f"{NAME}: fixed must be bool, got {fixed.dtype}")
    leading, sizes = tuple(x.shape[:1] if len(x.shape) > 3 else ()), {"n": len(parents), "E": sum(map(len, parents))}
    for name, argument, axes in zip(_ARGUMENTS, arguments, _AXES, strict=True):
        layout = Layout(argument.shape, x.dtype, argument.device) if name == "fixed" else argument
        check_like(NAME, name, layout, ("x", x), ("G",) * len(leading) + axes, sizes)
        sizes["d + 1"] = sizes["d"] + 1
    widths = sizes["B"], sizes["n"], sizes["d"], sizes["H"], sizes["d + 1"]
    return Problem(False, False, False, leading, *widths, False, x.dtype, x.device, 0, backend)


class _Plan:
    """A checked call with its backend chosen."""

    def __init__(self, parents: Parents, problem: Problem) -> None:
        self.parents, self._y_shape, kernels = parents, problem.y_shape, backends.prepare_sweep(problem)
        self._forward, self._backward = (
            annotated(f"{NAME} forward", kernels.forward),
            annotated(f"{NAME} backward", kernels.backward),
        )
        starts, sources = [0, *accumulate(map(len, parents))], [j for own in parents for j in own]
        self._structure = [torch.tensor(x, dtype=torch.int64, device=problem.device) for x in (starts, sources)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        dense = [*map(_contiguous, inputs)]
        results = empty_like(dense[0]), dense[0].new_empty(self._y_shape)
        self._forward((*self._structure, *dense, *results))
        return results

    def backward(self, saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        """From the inputs, z and y, to the gradients of all the inputs but `fixed`."""
        x, fixed, w1, b1, w2, b2, z, y = map(_contiguous, saved)
        results = [*map(empty_like, (x, w1, b1, w2, b2))]
        self._backward((*self._structure, x, fixed, w1, b1, w2, z, y, *map(_contiguous, grads), *results))
        return results


@lru_cache(maxsize=4096)
def _plan_for(parents: Parents, backend: str, *layouts: tuple[Any, ...]) -> _Plan:
    return _Plan(parents, describe(parents, [Layout(*layout[:3]) for layout in layouts], backend))


def _definition(parents: Parents, x: Tensor, fixed: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    return by_definition(lambda x, *weights: reference.structural_solve(parents, x, fixed, *weights), (x, *weights))


def _gradients(parents: Parents, saved: Sequence[Tensor], grads: Sequence[Tensor], by_kernel: Any) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        x, fixed, *weights = saved[:6]
        found = differentiable_gradients(
            lambda x, *weights: _definition(parents, x, fixed, *weights), (x, *weights), grads
        )
    else:
        found = by_kernel(saved, grads)
    return found[0], None, *found[1:]


class StructuralKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.plan, results = plan, plan.forward(inputs)
        ctx.save_for_backward(*inputs, *results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx.plan.parents, ctx.saved_tensors, grads, ctx.plan.backward)


_apply_eagerly = super(torch.autograd.Function, StructuralKernel).apply


def call(parents: Parents, inputs: tuple[Tensor, ...], backend: str) -> tuple[Tensor, ...]:
    check_tensors(NAME, _ARGUMENTS, inputs)
    x, fixed, *weights = inputs
    if any(w.dtype != x.dtype for w in weights) and torch.is_autocast_enabled(x.device.type):
        widest = reduce(torch.promote_types, [w.dtype for w in weights], x.dtype)
        return tuple(
            y.to(x.dtype) for y in call(parents, (x.to(widest), fixed, *(w.to(widest) for w in weights)), backend)
        )
    by_reference = backends.uses_reference(backend, x.device, x.dtype)
    if not by_reference and is_eager() and all(type(each) in (Tensor, torch.nn.Parameter) for each in inputs):
        return _apply_eagerly(_plan_for(parents, backend, *map(layout_of, inputs)), *inputs)
    describe(parents, inputs, backend)
    if by_reference or is_transformed(NAME, backend):
        return _definition(parents, *inputs)
    return torch.ops.cvae_fast.structural_solve(*inputs, **registered_options(parents, backend))


def registered_options(parents: Parents, backend: str) -> dict[str, Any]:
    """A schema has no lists of lists."""
    return {"counts": [len(own) for own in parents], "sources": [j for own in parents for j in own], "backend": backend}


def _parents_of(counts: list[int], sources: list[int], **_: str) -> Parents:
    return tuple(tuple(sources[first:end]) for first, end in pairwise([0, *accumulate(counts)]))


def _registered_plan(inputs: Sequence[Tensor], options: dict[str, Any]) -> _Plan:
    return _plan_for(_parents_of(**options), options["backend"], *map(layout_of, inputs[:6]))


def _register(library: torch.library.Library) -> None:
    options = "*, int[] counts, int[] sources, str backend"
    library.define(f"{NAME}({', '.join(f'Tensor {name}' for name in _ARGUMENTS)}, {options}) -> (Tensor, Tensor)")
    library.define(f"structural_backward(Tensor[] saved, Tensor[] grads, {options}) -> Tensor[]")

    def forward(*inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return _registered_plan(inputs, options).forward(inputs)

    def fake(*inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        x, problem = inputs[0], describe(_parents_of(**options), inputs, options["backend"])
        return x.new_empty(x.shape), x.new_empty(problem.y_shape)

    def gradients(saved: list[Tensor], grads: list[Tensor], **options: Any) -> list[Tensor]:
        return _registered_plan(saved, options).backward(saved, grads)

    def fake_gradients(saved: list[Tensor], grads: list[Tensor], **options: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in (saved[0], *saved[2:6])]

    def setup_context(ctx: Any, inputs: Sequence[Tensor], keyword_only_inputs: Any, output: Sequence[Tensor]) -> None:
        ctx.options = keyword_only_inputs
        ctx.save_for_backward(*inputs, *output)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        by_kernel = partial(torch.ops.cvae_fast.structural_backward, **ctx.options)
        return _gradients(_parents_of(**ctx.options), ctx.saved_tensors, grads, by_kernel)

    for name, real, abstract in ((NAME, forward, fake), ("structural_backward", gradients, fake_gradients)):
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cvae_fast::{name}", abstract, lib=library)
    torch.library.register_autograd(f"cvae_fast::{NAME}", backward, setup_context=setup_context, lib=library)


_register(_library := torch.library.Library("cvae_fast", "FRAGMENT"))
