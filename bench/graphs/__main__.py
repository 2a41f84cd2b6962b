"""`python -m bench.graphs`: graph learning on random nonlinear models, beside PC, DirectLiNGAM and DAGMA.

The rivals come with the extra: `pip install -e ".[rivals]"`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
import typer
from typer import Option

import cvae_fast as cf
from bench.graphs.random_models import KINDS, random_model
from cvae_fast.causal.graph import structural_hamming_distance

Edges = set[tuple[str, str]]
Learner = Callable[[pd.DataFrame, Edges], Edges]  # the truth is there only to give PC's undirected edges their due


def _edges(table: pd.DataFrame, matrix: Any) -> Edges:
    return {(table.columns[cause], table.columns[effect]) for cause, effect in np.argwhere(matrix)}


def pc(table: pd.DataFrame, truth: Edges) -> Edges:
    """An edge that PC leaves undirected counts as right if the pair is."""
    from causallearn.search.ConstraintBased.PC import pc as search

    found = _edges(table, search(table.to_numpy(), show_progress=False).G.graph == -1)
    return {edge for edge in found if not (edge[::-1] in found and edge[::-1] in truth)}


def direct_lingam(table: pd.DataFrame, truth: Edges) -> Edges:
    from causallearn.search.FCMBased.lingam import DirectLiNGAM

    return _edges(table, DirectLiNGAM().fit(table.to_numpy()).adjacency_matrix_.T)


def dagma_linear(table: pd.DataFrame, truth: Edges) -> Edges:
    from dagma.linear import DagmaLinear

    return _edges(table, DagmaLinear("l2").fit(table.to_numpy(copy=True), lambda1=0.02))


def dagma_mlp(table: pd.DataFrame, truth: Edges) -> Edges:
    from dagma.nonlinear import DagmaMLP, DagmaNonlinear

    try:
        model = DagmaNonlinear(DagmaMLP([table.shape[1], 10, 1]))
        return _edges(table, model.fit(table.to_numpy(copy=True), lambda1=0.02, lambda2=0.005))
    finally:
        torch.set_default_dtype(torch.float32)  # it changes this for the whole process


def ours(table: pd.DataFrame, truth: Edges, confident: list[bool], backend: str = "auto") -> Edges:
    graph = cf.discover(table, backend=backend)
    confident += [edge in truth for edge in graph.edges if graph.edges[edge]["confidence"] >= 0.9]
    return set(graph.edges)


def main(
    n: Annotated[list[int] | None, Option(help="Repeatable; by default 5, 10, 20 and 50.")] = None,
    method: Annotated[list[str] | None, Option(help="Repeatable; by default all but reference and dagma-mlp.")] = None,
    seeds: Annotated[int, Option(help="Models of each kind and size.")] = 2,
    first_seed: int = 100,
) -> None:
    confident: list[bool] = []
    learners: dict[str, Learner] = {
        "ours": partial(ours, confident=confident),
        "pc": pc,
        "direct-lingam": direct_lingam,
        "dagma-linear": dagma_linear,
        "reference": partial(ours, confident=[], backend="reference"),
        "dagma-mlp": dagma_mlp,
    }
    chosen = method or list(learners)[:4]
    print(f"| mean SHD (seconds) | {' | '.join(chosen)} |\n|---|{'--:|' * len(chosen)}")
    for size in n or (5, 10, 20, 50):
        models, cells = [random_model(size, kind, first_seed + i) for kind in KINDS for i in range(seeds)], []
        for name in chosen:
            start = time.perf_counter()
            distances = [structural_hamming_distance(learners[name](table, truth), truth) for table, truth in models]
            cells.append(f"{np.mean(distances):.1f} ({(time.perf_counter() - start) / len(models):.1f})")
        print(f"| n = {size} | {' | '.join(cells)} |", flush=True)
    print(f"\nOf {len(confident)} edges with confidence 0.9 or more, {sum(confident)} are right.")


if __name__ == "__main__":
    typer.run(main)
