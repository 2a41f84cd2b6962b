"""H(A) and dH/dA, from one power. With X = c·A∘A and E = (I + X)ⁿ⁻¹ − I:

H = Σ X∘Eᵀ + tr X + tr E, in which nothing cancels, and dH/dA = 2cn · A∘(Eᵀ + I). X and E saturate at a finite ceiling,
for the reason that csrc/math/scalar.h gives.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import Sizes, load_tile, matrix_tile, product, split, store_tile
from cvae_fast_kernels.sums import sum_parts

_CEILING = tl.constexpr(2.0**127)
_DEPTH = 32
_ON_CHIP = 32  # above this n, the powers and their split operands would spill


@triton.jit
def _saturated(x: tl.tensor) -> tl.tensor:
    """Tensor cores split their operands, so an overflow may also come out negative or as NaN."""
    return tl.where(tl.abs(x) < _CEILING, x, _CEILING)


@triton.jit
def _trace_and_slope(
    a: tl.tensor, mirrored: tl.tensor, diagonal: tl.tensor, scale: float, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    x = tl.where(scale * a * a > _CEILING, _CEILING, scale * a * a)
    terms = x * mirrored + tl.where(diagonal, x + mirrored, 0.0)
    terms = tl.where((terms > 0) & ((x == _CEILING) | (mirrored == _CEILING)), float("inf"), terms)
    return tl.sum(tl.sum(terms, axis=1), axis=0), 2 * N * scale * (a * tl.where(diagonal, mirrored + 1, mirrored))


@triton.jit
def _on_chip(
    A: tl.tensor,
    h: tl.tensor,
    slope: tl.tensor,
    graph_step: int,
    scale: float,
    N: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    graph, index = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    present = index < N
    # Powers of Xᵀ are Eᵀ, which is what the trace and the slope need.
    transposed = load_tile(A + graph * N * N, index, present, index * N, present)
    base = _saturated(scale * transposed * transposed)
    excess = base if N > 1 else tl.zeros_like(base)
    for done in range(1, BITS):
        excess = _saturated(2 * excess + product(excess, excess))
        if ((N - 1) >> (BITS - 1 - done)) & 1:
            excess = _saturated(excess + base + product(excess, base))
    a = load_tile(A + graph * N * N, index * N, present, index, present)
    trace, gradient = _trace_and_slope(a, excess, index[:, None] == index[None, :], scale, N)
    tl.store(h + graph, trace.to(h.dtype.element_ty))
    store_tile(slope + graph * graph_step, index * N, present, index, present, gradient)


@triton.jit
def _tile_indices(N: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rest, column_block = split(tl.program_id(0).to(tl.int64), (N + TILE - 1) // TILE)
    graph, row_block = split(rest, (N + TILE - 1) // TILE)
    return graph, row_block * TILE + tl.arange(0, TILE), column_block * TILE + tl.arange(0, TILE)


@triton.jit
def _squares(A: tl.tensor, out: tl.tensor, scale: float, N: tl.constexpr, TILE: tl.constexpr) -> None:
    graph, i, j = _tile_indices(N, TILE)
    a = load_tile(A + graph * N * N, i * N, i < N, j, j < N)
    store_tile(out + graph * N * N, i * N, i < N, j, j < N, _saturated(scale * a * a))


@triton.jit
def _compose(
    power: tl.tensor, first: tl.tensor, first_out: tl.tensor, second: tl.tensor, second_out: tl.tensor,
    N: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """I + out = (I + power)(I + other), for one other matrix or, along the grid's second axis, for two."""
    graph, i, j = _tile_indices(N, TILE)
    other, out = first, first_out
    if tl.program_id(1) == 1:
        other, out = second, second_out
    rows = graph * N * N + i * N
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, N, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)
        right = load_tile(other, graph * N * N + k * N, k < N, j, j < N)
        total += product(load_tile(power, rows, i < N, k, k < N), right)
    total += load_tile(power, rows, i < N, j, j < N) + load_tile(other, rows, i < N, j, j < N)
    store_tile(out, rows, i < N, j, j < N, _saturated(total))


@triton.jit
def _finish(
    A: tl.tensor,
    excess: tl.tensor,
    traces: tl.tensor,
    slope: tl.tensor,
    graph_step: int,
    scale: float,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    graph, i, j = _tile_indices(N, TILE)
    a = load_tile(A + graph * N * N, i * N, i < N, j, j < N)
    mirrored = load_tile(excess + graph * N * N, i, i < N, j * N, j < N)
    trace, gradient = _trace_and_slope(a, mirrored, i[:, None] == j[None, :], scale, N)
    tl.store(traces + tl.program_id(0), trace)
    store_tile(slope + graph * graph_step, i * N, i < N, j, j < N, gradient)


def forward(p: Sizes, A: Tensor, h: Tensor, slope: Tensor) -> None:
    tile, scale = matrix_tile(p.n), float(p.scale)
    if p.n <= _ON_CHIP:
        _on_chip[(p.graphs,)](A, h, slope, slope.stride(0), scale, p.n, (p.n - 1).bit_length(), **tile)
        return
    if p.graphs * triton.cdiv(p.n, tile["TILE"]) ** 2 < p.multiprocessors:
        tile = matrix_tile(_ON_CHIP)
    tiles = triton.cdiv(p.n, tile["TILE"]) ** 2

    def compose(power: Tensor, *others: Tensor) -> list[Tensor]:
        outs = [*map(torch.empty_like, others)]
        pairs = others[0], outs[0], others[-1], outs[-1]
        _compose[(p.graphs * tiles, len(others))](power, *pairs, p.n, DEPTH=_DEPTH, **tile)
        return outs

    power, excess = torch.empty_like(A, dtype=torch.float32), None
    _squares[(p.graphs * tiles,)](A, power, scale, p.n, **tile)
    # From the exponent's lowest bit, so that each squaring shares its launch with a product.
    for bit in f"{p.n - 1:b}"[:0:-1]:
        if bit == "1" and excess is not None:
            power, excess = compose(power, power, excess)
        else:
            excess, (power,) = power if bit == "1" else excess, compose(power, power)
    (excess,) = [power] if excess is None else compose(power, excess)
    traces = power.new_empty((p.graphs, tiles, 1))
    _finish[(p.graphs * tiles,)](A, excess, traces, slope, slope.stride(0), scale, p.n, **tile)
    sum_parts((traces, h))
