"""What `cvae-fast train` shows, and where it writes."""

import itertools
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cvae_fast.causal import graph
from cvae_fast.cli import parsing
from cvae_fast.cli.progress import Bar
from cvae_fast.data.dataset import Data
from cvae_fast.data.loading import load_data
from cvae_fast.errors import listed
from cvae_fast.models.interface import ConceptModel
from cvae_fast.runs.folder import read_scores
from cvae_fast.runs.workspace import check_destination
from cvae_fast.scoring import summary
from cvae_fast.train import Progress
from cvae_fast.train.devices import is_first_process


def name_of(data: str) -> str:
    return Path(data).resolve().name.split(".")[0] or "run"


def load(source: str, labels: Path | None, concepts: str | None, size: int | None, kinds: list[str] | None) -> Data:
    """Also says what it made of the columns, which the user may overrule."""
    data = load_data(source, labels, parsing.names(concepts), size, parsing.kinds(kinds))
    data = data if concepts else data.without_constants()  # as in a folder where `intervene` has set a concept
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
    """A function to name the phase, and a training callback."""
    with Bar(quiet=not is_first_process()) as bar:

        def advance(state: Progress) -> None:
            largest = sorted(state.losses.items(), key=lambda term: -abs(term[1]))[:2]
            losses = "  ".join(
                f"{name} {value:.1f}" for name, value in [("loss", sum(state.losses.values())), *largest]
            )
            bar.show(f"step {state.step}/{state.steps}  {losses}", state.step, state.steps)
            if state.step == state.steps:
                bar.announce("scoring")

        yield bar.announce, advance


def command_line() -> str:
    """As it was typed, but for the home folder: run folders get shared."""
    home, line = Path.home(), shlex.join(["cvae-fast", *sys.argv[1:]]).encode(errors="replace").decode()
    return re.sub(rf"(?<=[ '=]){re.escape(str(home))}(?=[/ ']|$)", "~", line) if home.name else line


def print_summary(model: ConceptModel, run: Path) -> None:
    if is_first_process():
        scores = read_scores(run)
        print(graph.describe(model.graph), summary.describe(model, scores), f"wrote {run}", sep="\n\n")
