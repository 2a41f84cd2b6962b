"""Large products: all the concepts' paired first layers as one, and Adam on a gradient that is never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import (
    ALL_REGISTERS,
    FUSING,
    Card,
    Sizes,
    add_product,
    elu,
    load_tile,
    parts_for,
    split,
    store_tile,
)
from cvae_fast_kernels.sums import parts_of

_DEPTH = 32  # of the sum, in one step
_MASK_BLOCK = 1024
_ADAM_TILE = {"ROWS": 64, "COLUMNS": 64, "DEPTH": _DEPTH, "num_warps": 8, "num_stages": 2, **FUSING}


@triton.jit
def _mask(
    A: tl.tensor, w1: tl.tensor, out: tl.tensor, size: int,
    N: tl.constexpr, D: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[g, j, k, i, h] = A[g, j, i] · w1[g, i, j, k, h]"""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest, h = split(at, H)
    rest, i = split(rest, N)
    cause, k = split(rest, D)
    graph, j = split(cause, N)
    weight = tl.load(w1 + (((graph * N + i) * N + j) * D + k) * H + h, mask=at < size).to(tl.float32)
    weight *= tl.load(A + cause * N + i, mask=at < size).to(tl.float32)
    tl.store(out + at, weight.to(out.dtype.element_ty), mask=at < size)


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, out: tl.tensor, like: tl.tensor,
    rows: int, columns: int, depth: int, parts: int,
    left_graph: int, left_row: int, left_depth: int, right_graph: int, right_depth: int, right_column: int,
    out_graph: int, STEPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One part of left @ right for each graph. With a bias, the ELU follows."""
    rest, column_block = split(tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS))
    rest, row_block = split(rest, tl.cdiv(rows, ROWS))
    graph, part = split(rest, parts)
    i, j = row_block * ROWS + tl.arange(0, ROWS), column_block * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        k = (part * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
        a = load_tile(left + graph * left_graph, i * left_row, i < rows, k * left_depth, k < depth)
        b = load_tile(right + graph * right_graph, k * right_depth, k < depth, j * right_column, j < columns)
        total = add_product(total, a, b, like)
    if bias is not None:
        total = elu(total + tl.load(bias + graph * columns + j, mask=j < columns, other=0.0).to(tl.float32)[None, :])
    store_tile(out + graph * out_graph + part * rows * columns, i * columns, i < rows, j, j < columns, total)


def _tile(p: Sizes | Card, graphs: int, rows: int, columns: int, like: Tensor) -> tuple[dict[str, Any], int]:
    """The largest that still gives half the multiprocessors a program, and the number of those."""
    for side in (128, 64, 32)[p.shared_bytes < 128 << 10 :]:
        programs = graphs * triton.cdiv(rows, side) * triton.cdiv(columns, side)
        if 2 * programs > 0.9 * p.multiprocessors and 2 * min(rows, columns) > side:
            break
    depth = 16 if side == 128 and like.dtype == torch.float32 else _DEPTH  # whose operands are split in two
    launch = {"num_warps": 8 if side > 32 else 4, "num_stages": 3, **ALL_REGISTERS}
    return {"ROWS": side, "COLUMNS": side, "DEPTH": depth, **launch}, programs


def multiply(p: Sizes, left: Tensor, right: Tensor, like: Tensor, out: Tensor, bias: Tensor) -> None:
    """elu(`[G,rows,depth]` @ `[G,depth,columns]` + bias), at the precision of `like`."""
    tile, programs = _tile(p, p.graphs, left.shape[1], right.shape[2], like)
    _launch(programs, 1, triton.cdiv(left.shape[2], tile["DEPTH"]), tile, left, right, bias, out, like)


def in_parts(p: Sizes | Card, left: Tensor, right: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    """The parts `[G,count,rows·columns]` of such a product, so that a long sum is shared out. Just one is `out`."""
    (graphs, rows, depth), columns = left.shape, right.shape[2]
    tile, programs = _tile(p, graphs, rows, columns, like)
    steps = triton.cdiv(depth, tile["DEPTH"])
    # The steps are fixed at compile time, which lets their loads overlap. Powers of two keep the variants few.
    each = triton.next_power_of_2(max(1, triton.cdiv(steps, parts_for(p, steps, programs))))
    count = max(1, triton.cdiv(steps, each))
    shape = graphs, count, rows * columns
    parts = left.new_empty(shape, dtype=torch.float32) if out is None else parts_of(out, graphs, count)
    _launch(programs, count, each, tile, left, right, None, parts, like)
    return parts


def _launch(
    programs: int, parts: int, steps: int, tile: dict[str, Any],
    left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, like: Tensor,
) -> None:  # fmt: skip
    sizes, strides = (
        (left.shape[1], right.shape[2], left.shape[2], parts),
        (*left.stride(), *right.stride(), out.stride(0)),
    )
    _product[(programs * parts,)](left, right, bias, out, like, *sizes, *strides, steps, **tile)


def matrix_product(card: Card, left: Tensor, right: Tensor) -> Tensor:
    """In float32, at the precision of `right`."""
    parts = in_parts(card, left[None], right[None], right)[0]
    return (parts.sum(0) if len(parts) > 1 else parts[0]).view(len(left), right.shape[1])


def masked(p: Sizes, A: Tensor, w1: Tensor) -> Tensor:
    """`[G,n·d,n·H]`."""
    out = w1.new_empty((p.graphs, p.n * p.d, p.n * p.hidden), dtype=inner_dtype(w1))
    _mask[(triton.cdiv(out.numel(), _MASK_BLOCK),)](A, w1, out, out.numel(), p.n, p.d, p.hidden, _MASK_BLOCK, **FUSING)
    return out


def inner_dtype(like: Tensor) -> torch.dtype:
    """For results on their way to another product. float16 has too little range."""
    return torch.bfloat16 if like.dtype == torch.bfloat16 else torch.float32


@triton.jit
def _adam(
    weights: tl.tensor, mean: tl.tensor, square: tl.tensor, grads: tl.tensor, inputs: tl.tensor,
    step_size: tl.tensor, eps: tl.tensor, mean_rate: float, square_rate: float, rows: int, columns: int,
    BATCH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row_block, column_block = split(tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS))
    i, j = row_block * ROWS + tl.arange(0, ROWS), column_block * COLUMNS + tl.arange(0, COLUMNS)
    gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, BATCH, DEPTH):
        b = first + tl.arange(0, DEPTH).to(tl.int64)
        left = load_tile(grads, i * BATCH, i < rows, b, b < BATCH)
        gradient = add_product(gradient, left, load_tile(inputs, b * columns, b < BATCH, j, j < columns), grads)
    m = load_tile(mean, i * columns, i < rows, j, j < columns)
    v = load_tile(square, i * columns, i < rows, j, j < columns)
    w = load_tile(weights, i * columns, i < rows, j, j < columns)
    m += mean_rate * (gradient - m)
    v += square_rate * (gradient * gradient - v)
    w -= tl.load(step_size) * m / (tl.sqrt(v) + tl.load(eps))
    store_tile(mean, i * columns, i < rows, j, j < columns, m)
    store_tile(square, i * columns, i < rows, j, j < columns, v)
    store_tile(weights, i * columns, i < rows, j, j < columns, w)


def adam(
    weights: Tensor,
    mean: Tensor,
    square: Tensor,
    grads: Tensor,
    inputs: Tensor,
    rates: tuple[float, float],
    step_size: Tensor,
    eps: Tensor,
) -> None:
    """In one pass over the weights, with the gradient grads `[rows,B]` @ inputs `[B,columns]`."""
    rows, columns = weights.shape
    grid = (triton.cdiv(rows, _ADAM_TILE["ROWS"]) * triton.cdiv(columns, _ADAM_TILE["COLUMNS"]),)
    _adam[grid](weights, mean, square, grads, inputs, step_size, eps, *rates, rows, columns, len(inputs), **_ADAM_TILE)
