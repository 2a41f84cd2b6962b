"""`make gpu-check`: everything that needs a GPU, offline and in under eight minutes, into one results file.

Each step is a process of its own with a time limit, so that one run reports every fault. `--rehearse` runs
the same steps on the CPU, briefly.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_DESCRIBE = "import json, sys; from bench.machine import description; print(json.dumps(description(sys.argv[1])))"


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    results: Path | None = None  # a JSON file that it writes
    optional: bool = False  # some hosts do not let it start


def run(step: Step, seconds: float) -> dict[str, Any]:
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    tools = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": paths, "PATH": tools} | (step.environment or {})
    started = time.monotonic()
    if not shutil.which(step.command[0]):
        status, output = "did not start", f"{step.command[0]} was not found"
    else:
        with subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
                status = "failed" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                status, output = "timed out", process.communicate()[0]
    if (
        step.optional
        and status == "failed"
        and re.search(r"not supported|Failed to initialize|terminated before", output)
    ):
        status = "did not start"
    outcome: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    outcome["ok"] = status == "passed" or (step.optional and status == "did not start")
    tail = (
        output.replace(str(ROOT), ".").replace(sys.prefix, "<python>").splitlines()[-3 if status == "passed" else -80 :]
    )
    print(f"{step.name}: {status}, {outcome['seconds']} s", *tail, sep="\n    ", flush=True)
    results = {"results": json.loads(step.results.read_text())} if step.results and step.results.exists() else {}
    return outcome | {"output": tail} | results


def stages(device: str, scratch: Path, build: bool) -> list[tuple[float, list[Step]]]:
    """Each stage's time limit, and its steps, which run side by side. Timings have their stage to themselves."""
    real = device == "cuda"
    threads = {"OMP_NUM_THREADS": "2" if real else "1"}  # on a busy machine, OpenMP's threads wait for each other

    def module(name: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", name, *map(str, arguments)]

    def contract(target: str, *selection: str, under: tuple[str, ...] = ()) -> Step:
        command = [*under, *_PYTEST, "tests/contract", *selection] + ([] if real else ["-k", "formula"])
        environment = {"CVAE_FAST_TARGETS": target if real else "cpu-baseline"} | threads
        if under:  # so that each tensor is an allocation of its own, whose bounds the tool knows
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return Step(" ".join([*under[:3], "contract", target, *selection]), command, environment, optional=bool(under))

    # Triton compiles for each shape, so its share is spread over processes.
    parts = (
        "small_shapes",
        "large_shapes and float32",
        "large_shapes and not float32",
        "test_properties",
        "test_autograd",
    )
    rest = " and ".join(f"not {word}" for word in ("small_shapes", "large_shapes", "test_properties", "test_autograd"))
    checks = [contract("cuda"), *(contract("triton", "-k", part) for part in (*parts, rest)[: None if real else 1])]
    for tool in ("memcheck", "racecheck") if real else ():
        sanitizer = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=causal_")
        checks.append(contract("cuda", "-k", "(small_shapes and causal_block) or many_tiles", under=sanitizer))
    run_folder, step_times, operators = scratch / "run", scratch / "step.json", scratch / "operators.json"
    training = module(
        "cvae_fast", "train", "pendulum", "--device", device, "--out", run_folder, "--steps", 3000 if real else 5
    )
    checks.append(Step("training", training, threads, run_folder / "metrics.json"))
    bench = module("bench", "--device", device, "--no-plot", "--out", operators, "--seconds", 130)
    bench += [] if real else ["--shape", "8,3,2,4", "--no-compile"]
    step_bench = module("bench.training_step", "--device", device, "--out", step_times, "--rounds", 9 if real else 2)
    return [
        (
            70,
            [Step("build", [sys.executable, "setup.py", "-q", "egg_info", "build_ext", "--inplace"])] if build else [],
        ),
        (15, [Step("machine", [sys.executable, "-c", _DESCRIBE, device]), Step("info", module("cvae_fast", "info"))]),
        (180, checks),
        (35, [Step("training step", step_bench, results=step_times)]),
        (170, [Step("operators", bench, results=operators)]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with the modules as they are built")
    parser.add_argument("--out", type=Path, help="by default bench/results/gpu-CARD.json")
    options, outcomes = parser.parse_args(), dict[str, Any]()
    with tempfile.TemporaryDirectory() as scratch:
        for seconds, steps in stages("cpu" if options.rehearse else "cuda", Path(scratch), not options.rehearse):
            # A rehearsal may share two slow cores, so it takes its steps in turn and without haste.
            limit = seconds * (4 if options.rehearse else 1)
            with ThreadPoolExecutor(1 if options.rehearse else 16) as pool:
                outcomes |= zip([step.name for step in steps], pool.map(run, steps, [limit] * len(steps)), strict=True)
    machine = json.loads(outcomes.pop("machine")["output"][-1]) if outcomes["machine"]["ok"] else {}
    card = re.sub(r"\W+", "-", machine.get("gpu", "")).lower()
    out = options.out or (ROOT / "bench" / "results" / f"gpu-{card}.json" if card else ROOT / "runs" / "gpu-check.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"machine": machine, "steps": outcomes}, indent=1, ensure_ascii=False) + "\n")
    faults = [name for name, outcome in outcomes.items() if not outcome["ok"]]
    print(f"\nwrote {out}", f"faults: {'; '.join(faults) or 'none'}", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
