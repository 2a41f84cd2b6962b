"""`python -m bench.graphs`: graph learning on random models, beside its rivals."""

import time
import warnings
from typing import Annotated

import numpy as np
import typer
from typer import Option

import cvae_fast as cf
from bench.graphs import families
from bench.graphs.rivals import LEARNERS, Learner
from cvae_fast.causal.graph import structural_hamming_distance


def distance(learner: Learner, case: families.Case) -> int:
    """An edge that is left undirected counts as right if the pair is."""
    found = learner(case.table)
    return structural_hamming_distance(
        {x for x in found if not (x[::-1] in found and x[::-1] in case.truth)}, case.truth
    )


def main(
    n: Annotated[list[int] | None, Option(help="Repeatable; by default 10, 20 and 50.")] = None,
    method: Annotated[list[str] | None, Option(help="Repeatable; by default all but reference and dagma-mlp.")] = None,
    seeds: Annotated[int, Option(help="Models of each kind and size.")] = 2,
    first_seed: int = 300,
) -> None:
    warnings.simplefilter("ignore")
    ours: dict[str, Learner] = {"ours": lambda table: set(cf.discover(table).edges)}
    learners = ours | LEARNERS | {"reference": lambda table: set(cf.discover(table, backend="reference").edges)}
    chosen = method or list(learners)[:-2]
    print(f"| mean SHD (seconds) | {' | '.join(chosen)} |\n|---|{'--:|' * len(chosen)}")
    for family in (families.nonlinear, families.linear):
        for size in n or (10, 20, 50):
            cases, cells = [case for seed in range(seeds) for case in family(size, first_seed + seed)], []
            for name in chosen:
                start = time.perf_counter()
                distances = [distance(learners[name], case) for case in cases]
                cells.append(f"{np.mean(distances):.1f} ({(time.perf_counter() - start) / len(cases):.1f})")
            print(f"| {family.__name__}, n = {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
