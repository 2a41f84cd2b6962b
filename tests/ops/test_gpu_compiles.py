"""The GPU kernels compile for each architecture, fit its shared memory, and spill nothing at the paper's shapes."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cvae_fast.ops import backends
from tests.emulation import ROOT

triton = pytest.importorskip("triton")

ARCHITECTURES = (80, 90, 100)
LEAST_SHARED_MEMORY = 99 << 10  # for one block, on the cards that have least


@pytest.mark.emulation
def test_triton():
    def report_for(architecture):
        command = [sys.executable, "-m", "tests.compile_triton", str(architecture)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, text=True))

    with ThreadPoolExecutor(len(ARCHITECTURES)) as pool:
        for report in pool.map(report_for, ARCHITECTURES):
            assert len({kernel["name"] for kernel in report}) == 14
            assert [kernel for kernel in report if kernel["paper"] and kernel["stack"]] == []
            assert max(kernel["shared"] for kernel in report) <= LEAST_SHARED_MEMORY


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_cuda():
    from tests.compile_triton import resources

    assert backends._cuda, "nvcc is here, but the CUDA module was not built"
    library, lister = backends._cuda.__file__, triton.knobs.nvidia.cuobjdump.path
    listing = subprocess.check_output([lister, "--list-elf", "--list-ptx", library], text=True)
    assert all(f"sm_{architecture}.cubin" in listing for architecture in ARCHITECTURES)
    assert "sm_100.ptx" in listing
    stacks = [stack for _, stack in resources(library)]
    assert stacks == [0] * 6 * len(ARCHITECTURES)
