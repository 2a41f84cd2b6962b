"""Products between n × n matrices and batches `[G,B,n,d]`, which are seen as n rows of B·d columns."""

import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import ON_CHIP, Sizes, load_tile, matrix_tile, parts_for, product, split, store_tile

_FEWEST_COLUMNS, _NUMBERS_IN_TILE = 32, 2048


def _tile(p: Sizes) -> dict[str, int]:
    """Few concepts get more columns, once there are enough to fill the GPU."""
    tile, width = matrix_tile(p.n), p.batch * p.d
    most = _NUMBERS_IN_TILE // tile["TILE"]
    fills = width >= most and p.graphs * width >= most * p.multiprocessors
    return tile | {"COLUMNS": most if fills else _FEWEST_COLUMNS}


@triton.jit
def _columns(
    block: tl.tensor, width: int, N: tl.constexpr, D: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a block of columns in concept 0, and which of them exist."""
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    return column // D * (N * D) + column % D, column < width


@triton.jit
def _along_concepts(
    matrix: tl.tensor,
    x: tl.tensor,
    plus: tl.tensor,
    out: tl.tensor,
    width: int,
    graph_step: int,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rest, row_block = split(tl.program_id(0).to(tl.int64), (N + TILE - 1) // TILE)
    graph, column_block = split(rest, tl.cdiv(width, COLUMNS))
    columns, present = _columns(column_block, width, N, D, COLUMNS)
    columns += graph * width * N
    i = row_block * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for first in range(0, N, DEPTH):
        j = first + tl.arange(0, DEPTH).to(tl.int64)
        values = load_tile(x, j * D, j < N, columns, present)
        if plus is not None:
            values += load_tile(plus, j * D, j < N, columns, present)
        total += product(load_tile(matrix + graph * graph_step, i * ROW_STEP, i < N, j * COLUMN_STEP, j < N), values)
    store_tile(out, i * D, i < N, columns, present, total)


def along_concepts(p: Sizes, matrix: Tensor, x: Tensor, out: Tensor, plus: Tensor | None = None) -> None:
    """out[g, b] = matrix[g] @ (x + plus)[g, b], for `matrix` `[G,n,n]` with any strides."""
    tile, width = _tile(p), p.batch * p.d

    def programs() -> int:
        return p.graphs * triton.cdiv(width, tile["COLUMNS"]) * triton.cdiv(p.n, tile["TILE"])

    depth = min(32, tile["TILE"])
    if p.n > ON_CHIP and 2 * programs() < p.multiprocessors:  # the time is then that of one program's steps
        tile, depth = tile | {"TILE": 16, "num_warps": 4}, 128
    _along_concepts[(programs(),)](matrix, x, plus, out, width, *matrix.stride(), p.n, p.d, DEPTH=depth, **tile)


@triton.jit
def _outer_sums(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    width: int,
    parts: int,
    graph_step: int,
    N: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rest, right_block = split(tl.program_id(0).to(tl.int64), (N + TILE - 1) // TILE)
    rest, left_block = split(rest, (N + TILE - 1) // TILE)
    graph, part = split(rest, parts)
    j, i = left_block * TILE + tl.arange(0, TILE), right_block * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    block = part
    while block * COLUMNS < width:
        columns, present = _columns(block, width, N, D, COLUMNS)
        columns += graph * width * N
        total += product(
            load_tile(left, j * D, j < N, columns, present), load_tile(right, columns, present, i * D, i < N)
        )
        block += parts
    store_tile(out + graph * graph_step + part * N * N, j * N, j < N, i, i < N, total)


def _tiles(p: Sizes) -> int:
    return p.graphs * triton.cdiv(p.n, matrix_tile(p.n)["TILE"]) ** 2


def outer_parts(p: Sizes) -> int:
    return parts_for(p, triton.cdiv(p.batch * p.d, _tile(p)["COLUMNS"]), _tiles(p))


def outer_sums(p: Sizes, left: Tensor, right: Tensor, out: Tensor) -> None:
    """Σ over b of left[g, b] @ right[g, b]ᵀ, in parts: `out` is `[G, outer_parts(p), n·n]`."""
    parts = out.shape[1]
    _outer_sums[(_tiles(p) * parts,)](left, right, out, p.batch * p.d, parts, out.stride(0), p.n, p.d, **_tile(p))
