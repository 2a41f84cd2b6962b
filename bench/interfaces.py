"""`python -m bench.interfaces RUN`: every command and public function on a small and a large input.

RUN is a Pendulum run. Training has its own benchmarks, `bench.whole_run` and `bench.size`.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer

import cvae_fast as cf
from bench.graphs.random_models import random_model
from bench.timing import Call, in_turn

Cases = dict[str, dict[str, Call]]  # for each interface, its inputs by name


def functions(run: Path, folder: Path) -> Cases:
    model, data = cf.load(run), cf.load_data("pendulum")
    batches = {f"{count:,}": data.train.images[torch.arange(count) % len(data.train)] for count in (1, 10_000)}
    tables = {
        f"{n} × {rows:,}": random_model(n, "additive", 0, rows)[0] for n, rows in ((4, 1000), (4, 400_000), (20, 1000))
    }
    vectors = {f"{count:,}": np.random.default_rng(0).normal(size=(2, count)) for count in (50, 1826, 10_000)}
    methods = {"encode": model.encode, "reconstruct": model.reconstruct}
    return {
        **{name: {size: partial(method, x) for size, x in batches.items()} for name, method in methods.items()},
        "counterfactual": {size: partial(model.counterfactual, x, {"angle": 20}) for size, x in batches.items()},
        "sample": {size: partial(model.sample, len(x)) for size, x in batches.items()},
        "load": {"the run": partial(cf.load, run)},
        "load_data": {"pendulum": partial(cf.load_data, "pendulum"), "its files": partial(cf.load_data, folder)},
        "evaluate": {"pendulum": partial(cf.evaluate, model, data)},
        "discover": {size: partial(cf.discover, table) for size, table in tables.items()},
        "mic_tic": {size: partial(cf.metrics.mic_tic, *pair) for size, pair in vectors.items()},
    }


def command(*arguments: object) -> Call:
    return partial(
        subprocess.run, [sys.executable, "-m", "cvae_fast", *map(str, arguments)], check=True, capture_output=True
    )


def commands(run: Path, folder: Path) -> Cases:
    files, sheet = sorted((folder / "test").iterdir()), folder.with_name("large.csv")
    random_model(4, "additive", 0, 400_000)[0].to_csv(sheet, index=False)

    def intervene(count: int, setting: str, suffix: str) -> Call:
        return command("intervene", run, *files[:count], "--set", setting, "--out", folder.with_name(f"out{suffix}"))

    return {
        "--help": {"": command("--help")},
        "info": {"": command("info")},
        "evaluate": {"pendulum": command("evaluate", run), "its files": command("evaluate", run, folder)},
        "report": {"pendulum": command("report", run)},
        "discover": {
            "4 × 7,308": command("discover", folder / "labels.csv"),
            "4 × 400,000": command("discover", sheet),
        },
        "intervene": {
            "1": intervene(1, "angle=20", ".png"),
            "100": intervene(100, "angle=20", ".png"),
            "100 frames": intervene(1, "angle=-40:40:100", ".gif"),
        },
    }


def timed(call: Call) -> str:
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return f"{seconds:.2g} s" if seconds > 0.3 else f"{1e3 * in_turn({'': call}, 'cpu', rounds=5)[''].median:.3g} ms"


def main(run: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "pendulum")
        generate = timed(command("generate", "pendulum", "--out", folder))
        print(f"| | input: time |\n|---|---|\n| `cvae-fast generate` | {generate} |")
        for prefix, cases in (("cvae-fast ", commands(run, folder)), ("", functions(run, folder))):
            for name, inputs in cases.items():
                times = (f"{size}: {timed(call)}".removeprefix(": ") for size, call in inputs.items())
                print(f"| `{prefix}{name}` | {'; '.join(times)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
