"""Named ranges for Nsight and torch.profiler, which cost nothing unless a profiler is attached."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ParamSpec, TypeVar

from torch.profiler import record_function

P = ParamSpec("P")
R = TypeVar("R")

# nsys and ncu set this for the processes they start.
_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ
ENABLED = _NSIGHT or os.environ.get("CVAE_FAST_PROFILE") == "1"
_NOTHING = nullcontext()


@contextmanager
def _range(name: str) -> Iterator[None]:
    if _NSIGHT:
        import nvtx

        with nvtx.annotate(name, domain="cvae-fast"):
            yield
    else:
        with record_function(name):
            yield


def span(name: str) -> AbstractContextManager[None]:
    return _range(name) if ENABLED else _NOTHING


def annotated(name: str, function: Callable[P, R]) -> Callable[P, R]:
    """`function` inside a range; with profiling off, `function` itself."""
    return _range(name)(function) if ENABLED else function
