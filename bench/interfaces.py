"""`python -m bench.interfaces RUN`: each command and public function on a small input, a usual one and ten times that.

RUN is a Pendulum run. A whole training run has its own benchmark, `bench.whole_run`.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import typer
from typer import Option

import cvae_fast as cf
from bench.graphs.random_models import RandomModel
from bench.timing import Call, in_turn
from cvae_fast.data.dataset import Data
from cvae_fast.data.scenes import SCENES

_PICTURES, _SETS, _ROWS = (1, 2000, 20_000), (200, 5000, 50_000), (200, 10_000, 100_000)


class Case(NamedTuple):
    name: str
    unit: str
    sizes: Sequence[int]
    prepare: Callable[[int], Call]


@cache
def table_of(rows: int, columns: int = 10) -> pd.DataFrame:
    truth = RandomModel(columns, "additive", 0, rows)
    return truth.solve(truth.noise)


@cache
def pendulums(count: int) -> tuple[torch.Tensor, pd.DataFrame]:
    """All different, and not those of the built-in set."""
    scene, rng = SCENES["pendulum"], np.random.default_rng(0)
    do = {"angle": rng.uniform(-40, 43, count), "light": rng.uniform(60, 147, count)}
    values = scene.counterfactual(scene.values()[:1].repeat(count, 0), do)
    return scene.render(values), pd.DataFrame(values, columns=[*scene.concepts])


def functions(run: Path, places: Iterator[Path]) -> list[Case]:
    model, edges = cf.load(run), sorted(RandomModel(10, "additive", 0).edges)
    scm, (cause, effect) = cf.SCM.fit(table_of(2000), edges), edges[0]

    def data(count: int) -> Data:
        return cf.load_data(*pendulums(count))

    def on_pictures(method: Callable[..., Any], *arguments: object) -> Callable[[int], Call]:
        return lambda count: partial(method, pendulums(_SETS[-1])[0][:count], *arguments)

    def on_table(function: Callable[..., Any], *arguments: object) -> Callable[[int], Call]:
        return lambda rows: partial(function, table_of(rows), *arguments)

    def on_halves(metric: Callable[..., Any], columns: Any) -> Callable[[int], Call]:
        return lambda rows: partial(metric, *(x[:, columns] for x in np.hsplit(table_of(rows).to_numpy(), 2)))

    return [
        Case("load_data", "pictures in memory", _SETS, lambda count: partial(cf.load_data, *pendulums(count))),
        Case("fit", "pictures, for 50 steps", _SETS, lambda count: partial(cf.fit, data(count), steps=50)),
        Case("evaluate", "pictures", _SETS, lambda count: partial(cf.evaluate, model, data(count))),
        Case("load", "run", [1], lambda _: partial(cf.load, run)),
        Case("model.save", "run", [1], lambda _: lambda: model.save(next(places))),
        Case("model.encode", "pictures", _PICTURES, on_pictures(model.encode)),
        Case("model.noise", "pictures", _PICTURES, on_pictures(model.noise)),
        Case("model.reconstruct", "pictures", _PICTURES, on_pictures(model.reconstruct)),
        Case("model.counterfactual", "pictures", _PICTURES, on_pictures(model.counterfactual, {"angle": 20})),
        Case("model.sample", "pictures", _PICTURES, lambda count: partial(model.sample, count)),
        Case("discover", "rows of 10 columns", _ROWS, on_table(cf.discover)),
        Case("discover", "columns of 1,000 rows", (3, 10, 100), lambda n: partial(cf.discover, table_of(1000, n))),
        Case("SCM.fit", "rows of 10 columns", _ROWS, on_table(cf.SCM.fit, edges)),
        Case("scm.noise", "rows", _ROWS, on_table(scm.noise)),
        Case("scm.counterfactual", "rows", _ROWS, on_table(scm.counterfactual, {cause: 1})),
        Case("scm.sample", "rows", _ROWS, lambda rows: partial(scm.sample, rows)),
        Case("scm.effect", "effect", [1], lambda _: partial(scm.effect, cause, effect, 0, 1)),
        Case("metrics.mic_tic", "points", (50, 2000, 20_000), on_halves(cf.metrics.mic_tic, 0)),
        Case("metrics.mcc", "rows", _ROWS, on_halves(cf.metrics.mcc, slice(None))),
        Case("metrics.dci", "rows", _ROWS, on_halves(cf.metrics.dci, slice(None))),
    ]


def commands(run: Path, places: Iterator[Path]) -> list[Case]:
    def command(*arguments: object) -> Call:
        line = [sys.executable, "-m", "cvae_fast", *map(str, arguments)]
        return partial(subprocess.run, line, check=True, capture_output=True)

    def sample(count: int) -> Call:
        folders[count] = next(places)
        return command("sample", run, "--count", count, "--out", folders[count])

    def folder(count: int) -> Path:
        if count not in folders:
            sample(count)()
        return folders[count]

    def discover(rows: int) -> Call:
        table_of(rows).to_csv(sheet := next(places).with_suffix(".csv"), index=False)
        return command("discover", sheet)

    def intervene(pictures: Sequence[Path], setting: str, suffix: str = "") -> Call:
        return command("intervene", run, *pictures, "--set", setting, "--out", next(places).with_suffix(suffix))

    def files(count: int) -> list[Path]:
        return sorted(folder(_PICTURES[1]).glob("*.png"))[:count]

    folders: dict[int, Path] = {}
    sizes = (200, *_PICTURES[1:])
    cases = [
        Case("--help", "call", [1], lambda _: command("--help")),
        Case("info", "call", [1], lambda _: command("info")),
        Case("generate", "pictures", [7308], lambda _: command("generate", "pendulum", "--out", next(places))),
        Case("sample", "pictures", _PICTURES, sample),
        Case("encode", "files", _PICTURES, lambda count: command("encode", run, folder(count))),
        Case("intervene", "files", _PICTURES, lambda count: intervene([folder(count)], "angle=20")),
        Case("intervene", "rows of a figure", (1, 10, 100), lambda count: intervene(files(count), "angle=20", ".png")),
        Case("intervene", "frames", (2, 10, 100), lambda count: intervene(files(1), f"angle=-40:40:{count}", ".gif")),
        Case("evaluate", "files", sizes, lambda count: command("evaluate", run, folder(count))),
        Case("report", "run", [1], lambda _: command("report", run)),
        Case(
            "train",
            "files, for 50 steps",
            sizes,
            lambda count: command("train", folder(count), "--steps", 50, "--out", next(places)),
        ),
        Case("discover", "rows of 10 columns", _ROWS, discover),
    ]
    return [case._replace(name=f"cvae-fast {case.name}") for case in cases]


def timed(call: Call, is_repeatable: bool) -> str:
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    if seconds < 0.1 and is_repeatable:
        seconds = in_turn({"": call}, "cpu", rounds=5)[""].median
    return f"{seconds:.1f} s" if seconds >= 1 else f"{float(f'{1e3 * seconds:.2g}'):g} ms"


def main(run: Path, only: Annotated[list[str] | None, Option(help="A row's name. Repeatable.")] = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        places = (Path(scratch, str(number)) for number in itertools.count())
        print("| | input | time |\n|---|---|--:|")
        for cases in (commands, functions):
            for name, unit, sizes, prepare in cases(run, places):
                if not only or name in only:
                    times = " / ".join(timed(prepare(size), cases is functions) for size in sizes)
                    print(f"| `{name}` | {' / '.join(f'{size:,}' for size in sizes)} {unit} | {times} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
