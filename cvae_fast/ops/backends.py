"""The only module that imports Triton or the compiled modules: which backends exist, and which one runs."""

import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvae_fast import _cpu
from cvae_fast.errors import InputError
from cvae_fast.ops.problem import Problem
from cvae_fast.ops.reference import SPREAD_GAIN

NAMES = ("auto", "reference", "cpu", "triton", "cuda")
GPU = "cuda"  # the device type that the GPU backends take
# Up to this many multiply-adds, a call's cost is its launches, of which the CUDA kernels need fewest.
LAUNCH_BOUND_WORK = 1 << 25
OLDEST_CARD = 75  # ten times its compute capability

_HAS_TRITON = find_spec("triton") is not None
_HAS_COMPILER = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))  # for Triton's launchers
_cuda: Any = import_module("cvae_fast._cuda") if find_spec("cvae_fast._cuda") else None

Tensors = tuple[Tensor | None, ...]


class Kernels(NamedTuple):
    """Each takes contiguous tensors in the order of its struct in csrc/math/problem.h, and fills the results."""

    forward: Callable[[Tensors], None]
    backward: Callable[[Tensors], None]


def instruction_set() -> str:
    """The best one this processor has, unless CVAE_FAST_ISA names a lower one."""
    supported = [name for name, _ in _cpu.instruction_sets()]
    chosen = os.environ.get("CVAE_FAST_ISA") or supported[0]
    if chosen not in supported:
        raise InputError(f"CVAE_FAST_ISA is {chosen!r}, but this processor runs only {', '.join(supported)}")
    return chosen


def cpu_module() -> _cpu.CpuKernels:
    return dict(_cpu.instruction_sets())[instruction_set()]


def obstacle(backend: str, index: int | None = None) -> str | None:
    """Why a GPU backend cannot run on that card, or the current one, if it cannot."""
    if backend == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if backend == "cuda" and not _cuda:
        return "it was not built, which needs nvcc 12 or later at install time"
    if backend == "triton" and _interpreting():
        return None
    if why := card_obstacle(index):
        return why
    if torch.version.hip or _capability(index) < OLDEST_CARD:
        return f"it needs an NVIDIA card of compute capability {OLDEST_CARD / 10} or later"
    if backend == "triton":
        return None if _HAS_COMPILER else "Triton needs a C compiler, and there is none"
    try:
        with torch.cuda.device(index):
            _cuda.check_device(torch.cuda.current_device())
    except RuntimeError as error:
        return str(error).removeprefix("cvae-fast: ")
    return None


def card_obstacle(index: int | None = None) -> str | None:
    """Why torch itself cannot run there, if it cannot. It also sees cards that it has no kernels for."""
    if not torch.cuda.is_available():
        return "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA support"
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if (own := _capability(index)) < min(built_for, default=0):
        return f"this build of torch needs compute capability {min(built_for) / 10}, and the card has {own / 10}"
    return None


def _capability(device: torch.device | int | None) -> int:
    card = torch.cuda.get_device_properties(device)
    return 10 * card.major + card.minor


def report() -> dict[str, str]:
    states = {"reference": "available", "cpu": f"available, instruction set {instruction_set()}"}
    return states | {name: f"unavailable: {why}" if (why := obstacle(name)) else "available" for name in NAMES[3:]}


