"""`python -m bench.profile`: a warmed-up workload under Nsight Systems, Nsight Compute or torch.profiler."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

_OUR_KERNELS = "regex:^(causal_|_)"  # the CUDA kernels' names, and the Triton ones'


def main(
    workload: Annotated[str, Argument(help="An operator, or train.")] = "causal_block",
    tool: Annotated[str, Option(help="nsys, ncu or torch.")] = "torch",
    shape: Annotated[str, Option(help="B,n,d,H and any of shared, G=64, d_out=1.")] = "64,4,4,32",
    backend: str = "auto",
    device: str = "auto",
    repeats: Annotated[int, Option(min=1, help="Calls or steps to record; ncu takes one.")] = 20,
    kernel: Annotated[str, Option(help="For ncu: the kernels to measure.")] = _OUR_KERNELS,
    out: Annotated[Path, Option(help="The report, without its suffix.")] = Path("runs/profile"),
    inside: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Record forward + backward of an operator, or training steps, and print the summary."""
    if tool not in ("nsys", "ncu", "torch"):
        raise typer.BadParameter("--tool is nsys, ncu or torch")
    out.parent.mkdir(parents=True, exist_ok=True)
    if inside or tool == "torch":
        os.environ["CVAE_FAST_PROFILE"] = "torch" if tool == "torch" else "nvtx"
        record(workload, shape, backend, device, 1 if tool == "ncu" else repeats, out if tool == "torch" else None)
        return
    if not shutil.which(tool):
        sys.exit(f"error: {tool} is not on the PATH; docs/profiling.md says where to get it")
    from cvae_fast.train.devices import choose_device

    on_gpu = choose_device(device).type == "cuda"
    if tool == "ncu" and not on_gpu:
        sys.exit("error: ncu measures GPU kernels, and this workload would run on the CPU")
    program = [sys.executable, "-m", "bench.profile", *sys.argv[1:], "--inside"]
    for command in nsys_commands(program, out, on_gpu) if tool == "nsys" else ncu_commands(program, out, kernel):
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)


def nsys_commands(program: list[str], out: Path, on_gpu: bool) -> list[list[str]]:
    trace = ["--trace=nvtx,cuda", "--cuda-graph-trace=node"] if on_gpu else ["--trace=nvtx"]
    reports = "nvtx_sum,nvtx_gpu_proj_sum,cuda_gpu_kern_sum" if on_gpu else "nvtx_sum"
    return [
        [
            "nsys",
            "profile",
            *trace,
            "--sample=none",
            "--cpuctxsw=none",
            "--force-overwrite=true",
            f"--output={out}",
            *program,
        ],
        [
            "nsys",
            "stats",
            "--quiet",
            "--force-export=true",
            f"--report={reports}",
            "--filter-nvtx=measured" + "@cvae-fast" * bool(find_spec("nvtx")),
            f"{out}.nsys-rep",
        ],
    ]


def ncu_commands(program: list[str], out: Path, kernel: str) -> list[list[str]]:
    # The CUDA kernels are built with -lineinfo, and Triton adds it by default, so the source view works.
    options = ["--set", "full", "--import-source", "yes", "--clock-control", "none", "--profile-from-start", "off"]
    return [
        ["ncu", *options, "--kernel-name", kernel, "--force-overwrite", "--export", str(out), *program],
        ["ncu", "--import", f"{out}.ncu-rep", "--section", "SpeedOfLight", "--section", "Occupancy"],
    ]


def record(workload: str, shape: str, backend: str, device: str, repeats: int, trace: Path | None) -> None:
    # Imported only now, because the ranges are switched on at import.
    import torch

    from bench import training_step
    from bench.operators import cases, suite
    from cvae_fast import ops
    from cvae_fast.profiling import span
    from cvae_fast.train.devices import choose_device

    target = choose_device(device)
    if workload == "train":
        call = training_step.ours(*training_step.workload(target))
    elif workload in ops.__all__:
        inputs = cases.arguments(workload, cases.parse_shape(shape), device=str(target))
        call = suite.passes(cases.timed_function(workload, inputs, backend), inputs)["both"]
    else:
        raise typer.BadParameter(f"the workloads are train, {', '.join(ops.__all__)}")
    for _ in range(5):
        call()
    on_gpu = target.type == "cuda"
    profiler = torch.profiler.profile() if trace else torch.cuda.profiler.profile() if on_gpu else nullcontext()
    with profiler as recording, span("measured"):
        for _ in range(repeats):
            call()
        if on_gpu:
            torch.cuda.synchronize()
    if trace and recording:
        print(recording.key_averages().table("self_device_time_total" if on_gpu else "cpu_time_total", row_limit=20))
        recording.export_chrome_trace(f"{trace}.json")


if __name__ == "__main__":
    typer.run(main)
