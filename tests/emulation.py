"""Runs the kernels where they were not meant to: under sanitizers, and the GPU ones on the CPU."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pybind11
import torch

import cvae_fast

ROOT = Path(__file__).parent.parent
STREAM = 0xC0FFEE
# The programs that pip installed beside this Python, such as cmake and ninja.
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

# A folder of specially built modules takes precedence over the installed ones.
if modules := os.environ.get("CVAE_FAST_TEST_MODULES"):
    cvae_fast.__path__.insert(0, modules)


def patch_the_interpreter_once_a_launch():
    """It patches all of `triton.language` again at every call of a device function, which is a third of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_anew(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


if os.environ.get("TRITON_INTERPRET"):
    patch_the_interpreter_once_a_launch()


def forget_plans():
    from cvae_fast.ops import plan, structural

    plan.plan_for.cache_clear()
    structural._plan_for.cache_clear()


def pretend_cpu_is_gpu(monkeypatch, multiprocessors=1, capability=90, shared_bytes=99 << 10):
    """Replaces what torch says about the card, and nothing of ours but the name of the device type."""
    from cvae_fast.ops import backends

    monkeypatch.setattr(backends, "GPU", "cpu")
    card = SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=multiprocessors,
        shared_memory_per_block_optin=shared_bytes,
    )
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device=lambda index: nullcontext(),
        device_of=nullcontext,
        current_stream=lambda index: SimpleNamespace(cuda_stream=STREAM),
        current_device=lambda: 0,
        get_arch_list=lambda: ["sm_75", "sm_90", "compute_120"],
        get_device_properties=lambda device: card,
    )
    monkeypatch.setattr(backends, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))


def build(folder, module, sanitize="", source=ROOT):
    """Builds `_cpu`, or `_cuda` on the thread shim, and returns the environment in which tests use it."""
    settings = {
        "CMAKE_BUILD_TYPE": "" if sanitize else "Release",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "modules",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "CVAE_SANITIZE": sanitize,
        "CVAE_AVX512": "avx512" in dict(cvae_fast._cpu.instruction_sets()),
        "CVAE_CUDA_SHIM": ROOT / "tests" / "cuda_shim",
    }
    configure = ["cmake", "-G", "Ninja", "-S", source, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())]
    for command in (configure, ["cmake", "--build", folder, "--target", module]):
        subprocess.run(command, check=True, env=os.environ | {"PATH": PATH})
    environment = {"CVAE_FAST_TEST_MODULES": str(folder / "modules")}
    if sanitize:
        # Python is not instrumented, so the runtime must be loaded first, with libstdc++ for it to see exceptions.
        names = ("libtsan.so" if sanitize == "thread" else "libasan.so", "libstdc++.so")
        paths = [subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip() for name in names]
        environment |= {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2"}
    if sanitize == "thread":
        environment |= {"TSAN_OPTIONS": "halt_on_error=1", "OMP_NUM_THREADS": "1"}
    return environment


def run_contract(targets, environment, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *options]
    environment = os.environ | environment | {"CVAE_FAST_TARGETS": targets}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1200, check=False)
