"""Adds up the programs' partial results, in a fixed tree."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import FUSING

_NUMBERS_IN_TILE = 2048


def tile_for(count: int) -> dict[str, int]:
    """For `count` parts."""
    parts = 1 if count == 1 else 4 if count <= 8 else 32 if count <= 64 else 128
    return {"PARTS": parts, "BLOCK": _NUMBERS_IN_TILE // parts}


@triton.jit
def summed(
    parts: tl.tensor, count: int, step: int, at: tl.tensor, present: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Over `count` parts, which lie `step` apart, at a table of places `at`."""
    totals, first = tl.zeros((PARTS, at.shape[0], at.shape[1]), tl.float32), tl.zeros((), tl.int64)
    while first < count:
        part = first + tl.arange(0, PARTS)[:, None, None]
        totals += tl.load(parts + part * step + at[None, :, :], mask=(part < count) & present[None, :, :], other=0.0)
        first += PARTS
    return tl.sum(totals, axis=0)


@triton.jit
def _sum_one(
    graph: tl.tensor, block: tl.tensor, parts: tl.tensor, out: tl.tensor, count: int, size: int,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does nothing unless `block` is one of this sum's, and returns its number among the later sums'."""
    if (block >= 0) & (block * BLOCK < size):
        at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        total = summed(parts + graph * count * size, count, size, at, at < size, PARTS)
        tl.store(out + graph * size + at, total.to(out.dtype.element_ty), mask=at < size)
    return block - tl.cdiv(size, BLOCK)


@triton.jit
def _sum_parts(
    blocks: int,
    parts0: tl.tensor, out0: tl.tensor, count0: int, size0: int,
    parts1: tl.tensor, out1: tl.tensor, count1: int, size1: int,
    parts2: tl.tensor, out2: tl.tensor, count2: int, size2: int,
    parts3: tl.tensor, out3: tl.tensor, count3: int, size3: int,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    graph = program // blocks
    block = _sum_one(graph, program % blocks, parts0, out0, count0, size0, PARTS, BLOCK)
    if parts1 is not None:
        block = _sum_one(graph, block, parts1, out1, count1, size1, PARTS, BLOCK)
    if parts2 is not None:
        block = _sum_one(graph, block, parts2, out2, count2, size2, PARTS, BLOCK)
    if parts3 is not None:
        _sum_one(graph, block, parts3, out3, count3, size3, PARTS, BLOCK)


def parts_of(out: Tensor, graphs: int, count: int) -> Tensor:
    """Room for `count` parts of a sum, `[G,count,size]`. A single part is the sum itself."""
    shape = graphs, count, out.numel() // max(1, graphs)
    return out.view(shape) if count == 1 else out.new_empty(shape, dtype=torch.float32)


def sum_parts(*all_pairs: tuple[Tensor, Tensor]) -> None:
    """For up to four pairs in one launch: the second `[G,size]` = the first `[G,count,size]`, summed over axis 1."""
    if not (pairs := [(parts, out) for parts, out in all_pairs if parts.data_ptr() != out.data_ptr()]):
        return
    tile = tile_for(max(parts.shape[1] for parts, _ in pairs))
    blocks = sum(triton.cdiv(parts.shape[2], tile["BLOCK"]) for parts, _ in pairs)
    arguments = [x for parts, out in pairs for x in (parts, out, *parts.shape[1:])] + [None] * 4 * (4 - len(pairs))
    _sum_parts[(len(pairs[0][0]) * blocks,)](blocks, *arguments, **tile, **FUSING)


@triton.jit
def _sum_with_term(
    parts: tl.tensor, out: tl.tensor, factor: tl.tensor, term: tl.tensor, count: int, size: int, term_step: int,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK)
    graph, at = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.load(factor + graph).to(tl.float32) * tl.load(term + graph * term_step + at, mask=at < size, other=0.0)
    total += summed(parts + graph * count * size, count, size, at, at < size, PARTS)
    tl.store(out + graph * size + at, total.to(out.dtype.element_ty), mask=at < size)


def sum_with_term(parts: Tensor, out: Tensor, factor: Tensor, term: Tensor) -> None:
    """As `sum_parts`, plus factor `[G]` × term `[G,size]`."""
    (graphs, count, size), tile = parts.shape, tile_for(parts.shape[1])
    grid = (graphs * triton.cdiv(size, tile["BLOCK"]),)
    _sum_with_term[grid](parts, out, factor, term, count, size, term.stride(0), **tile, **FUSING)
