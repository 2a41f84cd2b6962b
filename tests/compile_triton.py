"""Compiles the Triton kernels for one architecture, with no GPU: `python -m tests.compile_triton 90 [--grid]`.

The operators run as they would on a GPU, through Triton's own argument binding and specialisation, and each
launch stops once it has compiled. Prints a line of JSON for each call: its launches, and what each needs.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench import accuracy
from bench.operators import cases
from cvae_fast.ops import wide
from tests.emulation import pretend_cpu_is_gpu

SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # for a block; sm_86 has the least of sm_8x
# Between them, every kernel with each of its tiles.
POINTS = [
    *cases.points(
        "causal_block", "64,4,4,32", "64,4,4,32 bf16", "64,4,4,32,shared fp16", "70,17,1,16", "1,1,1,1,shared"
    ),
    *cases.points("masked_mix", "33,3,20,70,shared", "3,3,3,70 bf16", "16,4,16,32 fp16", "512,16,16,32"),
    *cases.points("masked_mix", "1024,64,16,32", "1024,64,16,32 bf16"),
    *cases.points("causal_solve", "3,33,2,1", "2,65,1,1,G=2", "2,512,1,1"),
    *cases.points("acyclicity", "0,65,1,1", "0,65,1,1,G=64"),
    *cases.points(cases.STRUCTURAL, "64,4,1,48", "64,4,40,32 bf16"),
]


def resources(binary):
    """The registers and stack bytes of each kernel in a cubin or a library."""
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return [(int(registers), int(stack)) for registers, stack in re.findall(r"REG:(\d+) STACK:(\d+)", listing)]


@cache
def needs_of(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        ((registers, stack),) = resources(file.name)
    native = bool(re.search(r"mma\S*(\.b?f16|::f16)", kernel.asm["ptx"]))
    return {
        "name": kernel.name,
        "registers": registers,
        "stack": stack,
        "shared": kernel.metadata.shared,
        "native": native,
    }


def run_point(point):
    inputs = cases.arguments(point.operator, point.shape, getattr(torch, point.dtype))
    accuracy.outputs_and_gradients(cases.function(point.operator, "triton"), inputs)


def run_adam(precision):
    step = wide.AdamStep.at(torch.ones(()), 1e-3, (0.9, 0.999), 1e-8)
    weights, grads, inputs = torch.zeros(3, 900, 1024), torch.zeros(900, 64), torch.zeros(64, 1024)
    wide.add_forward(weights[0], inputs.T.contiguous(), grads, precision)
    wide.input_gradient(weights[0], grads, precision)
    wide.adam(*weights, grads, inputs, step, precision)


def main(architecture, points):
    monkeypatch, launches, launch = pytest.MonkeyPatch(), [], JITFunction.run
    pretend_cpu_is_gpu(monkeypatch, 132, architecture, SHARED_BYTES[architecture])
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, warmup, grid, **kwargs):
        assert kwargs["enable_fp_fusion"]
        launches.append(needs_of(launch(self, *args, warmup=True, grid=grid, **kwargs)) | {"programs": grid[0]})

    monkeypatch.setattr(JITFunction, "run", compile_only)
    calls = {str(point): partial(run_point, point) for point in points}
    for name, call in (calls | {f"adam {x}": partial(run_adam, x) for x in (torch.float32, torch.bfloat16)}).items():
        launches.clear()
        call()
        print(json.dumps({"call": name, "launches": launches}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), cases.GRID if "--grid" in sys.argv else POINTS)