def uses_reference(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Kept simple, because torch.compile traces it."""
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {backend!r}")
    if backend != "auto":
        return backend == "reference"
    if device.type != GPU:
        return device.type != "cpu"
    return dtype == torch.float64 or not runs_triton(device)


def runs_triton(device: torch.device) -> bool:
    on_nvidia = device.type == GPU and torch.version.hip is None
    return on_nvidia and _HAS_TRITON and _HAS_COMPILER and _capability(device) >= OLDEST_CARD


def triton_adam(weights: Tensor, *others: Any) -> None:
    from cvae_fast_kernels import wide

    with torch.cuda.device_of(weights):
        wide.adam(weights, *others)


def triton_product(left: Tensor, right: Tensor) -> Tensor:
    from cvae_fast_kernels import Card, wide

    with torch.cuda.device_of(left):
        return wide.matrix_product(Card(*_card(left.device)), left, right)


def choose(problem: Problem) -> str:
    """The backend that `auto` stands for, where that is not the reference. The CUDA kernels' time follows the
    weights of one graph, which each block reads, and then the whole batch's work."""
    p = problem
    if p.device.type != GPU:
        return "cpu"
    per_sample = p.n * (p.n * p.d + p.hidden * (p.d_out + p.d * (p.n if p.paired else 1)))
    small = p.graphs * max(p.batch, 16) * per_sample <= LAUNCH_BOUND_WORK
    runs = small and not obstacle("cuda", p.device.index)
    return "cuda" if runs and _cuda.fits_on_chip(_native(_cuda, p)) else "triton"


def cuda_takes(problem: Problem) -> bool:
    return _cuda.supports(_native(_cuda, problem))


def prepare(problem: Problem) -> Kernels:
    backend = choose(problem) if problem.backend == "auto" else problem.backend
    _check_runs(backend, problem, "A")
    if backend == "cpu":
        return _on_cpu(problem, cpu_module().forward, cpu_module().backward)
    return _on_device(problem.device, _triton_kernels(problem) if backend == "triton" else _cuda_kernels(problem))


def prepare_sweep(problem: Problem) -> Kernels:
    """The kernels of `structural_solve`."""
    backend = problem.backend if problem.backend != "auto" else "triton" if problem.device.type == GPU else "cpu"
    if backend == "cuda":
        raise ValueError('structural_solve has no backend "cuda"; on a GPU it has "triton"')
    _check_runs(backend, problem, "x")
    if backend == "cpu":
        return _on_cpu(problem, cpu_module().sweep_forward, cpu_module().sweep_backward)
    from cvae_fast_kernels import Sizes, sweep

    if problem.d > sweep.MOST_WIDTH:
        raise ValueError(f'structural_solve: backend "triton" takes d up to {sweep.MOST_WIDTH}, got {problem.d}')
    runs = (partial(run, Sizes(*_fields(problem)), SPREAD_GAIN) for run in (sweep.forward, sweep.backward))
    return _on_device(problem.device, Kernels(*runs))


def _check_runs(backend: str, problem: Problem, first: str) -> None:
    """`first` names the argument whose device and dtype the others share."""
    if backend == "cpu":
        if problem.device.type != "cpu":
            raise ValueError(f'backend "cpu" takes CPU tensors, but {first} is on {problem.device}')
        return
    if backend not in ("triton", "cuda"):
        raise ValueError(f"the registered operators take the backends auto, cpu, triton and cuda, got {backend!r}")
    if why := obstacle(backend, problem.device.index):
        raise RuntimeError(f'backend "{backend}" is unavailable: {why}')
    if problem.device.type != GPU and not (backend == "triton" and _interpreting()):
        raise ValueError(f'backend "{backend}" takes CUDA tensors, but {first} is on {problem.device}')
    if problem.dtype == torch.float64:
        raise TypeError(f'backend "{backend}" takes float32, bfloat16 or float16, but {first} is float64')


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _card(device: torch.device) -> tuple[int, int]:
    """Its multiprocessors, and the most shared bytes for one block."""
    if device.type != GPU:
        return 4, 48 << 10  # for Triton's interpreter: small problems are then cut up as large ones are
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


def _fields(p: Problem) -> tuple[Any, ...]:
    sizes = p.graphs, p.batch, p.n, p.d, p.hidden, p.d_out
    return p.solve, p.mix, p.acyclicity, *sizes, p.paired, p.scale, *_card(p.device), p.keeps_hidden


def _native(module: Any, problem: Problem) -> Any:
    return module.Problem(*_fields(problem), str(problem.dtype))


def _on_cpu(problem: Problem, *binders: Callable[..., Callable[[Tensors], None]]) -> Kernels:
    return Kernels(*(bind(_native(_cpu, problem), torch.get_num_threads) for bind in binders))


def _triton_kernels(problem: Problem) -> Kernels:
    import cvae_fast_kernels as kernels

    sizes = kernels.Sizes(*_fields(problem))
    return Kernels(partial(kernels.forward, sizes), partial(kernels.backward, sizes))


def _cuda_kernels(problem: Problem) -> Kernels:
    native, device = _native(_cuda, problem), problem.device
    if not cuda_takes(problem):
        raise ValueError(
            'backend "cuda" takes n up to 32 and n·(3d + 2H + d_out) up to 5,000 (3,000 on a T4), got '
            f"n = {problem.n}, d = {problem.d}, H = {problem.hidden}, d_out = {problem.d_out}"
        )
    index, workspace_size = device.index or 0, _cuda.workspace_size(native)

    def forward(tensors: Tensors) -> None:
        _cuda.forward(native, tensors, index, torch.cuda.current_stream(index).cuda_stream)

    def backward(tensors: Tensors) -> None:
        workspace = torch.empty(workspace_size, dtype=torch.float32, device=device)
        _cuda.backward(native, tensors, workspace.data_ptr(), index, torch.cuda.current_stream(index).cuda_stream)

    return Kernels(forward, backward)


def _on_device(device: torch.device, kernels: Kernels) -> Kernels:
    def guarded(run: Callable[[Tensors], None], tensors: Tensors) -> None:
        with torch.cuda.device(device.index):
            run(tensors)

    return Kernels(*(partial(guarded, run) for run in kernels)) if device.type == GPU else kernels
