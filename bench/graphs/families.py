"""Tables whose graphs are known, wholly or in part, in families that break different assumptions."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bench.graphs.random_models import KINDS, random_model

Edges = set[tuple[str, str]]


class Case(NamedTuple):
    name: str
    table: pd.DataFrame
    truth: Edges
    whole: bool = True  # otherwise `truth` only says which directions are right, where there is an edge
    weight: float = 1.0


def _random_dag(n: int, edges: int, rng: np.random.Generator) -> list[list[int]]:
    """Each concept's parents, which come before it."""
    pairs = rng.permutation(np.transpose(np.triu_indices(n, 1)))[:edges]
    return [pairs[pairs[:, 1] == i, 0].tolist() for i in range(n)]


def _case(name: str, columns: list[Any], parents: list[list[int]], rng: np.random.Generator) -> Case:
    names = [f"x{i}" for i in rng.permutation(len(columns))]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)))[sorted(names)]
    return Case(name, table, {(names[j], names[i]) for i, own in enumerate(parents) for j in own})


def nonlinear(n: int, seed: int) -> Iterator[Case]:
    return (Case(f"{kind} {n}", *random_model(n, kind, seed)) for kind in KINDS)


def linear(n: int, seed: int, edges_for_each: int = 2, rows: int = 1000) -> Iterator[Case]:
    """Standardised, with weights of size 0.5 to 2."""
    for noise in ("normal", "uniform"):
        rng = np.random.default_rng([n, seed, len(noise)])
        parents = _random_dag(n, edges_for_each * n, rng)
        values = rng.normal(size=(n, rows)) if noise == "normal" else rng.uniform(-1.7, 1.7, (n, rows))
        for i, own in enumerate(parents):
            values[i] += rng.uniform(0.5, 2, len(own)) * rng.choice([-1, 1], len(own)) @ values[own]
        yield _case(f"{noise} {n}", [*(values / values.std(1, keepdims=True))], parents, rng)


def mixed(seed: int, n: int = 8, rows: int = 1500) -> Iterator[Case]:
    """Each concept is a number, a yes or no, a rating, a word or an amount that is often zero."""
    rng = np.random.default_rng([seed, 1])
    parents, columns, shown = _random_dag(n, 3 * n // 2, rng), list[Any](), []
    for own in parents:
        latent = 0.7 * rng.normal(size=rows)
        for j in own:
            curve = (np.tanh, np.positive, lambda x: np.abs(x) * 1.5)[rng.integers(3)]
            latent += rng.choice([-1, 1]) * rng.uniform(0.6, 1.2) * curve(columns[j])
        latent = (latent - latent.mean()) / latent.std()
        kind, level = rng.integers(6), np.digitize(latent, np.sort(rng.normal([-1, -0.3, 0.3, 1], 0.1)))
        code = rng.permutation(5)[level]
        values = (latent, latent, latent > rng.uniform(-1, 1), level, code, latent.clip(min=0))[kind]
        columns.append((values - values.mean()) / values.std())
        shown.append(np.array([*"abcde"])[code] if kind == 4 else values)
    yield _case("mixed", shown, parents, rng)


def discrete(seed: int, n: int = 8, rows: int = 3000) -> Iterator[Case]:
    """Bayesian networks of two to four levels, with random tables of probabilities."""
    rng = np.random.default_rng([seed, 2])
    parents, sizes, values = _random_dag(n, 5 * n // 4, rng), rng.integers(2, 5, n), np.zeros((n, rows), dtype=int)
    for i, own in enumerate(parents):
        chances = rng.dirichlet(np.full(sizes[i], 0.7 if own else 5), tuple(sizes[own]))[*values[own]]
        values[i] = (chances.cumsum(-1)[..., :-1] < rng.random((rows, 1))).sum(1)
    yield _case("discrete", [np.array([*"abcd"])[x] for x in values], parents, rng)


def real_tables(folder: Path) -> Iterator[Case]:
    """`NAME.tsv`, with the order that its curators believe in `tiers.json`."""
    for name, tiers in json.loads((folder / "tiers.json").read_text()).items():
        order = {(a, b) for k, tier in enumerate(tiers) for later in tiers[k + 1 :] for a in tier for b in later}
        table = pd.read_csv(folder / f"{name}.tsv", sep="\t", na_values=["*", "?"])
        yield Case(name, table.loc[:, table.nunique() > 1], order, whole=False)


def pairs(file: Path) -> Iterator[Case]:
    """The Tübingen cause-effect pairs (Mooij et al., 2016), as CSV files and `truth.csv` in a zip."""
    with zipfile.ZipFile(file) as archive:
        for name, cause, weight in pd.read_csv(archive.open("truth.csv")).itertuples(index=False):
            table = pd.read_csv(archive.open(name))
            yield Case(name, table, {(cause, other) for other in table.columns if other != cause}, False, weight)


def sachs(folder: Path) -> Case:
    edges = re.findall(r"(\w+) --> (\w+)", (folder / "sachs.2005.ground.truth.graph.txt").read_text())
    return Case("sachs", pd.read_csv(folder / "sachs.2005.continuous.txt", sep="\t"), set(edges))
