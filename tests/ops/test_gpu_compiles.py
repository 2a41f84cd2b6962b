"""The GPU kernels compile for each architecture, fit its shared memory, and spill nothing."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from cvae_fast.ops import backends
from tests.emulation import ROOT

triton = pytest.importorskip("triton")
from tests.compile_triton import SHARED_BYTES, resources  # noqa: E402

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")


def listing(*options):
    assert backends._cuda, "nvcc is here, but the CUDA module was not built"
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *options, backends._cuda.__file__], text=True)


@pytest.mark.emulation
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_triton(architecture):
    command = [sys.executable, "-m", "tests.compile_triton", str(architecture)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    calls = {call["call"]: call["launches"] for call in map(json.loads, lines)}
    kernels = [kernel for launches in calls.values() for kernel in launches]
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[(?:grid|\()", source, re.MULTILINE))
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[architecture]
    assert len(calls["causal_block 64,4,4,32"]) == 10
    assert [kernel for kernel in calls["causal_block 64,4,4,32"] if kernel["stack"]] == []
    assert min(x["programs"] for x in calls["masked_mix 1024,64,16,32"] if x["name"] == "_product") >= 64
    if architecture >= 80:  # Triton leaves an older card's tensor cores alone
        assert all(x["native"] for x in calls["masked_mix 1024,64,16,32 bf16"] if x["name"] == "_product")
        assert [kernel for kernel in kernels if kernel["stack"]] == []


@needs_nvcc
def test_cuda():
    contents = listing("--list-elf", "--list-ptx")
    assert all(f"sm_{architecture}.cubin" in contents for architecture in SHARED_BYTES)
    assert "sm_100.ptx" in contents
    assert [stack for _, stack in resources(backends._cuda.__file__)] == [0] * 3 * len(SHARED_BYTES)
