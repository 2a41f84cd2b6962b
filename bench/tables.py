"""`python -m bench.tables`: the SCM on random nonlinear tables with the graph given, against the truth and dowhy."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Annotated, Any

import networkx as nx
import numpy as np
import pandas as pd
import typer
from typer import Option

import cvae_fast as cf
from bench.graphs.random_models import KINDS, RandomModel
from bench.operators import cases
from bench.timing import Call, in_turn

Counterfactual = Callable[[pd.DataFrame, str, float], pd.DataFrame]
Rows = Annotated[int, Option(help="In the table that is fitted.")]

app = typer.Typer(add_completion=False)
_QUERIES, _QUERY_ROWS = 8, 1000


def graph_of(truth: RandomModel) -> Any:
    graph: nx.DiGraph[str] = nx.DiGraph(sorted(truth.edges))
    graph.add_nodes_from(truth.names)
    return graph


def ours(table: pd.DataFrame, graph: Any) -> Counterfactual:
    scm = cf.SCM.fit(table, graph)
    return lambda rows, name, value: scm.counterfactual(rows, {name: value})


def dowhy(table: pd.DataFrame, graph: Any) -> Counterfactual:
    """As its guide does it: mechanisms assigned automatically, at the default quality."""
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    model = gcm.InvertibleStructuralCausalModel(graph.copy())
    gcm.auto.assign_causal_mechanisms(model, table)
    gcm.fit(model, table)
    return lambda rows, name, value: gcm.counterfactual_samples(model, {name: lambda _: value}, observed_data=rows)


def scored(fit: Callable[[pd.DataFrame, Any], Counterfactual], truth: RandomModel) -> tuple[float, float, float]:
    """The error ratio on new rows, over the concepts that are not set and in their deviations; and the seconds
    for fitting and for the queries."""
    table, rng, causes = truth.solve(truth.noise), np.random.default_rng(0), sorted({cause for cause, _ in truth.edges})
    started = time.perf_counter()
    counterfactual = fit(table, graph_of(truth))
    seconds, errors = [time.perf_counter() - started, 0.0], np.zeros(2)
    for name in rng.choice(causes, _QUERIES).tolist():
        noise, value = rng.normal(size=(_QUERY_ROWS, table.shape[1])), table[name].quantile(rng.uniform(0.05, 0.95))
        rows, wanted = truth.solve(noise), truth.solve(noise, {name: value})
        started = time.perf_counter()
        found = counterfactual(rows, name, value)
        seconds[1] += time.perf_counter() - started
        errors += [(((x - wanted) / table.std()).drop(columns=name).to_numpy() ** 2).sum() for x in (found, rows)]
    return errors[0] / errors[1], seconds[0], seconds[1]


@app.command()
def accuracy(rows: Rows = 2000, seeds: int = 3, rival: Annotated[bool, Option(help="Also dowhy.gcm.")] = False) -> None:
    """Counterfactuals' error ratio, and their time."""
    warnings.simplefilter("ignore")
    methods = {"ours": ours} | ({"dowhy.gcm": dowhy} if rival else {})
    for fit in methods.values():  # imports and compilation are not timed
        scored(fit, RandomModel(3, "network", 0, 200))
    print("| columns | mechanisms | method | error ratio | fit, s | queries, s |\n|--:|---|---|--:|--:|--:|")
    for n, kind, (name, fit) in product((10, 50), KINDS, methods.items()):
        ratio, *seconds = np.mean([scored(fit, RandomModel(n, kind, seed, rows)) for seed in range(seeds)], 0)
        print(f"| {n} | {kind} | {name} | {ratio:.4f} | {seconds[0]:.2f} | {seconds[1]:.3f} |", flush=True)


@app.command()
def coverage(rows: Rows = 1000, seeds: int = 15) -> None:
    """How often the 95% interval holds the true effect of going from a cause's first quartile to its third."""
    for kind in KINDS:
        misses, reaches = [], []
        for seed in range(seeds):
            truth = RandomModel(10, kind, seed, rows)
            table, graph, noise = truth.solve(truth.noise), graph_of(truth), truth.rng.normal(size=(8000, 10))
            scm, pairs = cf.SCM.fit(table, graph), sorted(nx.transitive_closure_dag(graph).edges)
            for cause, outcome in truth.rng.permutation(pairs)[:6].tolist():
                settings = table[cause].quantile([0.25, 0.75]).tolist()
                before, after = (truth.solve(noise, {cause: value})[outcome].mean() for value in settings)
                effect = scm.effect(cause, outcome, *settings)
                misses.append(abs(effect.estimate - (after - before)))
                reaches.append(effect.high - effect.estimate)
        relative = np.divide(misses, reaches)
        covered, typical = np.mean(relative <= 1), np.median(relative)
        print(f"{kind}: {covered:.1%} of {len(misses)}; the median miss is {typical:.2f} half-widths, ideally 0.34")


@app.command()
def chain(rows: int = 20000) -> None:
    """`SCM.counterfactual` on a chain, in passes of `masked_mix` at that size."""
    for n in (50, 200):
        truth = RandomModel(n, "network", 0, 500, chain=True)
        table = truth.solve(truth.noise)
        scm, many = cf.SCM.fit(table, graph_of(truth)), table.sample(rows, replace=True, random_state=0)
        inputs = [x.detach() for x in cases.arguments("masked_mix", cases.Shape(rows, n, 1, 32))]
        calls: dict[str, Call] = {
            "ours": partial(scm.counterfactual, many, {truth.names[0]: 1}),
            "mix": partial(cf.ops.masked_mix, *inputs),
        }
        times = {name: each.median for name, each in in_turn(calls, "cpu", rounds=5).items()}
        print(f"n = {n}: {times['ours']:.3f} s, or {times['ours'] / times['mix']:.2f} passes")


if __name__ == "__main__":
    app()
