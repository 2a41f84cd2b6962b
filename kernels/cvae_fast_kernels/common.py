"""What the kernels share: sizes, launch formulas, tile access and products."""

from typing import NamedTuple

import triton
import triton.language as tl

# Up to this n, a whole n × n matrix stays in one program's registers.
ON_CHIP = 64
# For every launch: from Triton 3.10, a product and a sum are one instruction only on request.
FUSING = {"enable_fp_fusion": True}
# Left to itself, ptxas spills a few registers where that lets one more program share a multiprocessor.
ALL_REGISTERS = {"maxnreg": 255, **FUSING}
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most for one program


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
    shared_bytes: int
    keeps_hidden: bool


def matrix_tile(n: int) -> dict[str, int]:
    """The tile for n × n matrices. `tl.dot` needs at least 16."""
    tile = min(ON_CHIP, max(16, triton.next_power_of_2(n)))
    return {"TILE": tile, "num_warps": 8 if tile == ON_CHIP else 4, "num_stages": 2, **ALL_REGISTERS}


def parts_for(p: Sizes | Card, tiles: int, programs: int) -> int:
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
def _rounded(x: tl.tensor) -> tl.tensor:
    """Tensor cores cut off TF32's last 13 bits, which would bias every product."""
    return tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)


@triton.jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, like: tl.tensor, BOTH_GIVEN: tl.constexpr = False
) -> tl.tensor:
    """At the precision of the array `like`, with float32 sums. float16 has too little range for numbers that we
    computed, so unless `BOTH_GIVEN` they go as TF32, which has as many digits."""
    dtype: tl.constexpr = like.dtype.element_ty
    if dtype == tl.float32:
        total += product(left, right)
    elif _INTERPRETED:  # whose bfloat16 products are wrong
        total += tl.dot(left.to(dtype).to(tl.float32), right.to(dtype).to(tl.float32))
    elif dtype == tl.bfloat16 or BOTH_GIVEN:
        total = tl.dot(left.to(dtype), right.to(dtype), total)
    else:
        total = tl.dot(_rounded(left), _rounded(right), total, input_precision="tf32")
    return total


@triton.jit
def elu(x: tl.tensor) -> tl.tensor:
    # Near zero exp(x) - 1 cancels, so there the series is used.
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(x > 0, x, tl.where(x > -0.25, series, tl.exp(x) - 1))
