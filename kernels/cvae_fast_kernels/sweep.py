"""The structural solve. A program takes a tile of the batch through all the concepts, so a sweep is one launch.

It reads back what it wrote for a concept's parents, after a barrier, since other threads may have written that.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from cvae_fast_kernels.common import ALL_REGISTERS, Sizes, elu, load_tile, parts_for, product, split, store_tile
from cvae_fast_kernels.sums import sum_parts

_ROWS, _K_TILE, _H_TILE = 32, 16, 32
MOST_WIDTH = 127  # a concept's d + 1 outputs stay in one tile


@triton.jit
def _parent_columns(sources: tl.tensor, k: tl.tensor, end: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Where in a row of z the inputs lie that rows `k` of w1 weigh."""
    return tl.load(sources + k // D, mask=k < end, other=0) * D + k % D


@triton.jit
def _hidden(
    sources: tl.tensor, z: tl.tensor, w1: tl.tensor, b1: tl.tensor, rows: tl.tensor, present: tl.tensor,
    first: tl.tensor, end: tl.tensor, h: tl.tensor,
    D: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((ROWS, H_TILE), tl.float32)
    while first < end:
        k = first + tl.arange(0, K_TILE)
        inputs = load_tile(z, rows, present, _parent_columns(sources, k, end, D), k < end)
        total += product(inputs, load_tile(w1, k * H, k < end, h, h < H))
        first = first + K_TILE
    return elu(total + tl.load(b1 + h, mask=h < H, other=0.0).to(tl.float32)[None, :])


@triton.jit
def _add_tile(
    base: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, tile: tl.tensor
) -> None:
    total = tile + load_tile(base, rows, row_mask, columns, column_mask)
    tl.debug_barrier()  # a thread that holds a second copy of an entry must not read the new sum
    store_tile(base, rows, row_mask, columns, column_mask, total)


@triton.jit
def _add_sums(base: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, tile: tl.tensor) -> None:
    row = tl.arange(0, 1)
    _add_tile(base, row, row == 0, columns, column_mask, tl.sum(tile, axis=0)[None, :])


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
        out = tl.zeros((ROWS, OUT_TILE), tl.float32)
        for h_first in range(0, H, H_TILE):
            h = h_first + tl.arange(0, H_TILE)
            hidden = _hidden(
                sources, z, own_w1, b1 + concept * H, row * D, present, first, end, h, D, H, ROWS, K_TILE, H_TILE
            )
            out += product(hidden, load_tile(w2, (concept * H + h) * (D + 1), h < H, o, o <= D))
        out += tl.load(b2 + concept * (D + 1) + o, mask=o <= D, other=0.0).to(tl.float32)[None, :]
        store_tile(y, (row + i) * (D + 1), present, o, o <= D, out)
        spread = 1 + gain * elu(tl.sum(tl.where(o[None, :] == D, out, 0.0), axis=1))
        given, held = (
            load_tile(x, (row + i) * D, present, o, o < D),
            tl.load(fixed + row + i, mask=present, other=1) != 0,
        )
        store_tile(z, (row + i) * D, present, o, o < D, tl.where(held[:, None], given, out + spread[:, None] * given))
        tl.debug_barrier()
        i += 1


@triton.jit
def _sweep_backward(
    starts: tl.tensor, sources: tl.tensor, x: tl.tensor, fixed: tl.tensor, w1: tl.tensor, b1: tl.tensor, w2: tl.tensor,
    z: tl.tensor, y: tl.tensor, grad_z: tl.tensor, grad_y: tl.tensor, grad_x: tl.tensor,
    w1_parts: tl.tensor, b1_parts: tl.tensor, w2_parts: tl.tensor, b2_parts: tl.tensor,
    parts: int, batch: int, n: int, edges: int, gain: float,
    D: tl.constexpr, H: tl.constexpr,
    ROWS: tl.constexpr, K_TILE: tl.constexpr, H_TILE: tl.constexpr, OUT_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`grad_z` collects what each concept passes to its parents. The parts start at zero."""
    slot, o = tl.program_id(0).to(tl.int64), tl.arange(0, OUT_TILE)
    graph, block = split(slot, parts)
    own_w1, w1_sums = w1 + graph * edges * (D * H), w1_parts + slot * edges * (D * H)
    while block * ROWS < batch:
        sample = block * ROWS + tl.arange(0, ROWS)
        row, present, i = (graph * batch + sample) * n, sample < batch, tl.zeros((), tl.int64) + n - 1
        while i >= 0:
            first, end, concept = tl.load(starts + i) * D, tl.load(starts + i + 1) * D, graph * n + i
            free = tl.load(fixed + row + i, mask=present, other=1) == 0
            grad = load_tile(grad_z, (row + i) * D, present, o, o < D)
            bent = elu(tl.load(y + (row + i) * (D + 1) + D, mask=free, other=0.0).to(tl.float32))
            store_tile(grad_x, (row + i) * D, present, o, o < D, grad * (1 + gain * bent)[:, None])
            grad_last = tl.sum(grad * load_tile(x, (row + i) * D, free, o, o < D), axis=1)
            grad_last *= gain * tl.where(bent > 0, 1.0, bent + 1)
            grad_out = tl.where(free[:, None], tl.where(o[None, :] == D, grad_last[:, None], grad), 0.0)
            grad_out += load_tile(grad_y, (row + i) * (D + 1), present, o, o <= D)
            _add_sums(b2_parts + (slot * n + i) * (D + 1), o, o <= D, grad_out)
            for h_first in range(0, H, H_TILE):
                h = h_first + tl.arange(0, H_TILE)
                hidden = _hidden(
                    sources, z, own_w1, b1 + concept * H, row * D, present, first, end, h, D, H, ROWS, K_TILE, H_TILE
                )
                _add_tile(
                    w2_parts, ((slot * n + i) * H + h) * (D + 1), h < H, o, o <= D, product(tl.trans(hidden), grad_out)
                )
                grad_pre = product(grad_out, load_tile(w2, o, o <= D, (concept * H + h) * (D + 1), h < H))
                grad_pre *= tl.where(hidden > 0, 1.0, hidden + 1)
                _add_sums(b1_parts + (slot * n + i) * H, h, h < H, grad_pre)
                k_first = first
                while k_first < end:
                    k = k_first + tl.arange(0, K_TILE)
                    columns = _parent_columns(sources, k, end, D)
                    inputs = load_tile(z, columns, k < end, row * D, present)
                    _add_tile(w1_sums, k * H, k < end, h, h < H, product(inputs, grad_pre))
                    weights = load_tile(own_w1, h, h < H, k * H, k < end)
                    _add_tile(grad_z, row * D, present, columns, k < end, product(grad_pre, weights))
                    k_first = k_first + K_TILE
                tl.debug_barrier()
            i -= 1
        block += parts


def _settings(p: Sizes) -> dict[str, Any]:
    out_tile = max(16, triton.next_power_of_2(p.d + 1))
    tiles = {"ROWS": _ROWS, "K_TILE": _K_TILE, "H_TILE": _H_TILE if out_tile == 16 else 16, "OUT_TILE": out_tile}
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
    parts = parts_for(p, triton.cdiv(p.batch, _ROWS), p.graphs)
    sums = [
        x.new_zeros((p.graphs, parts, each.numel() // max(1, p.graphs)), dtype=torch.float32) for each in grad_weights
    ]
    arrays = starts, sources, x, fixed, w1, b1, w2, z, y, grad_z.to(torch.float32, copy=True), grad_y, grad_x, *sums
    _sweep_backward[(p.graphs * parts,)](*arrays, parts, p.batch, p.n, len(sources), gain, **_settings(p))
    sum_parts(*zip(sums, grad_weights, strict=True))
