"""Measures one point: checks every contender, then times them in turn."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import accuracy
from bench.machine import ceilings
from bench.operators import cases, rivals, sweeps
from bench.operators.cases import STRUCTURAL, Point
from bench.operators.rivals import Function
from bench.operators.tables import Record
from bench.timing import Call, graphed, in_turn, launches, peak_bytes
from cvae_fast.ops import backends
from cvae_fast.ops.problem import OPERATORS, describe

PASSES = ("forward", "both")
OURS = ("auto", "cpu", "triton", "cuda")
_CACHE_BYTES = 16 << 20
_BURST = {"cpu": 0.012, "cuda": 0.003}  # seconds; a replayed graph's time hardly varies


class Prepared(NamedTuple):
    calls: dict[str, dict[str, Call]]  # for each contender, its passes
    peak_bytes: dict[str, int]


class _Empty(torch.autograd.Function):
    """Allocates the same results and gradients as an operator, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, shapes: list[torch.Size], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return tuple([inputs[0].new_empty(shape) for shape in shapes])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.empty_like, ctx.saved_tensors)


def passes(function: Function, inputs: Sequence[Tensor], leaves: Sequence[Tensor] | None = None) -> dict[str, Call]:
    """Forward as in training, and forward + backward."""
    leaves, grads = leaves or inputs, accuracy.upstream_gradients(accuracy.as_tuple(function(*inputs)))
    return {"forward": lambda: function(*inputs), "both": lambda: torch.autograd.grad(function(*inputs), leaves, grads)}


def _fastest(functions: dict[str, Function], inputs: Sequence[Tensor], alone: AbstractContextManager[Any]) -> Function:
    calls, device = (
        {name: passes(function, inputs)["both"] for name, function in functions.items()},
        inputs[0].device.type,
    )
    if device == "cuda":
        calls = {name: graphed(call, must=False) for name, call in calls.items()}
    with alone:
        times = in_turn(calls, device, rounds=3, burst=_BURST[device] / 2)
    return functions[min(times, key=lambda name: times[name].median)]


def _eager_stages(point: Point, inputs: Sequence[Tensor], alone: AbstractContextManager[Any]) -> dict[str, Function]:
    """The fastest formulation of each stage, at this shape."""
    if point.operator == STRUCTURAL:
        forms = sweeps.sweeps(cases.parents_for(point.shape.n), cases.fixed_for(inputs[0]))
        return {"sweep": _fastest(forms, inputs, alone)}
    operator, identity = OPERATORS[point.operator], torch.eye(point.shape.n, device=inputs[0].device)
    stages = {}
    if operator.solve:
        stages["solve"] = _fastest(rivals.solves(identity), inputs[:2], alone)
    if operator.mix:
        stages["mix"] = _fastest(rivals.mixes(inputs[2]), inputs, alone)
    if operator.acyclicity:
        stages["acyclicity"] = _fastest(rivals.acyclicities(identity), inputs[:1], alone)
    return stages


def _joined(stages: dict[str, Function]) -> Function:
    return rivals.block(**stages) if len(stages) > 1 else next(iter(stages.values()))


def _our_backends(point: Point, inputs: Sequence[Tensor]) -> list[str]:
    if inputs[0].device.type == "cpu":
        return ["auto"]
    usable = [name for name in ("triton", "cuda") if not backends.obstacle(name)]
    if point.operator == STRUCTURAL:
        return ["auto", *(name for name in usable if name != "cuda")]
    problem = describe(OPERATORS[point.operator], inputs, None, "cuda")
    return ["auto", *(name for name in usable if name != "cuda" or backends.cuda_takes(problem))]


def _check_rival(found: Sequence[Tensor], expected: Sequence[Tensor], point: Point) -> None:
    """A rival need only be roughly right: its bf16 rounds at every step, and its H cancels against n."""
    found, expected = ([x.double() + point.shape.n * (x.dim() < 2) for x in each] for each in (found, expected))
    accuracy.assert_close(found, expected, torch.bfloat16)


