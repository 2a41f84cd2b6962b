"""What each operator takes, and the check that turns its arguments into the sizes of one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvae_fast.ops import reference

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# torch.compile's cache on disk knows a call only by its arguments, so they include this. Raise it with any change
# to what `Problem.results` gives.
RESULTS_VERSION = 3


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator is a choice among three stages, which give z, y and h in that order."""

    name: str
    arguments: tuple[str, ...]
    definition: Callable[..., Any]
    solve: bool = False
    mix: bool = False
    acyclicity: bool = False

    @property
    def outputs(self) -> int:
        return self.solve + self.mix + self.acyclicity

    @property
    def kept(self) -> slice:
        """Which of forward's results backward reads: z if the operator solves, and what follows the outputs."""
        return slice(0 if self.solve else self.outputs, None, self.outputs)

    def by_definition(self, tensors: Sequence[Tensor], scale: float | None) -> tuple[Tensor, ...]:
        return by_definition(lambda *wide: self.definition(*wide, *([scale] if self.acyclicity else [])), tensors)


def by_definition(definition: Callable[..., Any], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A reference's outputs, computed in float32 or better even under autocast."""
    first = tensors[0]
    widened = [tensor.to(compute_dtype(first.dtype)) for tensor in tensors]
    with torch.autocast(first.device.type if first.device.type != "meta" else "cpu", enabled=False):
        outputs = definition(*widened)
    return tuple(output.to(first.dtype) for output in (outputs if isinstance(outputs, tuple) else [outputs]))


_WEIGHTS = ("w1", "b1", "w2", "b2")
CAUSAL_SOLVE = Operator("causal_solve", ("A", "eps"), reference.causal_solve, solve=True)
ACYCLICITY = Operator("acyclicity", ("A",), reference.acyclicity, acyclicity=True)
MASKED_MIX = Operator("masked_mix", ("A", "z", *_WEIGHTS), reference.masked_mix, mix=True)
CAUSAL_BLOCK = Operator("causal_block", ("A", "eps", *_WEIGHTS), reference.causal_block, True, True, True)
OPERATORS = {operator.name: operator for operator in (CAUSAL_SOLVE, ACYCLICITY, MASKED_MIX, CAUSAL_BLOCK)}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Problem(NamedTuple):
    """One call's stages and sizes. A size that the operator does not have is zero."""

    solve: bool
    mix: bool
    acyclicity: bool
    leading: tuple[int, ...]  # (G,), or () without that axis
    batch: int
    n: int
    d: int
    hidden: int
    d_out: int
    paired: bool  # w1 is [n,n,d,H], not [n,1,d,H]
    dtype: torch.dtype
    device: torch.device
    scale: float
    backend: str

    @property
    def graphs(self) -> int:
        return self.leading[0] if self.leading else 1

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.leading, self.batch, self.n, self.d_out)

    @property
    def keeps_hidden(self) -> bool:
        """A hidden layer that has many inputs costs more to compute again than to keep."""
        return bool(self.mix and self.backend != "cuda" and self.paired and self.n * self.d >= 48)

    @property
    def saved_shape(self) -> tuple[int, int] | None:
        """Each graph keeps those that it has of (I - Aᵀ)⁻¹, dH/dA and the hidden layer, in that order.
        Above n = 32 the CPU kernels may keep factors in place of the inverse, and then their pivots at the end."""
        if not (self.solve or self.acyclicity or self.keeps_hidden):
            return None
        hidden = self.batch * self.n * self.hidden if self.keeps_hidden else 0
        hidden = (hidden + 1) // 2 if self.dtype == torch.bfloat16 else hidden
        pivots = (
            self.n
            if self.solve and self.n > 32 and self.device.type == "cpu" and self.backend in ("auto", "cpu")
            else 0
        )
        return self.graphs, (self.solve + self.acyclicity) * self.n * self.n + hidden + pivots

    def results(self) -> dict[str, Layout]:
        """Those that forward has of z, y, h and `saved`."""
        shapes = {"z": (*self.leading, self.batch, self.n, self.d), "y": self.y_shape, "h": self.leading}
        stages = zip(shapes, (self.solve, self.mix, self.acyclicity), strict=True)
        results = {name: Layout(shapes[name], self.dtype, self.device) for name, runs in stages if runs}
        if saved := self.saved_shape:
            results["saved"] = Layout(saved, compute_dtype(self.dtype), self.device)
        return results


