"""Named ranges for Nsight and torch.profiler, which cost nothing unless a profiler is attached."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec

import torch
from torch.profiler import record_function

# "nvtx" or "torch". Nsight sets the second variable for the processes that it starts.
_PROFILER = os.environ.get("CVAE_FAST_PROFILE") or ("nvtx" if "NVTX_INJECTION64_PATH" in os.environ else None)
# torch's own ranges have no domain, and only its CUDA builds have them. With neither, a program runs without ours.
_HAS_NVTX = find_spec("nvtx") is not None
ENABLED = _PROFILER == "torch" or (_PROFILER == "nvtx" and (_HAS_NVTX or torch.version.cuda is not None))
_NOTHING = nullcontext()


@contextmanager
def _range(name: str) -> Iterator[None]:
    if _PROFILER == "nvtx" and not _HAS_NVTX:
        with torch.cuda.nvtx.range(name):
            yield
    elif _PROFILER == "nvtx":
        import nvtx

        with nvtx.annotate(name, domain="cvae-fast"):
            yield
    else:
        with record_function(name):
            yield


def span(name: str) -> AbstractContextManager[None]:
    return _range(name) if ENABLED else _NOTHING


def annotated[**P, R](name: str, function: Callable[P, R]) -> Callable[P, R]:
    """`function` inside a range; with profiling off, `function` itself."""
    return _range(name)(function) if ENABLED else function
