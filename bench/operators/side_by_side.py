"""On a GPU, compiling takes far longer than timing. So many points are prepared at once, each in a process of its own,
and then timed one by one. A bad access spoils only its own point."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from itertools import batched
from multiprocessing import get_context
from multiprocessing.synchronize import Barrier, Lock
from threading import BrokenBarrierError
from typing import Any

import torch

from bench.machine import ceilings
from bench.operators import suite
from bench.operators.cases import Point
from bench.operators.tables import Record

_PATIENCE = 150  # seconds, after which the others are timed while a slow compilation goes on
_BYTES_FOR_A_POINT = 1300 << 20
_shared: dict[str, Any] = {}


def room() -> int:
    """How many points this machine can hold at once."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(
        1, min(3 * len(os.sched_getaffinity(0)), min(host // 2, torch.cuda.mem_get_info()[0]) // _BYTES_FOR_A_POINT)
    )


def measure(
    points: Sequence[Point],
    at_once: int,
    device: str,
    threads: int,
    compiling: bool,
    rounds: int,
    faults: dict[str, str],
) -> Iterator[Record]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes already fill the cores
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, *(["torch._inductor.compile_fx"] if compiling else [])])
    for fits_in_cache in (False, True):  # while the GPU is idle
        ceilings(device, threads, fits_in_cache)
    for own in batched(points, at_once):
        with ProcessPoolExecutor(len(own), context, _share, (context.Lock(), context.Barrier(len(own)))) as pool:
            jobs = {pool.submit(_measure, point, device, compiling, rounds): point for point in own}
            for job in as_completed(jobs):
                record, found = job.result()
                faults |= found
                if record:
                    yield suite.with_floors(record, jobs[job], device, threads)


def _share(lock: Lock, barrier: Barrier) -> None:
    _shared.update(lock=lock, barrier=barrier)


def _measure(point: Point, device: str, compiling: bool, rounds: int) -> tuple[Record | None, dict[str, str]]:
    faults = dict[str, str]()
    prepared = suite.prepare(point, device, compiling, faults, _shared["lock"])
    with suppress(BrokenBarrierError):
        _shared["barrier"].wait(_PATIENCE)
    with suite.noting(faults, str(point)):
        return prepared and suite.timed(point, prepared, device, rounds, _shared["lock"]), faults
    return None, faults
