"""What `cvae-fast train` shows, and where it writes."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from cvae_fast.causal import graph
from cvae_fast.cli import parsing
from cvae_fast.data.dataset import Data
from cvae_fast.data.loading import load_data
from cvae_fast.errors import listed
from cvae_fast.models.interface import ConceptModel
from cvae_fast.runs.folder import read_scores
from cvae_fast.runs.workspace import check_destination
from cvae_fast.scoring import evaluate as evaluation
from cvae_fast.train import Progress
from cvae_fast.train.devices import is_first_process


def name_of(data: str) -> str:
    return Path(data).resolve().name.split(".")[0] or "run"


def load(source: str, labels: Path | None, concepts: str | None, size: int | None, kinds: list[str] | None) -> Data:
    """Also says what it made of the columns, which the user may overrule."""
    data = load_data(source, labels, parsing.names(concepts), size, parsing.kinds(kinds))
    if is_first_process():
        parsing.mention(data.left_out)
        for variable in (x for x in data.variables if x.levels):
            print(f"{variable.name} is {variable.kind}: {listed([*map(str, variable.levels)])}", file=sys.stderr)
    return data


def destination(data: str, out: Path | None, overwrite: bool) -> Path:
    if out is None:
        name = name_of(data)
        candidates = (Path("runs", f"{name}-{i}" if i > 1 else name) for i in itertools.count(1))
        out = next(path for path in candidates if not path.exists())
    if is_first_process():  # before the data is read, which may take a while
        check_destination(out, overwrite)
    return out


@contextmanager
def progress_bar() -> Iterator[tuple[Callable[[str], None], Callable[[Progress], None]]]:
    """A function to name the phase, and a training callback. Off a terminal, every tenth is a plain line."""
    console = Console(stderr=True)
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(20), progress.TimeRemainingColumn()
    hidden = not console.is_terminal or not is_first_process()
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task, tenths_shown = bar.add_task("", total=None), set[tuple[int, int]]()

        def advance(state: Progress) -> None:
            largest = sorted(state.losses.items(), key=lambda term: -abs(term[1]))[:2]
            losses = "  ".join(
                f"{name} {value:.1f}" for name, value in [("loss", sum(state.losses.values())), *largest]
            )
            line = f"step {state.step}/{state.steps}  {losses}"
            bar.update(
                task,
                description=line if state.step < state.steps else "scoring",
                completed=state.step,
                total=state.steps,
            )
            if hidden and (tenth := (state.steps, math.floor(10 * state.step / state.steps))) not in tenths_shown:
                tenths_shown.add(tenth)
                left = bar.tasks[0].time_remaining
                print(line + (f"  {left:.0f} s left" if left else ""), file=sys.stderr)

        yield lambda phase: bar.update(task, description=phase), advance


def print_summary(model: ConceptModel, run: Path) -> None:
    if is_first_process():
        scores = read_scores(run)
        print(graph.describe(model.graph), evaluation.describe(scores), f"wrote {run}", sep="\n\n")
