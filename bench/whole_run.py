"""`python -m bench.whole_run`: `cvae-fast train pendulum` from start to report, by parts, beside the authors' epoch."""

import pstats
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from bench import original

_EPOCH_STEPS = 86
_PARTS = {  # a function's file and name
    "drawing the scene": ("data/loading.py", "load_data"),
    "learning the graph": ("causal/discovery/__init__.py", "learn"),
    "calibrating the networks": ("models/backbone.py", "calibrated"),
    "fitting the mechanisms": ("causal/scm.py", "fit_states"),
    "training": ("train/loop.py", "run"),
    "… of which forward": ("models/causal_vae.py", "forward"),
    "… of which batches": ("train/batches.py", "__call__"),
    "finishing": ("models/causal_vae.py", "finish"),
    "scoring": ("scoring/evaluate.py", "evaluate"),
    "the report": ("report/page.py", "write_report"),
}


def main(steps: int = 10) -> None:
    """The authors' epoch is the median of `steps` steps, times 86. Our run is slowed a little by cProfile."""
    with tempfile.TemporaryDirectory() as scratch:
        profile, run, start = f"{scratch}/profile", Path(scratch, "run"), time.perf_counter()
        command = ["-m", "cProfile", "-o", profile, "-m", "cvae_fast", "train", "pendulum", "--out", str(run)]
        subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
        total, found = time.perf_counter() - start, pstats.Stats(profile).stats  # type: ignore[attr-defined]
        if not run.exists():  # cProfile hides the exit status
            sys.exit("training failed")
    parts = {
        part: sum(
            row[3] for (path, _, name), row in found.items() if path.endswith(f"cvae_fast/{file}") and name == own
        )
        for part, (file, own) in _PARTS.items()
    }
    parts["imports, saving and the rest"] = total - sum(x for part, x in parts.items() if "of which" not in part)
    print("| part | seconds | share |\n|---|--:|--:|")
    for part, seconds in parts.items():
        print(f"| {part} | {seconds:.1f} | {seconds / total:.0%} |")
    epoch = _EPOCH_STEPS * original.measured(original.WAYS[0], steps)[0]
    print(f"\nThe run takes {total:.0f} s, and an epoch of the authors' recipe in plain PyTorch {epoch:.0f} s.")


if __name__ == "__main__":
    typer.run(main)
