"""`python -m bench.celeba IMAGES TABLE`: the paper's two experiments on faces, judged by a classifier trained apart."""

from pathlib import Path
from typing import Annotated

import networkx as nx
import typer
from torch import Tensor
from typer import Option

import cvae_fast as cf
from bench.models import Runs, save_rows, trained
from bench.models.judges import Judge, attribute_judge
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel
from cvae_fast.models.methods import DEFAULT, named
from cvae_fast.runs.folder import read_scores
from cvae_fast.scoring.realism import laplacian

EXPERIMENTS = {
    "smile": "Male:Narrow_Eyes,Smiling:Narrow_Eyes,Smiling:Mouth_Slightly_Open,Mouth_Slightly_Open:Narrow_Eyes",
    "beard": "Young:No_Beard,Young:Bald,Male:No_Beard,Male:Bald",
}
_CHANGED = 0.05  # a pixel that moves by more, of 0..1


def sharpness(result: Tensor, given: Tensor) -> float:
    """The mean absolute Laplacian over the changed pixels, of the result over that of the given pictures."""
    changed = (result - given).abs().mean(1, keepdim=True) > _CHANGED
    return (laplacian(result)[changed].mean() / laplacian(given)[changed].mean()).item()


def measure(model: ConceptModel, split: Split, judge: Judge, count: int) -> dict[str, Tensor]:
    """Prints a table, and returns pictures. Each edit is made to pictures whose label is the other level."""
    rows, verdicts = dict[str, Tensor](), judge(split.images)
    print(
        "| set | seen | with no edit | on real pictures | others kept | least kept | sharpness |\n|---"
        + "|--:" * 6
        + "|"
    )
    for i, name in enumerate(model.concepts):
        reached = nx.descendants(model.graph, name) | {name}
        others = [k for k, other in enumerate(model.concepts) if other not in reached]
        for present, level in enumerate(model.levels[name]):
            has = split.labels[:, i] == level
            given, before = as_floats(split.images[~has][:count]), verdicts[~has][:count]
            result = model.counterfactual(given, {name: level}).images
            after = judge(result)
            rates = [(x[:, i] == present).float().mean() for x in (after, before, verdicts[has])]
            kept = (after == before)[:, others].float().mean(0)
            rates += [kept.mean(), kept.min()]
            title = f"{name} = {('no', 'yes')[present]}"
            print(f"| {title} | {' | '.join(f'{x:.1%}' for x in rates)} | {sharpness(result, given):.2f} |", flush=True)
            rows |= {f"before {title}": given, title: result}
    return rows


def main(
    images: Path,
    table: Path,
    experiment: Annotated[list[str] | None, Option(help="smile or beard; by default both.")] = None,
    method: str = DEFAULT,
    seed: int = 0,
    size: int = 64,
    steps: int | None = None,
    count: Annotated[int, Option(help="Pictures for each edit.")] = 500,
    validation: Annotated[bool, Option(help="Measure on the validation part, as when tuning.")] = False,
    runs: Runs = Path("runs"),
    pictures: Annotated[Path | None, Option(help="A folder for some examples.")] = None,
) -> None:
    everything = cf.load_data(images, table, size=size)
    judge = attribute_judge(
        everything.train.images, everything.train.labels > 0, runs / f"celeba-judge-{size}.safetensors"
    )
    for name in experiment or EXPERIMENTS:
        edges = [(cause, effect) for cause, effect in (edge.split(":") for edge in EXPERIMENTS[name].split(","))]
        data = cf.load_data(images, table, list(nx.DiGraph(edges)), size)
        run, graph = (
            runs / f"celeba-{name}-{method}-{size}-{seed}",
            edges if named(method).takes_prior_knowledge else None,
        )
        model, columns = (
            trained(data, seed, run, method=method, graph=graph, steps=steps),
            [*map(everything.concepts.index, data.concepts)],
        )
        scores, split = read_scores(run), (validation and data.validation) or data.test
        ceiling = 100 * sum(cf.metrics.mic_tic(x, x)[0] for x in data.test.labels[:5000].T) / len(columns)
        print(
            f"\n{name}, {method}: {len(data.train):,} pictures in {scores['seconds']:.0f} s; "
            f"MIC {scores['mic']:.1f} (the labels' own {ceiling:.1f}), "
            f"TIC {scores['tic']:.1f}, PSNR {scores['psnr']:.1f}\n"
        )
        rows = measure(model, split, lambda x, columns=columns: judge(x)[:, columns], count)  # type: ignore[misc]
        save_rows(rows, pictures and pictures / f"{run.name}.png")


if __name__ == "__main__":
    typer.run(main)