@contextmanager
def noting(faults: dict[str, str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        faults[what] = traceback.format_exc().splitlines()[-1]
        print(f"FAULT in {what}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def _contenders(
    point: Point, inputs: list[Tensor], stages: dict[str, Function], compiling: bool, faults: dict[str, str]
) -> dict[str, dict[str, Call]]:
    """Those that give the right numbers."""
    calls = {}
    functions = {name: cases.timed_function(point.operator, inputs, name) for name in _our_backends(point, inputs)}
    contenders: dict[str, Function] = {**functions, "eager": _joined(stages)}
    if compiling:
        torch.compiler.reset()
        contenders["compiled"] = torch.compile(contenders["eager"], dynamic=False)
    expected = accuracy.outputs_and_gradients(cases.function(point.operator), accuracy.in_float64(inputs))
    for name, function in contenders.items():
        with noting(faults, f"{point}, {name}"):
            found = accuracy.outputs_and_gradients(function, inputs)
            if name in OURS:
                accuracy.assert_close(found, expected, inputs[0].dtype)
            else:
                _check_rival(found, expected, point)
            calls[name] = passes(function, inputs)
    outputs = expected[: -len(inputs)]
    if "mix" in stages and point.shape.G is None and point.shape.n <= 64:
        with noting(faults, f"{point}, authors"):
            modules = rivals.PerConcept(*inputs[2:]).to(inputs[0].device)
            function = _joined(stages | {"mix": modules})
            _check_rival(accuracy.as_tuple(function(*inputs)), outputs, point)
            calls["authors"] = passes(function, inputs, [*inputs[:2], *modules.parameters()])
    return calls | {"empty": passes(partial(_Empty.apply, [x.shape for x in outputs]), inputs)}


def _replayed(calls: dict[str, dict[str, Call]]) -> dict[str, dict[str, Call]]:
    """Everyone as a CUDA graph, as torch.compile's "reduce-overhead" would; and two without, for scale."""
    replays = {f"{name}, no graph": calls[name] for name in ("auto", "eager")}
    for name in calls.keys() - {"empty"}:
        replays[name] = {which: graphed(call, must=name in OURS) for which, call in calls[name].items()}
    tick = graphed(torch.zeros(1, device="cuda").zero_)
    return replays | {"empty": dict.fromkeys(PASSES, tick)}


def measure(
    point: Point, device: str, threads: int, compiling: bool, rounds: int, faults: dict[str, str]
) -> Record | None:
    """Whatever fails is added to `faults`, and the rest goes on."""
    torch.set_num_threads(threads := threads if point.all_threads else 1)
    with noting(faults, str(point)):
        if prepared := prepare(point, device, compiling, faults, nullcontext()):
            return with_floors(timed(point, prepared, device, rounds, nullcontext()), point, device, threads)
    return None


def prepare(
    point: Point, device: str, compiling: bool, faults: dict[str, str], alone: AbstractContextManager[Any]
) -> Prepared | None:
    """The little timing that this needs is done within `alone`."""
    with noting(faults, str(point)):
        inputs = cases.arguments(point.operator, point.shape, getattr(torch, point.dtype), device)
        calls = _contenders(point, inputs, _eager_stages(point, inputs, alone), compiling, faults)
        if {"auto", "eager"} <= calls.keys():
            memory = {name: peak_bytes(calls[name]["both"], device) for name in calls.keys() - {"empty"}}
            return Prepared(_replayed(calls) if device == "cuda" else calls, memory)
    return None


def timed(point: Point, prepared: Prepared, device: str, rounds: int, alone: AbstractContextManager[Any]) -> Record:
    calls, memory = prepared
    record: Record = {"point": str(point), "operator": point.operator, "batch": point.shape.B, "bytes": memory}
    for which in PASSES:
        with alone:
            times = in_turn({name: each[which] for name, each in calls.items()}, device, rounds, _BURST[device])
        others = [name for name in times if name.split(",")[0] not in (*OURS, "empty")]
        record[which] = {
            "times": {name: list(time) for name, time in times.items()},
            "rival": min(others, key=lambda name: times[name].median),
        }
    if device == "cuda":
        launches(lambda: None)  # the profiler takes seconds to start
        with alone:
            record["launches"] = launches(calls["auto"]["both"])
    return record


def with_floors(record: Record, point: Point, device: str, threads: int) -> Record:
    for count, which in enumerate(PASSES, 1):
        flops, traffic = sum(cases.flops(point)[:count]), sum(cases.traffic(point)[:count])
        peak = ceilings(device, threads, traffic < _CACHE_BYTES)
        floor = max(record[which]["times"]["empty"][0], flops / peak.flops, traffic / peak.bandwidth)
        record[which] |= {"floor": floor, "flops": flops, "traffic": traffic, "ceilings": list(peak)}
    return record
