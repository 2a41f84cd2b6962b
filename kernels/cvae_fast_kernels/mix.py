"""Masked mixing. The mask is applied to weights as they are loaded, and backward recomputes the hidden layer.

Concept i has K inputs x: with paired weights all of z, so K = n·d; otherwise its row of Aᵀz, so K = d.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cvae_fast_kernels.common import Sizes, elu, load_tile, parts_for, product, split, store_tile, sum_parts
from cvae_fast_kernels.products import along_concepts, outer_sums

_ROWS = 64  # samples in a tile
_PAIR_BLOCK = 256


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
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor,
    graph: tl.tensor, i: tl.tensor, row: tl.tensor, present: tl.tensor, h: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((ROWS, H_TILE), tl.float32)
    for first in range(0, K, K_TILE):
        k = first + tl.arange(0, K_TILE)
        inputs = load_tile(x, _input_rows(row, i, N, D, PAIRED), present, k, k < K)
        total += product(inputs, _first_layer(A, w1, graph, i, k, h, N, D, K, H, PAIRED))
    return elu(total + tl.load(b1 + (graph * N + i) * H + h, mask=h < H, other=0.0).to(tl.float32)[None, :])


@triton.jit
def _forward(
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, b2: tl.tensor, y: tl.tensor, batch: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    rest, out_block = split(tl.program_id(0).to(tl.int64), (OUT + OUT_TILE - 1) // OUT_TILE)
    rest, i = split(rest, N)
    graph, block = split(rest, tl.cdiv(batch, ROWS))
    sample, o = block * ROWS + tl.arange(0, ROWS), out_block * OUT_TILE + tl.arange(0, OUT_TILE)
    row, present = graph * batch + sample, sample < batch
    total = tl.zeros((ROWS, OUT_TILE), tl.float32)
    for first in range(0, H, H_TILE):
        h = first + tl.arange(0, H_TILE)
        hidden = _hidden(A, x, w1, b1, graph, i, row, present, h, N, D, K, H, PAIRED, ROWS, K_TILE, H_TILE)
        total += product(hidden, load_tile(w2, ((graph * N + i) * H + h) * OUT, h < H, o, o < OUT))
    total += tl.load(b2 + (graph * N + i) * OUT + o, mask=o < OUT, other=0.0).to(tl.float32)[None, :]
    store_tile(y, (row * N + i) * OUT, present, o, o < OUT, total)


@triton.jit
def _through_second_layer(
    A: tl.tensor, x: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, grad_y: tl.tensor, grad_pre: tl.tensor,
    b1_parts: tl.tensor, w2_parts: tl.tensor, b2_parts: tl.tensor, batch: int, parts: int,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, H: tl.constexpr, OUT: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient before the ELU, and one part of the batch's sums for b1, w2 and b2."""
    rest, out_block = split(tl.program_id(0).to(tl.int64), (OUT + OUT_TILE - 1) // OUT_TILE)
    rest, h_block = split(rest, (H + H_TILE - 1) // H_TILE)
    slot, i = split(rest, N)
    graph, block = split(slot, parts)
    h, o = h_block * H_TILE + tl.arange(0, H_TILE), out_block * OUT_TILE + tl.arange(0, OUT_TILE)
    grad_w2 = tl.zeros((H_TILE, OUT_TILE), tl.float32)
    grad_b1, grad_b2 = tl.zeros((H_TILE,), tl.float32), tl.zeros((OUT_TILE,), tl.float32)
    while block * ROWS < batch:
        sample = block * ROWS + tl.arange(0, ROWS)
        row, present = graph * batch + sample, sample < batch
        hidden = _hidden(A, x, w1, b1, graph, i, row, present, h, N, D, K, H, PAIRED, ROWS, K_TILE, H_TILE)
        grad_out = load_tile(grad_y, (row * N + i) * OUT, present, o, o < OUT)
        grad_w2 += product(tl.trans(hidden), grad_out)
        grad_b2 += tl.sum(grad_out, axis=0)
        if out_block == 0:
            grad = tl.zeros((ROWS, H_TILE), tl.float32)
            for first in range(0, OUT, OUT_TILE):
                each = first + tl.arange(0, OUT_TILE)
                weights = load_tile(w2, each, each < OUT, ((graph * N + i) * H + h) * OUT, h < H)
                grad += product(load_tile(grad_y, (row * N + i) * OUT, present, each, each < OUT), weights)
            grad *= tl.where(hidden > 0, 1.0, hidden + 1)
            grad_b1 += tl.sum(grad, axis=0)
            store_tile(grad_pre, (row * N + i) * H, present, h, h < H, grad)
        block += parts
    store_tile(w2_parts, ((slot * N + i) * H + h) * OUT, h < H, o, o < OUT, grad_w2)
    if out_block == 0:
        tl.store(b1_parts + (slot * N + i) * H + h, grad_b1, mask=h < H)
    if h_block == 0:
        tl.store(b2_parts + (slot * N + i) * OUT + o, grad_b2, mask=o < OUT)


@triton.jit
def _first_layer_sums(
    x: tl.tensor, grad_pre: tl.tensor, w1_parts: tl.tensor, batch: int, parts: int,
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
        total += product(inputs, load_tile(grad_pre, (row * N + i) * H, present, h, h < H))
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
            weights = _first_layer(A, w1, graph, own + offset, k, h, N, D, K, H, PAIRED)
            total += product(load_tile(grad_pre, (row * N + own + offset) * H, present, h, h < H), tl.trans(weights))
    store_tile(grad_x, _input_rows(row, own, N, D, PAIRED), present, k, k < K, total)


@triton.jit
def _unmask(
    A: tl.tensor, w1: tl.tensor, w1_parts: tl.tensor, grad_w1: tl.tensor, grad_A: tl.tensor,
    parts: int, graph_step: int, N: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For one pair (i, j): the gradients of w1[i,j] and A[j,i], from the parts of their product's."""
    graph, pair = split(tl.program_id(0).to(tl.int64), N * N)
    i, j = split(pair, N)
    strength = tl.load(A + (graph * N + j) * N + i).to(tl.float32)
    grad_strength = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        slot = graph * parts
        while slot < (graph + 1) * parts:
            total += tl.load(w1_parts + (slot * N * N + pair) * SIZE + at, mask=at < SIZE, other=0.0)
            slot += 1
        own = (graph * N * N + pair) * SIZE + at
        grad_strength += total * tl.load(w1 + own, mask=at < SIZE, other=0.0).to(tl.float32)
        tl.store(grad_w1 + own, (strength * total).to(grad_w1.dtype.element_ty), mask=at < SIZE)
    tl.store(grad_A + graph * graph_step + j * N + i, tl.sum(grad_strength, axis=0))


class _Launch:
    """The compile-time settings of the mixing kernels, and how many tiles cover each axis."""

    def __init__(self, p: Sizes) -> None:
        self.inputs = p.n * p.d if p.paired else p.d
        k_tile, h_tile, out_tile, warps = (16, 32, 16, 4) if p.hidden <= 32 and p.d_out <= 16 else (32, 64, 32, 8)
        self.settings: dict[str, Any] = {"N": p.n, "D": p.d, "K": self.inputs, "H": p.hidden, "OUT": p.d_out}
        self.settings |= {"PAIRED": p.paired, "ROWS": _ROWS, "K_TILE": k_tile, "H_TILE": h_tile, "OUT_TILE": out_tile}
        self.settings |= {"num_warps": warps, "num_stages": 2}
        self.rows, self.k = triton.cdiv(p.batch, _ROWS), triton.cdiv(self.inputs, k_tile)
        self.h, self.out = triton.cdiv(p.hidden, h_tile), triton.cdiv(p.d_out, out_tile)


def _inputs(p: Sizes, A: Tensor, z: Tensor) -> Tensor:
    if p.paired:
        return z
    summed = torch.empty_like(z, dtype=torch.float32)
    along_concepts(p, A.view(p.graphs, p.n, p.n).mT, z, summed)
    return summed


def forward(p: Sizes, A: Tensor, z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, y: Tensor) -> None:
    tiles = _Launch(p)
    grid = (p.graphs * tiles.rows * p.n * tiles.out,)
    _forward[grid](A, _inputs(p, A, z), w1, b1, w2, b2, y, p.batch, **tiles.settings)


def backward(
    p: Sizes,
    A: Tensor,
    z: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor,
    grad_y: Tensor,
    grad_z: Tensor | None,
    grad_weights: Sequence[Tensor],
    grad_A_parts: Tensor,
) -> None:
    tiles, x = _Launch(p), _inputs(p, A, z)
    grad_w1, grad_b1, grad_w2, grad_b2 = grad_weights

    def workspace(count: int, size: int) -> Tensor:
        return A.new_empty((p.graphs, count, p.n * size), dtype=torch.float32)

    programs = p.graphs * p.n * tiles.h * tiles.out
    parts, grad_pre = parts_for(p, tiles.rows, programs), workspace(p.batch, p.hidden)
    sums = [workspace(parts, size) for size in (p.hidden, p.hidden * p.d_out, p.d_out)]
    _through_second_layer[(programs * parts,)](
        A, x, w1, b1, w2, grad_y, grad_pre, *sums, p.batch, parts, **tiles.settings
    )
    for partial, total in zip(sums, (grad_b1, grad_w2, grad_b2), strict=True):
        sum_parts(partial, total)

    programs = p.graphs * p.n * tiles.h * tiles.k
    parts = parts_for(p, tiles.rows, programs)
    w1_parts = workspace(parts, tiles.inputs * p.hidden)
    _first_layer_sums[(programs * parts,)](x, grad_pre, w1_parts, p.batch, parts, **tiles.settings)

    grad_x = grad_z if p.paired else torch.empty_like(x)
    if grad_x is not None:
        grid = (p.graphs * tiles.rows * (1 if p.paired else p.n) * tiles.k,)
        _input_gradient[grid](A, w1, grad_pre, grad_x, p.batch, **tiles.settings)
    if p.paired:
        _unmask[(p.graphs * p.n * p.n,)](
            A, w1, w1_parts, grad_w1, grad_A_parts, parts, grad_A_parts.stride(0), p.n, p.d * p.hidden, _PAIR_BLOCK
        )
    elif grad_x is not None:
        sum_parts(w1_parts, grad_w1)
        outer_sums(p, z, grad_x, grad_A_parts)
        if grad_z is not None:
            along_concepts(p, A.view(p.graphs, p.n, p.n), grad_x, grad_z)
