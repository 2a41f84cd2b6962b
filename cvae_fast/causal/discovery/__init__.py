"""Learns the causal graph of labelled concepts. docs/graphs.md explains the method."""

from collections.abc import Callable, Iterable
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.causal.algebra import standardised
from cvae_fast.causal.discovery.columns import Columns, check_columns, with_classes_in_order
from cvae_fast.causal.discovery.confidence import Confidence, checked
from cvae_fast.causal.discovery.directions import oriented
from cvae_fast.causal.discovery.families import Family, FamilyScorer, family_of
from cvae_fast.causal.discovery.independence import NoiseTests
from cvae_fast.causal.discovery.linear import linear_graphs
from cvae_fast.causal.discovery.orders import Integers, Mask, OrderSearch
from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.discovery.relaxation import Relaxation, relax
from cvae_fast.causal.frames import check_table
from cvae_fast.causal.graph import Edges, Graph, Knowledge, from_records
from cvae_fast.causal.kinds import Kinds, Labels, read_labels
from cvae_fast.causal.variables import Categorical
from cvae_fast.errors import check_choice, check_seed

_BOOTSTRAP_SAMPLES = 100
_FIRST_SAMPLES, _FIRST_CANDIDATES = 32, 6  # for a search that only ranks the candidates of the next
# Shares of the samples. Two causes of one effect are joined in four of their six orders, so adding takes more.
_TO_KEEP, _TO_ADD, _OWN_SAY = 0.5, 0.75, 0.1


def discover(
    table: pd.DataFrame,
    seed: int = 0,
    *,
    require: Edges = (),
    forbid: Edges = (),
    tiers: Iterable[Iterable[str]] = (),
    graph: Edges | Graph | None = None,
    mechanism: Mechanism = "nonlinear",
    kinds: Kinds | None = None,
    backend: str = "auto",
) -> Graph:
    """The DAG over the columns of `table`. An empty cell is an unknown value.

    Edges carry `weight`, `confidence` and the other fields in docs/graphs.md. `graph.graph["history"]`
    holds |A| during training, `[snapshots,n,n]`.
    """
    check_table(table)
    check_choice("mechanism", mechanism, Mechanism)
    check_seed(seed)
    labels = read_labels(table, kinds)
    knowledge = Knowledge.of([variable.name for variable in labels.variables], require, forbid, tiers, graph)
    return learn(labels, knowledge, mechanism, seed, backend)


def learn(labels: Labels, knowledge: Knowledge, mechanism: Mechanism, seed: int, backend: str = "auto") -> Graph:
    check_columns(labels.values, [variable.name for variable in labels.variables])
    with torch.inference_mode(False), torch.enable_grad():
        return _learn(labels, knowledge, mechanism, backend, seed)


def _learn(labels: Labels, knowledge: Knowledge, mechanism: Mechanism, backend: str, seed: int) -> Graph:
    names, values = [variable.name for variable in labels.variables], with_classes_in_order(labels)
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    columns = Columns.of(values, np.array([isinstance(x, Categorical) for x in labels.variables]), rng)
    knowledge = knowledge.reordered(columns.order)
    scorer = FamilyScorer(columns, _BOOTSTRAP_SAMPLES, mechanism, backend, generator)
    relaxed = relax(columns, torch.from_numpy(knowledge.allowed), mechanism, backend, generator)
    graphs = linear_graphs(columns, knowledge, mechanism == "linear", generator)
    if graphs is None:
        again = partial(relax, columns, mechanism=mechanism, backend=backend, generator=generator)
        graphs = _nonlinear_graphs(relaxed, again, knowledge, scorer, rng)
    tests = NoiseTests(columns, mechanism)
    edges = checked(_consensus(graphs[0], graphs[1:].mean(0)), graphs[1:], knowledge, tests)
    edges, leads = oriented(edges, graphs[1:], knowledge.allowed, columns, tests)

    weights, back = _weights(edges, scorer, values[:, columns.order]), np.argsort(columns.order)
    confidence = Confidence(edges, graphs[1:], knowledge, tests, scorer, leads)
    records = [
        {"cause": names[j], "effect": names[i], "weight": round(weights[back[j], back[i]], 3)}
        | confidence.of(int(back[j]), int(back[i]))
        for j, i in np.argwhere(edges[np.ix_(back, back)])
    ]
    found = from_records(names, records)
    found.graph["history"] = relaxed.history[:, back][:, :, back].numpy()
    return found


