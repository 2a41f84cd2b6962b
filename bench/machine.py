"""Names the hardware and the versions, and measures the roofline's two ceilings."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.timing import in_turn
from cvae_fast import ops
from cvae_fast.ops import backends

_VARIABLES = "CVAE_FAST_ISA", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
# The environment that holds us, torch, oneDNN and MKL to an instruction set.
LIMITS = {
    values[0]: dict(zip(_VARIABLES, values, strict=True))
    for values in (("avx2", "avx2", "AVX2", "AVX2"), ("baseline", "default", "SSE41", "SSE4_2"))
}


class Ceilings(NamedTuple):
    flops: float  # each second, in float32
    bandwidth: float  # bytes each second


def description(device: str) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {
        "processor": names[0] if names else platform.machine(),
        "threads": torch.get_num_threads(),
        "instruction set": backends.instruction_set(),
        "torch instruction set": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if device == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
        with suppress(PackageNotFoundError):
            facts["triton"] = version("triton")
    return facts


@cache
def ceilings(device: str, threads: int, fits_in_cache: bool) -> Ceilings:
    """The best product and copy that torch or we can do, with torch set to `threads`."""
    n, size = (4096, 1 << 26) if device == "cuda" else (513, 1 << 25)
    size = 1 << 20 if fits_in_cache else size
    # Positive entries of this size keep every power of A∘A clear of denormals.
    matrix, source = torch.rand(n, n, device=device) / n**0.5, torch.ones(size, device=device)
    target = torch.empty_like(source)
    calls = {"product": lambda: matrix @ matrix, "copy": lambda: target.copy_(source)}
    if device == "cpu":  # BLAS is far from the peak on some processors; n = 513 is exactly nine of our products
        calls["squarings"] = lambda: ops.acyclicity(matrix)
    times = in_turn(calls, device)
    product = min(times["product"].median, times["squarings"].median / 9 if device == "cpu" else 1)
    return Ceilings(2 * n**3 / product, 2 * source.nbytes / times["copy"].median)
