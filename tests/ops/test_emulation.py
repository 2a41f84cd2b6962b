"""The contract suite again: under sanitizers, on Triton's interpreter, and on the CUDA source through a shim."""

import shutil

import pytest

from cvae_fast import _cpu
from tests.emulation import ROOT, build, run_contract

pytestmark = pytest.mark.emulation
KERNEL_TESTS = ["tests/contract/test_values.py", "tests/contract/test_memory.py"]


def assert_passes(result):
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    assert " passed" in result.stdout


def test_cpu_kernels_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    targets = ",".join(f"cpu-{isa}" for isa, _ in _cpu.instruction_sets())
    assert_passes(run_contract(targets, build(tmp_path, "_cpu", "address,undefined"), *KERNEL_TESTS))


def test_triton_kernels_in_the_interpreter():
    assert_passes(run_contract("triton-interpreter", {"TRITON_INTERPRET": "1"}, "tests/contract", "-m", "not large"))


def test_cuda_kernels_under_address_sanitizer(tmp_path):
    environment = build(tmp_path, "_cuda", "address,undefined") | {"TRITON_INTERPRET": "1"}
    assert_passes(run_contract("cuda-shim", environment, "tests/contract", "-m", "not large"))


def test_cuda_kernels_under_thread_sanitizer_which_sees_a_missing_barrier(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "csrc", source / "csrc")
    shutil.copy(ROOT / "CMakeLists.txt", source)
    environment = build(tmp_path / "build", "_cuda", "thread", source)
    assert_passes(run_contract("cuda-shim", environment, "tests/contract/test_values.py", "-m", "not large"))

    # This barrier keeps one tile's z until every thread has read it: without it a write races with a read.
    kernels = source / "csrc" / "cuda" / "kernels.cu"
    guarded = "add_outer(l, grad_A, z, grad_eps, count);\n      __syncthreads();"
    assert kernels.read_text().count(guarded) == 1
    kernels.write_text(kernels.read_text().replace(guarded, guarded.splitlines()[0]))
    build(tmp_path / "build", "_cuda", "thread", source)
    broken = run_contract("cuda-shim", environment, "tests/contract/test_values.py", "-k", "many_tiles")
    assert broken.returncode != 0
    assert "ThreadSanitizer: data race" in broken.stderr
