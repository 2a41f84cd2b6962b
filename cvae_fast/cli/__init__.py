"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import io
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cvae_fast.cli.process import tune_process
from cvae_fast.errors import InputError, TrainingError
from cvae_fast.models import methods

app = typer.Typer(
    help="Learn concepts and their causal graph from labelled images, and intervene on them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Run = Annotated[Path, Argument(help="A run folder, or one of the authors' .pt checkpoints.")]
Scene = Annotated[str | None, Option(help="For the authors' checkpoints: pendulum or flow.")]
Kind = Annotated[
    list[str] | None,
    Option(metavar="NAME=KIND", help="continuous, binary, ordered or categorical, only to overrule. Repeatable."),
]
Labels = Annotated[Path | None, Option(help="A sheet with a column of file names and a column for each concept.")]
Concepts = Annotated[str | None, Option(metavar="A,B", help="The columns to use; by default all.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Require = Annotated[list[str] | None, Option(metavar="CAUSE:EFFECT", help="An edge that exists. Repeatable.")]
Forbid = Annotated[list[str] | None, Option(metavar="CAUSE:EFFECT", help="An edge that does not. Repeatable.")]
Tier = Annotated[list[str] | None, Option(metavar="A,B", help="Concepts that no later tier causes. Repeatable.")]
WholeGraph = Annotated[str | None, Option(metavar="A:B,B:C", help="Every edge, so that none is learned.")]
PriorFile = Annotated[Path | None, Option(help="A TOML file with any of require, forbid, tiers and graph.")]
Mechanism = Annotated[
    str | None, Option(help="How effects follow from their causes: nonlinear, the default, or linear.")
]
Source = Annotated[str, Argument(help="pendulum, flow, a folder, a zip, or a file of arrays.")]
Size = Annotated[int | None, Option(help="The pictures' longer side; by default theirs, up to 128.")]
Steps = Annotated[int | None, Option(min=1, help="Training steps; by default the method's own.")]
Images = Annotated[list[Path], Argument(help="Image files, folders or zips.")]
NewFolder = Annotated[Path, Option(help="A new or empty folder.")]
_SET = Option("--set", metavar="NAME=VALUE", help="Or a range, NAME=FROM:TO:COUNT. Repeatable.")
_COMPARED = ", ".join(methods.COMPARED)


@app.command()
def train(
    data: Source,
    labels: Labels = None,
    concepts: Concepts = None,
    kind: Kind = None,
    out: Annotated[Path | None, Option(help="The run folder; by default a new one under runs/.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint of a stopped run.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out, once training succeeds.")] = False,
    require: Require = None,
    forbid: Forbid = None,
    tier: Tier = None,
    graph: WholeGraph = None,
    prior: PriorFile = None,
    mechanism: Mechanism = None,
    method: Annotated[str, Option(help=f"{_COMPARED}, or original for the authors' network.")] = methods.DEFAULT,
    networks: Annotated[
        str, Option(help="scene never edits through the denoiser, natural always, auto as needed.")
    ] = "auto",
    size: Size = None,
    steps: Steps = None,
    batch_size: Annotated[int | None, Option(min=1, help="Pictures in a step, for each process.")] = None,
    learning_rate: Annotated[
        float | None, Option(help="By default 0.001; every network's moves in proportion.")
    ] = None,
    loss_weight: Annotated[
        list[str] | None, Option(metavar="TERM=NUMBER", help="Multiplies a term of losses.csv. Repeatable.")
    ] = None,
) -> None:
    """Learn the graph and the model, score them, and write a run folder."""
    import cvae_fast as cf
    from cvae_fast.cli import parsing, training

    destination, weights = training.destination(data, out, overwrite), parsing.weights(loss_weight)
    with training.progress_bar() as (announce, advance):
        announce("reading the data")
        loaded = training.load(data, labels, concepts, size, kind)
        knowledge = parsing.prior_knowledge(loaded.concepts, require, forbid, tier, graph, prior)
        announce("learning the graph")
        model = cf.fit(
            loaded,
            seed,
            destination,
            **knowledge,
            mechanism=mechanism,  # type: ignore[arg-type]
            method=method,
            networks=networks,  # type: ignore[arg-type]
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            loss_weights=weights,
            device=device,
            resume=resume,
            overwrite=overwrite,
            callback=advance,
            command=training.command_line(),
        )
    training.print_summary(model, destination)


@app.command()
def evaluate(
    run: Run,
    data: Annotated[str | None, Argument(help="By default, what the run was trained on.")] = None,
    labels: Labels = None,
    device: Device = "auto",
    scene: Scene = None,
    as_json: Json = False,
) -> None:
    """Score a run on held-out images, and say what to distrust."""
    import json

    import cvae_fast as cf
    from cvae_fast.cli import runs
    from cvae_fast.scoring.summary import describe

    model = runs.open_model(run, device, scene)
    scores = cf.evaluate(model, runs.data_for(model, run, data, labels))
    print(json.dumps(scores, indent=2, ensure_ascii=False) if as_json else describe(model, scores))


@app.command()
def intervene(
    run: Run,
    images: Images,
    settings: Annotated[list[str], _SET],
    out: Annotated[
        Path,
        Option(
            help="A new folder, for plain pictures and labels.csv; or a captioned figure: "
            ".png, .jpg, .pdf, .svg, or .gif to animate a range."
        ),
    ],
    device: Device = "auto",
    scene: Scene = None,
) -> None:
    """Draw what the images would be with some concepts set."""
    from cvae_fast.cli import folders, intervening, runs
    from cvae_fast.data.streaming import holds_many

    model, many = runs.open_model(run, device, scene), any(map(holds_many, images))
    if many and out.suffix.lower() in intervening.FORMATS:
        raise InputError(f"{out} would be one figure, which takes image files; for a folder, give --out a folder")
    write = folders.intervene if many or out.is_dir() or not out.suffix else intervening.intervene
    write(model, images, runs.settings_for(model, settings), out)


@app.command()
def encode(
    run: Run,
    images: Images,
    out: Annotated[Path | None, Option(help="The .csv file to write; by default stdout.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    device: Device = "auto",
    scene: Scene = None,
) -> None:
    """Write the concepts' values in each image as a sheet."""
    from cvae_fast.cli import folders, runs

    folders.encode(runs.open_model(run, device, scene), images, out, overwrite)


@app.command()
def sample(
    run: Run,
    count: Annotated[int, Option(min=1, help="How many pictures.")],
    out: NewFolder,
    settings: Annotated[list[str] | None, _SET] = None,
    seed: Seed = 0,
    device: Device = "auto",
    scene: Scene = None,
) -> None:
    """Write new pictures and their labels.csv, with any concepts set."""
    from cvae_fast.cli import folders, runs

    model = runs.open_model(run, device, scene)
    folders.sample(model, count, runs.settings_for(model, settings), seed, out)


@app.command()
def discover(
    table: Annotated[Path, Argument(help="A sheet with a column for each concept.")],
    concepts: Concepts = None,
    kind: Kind = None,
    require: Require = None,
    forbid: Forbid = None,
    tier: Tier = None,
    graph: WholeGraph = None,
    prior: PriorFile = None,
    mechanism: Mechanism = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(help="Also write the graph as .csv, .dot or .json.")] = None,
    as_json: Json = False,
) -> None:
    """Learn the causal graph of a table, without images."""
    import cvae_fast as cf
    from cvae_fast.causal.graph import SIGNATURES, exporter
    from cvae_fast.cli import parsing
    from cvae_fast.data.labels import concept_columns
    from cvae_fast.data.splits import by_column
    from cvae_fast.data.tables import read_table
    from cvae_fast.files import check_replaceable

    if out and out.exists() and table.exists() and out.samefile(table):
        raise InputError(f"--out would overwrite the table {table}")
    write = exporter(out) if out else None
    if out:
        check_replaceable(out, SIGNATURES[out.suffix.lower()])
    kinds = parsing.kinds(kind)
    columns, left_out = concept_columns(by_column(read_table(table))[0], parsing.names(concepts), kinds)
    parsing.mention(left_out)
    knowledge = parsing.prior_knowledge(list(columns.columns), require, forbid, tier, graph, prior)
    found = cf.discover(columns, seed, **knowledge, kinds=kinds, mechanism=mechanism or "nonlinear")  # type: ignore[arg-type]
    print(cf.graph.to_json(found).rstrip() if as_json else cf.graph.describe(found))
    if write:
        write(found)


@app.command()
def report(
    run: Annotated[Path, Argument(help="A run folder.")],
    data: Annotated[str | None, Argument(help="By default, what the run was trained on.")] = None,
    labels: Labels = None,
    export: Annotated[Path | None, Option(help="A new folder, for vector figures and CSV and LaTeX tables.")] = None,
) -> None:
    """Build a run's report.html again, and its metrics.json if that is missing."""
    import cvae_fast as cf
    from cvae_fast.cli import runs
    from cvae_fast.files import METRICS, filling, write_json
    from cvae_fast.report.page import write_report

    model = cf.load(run)
    loaded = runs.data_for(model, run, data, labels)
    with filling(export) if export else nullcontext() as exported:
        scores = cf.evaluate(model, loaded)
        if data is None and not (run / METRICS).exists():
            write_json(scores, run / METRICS)
        page = write_report(model, loaded, scores, run, run.resolve().name, exported)
    print(f"wrote {page}" + f" and {export}" * bool(export))


@app.command()
def compare(
    data: Source,
    labels: Labels = None,
    concepts: Concepts = None,
    kind: Kind = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each method.")] = 3,
    method: Annotated[list[str] | None, Option(help=f"Repeatable; by default {_COMPARED}.")] = None,
    out: Annotated[Path | None, Option(help="Holds the runs and the tables; by default runs/NAME-comparison.")] = None,
    size: Size = None,
    steps: Steps = None,
    device: Device = "auto",
) -> None:
    """Train several methods on the same data and tabulate their scores. Repeat the command to go on after a stop."""
    import cvae_fast as cf
    from cvae_fast.cli import training
    from cvae_fast.scoring import compare as comparison

    chosen = list(dict.fromkeys(method or methods.COMPARED))
    folder = out or Path("runs", f"{training.name_of(data)}-comparison")
    comparison.check_tables(folder)
    loaded = training.load(data, labels, concepts, size, kind)

    def train(name: str, seed: int, run: Path) -> None:
        print(f"training {run}", file=sys.stderr)
        with training.progress_bar() as (_, advance):
            cf.fit(
                loaded,
                seed,
                run,
                method=name,
                steps=steps,
                device=device,
                resume=True,
                callback=advance,
                command=training.command_line(),
            )

    scores = comparison.compare(loaded, folder, chosen, seeds, steps, train)
    print(comparison.write_tables(scores, folder))
    print(f"wrote {folder}", file=sys.stderr)


@app.command()
def generate(
    scene: Annotated[str, Argument(help="pendulum or flow.")],
    out: NewFolder,
) -> None:
    """Write a built-in scene as image files and a sheet of labels."""
    from cvae_fast.data.export import write_scene

    print(f"wrote {write_scene(scene, out)} images to {out}")


@app.command()
def info() -> None:
    """Show the versions, the device and the backends, and why any backend is unavailable."""
    from importlib.metadata import version

    import torch

    from cvae_fast.ops import backends
    from cvae_fast.train.devices import choose_device

    device = choose_device("auto")
    print(f"cvae-fast {version('cvae-fast')}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    print(f"device: {device}, {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'no GPU'}")
    print(f"threads: {torch.get_num_threads()}")
    for name, state in backends.report().items():
        print(f"backend {name}: {state}")


def main() -> None:
    tune_process()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the locale's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cvae-fast")
    except (InputError, TrainingError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
