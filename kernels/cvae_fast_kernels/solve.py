"""(I − Aᵀ)⁻¹, which both directions of the solve then multiply by."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import ON_CHIP, Sizes, load_tile, matrix_tile, store_tile

_NUMBERS_IN_TILE = 4096
# By estimate, programs take n³/6 ns side by side, and cuSOLVER 4n µs for each graph in turn.
_CELLS_FOR_EACH_GRAPH = 24_000


@triton.jit
def _pivot(column: tl.tensor, step_of_row: tl.tensor) -> tl.tensor:
    """NaN counts as largest, so that the pivots are a permutation even for a singular system."""
    size = tl.where(column == column, tl.abs(column), float("inf"))
    return tl.argmax(tl.where(step_of_row < 0, size, -1.0), axis=0).to(tl.int32)


@triton.jit
def _eliminated(
    tile: tl.tensor, i: tl.tensor, j: tl.tensor, column: tl.tensor, row: tl.tensor, pivot: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Rows `i` and columns `j` after a step, given its column and its scaled pivot row."""
    others = tl.where(j[None, :] == step, 0.0, tile) - column[:, None] * row[None, :]
    return tl.where(i[:, None] == pivot, row[None, :], others)


@triton.jit
def _invert(A: tl.tensor, inverse: tl.tensor, graph_step: int, N: tl.constexpr, TILE: tl.constexpr) -> None:
    """Gauss-Jordan elimination in place, with partial pivoting. Rows stay put: the final store permutes."""
    graph, index = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    rows, columns, present = index[:, None], index[None, :], index < N
    matrix = tl.where(rows == columns, 1.0, 0.0) - load_tile(A + graph * N * N, index, present, index * N, present)
    step_of_row = tl.where(present, -1, index)
    pivot_of_step = index
    for step in range(N):
        column = tl.sum(tl.where(columns == step, matrix, 0.0), axis=1)
        pivot = _pivot(column, step_of_row)
        row = tl.sum(tl.where(rows == pivot, matrix, 0.0), axis=0)
        row = tl.where(index == step, 1.0, row) / tl.sum(tl.where(index == pivot, column, 0.0), axis=0)
        matrix = _eliminated(matrix, index, index, column, row, pivot, step)
        step_of_row = tl.where(index == pivot, step, step_of_row)
        pivot_of_step = tl.where(index == step, pivot, pivot_of_step)
    store_tile(inverse + graph * graph_step, step_of_row * N, present, pivot_of_step, present, matrix)


@triton.jit
def _invert_in_memory(
    A: tl.tensor, scratch: tl.tensor, inverse: tl.tensor, graph_step: int,
    N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """As `_invert`. Each step goes from one of two matrices in `scratch` to the other, so it needs one barrier."""
    graph, index = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    own, columns, present = scratch + graph * (2 * N * N), index[None, :], index < N
    for first in range(0, N, ROWS):
        i = first + tl.arange(0, ROWS)
        tile = tl.where(i[:, None] == columns, 1.0, 0.0) - load_tile(A + graph * N * N, i, i < N, index * N, present)
        store_tile(own, i * N, i < N, index, present, tile)
    step_of_row = tl.where(present, -1, index)
    pivot_of_step = index
    for step in range(N):
        tl.debug_barrier()
        old, new = own + step % 2 * (N * N), own + (step + 1) % 2 * (N * N)
        pivot = _pivot(tl.load(old + index * N + step, mask=present, other=0.0), step_of_row)
        row = tl.where(index == step, 1.0, tl.load(old + pivot * N + index, mask=present, other=0.0))
        row /= tl.load(old + pivot * N + step)
        for first in range(0, N, ROWS):
            i = first + tl.arange(0, ROWS)
            tile, column = load_tile(old, i * N, i < N, index, present), tl.load(old + i * N + step, mask=i < N)
            store_tile(new, i * N, i < N, index, present, _eliminated(tile, i, index, column, row, pivot, step))
        step_of_row = tl.where(index == pivot, step, step_of_row)
        pivot_of_step = tl.where(index == step, pivot, pivot_of_step)
    tl.debug_barrier()
    for first in range(0, N, ROWS):
        i = first + tl.arange(0, ROWS)
        steps = tl.sum(tl.where(i[:, None] == columns, step_of_row[None, :], 0), axis=1)
        tile = load_tile(own + N % 2 * (N * N), i * N, i < N, index, present)
        store_tile(inverse + graph * graph_step, steps * N, i < N, pivot_of_step, present, tile)


def invert(p: Sizes, A: Tensor, inverse: Tensor) -> None:
    if p.n <= ON_CHIP:
        _invert[(p.graphs,)](A, inverse, inverse.stride(0), p.n, **matrix_tile(p.n))
    elif p.graphs > 1 + p.n**2 // _CELLS_FOR_EACH_GRAPH and p.n <= _NUMBERS_IN_TILE // 4:
        width, scratch = triton.next_power_of_2(p.n), A.new_empty((p.graphs, 2, p.n, p.n), dtype=torch.float32)
        sizes = inverse.stride(0), p.n, width, _NUMBERS_IN_TILE // width
        _invert_in_memory[(p.graphs,)](A, scratch, inverse, *sizes, num_warps=8, num_stages=1)
    else:
        # One at a time, through cuSOLVER: torch gives a batch to MAGMA, which waits for the device, as inv would.
        systems = torch.eye(p.n, dtype=torch.float32, device=A.device) - A.view(p.graphs, p.n, p.n).mT
        for system, own in zip(systems, inverse, strict=True):
            own.copy_(torch.linalg.inv_ex(system).inverse)
