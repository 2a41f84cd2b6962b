"""Other ways to learn a graph. Their packages come with the extra: `pip install -e ".[rivals]"`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from bench.graphs.families import Edges

Learner = Callable[[pd.DataFrame], Edges]  # an undirected edge is there both ways


def _edges(table: pd.DataFrame, matrix: Any) -> Edges:
    return {(table.columns[cause], table.columns[effect]) for cause, effect in np.argwhere(matrix).tolist()}


def pc(table: pd.DataFrame) -> Edges:
    from causallearn.search.ConstraintBased.PC import pc as search

    return _edges(table, search(table.to_numpy(), show_progress=False).G.graph == -1)


def boss(table: pd.DataFrame) -> Edges:
    from causallearn.search.PermutationBased.BOSS import boss as search

    return _edges(table, search(table.to_numpy(), verbose=False).graph == -1)


def direct_lingam(table: pd.DataFrame) -> Edges:
    from causallearn.search.FCMBased.lingam import DirectLiNGAM

    return _edges(table, DirectLiNGAM().fit(table.to_numpy()).adjacency_matrix_.T)


def dagma_linear(table: pd.DataFrame) -> Edges:
    from dagma.linear import DagmaLinear

    return _edges(table, DagmaLinear("l2").fit(table.to_numpy(copy=True), lambda1=0.02))


def dagma_mlp(table: pd.DataFrame) -> Edges:
    from dagma.nonlinear import DagmaMLP, DagmaNonlinear

    try:
        model = DagmaNonlinear(DagmaMLP([table.shape[1], 10, 1]))
        return _edges(table, model.fit(table.to_numpy(copy=True), lambda1=0.02, lambda2=0.005))
    finally:
        torch.set_default_dtype(torch.float32)  # it changes this for the whole process


def cam(table: pd.DataFrame) -> Edges:
    """CAM (Bühlmann et al., 2014), with unpenalised splines: it adds the edge that gains most until the order is
    complete, and then keeps the parents with p < 0.001."""
    from scipy.stats import f as fisher
    from sklearn.preprocessing import SplineTransformer

    values, (rows, n) = table.to_numpy(), table.shape
    bases = [SplineTransformer(6, knots="quantile", include_bias=False).fit_transform(x[:, None]) for x in values.T]
    width = bases[0].shape[1]
    gram = np.cov(np.hstack([*bases, values]).T)

    def variance(effect: int, parents: list[int]) -> float:
        own = [*(j * width + k for j in parents for k in range(width)), n * width + effect]
        return 1 / np.linalg.inv(gram[np.ix_(own, own)] + 1e-9 * np.eye(len(own)))[-1, -1]

    def gains_for(i: int) -> list[float]:
        now = variance(i, parents[i])
        full = len(parents[i]) >= min(n - 1, rows // 100)
        return [-1 if full or j in (i, *parents[i]) else np.log(now / variance(i, [*parents[i], j])) for j in range(n)]

    parents: list[list[int]] = [[] for _ in range(n)]
    gains, reaches = np.array([*map(gains_for, range(n))]), np.eye(n, dtype=bool)  # both [effect,cause]
    while (free := np.where(reaches.T, -1, gains)).max() > 0:
        i, j = divmod(int(free.argmax()), n)
        parents[i].append(j)
        gains[i], reaches = gains_for(i), reaches | (reaches[:, [i]] & reaches[[j]])
    kept = np.zeros((n, n), dtype=bool)
    for i, own in enumerate(parents):
        for j in own:
            left, ratio = rows - width * len(own) - 1, variance(i, [k for k in own if k != j]) / variance(i, own)
            kept[j, i] = fisher.sf((ratio - 1) * left / width, width, left) < 0.001
    return _edges(table, kept)


LEARNERS: dict[str, Learner] = {
    "pc": pc,
    "boss": boss,
    "direct-lingam": direct_lingam,
    "dagma-linear": dagma_linear,
    "cam": cam,
    "dagma-mlp": dagma_mlp,
}