def _nonlinear_graphs(
    relaxed: Relaxation,
    relax_within: Callable[[Tensor], Relaxation],
    knowledge: Knowledge,
    scorer: FamilyScorer,
    rng: np.random.Generator,
) -> Mask:
    """`[1 + samples,n,n]`: the DAG for all the rows, and for each bootstrap sample."""
    free = knowledge.allowed & ~knowledge.required
    starts = np.stack([_order_of(strengths, knowledge.required) for strengths in relaxed.strengths.numpy()])
    promise = (relaxed.dependence + relaxed.dependence.T + relaxed.history[-1] + relaxed.history[-1].T).numpy()
    count = _candidate_count(len(free))
    if free.sum(0).max() <= count:
        return OrderSearch(_candidates(promise, free, count), knowledge.required, scorer).graphs(starts, rng)[0]
    first = OrderSearch(
        _candidates(promise, free, min(count, _FIRST_CANDIDATES)), knowledge.required, scorer, _FIRST_SAMPLES
    )
    graphs, order = first.graphs(starts, rng)
    # With an order in hand, a concept's descendants no longer hide its weaker parents.
    earlier, share = np.argsort(order)[:, None] < np.argsort(order), graphs.mean(0)
    ordered = relax_within(torch.from_numpy(knowledge.allowed & earlier))
    promise = ordered.dependence.numpy() + share + 0.15 * share.T + 0.02 * promise
    return OrderSearch(_candidates(promise, free, count), knowledge.required, scorer).graphs(order[None], rng)[0]


def _consensus(whole: Mask, confidence: NDArray[np.floating]) -> Mask:
    """The graph of all the rows, corrected by the bootstrap samples, since any one graph has edges that fit only
    its own sample. The surest edges go in first; one that would close a cycle is turned round or left out."""
    joined = confidence + confidence.T > np.where(whole | whole.T, _TO_KEEP, _TO_ADD)
    support, found = confidence + _OWN_SAY * whole, nx.empty_graph(len(whole), nx.DiGraph)
    for cause, effect in sorted(np.argwhere(joined & (confidence > 0)).tolist(), key=lambda edge: -support[*edge]):
        if not nx.has_path(found, effect, cause):
            found.add_edge(cause, effect)
    return nx.to_numpy_array(found) > 0


def _candidate_count(n: int) -> int:
    """Each further candidate doubles the families to fit."""
    return 8 if n <= 24 else 7 if n <= 100 else 5


def _candidates(promise: NDArray[np.floating], free: Mask, count: int) -> list[list[int]]:
    ranked = np.argsort(-promise, axis=0, kind="stable")
    return [[int(j) for j in ranked[:, i] if free[j, i]][:count] for i in range(len(free))]


def _order_of(strengths: NDArray[np.floating], required: Mask) -> Integers:
    """A causal order for a nearly acyclic A: next comes the concept least caused by those that are left."""
    incoming = strengths.astype(np.float64) ** 2 + 1e6 * required
    left, order = incoming.sum(0), []
    for _ in range(len(incoming)):
        order.append(int(left.argmin()))
        left -= incoming[order[-1]]
        left[order[-1]] = np.inf
    return np.array(order)


def _weights(edges: Mask, scorer: FamilyScorer, values: NDArray[np.float64]) -> dict[tuple[int, int], float]:
    """Each edge's partial correlation: its size from the likelihood that it gains, its sign from a linear fit."""
    weights = {}
    whole = [family_of(edges, i) for i in range(len(edges))]
    scorer.fit([*whole, *(Family(*part) for family in whole for part in family.parts())])
    scaled = np.nan_to_num(standardised(values))
    for i, parents in whole:
        slopes = np.linalg.lstsq(scaled[:, list(parents)], scaled[:, i])[0]
        for j, slope in zip(parents, slopes, strict=True):
            gain = max(0, scorer.gain_from(j, whole[i]))
            weights[j, i] = float(np.copysign(np.sqrt(1 - np.exp(-2 * gain)), slope))
    return weights
