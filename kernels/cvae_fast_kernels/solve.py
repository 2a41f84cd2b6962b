"""(I − Aᵀ)⁻¹, which both directions of the solve then multiply by.

It is Gauss-Jordan elimination in place, with partial pivoting. Rows stay put, and the final store permutes. Tiles hold
the system transposed, `[columns,rows]`, which is how A lies in memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import ALL_REGISTERS, ON_CHIP, Sizes, load_tile, product, split, store_tile

_STRIP = 16  # columns that one launch eliminates, where the whole matrix does not fit on chip
_LARGEST = 1024  # n for which a strip does
_ROWS_AT_ONCE = 256


@triton.jit
def _system(A: tl.tensor, columns: tl.tensor, rows: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.where(columns[:, None] == rows[None, :], 1.0, 0.0) - load_tile(
        A, columns * N, columns < N, rows, rows < N
    )


@triton.jit
def _picked(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The one `chosen` entry along an axis. A warp adds up integers in one instruction, and floats in five."""
    return tl.sum(tl.where(chosen, x.to(tl.int32, bitcast=True), 0), axis).to(tl.float32, bitcast=True)


@triton.jit
def _eliminated(
    tile: tl.tensor, first: tl.tensor, step_of_row: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the columns from `first` on: the tile after their steps, each row's step or -1, and each step's row."""
    WIDTH: tl.constexpr = tile.shape[1]
    columns, rows = tl.arange(0, tile.shape[0]), tl.arange(0, WIDTH)
    pivots = columns + first
    for step in range(tile.shape[0] if tile.shape[0] < N else N):
        if tile.shape[0] >= N or first + step < N:
            column = _picked(tile, columns[:, None] == step, 0)
            # Magnitudes order as their bits do, NaN included; the lowest make way for the row's number.
            ranks = (column.to(tl.int32, bitcast=True) & (0x7FFFFFFF - (WIDTH - 1))) | rows
            pivot = tl.max(tl.where(step_of_row < 0, ranks, -1), 0) & (WIDTH - 1)
            row = tl.where(columns == step, 1.0, _picked(tile, rows[None, :] == pivot, 1))
            row *= 1 / _picked(column, rows == pivot, 0)
            tile = tl.where(columns[:, None] == step, 0.0, tile) - row[:, None] * column[None, :]
            tile = tl.where(rows[None, :] == pivot, row[:, None], tile)
            step_of_row = tl.where(rows == pivot, first + step, step_of_row)
            pivots = tl.where(columns == step, pivot, pivots)
    return tile, step_of_row, pivots


@triton.jit
def _invert(A: tl.tensor, inverse: tl.tensor, graph_step: int, N: tl.constexpr, WIDTH: tl.constexpr) -> None:
    graph, index = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    tile = _system(A + graph * N * N, index, index, N)
    tile, step_of_row, pivots = _eliminated(tile, 0, tl.where(index < N, -1, index), N)
    store_tile(inverse + graph * graph_step, pivots, index < N, step_of_row * N, index < N, tile)


@triton.jit(do_not_specialize=["turn"])
def _invert_in_strips(
    A: tl.tensor, scratch: tl.tensor, order: tl.tensor, inverse: tl.tensor, graph_step: int, turn: int,
    N: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has a strip of columns, and applies to it the steps of the turn before, as one product. The one
    whose turn it is then takes its own steps. After the last turn, all store the inverse."""
    STRIPS: tl.constexpr = (N + STRIP - 1) // STRIP
    graph, strip = split(tl.program_id(0), STRIPS)
    matrix, steps = scratch + graph.to(tl.int64) * (STRIPS * STRIP * WIDTH), order + graph.to(tl.int64) * (2 * WIDTH)
    columns, earlier = strip * STRIP + tl.arange(0, STRIP), (turn - 1) * STRIP + tl.arange(0, STRIP)
    own, pivot_of_step = matrix + columns[:, None] * WIDTH, steps + WIDTH
    if turn == 0:
        for first in range(0, WIDTH, ROWS):
            some = first + tl.arange(0, ROWS)
            tl.store(own + some[None, :], _system(A + graph.to(tl.int64) * N * N, columns, some, N))
    elif strip != turn - 1:
        pivots = tl.load(pivot_of_step + earlier)
        in_pivot_rows = tl.load(own + pivots[None, :])
        for first in range(0, WIDTH, ROWS):
            some = first + tl.arange(0, ROWS)
            is_pivot = tl.max((pivots[:, None] == some[None, :]).to(tl.int32), 0) != 0
            updated = tl.where(is_pivot[None, :], 0.0, tl.load(own + some[None, :]))
            updated += product(in_pivot_rows, tl.load(matrix + earlier[:, None] * WIDTH + some[None, :]))
            tl.debug_barrier()
            tl.store(own + some[None, :], updated)
    tl.debug_barrier()
    rows = tl.arange(0, WIDTH)
    if strip == turn:
        taken = tl.where(rows < N, -1, rows)
        if turn > 0:
            taken = tl.load(steps + rows)
        tile, step_of_row, own_pivots = _eliminated(tl.load(own + rows[None, :]), turn * STRIP, taken, N)
        tl.debug_barrier()
        tl.store(own + rows[None, :], tile)
        tl.store(steps + rows, step_of_row)
        tl.store(pivot_of_step + columns, own_pivots)
    elif turn == STRIPS:
        places = tl.load(pivot_of_step + columns), tl.load(steps + rows) * N
        out = inverse + graph.to(tl.int64) * graph_step
        store_tile(out, places[0], columns < N, places[1], rows < N, tl.load(own + rows[None, :]))


def _warps(numbers: int) -> int:
    return min(8, max(1, numbers // 512))


def invert(p: Sizes, A: Tensor, inverse: Tensor) -> None:
    width, strips = triton.next_power_of_2(max(2, p.n)), triton.cdiv(p.n, _STRIP)
    if p.n <= ON_CHIP:
        _invert[(p.graphs,)](A, inverse, inverse.stride(0), p.n, width, num_warps=_warps(width**2), **ALL_REGISTERS)
    elif p.n <= _LARGEST:
        scratch = A.new_empty((p.graphs, strips * _STRIP, width), dtype=torch.float32)
        arrays = A, scratch, A.new_empty((p.graphs, 2, width), dtype=torch.int32), inverse
        sizes, launch = (p.n, width, _STRIP, min(width, _ROWS_AT_ONCE)), {"num_stages": 1, **ALL_REGISTERS}
        for turn in range(strips + 1):
            _invert_in_strips[(p.graphs * strips,)](
                *arrays, inverse.stride(0), turn, *sizes, num_warps=_warps(_STRIP * width), **launch
            )
    else:
        # One at a time, through cuSOLVER: torch gives a batch to MAGMA, which waits for the device, as inv would.
        systems = torch.eye(p.n, dtype=torch.float32, device=A.device) - A.view(p.graphs, p.n, p.n).mT
        for system, own in zip(systems, inverse, strict=True):
            own.copy_(torch.linalg.inv_ex(system).inverse)
