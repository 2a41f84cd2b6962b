"""Shapes, and random arguments for them. The benchmarks and the contract suite share these."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvae_fast import ops
from cvae_fast.ops import reference
from cvae_fast.ops.problem import OPERATORS
from cvae_fast.ops.reference import Parents

STRUCTURAL = "structural_solve"
NAMES = (*OPERATORS, STRUCTURAL)
_DTYPE_WORDS = {"bfloat16": "bf16", "float16": "fp16"}


class Shape(NamedTuple):
    B: int
    n: int
    d: int
    H: int
    paired: bool = True
    G: int | None = None
    d_out: int | None = None

    def __str__(self) -> str:
        extras = [f"{name}={value}" for name, value in (("G", self.G), ("d_out", self.d_out)) if value is not None]
        return ",".join([*map(str, self[:4]), *([] if self.paired else ["shared"]), *extras])


PAPER = Shape(64, 4, 4, 32)


def parents_for(n: int) -> Parents:
    """Up to four for each concept, near and far. Every seventh has none."""
    choices = [sorted({i - 1, i // 2, 2 * i // 3, i // 5}, reverse=True)[: 1 + i % 4] for i in range(n)]
    return tuple(tuple(own) if i % 7 else () for i, own in enumerate(choices))


def fixed_for(x: Tensor) -> Tensor:
    """A fifth of the entries, and all of the third concept's."""
    rows, concepts = (torch.arange(size, device=x.device) for size in x.shape[-3:-1])
    return (((rows[:, None] + 2 * concepts) % 5 == 4) | (concepts == 2)).expand(x.shape[:-1])


def function(operator: str, backend: str | None = None) -> Callable[..., Any]:
    """Of what `arguments` gives. Without a backend it is the bare definition."""
    own = partial(getattr(ops, operator), backend=backend) if backend else getattr(reference, operator)
    if operator != STRUCTURAL:
        return own
    return lambda x, *weights: own(parents_for(x.shape[-2]), x, fixed_for(x), *weights)


def timed_function(operator: str, inputs: Sequence[Tensor], backend: str) -> Callable[..., Any]:
    """Like `function`, with all but the call prepared for these `inputs`."""
    own = partial(getattr(ops, operator), backend=backend)
    if operator != STRUCTURAL:
        return own
    parents, fixed = parents_for(inputs[0].shape[-2]), fixed_for(inputs[0]).contiguous()
    return lambda x, *weights: own(parents, x, fixed, *weights)


def arguments(
    operator: str, shape: Shape, dtype: torch.dtype = torch.float32, device: str = "cpu", seed: int = 0
) -> list[Tensor]:
    """Leaves that require gradients, scaled so that every result is of order one and I − Aᵀ is well conditioned."""
    B, n, d, H, paired, G, d_out = shape
    d_out = d_out or d
    generator = torch.Generator().manual_seed(seed)
    shapes_and_scales = [
        ((n, n), 0.4 / n**0.5),
        ((B, n, d), 1.0),
        ((n, n if paired else 1, d, H), 2 / d**0.5),
        ((n, H), 0.5),
        ((n, H, d_out), 1 / H**0.5),
        ((n, d_out), 0.5),
    ]
    if operator == STRUCTURAL:
        first = (sum(map(len, parents_for(n))), d, H), 0.5 / d**0.5
        shapes_and_scales = [((B, n, d), 0.5), first, ((n, H), 0.5), ((n, H, d + 1), 0.7 / H**0.5), ((n, d + 1), 0.5)]
    else:
        shapes_and_scales = shapes_and_scales[: len(OPERATORS[operator].arguments)]
    leading = () if G is None else (G,)
    tensors = [
        torch.randn((*leading, *size), generator=generator).clamp_(-2, 2).mul_(scale)
        for size, scale in shapes_and_scales
    ]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


class Point(NamedTuple):
    operator: str
    shape: Shape
    dtype: str = "float32"
    all_threads: bool = True

    def __str__(self) -> str:
        B, n, d, _, _, G, _ = self.shape
        sizes = {"acyclicity": f"n={n}", "causal_solve": f"{B},{n},{d}"}.get(self.operator)
        shape = str(self.shape) if sizes is None else sizes + ("" if G is None else f",G={G}")
        words = self.operator, shape, _DTYPE_WORDS.get(self.dtype), "" if self.all_threads else "1t"
        return " ".join(filter(None, words))


def parse_shape(text: str) -> Shape:
    """B,n,d,H and then any of: shared, G=64, d_out=1."""
    B, n, d, H, *extras = text.split(",")
    named = {name: int(value) for name, value in (extra.split("=") for extra in extras if extra != "shared")}
    return Shape(int(B), int(n), int(d), int(H), "shared" not in extras, **named)


