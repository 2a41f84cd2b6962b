"""Time and memory of calls."""

import ctypes
import itertools
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from cvae_fast.capture import Captured

Call = Callable[[], object]


class Time(NamedTuple):
    median: float  # seconds
    spread: float  # the interquartile range, over the median


def _seconds(call: Call, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def in_turn[Key](calls: Mapping[Key, Call], device: str, rounds: int = 9, burst: float = 0.012) -> dict[Key, Time]:
    """Times the calls in turn, `burst` seconds at a time, so that a drifting clock favours none of them."""
    repeats = {
        key: max(1, int(burst / min(_seconds(call, 1, device) for _ in range(3)))) for key, call in calls.items()
    }
    samples = [{key: _seconds(call, repeats[key], device) for key, call in calls.items()} for _ in range(rounds)]
    quartiles = {key: statistics.quantiles([sample[key] for sample in samples]) for key in calls}
    return {key: Time(median, (high - low) / median) for key, (low, median, high) in quartiles.items()}


def graphed(call: Call, must: bool = True) -> Call:
    """The call's GPU work, replayed as a CUDA graph. One that cannot be stays as it is, unless it `must`."""

    def with_a_result(_: torch.Tensor) -> torch.Tensor:
        call()
        return nothing

    captured, nothing = Captured(with_a_result), torch.empty(0, device="cuda")
    while not (captured.graph or captured.obstacle):
        captured(nothing)
    if must and captured.obstacle:
        raise RuntimeError(f"it cannot be captured: {captured.obstacle}")
    # The closure also keeps the call's tensors alive.
    return lambda: captured.graph.replay() if captured.graph else call()


def launches(call: Call) -> list[tuple[str, float]]:
    """The GPU's kernels in one call, in order: each one's short name, and its seconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = sorted((x for x in profile.events() or () if x.device_time_total), key=lambda x: x.time_range.start)
    return [
        (re.sub(r"^void |\(anonymous namespace\)::|\w+::|\(.*", "", x.name)[:60], x.device_time_total / 1e6)
        for x in kernels
        if x.device_type.name == "CUDA"
    ]


def peak_bytes(call: Call, device: str) -> int:
    """The most memory that the call holds at once, its results and any scratch included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Each of the two can only miss memory: one sees nothing but tensors, the other nothing that malloc reuses.
    return max(_peak_of_tensors(call), _peak_of_process(call))


def _peak_of_tensors(call: Call) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile and profile.kineto_results
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in events), default=0)


def _peak_of_process(call: Call) -> int:
    threads = torch.get_num_threads()

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10

    def measure() -> int:
        torch.set_num_threads(threads)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before = resident("VmRSS")
        results = call()
        peak = max(resident("VmHWM"), resident("VmRSS"))
        del results
        return peak - before

    # A new thread, so that the scratch which a thread keeps between calls is counted.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()
