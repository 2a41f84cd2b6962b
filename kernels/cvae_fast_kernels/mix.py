"""Masked mixing. Concept i has K inputs x: with paired weights all of z (K = n·d), or else its row of Aᵀz (K = d).

Where paired weights have many inputs, the first layer is one wide product, and its result is kept. Otherwise the mask
is applied to weights as they are loaded, and backward recomputes the hidden layer: in one kernel, if each
of a concept's matrices is one tile.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels import wide
from cvae_fast_kernels.common import (
    ALL_REGISTERS,
    FUSING,
    Sizes,
    add_product,
    elu,
    load_tile,
    parts_for,
    split,
    store_tile,
)
from cvae_fast_kernels.products import along_concepts, outer_sums
from cvae_fast_kernels.sums import parts_of, sum_parts, summed, tile_for


@triton.jit
def _input_rows(row: tl.tensor, i: tl.tensor, N: tl.constexpr, D: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """Where concept i's inputs start, for samples `row`, which count through all the graphs."""
    return row * (N * D) if PAIRED else (row * N + i) * D


@triton.jit
def _first_layer(
    A: tl.tensor, w1: tl.tensor, graph: tl.tensor, i: tl.tensor, k: tl.tensor, h: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, PAIRED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Concept i's masked weights `[k,h]`."""
    weights = load_tile(w1, ((graph * N + i) * K + k) * H, k < K, h, h < H)
    if PAIRED:
        weights *= tl.load(A + (graph * N + k // D) * N + i, mask=k < K, other=0.0).to(tl.float32)[:, None]
    return weights


@triton.jit
def _hidden(
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor, kept: tl.tensor, kept_step: int,
    graph: tl.tensor, i: tl.tensor, sample: tl.tensor, batch: int, h: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if kept is not None:
        hidden = load_tile(kept + graph * kept_step, (sample * N + i) * H, sample < batch, h, h < H)
    else:
        total = tl.zeros((ROWS, H_TILE), tl.float32)
        for first in range(0, K, K_TILE):
            k = first + tl.arange(0, K_TILE)
            inputs = load_tile(x, _input_rows(graph * batch + sample, i, N, D, PAIRED), sample < batch, k, k < K)
            total = add_product(total, inputs, _first_layer(A, w1, graph, i, k, h, N, D, K, H, PAIRED), w1)
        hidden = elu(total + tl.load(b1 + (graph * N + i) * H + h, mask=h < H, other=0.0).to(tl.float32)[None, :])
    return hidden


@triton.jit
def _forward(
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor, kept: tl.tensor, kept_step: int,
    w2: tl.tensor, b2: tl.tensor, y: tl.tensor, batch: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    rest, out_block = split(tl.program_id(0).to(tl.int64), (OUT + OUT_TILE - 1) // OUT_TILE)
    rest, i = split(rest, N)
    graph, block = split(rest, tl.cdiv(batch, ROWS))
    sample, o = block * ROWS + tl.arange(0, ROWS), out_block * OUT_TILE + tl.arange(0, OUT_TILE)
    total = tl.zeros((ROWS, OUT_TILE), tl.float32)
    for first in range(0, H, H_TILE):
        h = first + tl.arange(0, H_TILE)
        hidden = _hidden(
            A, x, w1, b1, kept, kept_step, graph, i, sample, batch, h, N, D, K, H, PAIRED, ROWS, K_TILE, H_TILE
        )
        total = add_product(total, hidden, load_tile(w2, ((graph * N + i) * H + h) * OUT, h < H, o, o < OUT), w2)
    total += tl.load(b2 + (graph * N + i) * OUT + o, mask=o < OUT, other=0.0).to(tl.float32)[None, :]
    store_tile(y, ((graph * batch + sample) * N + i) * OUT, sample < batch, o, o < OUT, total)


@triton.jit
def _backward(
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor, kept: tl.tensor, kept_step: int,
    w2: tl.tensor, grad_y: tl.tensor, grad_pre: tl.tensor, grad_x: tl.tensor,
    w1_parts: tl.tensor, b1_parts: tl.tensor, w2_parts: tl.tensor, b2_parts: tl.tensor, batch: int, parts: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One part of the batch's sums for b1, w2 and b2, and the gradient before the ELU. Without `grad_pre` to keep
    that in, it goes on to the masked weights' sums and to each concept's share of the inputs' gradient."""
    rest, out_block = split(tl.program_id(0).to(tl.int64), (OUT + OUT_TILE - 1) // OUT_TILE)
    rest, h_block = split(rest, (H + H_TILE - 1) // H_TILE)
    slot, i = split(rest, N)
    graph, block = split(slot, parts)
    h, o, k = (
        h_block * H_TILE + tl.arange(0, H_TILE),
        out_block * OUT_TILE + tl.arange(0, OUT_TILE),
        tl.arange(0, K_TILE),
    )
    grad_w1, grad_w2 = tl.zeros((K_TILE, H_TILE), tl.float32), tl.zeros((H_TILE, OUT_TILE), tl.float32)
    grad_b1, grad_b2 = tl.zeros((H_TILE,), tl.float32), tl.zeros((OUT_TILE,), tl.float32)
    while block * ROWS < batch:
        sample = block * ROWS + tl.arange(0, ROWS)
        row, present = graph * batch + sample, sample < batch
        hidden = _hidden(
            A, x, w1, b1, kept, kept_step, graph, i, sample, batch, h, N, D, K, H, PAIRED, ROWS, K_TILE, H_TILE
        )
        grad_out = load_tile(grad_y, (row * N + i) * OUT, present, o, o < OUT)
        grad_w2 = add_product(grad_w2, tl.trans(hidden), grad_out, w2)
        grad_b2 += tl.sum(grad_out, axis=0)
        if out_block == 0:
            grad = tl.zeros((ROWS, H_TILE), tl.float32)
            for first in range(0, OUT, OUT_TILE):
                each = first + tl.arange(0, OUT_TILE)
                weights = load_tile(w2, each, each < OUT, ((graph * N + i) * H + h) * OUT, h < H)
                upstream = load_tile(grad_y, (row * N + i) * OUT, present, each, each < OUT)
                grad = add_product(grad, upstream, weights, w2, True)
            grad *= tl.where(hidden > 0, 1.0, hidden + 1)
            grad_b1 += tl.sum(grad, axis=0)
            if grad_pre is not None:
                store_tile(grad_pre, (row * N + i) * H, present, h, h < H, grad)
            else:
                inputs = load_tile(x, k, k < K, _input_rows(row, i, N, D, PAIRED), present)
                grad_w1 = add_product(grad_w1, inputs, grad, w1)
                if grad_x is not None:
                    masked = tl.trans(_first_layer(A, w1, graph, i, k, h, N, D, K, H, PAIRED))
                    share = add_product(tl.zeros((ROWS, K_TILE), tl.float32), grad, masked, w1)
                    place = (graph * N + i) * batch + sample if PAIRED else row * N + i
                    store_tile(grad_x, place * K, present, k, k < K, share)
        block += parts
    store_tile(w2_parts, ((slot * N + i) * H + h) * OUT, h < H, o, o < OUT, grad_w2)
    if grad_pre is None:
        store_tile(w1_parts, ((slot * N + i) * K + k) * H, k < K, h, h < H, grad_w1)
    if out_block == 0:
        tl.store(b1_parts + (slot * N + i) * H + h, grad_b1, mask=h < H)
    if h_block == 0:
        tl.store(b2_parts + (slot * N + i) * OUT + o, grad_b2, mask=o < OUT)


@triton.jit
def _first_layer_sums(
    x: tl.tensor, w1: tl.tensor, grad_pre: tl.tensor, w1_parts: tl.tensor, batch: int, parts: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One part of the gradient of the masked weights."""
    rest, k_block = split(tl.program_id(0).to(tl.int64), (K + K_TILE - 1) // K_TILE)
    rest, h_block = split(rest, (H + H_TILE - 1) // H_TILE)
    slot, i = split(rest, N)
    graph, block = split(slot, parts)
    k, h = k_block * K_TILE + tl.arange(0, K_TILE), h_block * H_TILE + tl.arange(0, H_TILE)
    total = tl.zeros((K_TILE, H_TILE), tl.float32)
    while block * ROWS < batch:
        sample = block * ROWS + tl.arange(0, ROWS)
        row, present = graph * batch + sample, sample < batch
        inputs = load_tile(x, k, k < K, _input_rows(row, i, N, D, PAIRED), present)
        total = add_product(total, inputs, load_tile(grad_pre, (row * N + i) * H, present, h, h < H), w1)
        block += parts
    store_tile(w1_parts, ((slot * N + i) * K + k) * H, k < K, h, h < H, total)


@triton.jit
def _input_gradient(
    A: tl.tensor, w1: tl.tensor, grad_pre: tl.tensor, grad_x: tl.tensor, batch: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Paired weights sum over all the concepts; otherwise each concept has its own programs."""
    rest, k_block = split(tl.program_id(0).to(tl.int64), (K + K_TILE - 1) // K_TILE)
    rest, own = split(rest, 1 if PAIRED else N)
    graph, block = split(rest, tl.cdiv(batch, ROWS))
    sample, k = block * ROWS + tl.arange(0, ROWS), k_block * K_TILE + tl.arange(0, K_TILE)
    row, present = graph * batch + sample, sample < batch
    total = tl.zeros((ROWS, K_TILE), tl.float32)
    for offset in range(N if PAIRED else 1):
        for first in range(0, H, H_TILE):
            h = first + tl.arange(0, H_TILE)
            weights = tl.trans(_first_layer(A, w1, graph, own + offset, k, h, N, D, K, H, PAIRED))
            grad = load_tile(grad_pre, (row * N + own + offset) * H, present, h, h < H)
            total = add_product(total, grad, weights, w1)
    store_tile(grad_x, _input_rows(row, own, N, D, PAIRED), present, k, k < K, total)


@triton.jit
def _unmask(
    A: tl.tensor, w1: tl.tensor, w1_parts: tl.tensor, grad_w1: tl.tensor, grad_A: tl.tensor,
    parts: int, graph_step: int, N: tl.constexpr, D: tl.constexpr, H: tl.constexpr, WIDE: tl.constexpr,
    PARTS: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For some pairs (i, j): the gradients of w1[i,j] and A[j,i], from the parts of their product's. Those are laid
    out as w1 is, or as the WIDE matrix is."""
    graph, block = split(tl.program_id(0).to(tl.int64), (N * N + PAIRS - 1) // PAIRS)
    pair = block * PAIRS + tl.arange(0, PAIRS)[:, None]
    i, j = split(pair, N)
    strength = tl.load(A + (graph * N + j) * N + i, mask=i < N).to(tl.float32)
    grad_strength, own_parts = tl.zeros((PAIRS, BLOCK), tl.float32), w1_parts + graph * parts * (N * N * D * H)
    for first in range(0, D * H, BLOCK):
        at = first + tl.arange(0, BLOCK)[None, :]
        place = ((j * D + at // H) * N + i) * H + at % H if WIDE else pair * (D * H) + at
        present, own = (i < N) & (at < D * H), (graph * N * N + pair) * (D * H) + at
        weights = tl.load(w1 + own, mask=present, other=0.0).to(tl.float32)
        total = summed(own_parts, parts, N * N * D * H, place, present, PARTS)
        grad_strength += total * weights
        tl.store(grad_w1 + own, strength * total, mask=present)
    tl.store(grad_A + graph * graph_step + j * N + i, tl.sum(grad_strength, axis=1)[:, None], mask=i < N)


class _Launch:
    """The compile-time settings of the mixing kernels, and how many tiles cover each axis."""

    def __init__(self, p: Sizes) -> None:
        self.inputs, small = p.n * p.d if p.paired else p.d, p.hidden <= 32 and p.d_out <= 16
        h_tile, out_tile = (16 if p.hidden <= 16 else 32, 16) if small else (64, 32)
        k_tile = 16 if self.inputs <= 16 else 32
        self.fused = small and self.inputs <= k_tile
        rows, warps = 16 if self.fused else 32, 4 if self.fused or (small and p.keeps_hidden) else 8  # more would spill
        self.settings: dict[str, Any] = {"N": p.n, "D": p.d, "K": self.inputs, "H": p.hidden, "OUT": p.d_out}
        self.settings |= {"PAIRED": p.paired, "ROWS": rows, "K_TILE": k_tile, "H_TILE": h_tile, "OUT_TILE": out_tile}
        self.settings |= {"num_warps": warps, "num_stages": 2, **ALL_REGISTERS}
        self.rows, self.k = triton.cdiv(p.batch, rows), triton.cdiv(self.inputs, k_tile)
        self.h, self.out = triton.cdiv(p.hidden, h_tile), triton.cdiv(p.d_out, out_tile)


def _inputs(p: Sizes, A: Tensor, z: Tensor) -> Tensor:
    """`[G,B,n·d]`."""
    if p.paired:
        return z.view(p.graphs, p.batch, p.n * p.d)
    x = z.new_empty((p.graphs, p.batch, p.n * p.d), dtype=wide.inner_dtype(z))
    along_concepts(p, A.view(p.graphs, p.n, p.n).mT, z, x)
    return x


def _with_step(kept: Tensor | None) -> tuple[Tensor | None, int]:
    return kept, 0 if kept is None else kept.stride(0)


def forward(p: Sizes, A: Tensor, z: Tensor, weights: Sequence[Tensor], y: Tensor, kept: Tensor | None) -> None:
    (w1, b1, w2, b2), tiles, x = weights, _Launch(p), _inputs(p, A, z)
    if kept is not None:
        wide.multiply(p, x, wide.masked(p, A, w1), w1, kept, b1)
    grid = (p.graphs * tiles.rows * p.n * tiles.out,)
    _forward[grid](A, x, w1, b1, *_with_step(kept), w2, b2, y, p.batch, **tiles.settings)


def backward(
    p: Sizes,
    A: Tensor,
    z: Tensor,
    weights: Sequence[Tensor],
    kept: Tensor | None,
    grad_y: Tensor,
    grad_z: Tensor | None,
    grad_weights: Sequence[Tensor],
    grad_A_parts: Tensor,
) -> None:
    (w1, b1, w2), (grad_w1, *later), tiles, x = weights, grad_weights, _Launch(p), _inputs(p, A, z)

    def workspace(count: int, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return A.new_empty((p.graphs, count, p.n * size), dtype=dtype)

    programs = p.graphs * p.n * tiles.h * tiles.out
    parts, grad_x = parts_for(p, tiles.rows, programs), grad_z if p.paired else workspace(p.batch, p.d)
    partials = [parts_of(each, p.graphs, parts) for each in later]
    sums = [*zip(partials, later, strict=True)]

    def through_second_layer(*results: Tensor | None) -> None:
        arrays = A, x, w1, b1, *_with_step(kept), w2, grad_y, *results, *partials
        _backward[(programs * parts,)](*arrays, p.batch, parts, **tiles.settings)

    if tiles.fused:
        w1_parts, shares = _room_for_w1(p, grad_w1, parts), grad_x
        if p.paired and grad_z is not None:
            sums.append((shares := workspace(p.n, p.batch * p.d), grad_z))
        through_second_layer(None, shares, w1_parts)
    else:
        through_second_layer(grad_pre := workspace(p.batch, p.hidden, wide.inner_dtype(w1)), None, None)
        if p.keeps_hidden and grad_z is not None:
            sums.append((wide.in_parts(p, grad_pre, wide.masked(p, A, w1).mT, w1, grad_z), grad_z))
        w1_parts = (
            wide.in_parts(p, x.mT, grad_pre, w1)
            if p.keeps_hidden
            else _through_first_layer(p, A, x, w1, grad_pre, grad_x, grad_w1)
        )
    sum_parts(*sums, *([] if p.paired else [(w1_parts, grad_w1)]))
    if p.paired:
        tile = tile_for(count := w1_parts.shape[1])
        block = min(tile["BLOCK"], triton.next_power_of_2(p.d * p.hidden))
        tile |= {"PAIRS": tile["BLOCK"] // block, "BLOCK": block}
        sizes = count, grad_A_parts.stride(0), p.n, p.d, p.hidden, p.keeps_hidden
        grid = (p.graphs * triton.cdiv(p.n * p.n, tile["PAIRS"]),)
        _unmask[grid](A, w1, w1_parts, grad_w1, grad_A_parts, *sizes, **tile, **FUSING)
    elif grad_x is not None:
        outer_sums(p, z, grad_x, grad_A_parts)
        if grad_z is not None:
            along_concepts(p, A.view(p.graphs, p.n, p.n), grad_x, grad_z)


def _room_for_w1(p: Sizes, grad_w1: Tensor, parts: int) -> Tensor:
    """Paired weights' sums are still to be unmasked."""
    return parts_of(
        torch.empty_like(grad_w1, dtype=torch.float32) if p.paired and parts == 1 else grad_w1, p.graphs, parts
    )


def _through_first_layer(
    p: Sizes, A: Tensor, x: Tensor, w1: Tensor, grad_pre: Tensor, grad_x: Tensor | None, grad_w1: Tensor
) -> Tensor:
    """Fills `grad_x`, and returns the parts of the masked weights' gradient."""
    tiles = _Launch(p)
    if grad_x is not None:
        grid = (p.graphs * tiles.rows * (1 if p.paired else p.n) * tiles.k,)
        _input_gradient[grid](A, w1, grad_pre, grad_x, p.batch, **tiles.settings)
    programs = p.graphs * p.n * tiles.h * tiles.k
    parts = parts_for(p, tiles.rows, programs)
    w1_parts = _room_for_w1(p, grad_w1, parts)
    _first_layer_sums[(programs * parts,)](x, w1, grad_pre, w1_parts, p.batch, parts, **tiles.settings)
    return w1_parts