def points(operator: str, *lines: str) -> list[Point]:
    """Each line is a shape, and then any of bf16, fp16 and 1t."""
    found = []
    for shape, *words in map(str.split, lines):
        dtype = next((dtype for dtype, word in _DTYPE_WORDS.items() if word in words), "float32")
        found.append(Point(operator, parse_shape(shape), dtype, "1t" not in words))
    return found


GRID = [
    *points(
        "causal_solve",
        "64,4,4,1 1t", "1,2,1,1", "256,16,8,1", "1000,11,1,1 1t", "1024,64,16,1",
        "65536,4,4,1", "100,200,3,1", "32,512,4,1 1t", "48,5,3,1,G=1024", "3000,24,6,1 bf16",
    ),
    *points(
        "acyclicity",
        "0,4,1,1 1t", "0,11,1,1", "0,50,1,1 1t", "0,128,1,1", "0,300,1,1 1t", "0,512,1,1",
        "0,20,1,1,G=64 bf16", "0,8,1,1,G=1024",
    ),
    *points(
        "masked_mix",
        "64,4,4,32 1t", "64,4,4,32,shared", "1,7,3,16", "256,16,8,32 1t", "1024,64,16,32", "65536,4,4,32,shared",
        "5000,10,1,16", "100,20,1,16,G=64", "1500,12,48,128,shared 1t", "2048,8,8,32 bf16", "16,512,2,16,shared",
    ),
    *points(
        "causal_block",
        "64,4,4,32 1t", "64,4,4,32,shared bf16", "1,4,64,128", "256,16,8,32", "1024,64,16,32,shared", "30000,3,2,16 1t",
        "100,11,5,32 1t", "128,100,2,16", "32,4,1,16,G=1024", "200,6,12,128,shared,G=64", "500,40,4,32 bf16",
    ),
    *points(
        STRUCTURAL,
        "128,4,1,48 1t", "1,10,1,48", "128,50,1,48", "2000,10,1,48 1t", "20000,50,1,32",
        "512,12,8,48", "300,10,1,48,G=32", "1024,16,4,32 bf16",
    ),
]  # fmt: skip


def random_points(count: int, seed: int | None) -> list[Point]:
    """Of the fused stages. Log-uniform over the grid's ranges, among the calls under 10 GFLOP and 256 MB a tensor."""
    rng, found = random.Random(seed), list[Point]()

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    while len(found) < count:
        B, n, d, H = between(1, 65536), between(2, 512), between(1, 64), rng.choice([16, 32, 128])
        shape = Shape(B, n, d, H, rng.random() < 0.5, rng.choice([None, None, None, 64, 1024]))
        operator = list(OPERATORS)[len(found) % len(OPERATORS)]
        point = Point(operator, shape, rng.choice(["float32"] * 3 + ["bfloat16"]), rng.random() < 0.5)
        hidden = (shape.G or 1) * B * n * H * OPERATORS[operator].mix
        if sum(flops(point)) < 1e10 and max(hidden, traffic(point)[1] // 8) < 1 << 26:
            found.append(point)
    return found


def flops(point: Point) -> tuple[float, float]:
    """The fewest that forward and backward need: one factorisation, squarings only, nothing recomputed."""
    B, n, d, H, paired, G, d_out = point.shape
    if point.operator == STRUCTURAL:
        sweep = (G or 1) * 2 * B * H * _sweep_widths(n, d)
        return sweep, 2 * sweep
    operator = OPERATORS[point.operator]
    solve = 2 * B * n * n * d
    mix = 2 * B * n * (H * ((n * d if paired else d) + (d_out or d)) + (0 if paired else n * d))
    batch = operator.solve * solve + operator.mix * mix
    graph = operator.solve * 2 * n**3 / 3 + operator.acyclicity * 2 * n**3 * math.log2(n)
    return (G or 1) * (batch + graph), (G or 1) * 2 * batch


def traffic(point: Point) -> tuple[int, int]:
    """The bytes of forward's arguments and results, and of backward's."""
    B, n, d, H, paired, G, d_out = point.shape
    d_out, z = d_out or d, B * n * d
    if point.operator == STRUCTURAL:
        inputs, outputs = z + H * (_sweep_widths(n, d) + n) + n * (d + 1), 2 * z + B * n
    else:
        operator, weights = OPERATORS[point.operator], n * (H * ((n * d if paired else d) + 1 + d_out) + d_out)
        inputs = n * n + z * (operator.solve or operator.mix) + operator.mix * weights
        outputs = operator.solve * z + operator.mix * B * n * d_out
    scale = (G or 1) * (4 if point.dtype == "float32" else 2)
    return scale * (inputs + outputs), scale * (2 * inputs + outputs)


def _sweep_widths(n: int, d: int) -> int:
    """The inputs and outputs of all the concepts' networks."""
    return sum(map(len, parents_for(n))) * d + n * (d + 1)
