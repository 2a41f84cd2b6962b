"""The only module that imports Triton or the compiled module: which backends exist, and which one runs."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cvae_fast import _native
from cvae_fast.ops.problem import Problem

NAMES = ("auto", "reference", "cpu")

Tensors = tuple[Tensor | None, ...]


class Kernels(NamedTuple):
    """Each takes contiguous tensors in the order of its struct in csrc/math/problem.h, and fills the results."""

    forward: Callable[[Tensors], None]
    backward: Callable[[Tensors], None]


def instruction_set() -> str:
    """The best one this processor has, unless CVAE_FAST_ISA names a lower one."""
    supported = [name for name, _ in _native.instruction_sets()]
    chosen = os.environ.get("CVAE_FAST_ISA") or supported[0]
    if chosen not in supported:
        raise ValueError(f"CVAE_FAST_ISA is {chosen!r}, but this processor runs only {', '.join(supported)}")
    return chosen


def uses_reference(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {backend!r}")
    return backend == "reference" or (backend == "auto" and device.type != "cpu")


def prepare(backend: str, problem: Problem) -> Kernels:
    return _cpu_kernels(problem)


def _native_problem(p: Problem) -> _native.Problem:
    sizes = p.graphs, p.batch, p.n, p.d, p.hidden, p.d_out
    return _native.Problem(p.solve, p.mix, p.acyclicity, *sizes, p.paired, str(p.dtype), p.scale)


def _cpu_kernels(problem: Problem) -> Kernels:
    if problem.device.type != "cpu":
        raise ValueError(f'backend "cpu" takes CPU tensors, but A is on {problem.device}')
    kernels, native = dict(_native.instruction_sets())[instruction_set()], _native_problem(problem)
    forward, backward, threads = kernels.forward, kernels.backward, torch.get_num_threads
    return Kernels(
        lambda tensors: forward(native, tensors, threads()), lambda tensors: backward(native, tensors, threads())
    )
