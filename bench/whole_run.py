"""`python -m bench.whole_run`: `cvae-fast train pendulum` from start to report, beside the authors' 101 epochs."""

import pstats
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from bench import original
from cvae_fast.causal.graph import from_records, structural_hamming_distance
from cvae_fast.data.scenes import SCENES
from cvae_fast.runs.folder import read_config, read_scores

_EPOCHS, _EPOCH_STEPS = 101, 86
_PARTS = {  # a function's file and name
    "drawing the scene": ("data/loading.py", "load_data"),
    "the graph, the mechanisms and the first weights": ("train/__init__.py", "_causal_model"),
    "training": ("train/loop.py", "run"),
    "finishing": ("models/causal_vae.py", "finish"),
    "scoring": ("scoring/evaluate.py", "evaluate"),
    "the report": ("report/page.py", "write_report"),
}


def train(run: Path, seed: int, *interpreter: str) -> float:
    """Returns the seconds."""
    start, line = time.perf_counter(), ["-m", "cvae_fast", "train", "pendulum", "--seed", str(seed), "--out", str(run)]
    subprocess.run([sys.executable, *interpreter, *line], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def print_parts(run: Path) -> None:
    total = train(run, 0, "-m", "cProfile", "-o", profile := f"{run}.profile")
    if not run.exists():  # cProfile hides the exit status
        sys.exit("training failed")
    found = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    parts = {
        part: sum(
            row[3] for (path, _, name), row in found.items() if path.endswith(f"cvae_fast/{file}") and name == own
        )
        for part, (file, own) in _PARTS.items()
    }
    print("\n| part, under cProfile | share |\n|---|--:|")
    for part, seconds in (parts | {"imports, saving and the rest": total - sum(parts.values())}).items():
        print(f"| {part} | {seconds / total:.0%} |")


def main(seeds: int = 3, steps: int = 10) -> None:
    """The authors' time is the median of `steps` of their steps in plain PyTorch, times the steps of their run."""
    theirs = _EPOCHS * _EPOCH_STEPS * original.measured(original.WAYS[0], steps)[0]
    print(f"The authors' recipe would take {theirs:,.0f} s.\n")
    print("| seed | seconds | speed-up | MIC | TIC | SHD | error ratios |\n|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(seeds):
            seconds = train(run := Path(scratch, str(seed)), seed)
            scores, config = read_scores(run), read_config(run)
            edges = from_records(config["concepts"], config["edges"]).edges
            ratios = ", ".join(f"{own['error_ratio']:.3f}" for own in scores["concepts"].values())
            print(
                f"| {seed} | {seconds:.1f} | {theirs / seconds:.0f}× | {scores['mic']:.1f} | {scores['tic']:.1f} "
                f"| {structural_hamming_distance(edges, SCENES['pendulum'].edges)} | {ratios} |",
                flush=True,
            )
        print_parts(Path(scratch, "profiled"))


if __name__ == "__main__":
    typer.run(main)
