"""The structural solve. A program takes a tile of the batch through all the concepts, so a sweep is one launch.

It reads back what it wrote for a concept's parents, after a barrier, since other threads may have written that.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from cvae_fast_kernels.common import ALL_REGISTERS, Sizes, elu, load_tile, parts_for, product, split, store_tile
from cvae_fast_kernels.sums import parts_of, sum_parts

_ROWS, _K_TILE, _H_TILE = 16, 16, 64
MOST_WIDTH = 127  # a concept's d + 1 outputs stay in one tile


@triton.jit
def _parent_columns(sources: tl.tensor, k: tl.tensor, end: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Where in a row of z the inputs lie that rows `k` of w1 weigh."""
    return tl.load(sources + k // D, mask=k < end, other=0) * D + k % D


@triton.jit
def _hidden(
    sources: tl.tensor, z: tl.tensor, w1: tl.tensor, b1: tl.tensor, rows: tl.tensor, present: tl.tensor,
    first: tl.tensor, end: tl.tensor, h: tl.tensor, D: tl.constexpr, H: tl.constexpr, K_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    bias = tl.load(b1 + h, mask=h < H, other=0.0).to(tl.float32)
    total = tl.zeros((rows.shape[0], h.shape[0]), tl.float32)
    while first < end:
        k = first + tl.arange(0, K_TILE)
        weights = load_tile(w1, k * H, k < end, h, h < H)
        total += product(load_tile(z, rows, present, _parent_columns(sources, k, end, D), k < end), weights)
        first = first + K_TILE
    return elu(total + bias[None, :])


@triton.jit
def _add_tile(
    base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, tile: tl.tensor
) -> None:
    total = tile + load_tile(base, rows, row_mask, columns, column_mask)
    tl.debug_barrier()  # a thread that holds a second copy of an entry must not read the new sum
    store_tile(base, rows, row_mask, columns, column_mask, total)


@triton.jit
def _sweep_forward(
    starts: tl.tensor, sources: tl.tensor, x: tl.tensor, fixed: tl.tensor,
    w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, b2: tl.tensor, z: tl.tensor, y: tl.tensor,
    batch: int, n: int, edges: int, gain: float,
    D: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    graph, block = split(tl.program_id(0).to(tl.int64), tl.cdiv(batch, ROWS))
    sample, o = block * ROWS + tl.arange(0, ROWS), tl.arange(0, OUT_TILE)
    row, present = (graph * batch + sample) * n, sample < batch
    own_w1, i = w1 + graph * edges * (D * H), tl.zeros((), tl.int64)
    while i < n:
        first, end, concept = tl.load(starts + i) * D, tl.load(starts + i + 1) * D, graph * n + i
        given = load_tile(x, (row + i) * D, present, o, o < D)
        held = tl.load(fixed + row + i, mask=present, other=1) != 0
        bias = tl.load(b2 + concept * (D + 1) + o, mask=o <= D, other=0.0).to(tl.float32)
        out = tl.zeros((ROWS, OUT_TILE), tl.float32)
        for h_first in range(0, H, H_TILE):
            h = h_first + tl.arange(0, H_TILE)
            weights = load_tile(w2, (concept * H + h) * (D + 1), h < H, o, o <= D)
            hidden = _hidden(sources, z, own_w1, b1 + concept * H, row * D, present, first, end, h, D, H, K_TILE)
            out += product(hidden, weights)
        out += bias[None, :]
        store_tile(y, (row + i) * (D + 1), present, o, o <= D, out)
        spread = 1 + gain * elu(tl.sum(tl.where(o[None, :] == D, out, 0.0), axis=1))
        store_tile(z, (row + i) * D, present, o, o < D, tl.where(held[:, None], given, out + spread[:, None] * given))
        tl.debug_barrier()
        i += 1


@triton.jit
def _before_elu(
    sources: tl.tensor, z: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor, grad_out: tl.tensor,
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, end: tl.tensor, h: tl.tensor, o: tl.tensor,
    D: tl.constexpr, H: tl.constexpr, K_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One concept's hidden layer, and the gradient before it."""
    weights = load_tile(w2, o, o <= D, h * (D + 1), h < H)
    hidden = _hidden(sources, z, w1, b1, rows, present, first, end, h, D, H, K_TILE)
    return hidden, product(grad_out, weights) * tl.where(hidden > 0, 1.0, hidden + 1)


@triton.jit
def _sweep_backward(
    starts: tl.tensor, sources: tl.tensor, z: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor,
    grad_outs: tl.tensor, x: tl.tensor, fixed: tl.tensor, y: tl.tensor,
    grad_z: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor, batch: int, n: int, edges: int, gain: float,
    D: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Only what must go in order. `grad_z` collects what each concept passes to its parents, and `grad_outs` keeps
    the whole gradient of each network's outputs."""
    graph, block = split(tl.program_id(0).to(tl.int64), tl.cdiv(batch, ROWS))
    sample, o = block * ROWS + tl.arange(0, ROWS), tl.arange(0, OUT_TILE)
    row, present = (graph * batch + sample) * n, sample < batch
    own_w1, i = w1 + graph * edges * (D * H), tl.zeros((), tl.int64) + n - 1
    while i >= 0:
        first, end, concept = tl.load(starts + i) * D, tl.load(starts + i + 1) * D, graph * n + i
        free = tl.load(fixed + row + i, mask=present, other=1) == 0
        grad, given = (
            load_tile(grad_z, (row + i) * D, present, o, o < D),
            load_tile(x, (row + i) * D, present, o, o < D),
        )
        last = tl.load(y + (row + i) * (D + 1) + D, mask=present, other=0.0).to(tl.float32)
        grad_out = load_tile(grad_y, (row + i) * (D + 1), present, o, o <= D)
        bent = elu(tl.where(free, last, 0.0))
        store_tile(grad_x, (row + i) * D, present, o, o < D, grad * (1 + gain * bent)[:, None])
        grad_last = tl.sum(grad * given, axis=1) * gain * tl.where(bent > 0, 1.0, bent + 1)
        grad_out += tl.where(free[:, None], tl.where(o[None, :] == D, grad_last[:, None], grad), 0.0)
        store_tile(grad_outs, (row + i) * (D + 1), present, o, o <= D, grad_out)
        if first < end:
            for h_first in range(0, H, H_TILE):
                h = h_first + tl.arange(0, H_TILE)
                _, grad_pre = _before_elu(
                    sources, z, own_w1, b1 + concept * H, w2 + concept * (H * (D + 1)), grad_out,
                    row * D, present, first, end, h, o, D, H, K_TILE,
                )  # fmt: skip
                k_first = first
                while k_first < end:
                    k = k_first + tl.arange(0, K_TILE)
                    columns, weights = _parent_columns(sources, k, end, D), load_tile(own_w1, h, h < H, k * H, k < end)
                    _add_tile(grad_z, row * D, present, columns, k < end, product(grad_pre, weights))
                    k_first = k_first + K_TILE
                tl.debug_barrier()
        i -= 1


@triton.jit
def _weight_sums(
    starts: tl.tensor, sources: tl.tensor, z: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor,
    grad_outs: tl.tensor, w1_parts: tl.tensor, b1_parts: tl.tensor, w2_parts: tl.tensor, b2_parts: tl.tensor,
    parts: int, batch: int, n: int, edges: int,
    D: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One part of the batch's sums for some of one concept's hidden units. `w1_parts` start at zero."""
    rest, h_block = split(tl.program_id(0).to(tl.int64), (H + H_TILE - 1) // H_TILE)
    slot, i = split(rest, n)
    graph, block = split(slot, parts)
    h, o = h_block * H_TILE + tl.arange(0, H_TILE), tl.arange(0, OUT_TILE)
    first, end, concept = tl.load(starts + i) * D, tl.load(starts + i + 1) * D, graph * n + i
    grad_w2 = tl.zeros((H_TILE, OUT_TILE), tl.float32)
    grad_b1, grad_b2 = tl.zeros((H_TILE,), tl.float32), tl.zeros((OUT_TILE,), tl.float32)
    while block * ROWS < batch:
        sample = block * ROWS + tl.arange(0, ROWS)
        row, present = (graph * batch + sample) * n, sample < batch
        grad_out = load_tile(grad_outs, (row + i) * (D + 1), present, o, o <= D)
        hidden, grad_pre = _before_elu(
            sources, z, w1 + graph * edges * (D * H), b1 + concept * H, w2 + concept * (H * (D + 1)), grad_out,
            row * D, present, first, end, h, o, D, H, K_TILE,
        )  # fmt: skip
        grad_w2 += product(tl.trans(hidden), grad_out)
        grad_b1 += tl.sum(grad_pre, axis=0)
        grad_b2 += tl.sum(grad_out, axis=0)
        k_first = first
        while k_first < end:
            k = k_first + tl.arange(0, K_TILE)
            inputs = load_tile(z, _parent_columns(sources, k, end, D), k < end, row * D, present)
            _add_tile(w1_parts + slot * edges * (D * H), k * H, k < end, h, h < H, product(inputs, grad_pre))
            k_first = k_first + K_TILE
        tl.debug_barrier()
        block += parts
    store_tile(w2_parts, (rest * H + h) * (D + 1), h < H, o, o <= D, grad_w2)
    tl.store(b1_parts + rest * H + h, grad_b1, mask=h < H)
    if h_block == 0:
        tl.store(b2_parts + rest * (D + 1) + o, grad_b2, mask=o <= D)


def _settings(p: Sizes) -> dict[str, Any]:
    out_tile = max(16, triton.next_power_of_2(p.d + 1))
    h_tile = min(_H_TILE, max(16, triton.next_power_of_2(p.hidden))) if out_tile == 16 else 16
    tiles = {"ROWS": _ROWS, "K_TILE": _K_TILE, "H_TILE": h_tile, "OUT_TILE": out_tile}
    return {"D": p.d, "H": p.hidden, **tiles, "num_warps": 4 if out_tile <= 32 else 8, "num_stages": 1, **ALL_REGISTERS}


def forward(p: Sizes, gain: float, tensors: tuple[Any, ...]) -> None:
    starts, sources, x, fixed, *weights, z, y = tensors
    wide = z if z.dtype == torch.float32 else torch.empty_like(z, dtype=torch.float32)
    _sweep_forward[(p.graphs * triton.cdiv(p.batch, _ROWS),)](
        starts, sources, x, fixed, *weights, wide, y, p.batch, p.n, len(sources), gain, **_settings(p)
    )
    if wide is not z:
        z.copy_(wide)


def backward(p: Sizes, gain: float, tensors: tuple[Any, ...]) -> None:
    starts, sources, x, fixed, w1, b1, w2, z, y, grad_z, grad_y, grad_x, *grad_weights = tensors
    settings, blocks, sizes = _settings(p), triton.cdiv(p.batch, _ROWS), (p.batch, p.n, len(sources))
    shared = starts, sources, z, w1, b1, w2, torch.empty_like(y, dtype=torch.float32)
    grads = grad_z.to(torch.float32, copy=True), grad_y, grad_x
    _sweep_backward[(p.graphs * blocks,)](*shared, x, fixed, y, *grads, *sizes, gain, **settings)
    programs = p.graphs * p.n * triton.cdiv(p.hidden, settings["H_TILE"])
    parts = parts_for(p, blocks, programs)
    w1_parts = x.new_zeros((p.graphs, parts, len(sources) * p.d * p.hidden), dtype=torch.float32)
    sums = [w1_parts, *(parts_of(each, p.graphs, parts) for each in grad_weights[1:])]
    _weight_sums[(programs * parts,)](*shared, *sums, parts, *sizes, **settings)
    sum_parts(*zip(sums, grad_weights, strict=True))
