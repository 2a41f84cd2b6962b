"""`python -m bench`: the operators beside their rivals. docs/performance.md has the method."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from bench import machine
from bench.operators import cases, plots, side_by_side, suite, tables
from bench.operators.cases import NAMES


def main(
    shape: Annotated[list[str] | None, Option(help="B,n,d,H and any of shared, G=64, d_out=1. Repeatable.")] = None,
    operator: Annotated[list[str] | None, Option(help="Only this operator. Repeatable.")] = None,
    random: Annotated[int, Option(help="This many new shapes, in place of the grid.")] = 0,
    seed: Annotated[int | None, Option(help="For --random.")] = None,
    bf16: Annotated[bool, Option("--bf16", help="For --shape.")] = False,
    threads: Annotated[int | None, Option(min=1, help="By default torch's own count.")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda; by default a GPU if there is one.")] = None,
    isa: Annotated[str | None, Option(help="Hold our CPU kernels and torch's to avx2 or baseline.")] = None,
    compile: Annotated[bool, Option(help="Include torch.compile, which takes some seconds a point.")] = True,
    out: Annotated[Path | None, Option(help="The results file.")] = None,
    rounds: Annotated[int, Option(min=2, help="Of timing.")] = 9,
    plot: Annotated[bool, Option(help="Draw two plots beside the results file.")] = True,
    compare: Annotated[
        Path | None, Option(exists=True, help="An earlier results file; regressions fail the run.")
    ] = None,
) -> None:
    """Check and time every operator, forward and forward + backward, beside the best alternatives."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory announces itself otherwise
    if isa:
        restart_held_to(isa)
    device, threads = device or ("cuda" if torch.cuda.is_available() else "cpu"), threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    if unknown := set(operator or ()) - set(NAMES):
        raise typer.BadParameter(f"unknown operator {unknown.pop()!r}; the operators are {', '.join(NAMES)}")
    try:
        shapes = [cases.parse_shape(text) for text in shape or ()]
    except (TypeError, ValueError):
        raise typer.BadParameter("a shape is B,n,d,H followed by any of shared, G=64 and d_out=1") from None
    chosen = [cases.Point(name, each, "bfloat16" if bf16 else "float32") for each in shapes for name in NAMES]
    points = chosen + cases.random_points(random, seed) or cases.GRID
    earlier = json.loads(compare.read_text())["records"] if compare else []
    facts, records = machine.description(device), list[tables.Record]()
    out = out or Path("runs", "bench", f"{device}.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{name}: {value}" for name, value in facts.items()), tables.HEADER, sep="\n\n")
    points, faults = [point for point in points if point.operator in (operator or NAMES)], dict[str, str]()
    if device == "cuda" and len(points) > 1:
        measured = side_by_side.measure(points, side_by_side.room(), device, threads, compile, rounds, faults)
    else:
        measured = filter(None, (suite.measure(point, device, threads, compile, rounds, faults) for point in points))
    order = [*map(str, points)]
    for record in measured:
        records = sorted([*records, record], key=lambda own: order.index(own["point"]))
        print(tables.row(record), flush=True)
        write_results(out, {"machine": facts, "faults": faults}, records)
    if records:
        print(f"\n{tables.summary(records)}")
    if plot and records:
        plots.speed_ups(records).savefig(out.with_name(f"{out.stem}-speed-up.png"))
        plots.roofline(records).savefig(out.with_name(f"{out.stem}-roofline.png"))
    if compare:
        slower = tables.regressions(records, earlier)
        print("Regressions:" if slower else "No regressions.", *slower, sep="\n")
        faults |= dict.fromkeys(slower, "slower")
    if faults:
        sys.exit(f"{len(faults)} faults: {'; '.join(faults)}")


def restart_held_to(isa: str) -> None:
    """Torch and its libraries read their limits as they load, so the process starts again with those set."""
    if isa not in machine.LIMITS:
        raise typer.BadParameter(f"unknown instruction set {isa!r}; the choices are {', '.join(machine.LIMITS)}")
    if not machine.LIMITS[isa].items() <= os.environ.items():
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        # torch.compile would reuse code from its cache that was written for wider vectors, and give wrong numbers.
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{cache_dir()}-{isa}"}
        os.execve(sys.executable, sys.orig_argv, os.environ | machine.LIMITS[isa] | cache)


def write_results(path: Path, head: dict[str, object], records: list[tables.Record]) -> None:
    """JSON with a record on each line, to four digits."""
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.4g}"))
    lines = ",\n".join(map(json.dumps, rounded))
    path.write_text(f'{json.dumps(head)[:-1]}, "records": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    typer.run(main)
