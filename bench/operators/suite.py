"""Measures one point: checks every contender, then times them in turn."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import accuracy
from bench.machine import ceilings
from bench.operators import cases, rivals, sweeps
from bench.operators.cases import STRUCTURAL, Point
from bench.operators.rivals import Function
from bench.timing import Call, graphed, in_turn, peak_bytes
from cvae_fast.ops import backends
from cvae_fast.ops.problem import OPERATORS, describe

PASSES = ("forward", "both")
OURS = ("auto", "cpu", "triton", "cuda")
_CACHE_BYTES = 16 << 20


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


def _fastest(functions: dict[str, Function], inputs: Sequence[Tensor]) -> Function:
    calls = {name: passes(function, inputs)["both"] for name, function in functions.items()}
    times = in_turn(calls, inputs[0].device.type, rounds=3, burst=0.005)
    return functions[min(times, key=lambda name: times[name].median)]


def _eager_stages(point: Point, inputs: Sequence[Tensor]) -> dict[str, Function]:
    """The fastest formulation of each stage, at this shape."""
    if point.operator == STRUCTURAL:
        return {"sweep": _fastest(sweeps.sweeps(cases.parents_for(point.shape.n), cases.fixed_for(inputs[0])), inputs)}
    operator, identity = OPERATORS[point.operator], torch.eye(point.shape.n, device=inputs[0].device)
    stages = {}
    if operator.solve:
        stages["solve"] = _fastest(rivals.solves(identity), inputs[:2])
    if operator.mix:
        stages["mix"] = _fastest(rivals.mixes(inputs[2]), inputs)
    if operator.acyclicity:
        stages["acyclicity"] = _fastest(rivals.acyclicities(identity), inputs[:1])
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
def _noting(faults: dict[str, str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        faults[what] = traceback.format_exc().splitlines()[-1]
        print(f"FAULT in {what}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def _contenders(
    point: Point, inputs: list[Tensor], compiling: bool, faults: dict[str, str]
) -> dict[str, dict[str, Call]]:
    """Those that give the right numbers."""
    stages, calls = _eager_stages(point, inputs), {}
    functions = {name: cases.timed_function(point.operator, inputs, name) for name in _our_backends(point, inputs)}
    contenders: dict[str, Function] = {**functions, "eager": _joined(stages)}
    if compiling:
        torch.compiler.reset()
        contenders["compiled"] = torch.compile(contenders["eager"], dynamic=False)
    expected = accuracy.outputs_and_gradients(cases.function(point.operator), accuracy.in_float64(inputs))
    for name, function in contenders.items():
        with _noting(faults, f"{point}, {name}"):
            found = accuracy.outputs_and_gradients(function, inputs)
            if name in OURS:
                accuracy.assert_close(found, expected, inputs[0].dtype)
            else:
                _check_rival(found, expected, point)
            calls[name] = passes(function, inputs)
    outputs = expected[: -len(inputs)]
    if "mix" in stages and point.shape.G is None and point.shape.n <= 64:
        with _noting(faults, f"{point}, authors"):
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
) -> dict[str, Any] | None:
    """Whatever fails is added to `faults`, and the rest goes on. With no `rounds` it only checks."""
    with _noting(faults, str(point)):
        torch.set_num_threads(threads := threads if point.all_threads else 1)
        inputs = cases.arguments(point.operator, point.shape, getattr(torch, point.dtype), device)
        calls = _contenders(point, inputs, compiling, faults)
        if rounds and {"auto", "eager"} <= calls.keys():
            return _timed(point, calls, device, threads, rounds)
    return None


def _timed(point: Point, calls: dict[str, dict[str, Call]], device: str, threads: int, rounds: int) -> dict[str, Any]:
    memory = {name: peak_bytes(calls[name]["both"], device) for name in calls.keys() - {"empty"}}
    calls = _replayed(calls) if device == "cuda" else calls
    record: dict[str, Any] = {"point": str(point), "operator": point.operator, "batch": point.shape.B, "bytes": memory}
    for count, which in enumerate(PASSES, 1):
        times = in_turn({name: each[which] for name, each in calls.items()}, device, rounds)
        flops, traffic = sum(cases.flops(point)[:count]), sum(cases.traffic(point)[:count])
        peak = ceilings(device, threads, traffic < _CACHE_BYTES)
        others = [name for name in times if name.split(",")[0] not in (*OURS, "empty")]
        record[which] = {
            "times": {name: list(time) for name, time in times.items()},
            "rival": min(others, key=lambda name: times[name].median),
            "floor": max(times["empty"].median, flops / peak.flops, traffic / peak.bandwidth),
            "flops": flops,
            "traffic": traffic,
            "ceilings": list(peak),
        }
    return record
