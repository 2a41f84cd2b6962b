"""`python -m bench.size`: the time and peak memory of `cvae-fast train` as a folder of 128 × 128 JPEG files grows.

Ten thousand pictures are drawn, and the rest are links to them. It needs 50 kB of scratch space for each picture.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageDraw
from typer import Option

_DRAWN = 10_000


def write_discs(folder: Path, count: int) -> None:
    rng, rows = np.random.default_rng(0), ["file,x,y,radius"]
    values = rng.uniform((30, 30, 8), (98, 98, 28), (_DRAWN, 3))
    for i in range(count):
        path, (x, y, radius) = folder / f"{i}.jpg", values[i % _DRAWN]
        if i >= _DRAWN and not path.exists():
            path.hardlink_to(folder / f"{i % _DRAWN}.jpg")
        elif not path.exists():
            picture = Image.new("RGB", (128, 128), tuple(rng.integers(150, 256, 3).tolist()))
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), "navy")
            picture.save(path)
        rows.append(f"{path.name},{x:.2f},{y:.2f},{radius:.2f}")
    (folder / "labels.csv").write_text("\n".join(rows))


def measured(*arguments: str | Path, cache: Path) -> tuple[float, float]:
    """A new Python process's seconds, and its peak resident gigabytes."""
    start, environment = time.perf_counter(), os.environ | {"CVAE_FAST_CACHE": str(cache)}
    with subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main(
    count: Annotated[list[int] | None, Option(help="Repeatable; by default 10,000, 100,000 and 200,000.")] = None,
    steps: int = 200,
) -> None:
    print(
        f"| images | first read, s | read again, s | train {steps} steps and report, s | peak GB |\n|--:{'|--:' * 4}|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache, run = (Path(scratch, name) for name in ("images", "cache", "run"))
        folder.mkdir()
        for each in sorted(count or (10_000, 100_000, 200_000)):
            write_discs(folder, each)
            read = "-c", "import sys, cvae_fast; cvae_fast.load_data(sys.argv[1])", str(folder)
            train = "-m", "cvae_fast", "train", str(folder), "--steps", str(steps), "--out", str(run), "--overwrite"
            seconds, peaks = zip(*(measured(*command, cache=cache) for command in (read, read, train)), strict=True)
            print(f"| {each:,} | {' | '.join(f'{x:.0f}' for x in seconds)} | {max(peaks):.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
