"""Compiles the Triton kernels for one architecture, with no GPU: `python -m tests.compile_triton 90`.

The operators run as they would on a GPU, through Triton's own argument binding and specialisation, and each
launch stops once it has compiled. Prints what each kernel needs as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench import accuracy
from bench.operators import cases
from bench.operators.cases import PAPER, Shape
from tests.emulation import pretend_cpu_is_gpu

# Between them: each matrix tile and the tiled path, and both mixing tiles with both forms of w1.
VARIANTS = [
    Shape(1, 1, 1, 1, paired=False),
    Shape(70, 17, 3, 70),
    Shape(3, 33, 20, 16, paired=False, G=2),
    Shape(2, 65, 1, 1),
]


def resources(binary):
    """The registers and stack bytes of each kernel in a cubin or a library."""
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return [(int(registers), int(stack)) for registers, stack in re.findall(r"REG:(\d+) STACK:(\d+)", listing)]


def main(architecture):
    monkeypatch, compiled, launch = pytest.MonkeyPatch(), {}, JITFunction.run
    pretend_cpu_is_gpu(monkeypatch, multiprocessors=132)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        compiled.setdefault(kernel.hash, (kernel, shape))

    monkeypatch.setattr(JITFunction, "run", compile_only)
    work = [(shape, torch.float32) for shape in (PAPER, PAPER._replace(paired=False), *VARIANTS)]
    work += [(shape, dtype) for shape in (PAPER, *VARIANTS) for dtype in (torch.bfloat16, torch.float16)]
    for shape, dtype in work:
        for name in cases.NAMES:
            accuracy.outputs_and_gradients(cases.function(name, "triton"), cases.arguments(name, shape, dtype))
    report = []
    for kernel, first_shape in compiled.values():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            ((registers, stack),) = resources(file.name)
        paper = first_shape[:4] == PAPER[:4]
        report.append(
            {
                "name": kernel.name,
                "paper": paper,
                "registers": registers,
                "stack": stack,
                "shared": kernel.metadata.shared,
            }
        )
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