def describe(operator: Operator, arguments: Sequence[Layout | Tensor], scale: float | None, backend: str) -> Problem:
    """Checks the arguments' shapes, dtypes and devices, and names the first that is wrong."""
    A = arguments[0]
    if A.dtype not in DTYPES:
        raise TypeError(f"{operator.name}: A must be float32, float64, bfloat16 or float16, got {A.dtype}")
    if len(A.shape) not in (2, 3) or A.shape[-1] != A.shape[-2] or A.shape[-1] == 0:
        raise ValueError(f"{operator.name}: A must have shape [n, n] or [G, n, n] with n >= 1, got {list(A.shape)}")
    if scale is not None and not isinstance(scale, (int, float, torch.SymFloat)):
        raise TypeError(f"{operator.name}: scale must be a number or None, got {type(scale).__name__}")
    leading, n = tuple(A.shape[:-2]), A.shape[-1]
    sizes = {"n": n, "G": A.shape[0]}
    paired = operator.mix and tuple(arguments[2].shape[-3:-2]) != (1,)
    w1_axes = ("n", "n or 1", "d", "H")
    sizes["n or 1"] = n if paired else 1
    axes_of = (("B", "n", "d"), w1_axes, ("n", "H"), ("n", "H", "d_out"), ("n", "d_out"))
    for name, argument, own_axes in zip(operator.arguments[1:], arguments[1:], axes_of, strict=False):
        check_like(operator.name, name, argument, ("A", A), ("G",) * len(leading) + own_axes, sizes)
    batch, d, hidden, d_out = (sizes.get(axis, 0) for axis in ("B", "d", "H", "d_out"))
    stages = operator.solve, operator.mix, operator.acyclicity
    c = 1 / n if scale is None else scale
    return Problem(*stages, leading, batch, n, d, hidden, d_out, paired, A.dtype, A.device, c, backend)


def check_tensors(operator: str, names: Sequence[str], inputs: Sequence[object]) -> None:
    for name, x in zip(names, inputs, strict=True):
        if not isinstance(x, Tensor):
            raise TypeError(f"{operator}: {name} must be a tensor, got {type(x).__name__}")


def check_like(
    operator: str,
    name: str,
    argument: Layout | Tensor,
    first: tuple[str, Layout | Tensor],
    axes: tuple[str, ...],
    sizes: dict[str, int],
) -> None:
    """That it has the `first` argument's dtype and device, and the `sizes` so far, to which it adds its own."""
    (other, like), shape = first, argument.shape
    if argument.dtype != like.dtype:
        raise TypeError(f"{operator}: {name} must have {other}'s dtype, {like.dtype}, got {argument.dtype}")
    if argument.device != like.device:
        raise ValueError(f"{operator}: {name} must be on {other}'s device, {like.device}, got {argument.device}")
    found = dict(zip(axes, shape, strict=False))
    if len(shape) != len(axes) or any(sizes.get(axis, size) != size for axis, size in found.items()):
        known = ", ".join(f"{axis} = {sizes[axis]}" for axis in axes if axis in sizes and axis != "n or 1")
        raise ValueError(f"{operator}: {name} must have shape [{', '.join(axes)}] with {known}, got {list(shape)}")
    if any(size == 0 for axis, size in found.items() if axis not in ("G", "B", "E")):
        raise ValueError(f"{operator}: only G and B may be 0, but {name} has shape {list(shape)}")
    sizes.update(found)
