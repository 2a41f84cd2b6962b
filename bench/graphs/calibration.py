"""`python -m bench.graphs.calibration`: stated confidence against actual accuracy, family by family."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Option

import cvae_fast as cf
from bench.graphs import families
from bench.graphs.families import Case
from cvae_fast.causal.graph import structural_hamming_distance

_BOUNDS = (0, 0.5, 0.7, 0.9, 1.01)


def row(name: str, cases: list[Case]) -> str:
    """Where the truth is only an order, an edge within one tier is not counted."""
    judged, graphs = list[tuple[float, bool]](), [cf.discover(case.table) for case in cases]
    for case, graph in zip(cases, graphs, strict=True):
        for cause, effect, edge in graph.edges(data=True):
            if case.whole or {(cause, effect), (effect, cause)} & case.truth:
                judged.append((edge["confidence"], (cause, effect) in case.truth))
    confidences, right = np.array(judged, dtype=float).T
    bins = [(low <= confidences) & (confidences < high) for low, high in pairwise(_BOUNDS)]
    cells = [f"{right[own].mean():.0%} of {own.sum()}" if own.any() else "-" for own in bins]
    if cases[0].whole:
        cells.append(f"{right[bins[-1]].sum() / sum(len(case.truth) for case in cases):.0%}")
    elif name == "pairs":
        hits = [bool(case.truth & set(graph.edges)) for case, graph in zip(cases, graphs, strict=True)]
        name += f" ({np.average(hits, weights=[case.weight for case in cases]):.0%} right, weighted)"
    cells += [""] * (len(_BOUNDS) - len(cells))
    return f"| {name} | {' | '.join(cells)} |"


def main(
    data: Annotated[Path | None, Option(help="A folder with tables/ and sachs/, for the real families.")] = None,
    family: Annotated[list[str] | None, Option(help="Repeatable; by default all.")] = None,
    first_seed: int = 300,
) -> None:
    seeds = range(first_seed, first_seed + 10)
    chosen = {
        "nonlinear": [case for n in (10, 20) for seed in seeds[:2] for case in families.nonlinear(n, seed)],
        "dense linear": [case for n in (20, 30) for seed in seeds[:2] for case in families.linear(n, seed, 4)],
        "mixed kinds": [case for seed in seeds for case in families.mixed(seed)],
        "discrete networks": [case for seed in seeds[:6] for case in families.discrete(seed)],
    }
    if data:
        chosen["real tables"] = [*families.real_tables(data / "tables")]
        chosen["pairs"] = [*families.pairs(data / "tables" / "pairs.zip")]
    print(
        "| right, by confidence | under 0.5 | 0.5 to 0.7 | 0.7 to 0.9 | 0.9 and over | true edges that are confident |"
    )
    print("|---" + "|--:" * 5 + "|")
    for name in (name for name in chosen if name in (family or chosen)):
        print(row(name, chosen[name]), flush=True)
    if data and "sachs" in (family or ["sachs"]):
        case = families.sachs(data / "sachs")
        distances = [structural_hamming_distance(cf.discover(case.table, seed).edges, case.truth) for seed in range(5)]
        print(f"\nSachs: SHD {np.mean(distances):.1f}, from {distances}")


if __name__ == "__main__":
    typer.run(main)
