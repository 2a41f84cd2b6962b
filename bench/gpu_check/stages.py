"""What the check runs, in order of worth."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from bench.gpu_check.steps import ROOT, Step

_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=8", "-p", "no:cacheprovider"]
_DESCRIBE = (
    "import json, pathlib, sys; from bench.machine import description; "
    "pathlib.Path(sys.argv[2]).write_text(json.dumps(description(sys.argv[1])))"
)


class Group(NamedTuple):
    """Steps that run side by side. A timing has its group to itself."""

    seconds: float
    steps: list[Step]


def is_built() -> bool:
    """Whether both modules are newer than their source."""
    modules = [*(ROOT / "cvae_fast").glob(f"_*.cpython-{sys.version_info.major}{sys.version_info.minor}*.so")]
    source = max(path.stat().st_mtime for path in (ROOT / "CMakeLists.txt", *(ROOT / "csrc").rglob("*")))
    linked = (ROOT / "cvae_fast_kernels").exists()
    return linked and len(modules) == 2 and min(path.stat().st_mtime for path in modules) > source


def stages(device: str, scratch: Path) -> dict[str, list[Group]]:
    """On the CPU they are a brief rehearsal."""
    real = device == "cuda"
    workers, threads = max(1, len(os.sched_getaffinity(0)) // 2) if real else 1, {"OMP_NUM_THREADS": "1"}

    def module(name: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", name, *map(str, arguments)]

    def timing(title: str, name: str, *arguments: object) -> Step:
        out = scratch / f"{title}.json"
        return Step(title, module(name, "--device", device, "--out", out, *arguments), results=out)

    def contract(target: str, *selection: str, tool: str = "") -> Step:
        command = [*_PYTEST, "tests/contract", *(selection if real else ["-k", "formula"])]
        environment = {"CVAE_FAST_TARGETS": target if real else "cpu-baseline"} | threads
        if tool:  # each tensor is then an allocation of its own, whose bounds the tool knows
            ours = "kns=causal_" if target == "cuda" else "regex=^_[a-z]"
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", ours, *command]
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return Step(f"{tool or 'contract'} {target}", command, environment, optional=bool(tool))

    def operators(title: str, *flags: str) -> Step:
        brief = "--rounds", "2", "--shape", "8,3,2,4", "--operator", "causal_block"
        return timing(title, "bench", "--no-plot", *flags, *(() if real else brief))

    build = Step("build", [sys.executable, "setup.py", "-q", "egg_info", "build_ext", "--inplace"])
    machine = Step("machine", [sys.executable, "-c", _DESCRIBE, device, str(scratch / "m")], results=scratch / "m")
    run = module("cvae_fast", "train", "pendulum", "--device", device, "--out", scratch / "run")
    checks = [
        contract("cuda"),
        *([contract("triton", "--numprocesses", str(workers))] if real else []),
        Step("training tests", [*_PYTEST, "tests/train/test_on_a_gpu.py"], threads),
        Step("pendulum", run + ([] if real else ["--steps", "2"]), threads, scratch / "run" / "metrics.json"),
    ]
    sanitized = "-k", "(small_shapes and (causal_block or structural)) or many_ or adam"
    ncu = module("bench.profile", "causal_block", "--tool", "ncu", "--out", scratch / "profile")
    on_a_gpu = {
        "sanitizer": [
            Group(
                70,
                [contract(x, *sanitized, tool=tool) for x in ("cuda", "triton") for tool in ("memcheck", "racecheck")],
            )
        ],
        "ncu": [Group(30, [Step("ncu", ncu, optional=True)])],
        "compiled": [Group(240, [operators("compiled")])],
    }
    return {
        "setup": [
            Group(120, [build] if real and not is_built() else []),
            Group(25, [machine, Step("info", module("cvae_fast", "info"))]),
        ],
        "checks": [Group(150, checks)],
        "operators": [Group(150, [operators("operators", "--no-compile")])],
        "steps": [
            Group(40, [timing("training step", "bench.training_step", "--rounds", 9 if real else 2)]),
            Group(70, [timing("authors' step", "bench.original")] if real else []),
        ],
    } | (on_a_gpu if real else {})
