"""(I − Aᵀ)⁻¹, which both directions of the solve then multiply by."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import ON_CHIP, Sizes, load_tile, matrix_tile, store_tile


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
        # NaN counts as largest, so that the pivots are a permutation even for a singular system.
        size = tl.where(column == column, tl.abs(column), float("inf"))
        pivot = tl.argmax(tl.where(step_of_row < 0, size, -1.0), axis=0).to(tl.int32)
        row = tl.sum(tl.where(rows == pivot, matrix, 0.0), axis=0)
        row = tl.where(index == step, 1.0, row) / tl.sum(tl.where(index == pivot, column, 0.0), axis=0)
        eliminated = tl.where(columns == step, 0.0, matrix) - column[:, None] * row[None, :]
        matrix = tl.where(rows == pivot, row[None, :], eliminated)
        step_of_row = tl.where(index == pivot, step, step_of_row)
        pivot_of_step = tl.where(index == step, pivot, pivot_of_step)
    store_tile(inverse + graph * graph_step, step_of_row * N, present, pivot_of_step, present, matrix)


def invert(p: Sizes, A: Tensor, inverse: Tensor) -> None:
    if p.n <= ON_CHIP:
        _invert[(p.graphs,)](A, inverse, inverse.stride(0), p.n, **matrix_tile(p.n))
    else:  # cuSOLVER; inv_ex, unlike inv, does not wait for the device to check the pivots
        inverse.copy_(torch.linalg.inv_ex(torch.eye(p.n, dtype=torch.float32, device=A.device) - A.mT).inverse)
