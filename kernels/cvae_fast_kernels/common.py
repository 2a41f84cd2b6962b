"""What the kernels share: sizes, launch formulas, tile access and the final sum."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Up to this n, a whole n × n matrix stays in one program's registers.
ON_CHIP = 64
_SUM_BLOCK = 256


class Sizes(NamedTuple):
    solve: bool
    mix: bool
    acyclicity: bool
    graphs: int
    batch: int
    n: int
    d: int
    hidden: int
    d_out: int
    paired: bool
    scale: float
    multiprocessors: int


def matrix_tile(n: int) -> dict[str, int]:
    """The tile for n × n matrices. `tl.dot` needs at least 16."""
    tile = min(ON_CHIP, max(16, triton.next_power_of_2(n)))
    return {"TILE": tile, "num_warps": 8 if tile == ON_CHIP else 4, "num_stages": 2}


def parts_for(p: Sizes, tiles: int, programs: int) -> int:
    """How many parts of a sum over `tiles` fill the GPU, when `programs` programs work on each part."""
    return max(1, min(tiles, 2 * p.multiprocessors // max(1, programs)))


@triton.jit
def split(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Grids have one axis, because the others stop at 65,535."""
    return index // size, index % size


@triton.jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> tl.tensor:
    """`rows` and `columns` are offsets. The result is float32, and zero outside the masks."""
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(base + rows[:, None] + columns[None, :], mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, tile: tl.tensor
) -> None:
    mask = row_mask[:, None] & column_mask[None, :]
    tl.store(base + rows[:, None] + columns[None, :], tile.to(base.dtype.element_ty), mask=mask)


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """On tensor cores, at nearly float32's accuracy. Plain TF32 would keep only three digits."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def elu(x: tl.tensor) -> tl.tensor:
    # Near zero exp(x) - 1 cancels, so there the series is used.
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(x > 0, x, tl.where(x > -0.25, series, tl.exp(x) - 1))


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    term: tl.tensor,
    count: int,
    size: int,
    graph_step: int,
    part_step: int,
    term_step: int,
    BLOCK: tl.constexpr,
) -> None:
    graph, block = split(tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK))
    at = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if factor is not None:
        total = tl.load(factor + graph).to(tl.float32) * tl.load(
            term + graph * term_step + at, mask=at < size, other=0.0
        )
    part = tl.zeros((), tl.int64)
    while part < count:
        total += tl.load(parts + graph * graph_step + part * part_step + at, mask=at < size, other=0.0)
        part += 1
    tl.store(out + graph * size + at, total.to(out.dtype.element_ty), mask=at < size)


def sum_parts(parts: Tensor, out: Tensor, scaled: tuple[Tensor, Tensor] | None = None) -> None:
    """out `[G,size]` = the sum over axis 1 of `parts` `[G,count,size]`, plus factor `[G]` × term `[G,size]`."""
    graphs, count, size = parts.shape
    factor, term = scaled or (None, None)
    steps = parts.stride(0), parts.stride(1), 0 if term is None else term.stride(0)
    _sum_parts[(graphs * triton.cdiv(size, _SUM_BLOCK),)](parts, out, factor, term, count, size, *steps, _SUM_BLOCK)
