"""An edge is confident only where the data give grounds for it."""

import numpy as np
import pandas as pd
import pytest

import cvae_fast as cf
from bench.graphs import families


def only_edge(table, **options):
    ((cause, effect, edge),) = cf.discover(pd.DataFrame(table), **options).edges(data=True)
    return edge | {"ends": cause + effect}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_additive_noise_gives_a_confident_direction(rng):
    a = rng.normal(size=1000)
    edge = only_edge({"a": a, "b": a**2 + a + 0.5 * rng.normal(size=1000)})
    assert (edge["ends"], edge["uncertain"], edge["misfit"], edge["given"]) == ("ab", False, False, False)
    assert edge["confidence"] == pytest.approx(edge["joined"] * edge["direction"], abs=2e-3)


@pytest.mark.parametrize("kind", ["rating", "word", "often zero", "skewed", "spread"])
def test_a_dependence_is_an_edge_and_never_confidently_reversed(rng, kind):
    a, noise = rng.normal(size=(2, 1000))
    b = {
        "rating": (3 + a + 0.7 * noise).round().clip(1, 5),
        "word": np.array([*"vwxyz"])[np.digitize(a + noise / 2, [-1, -0.3, 0.3, 1])],
        "often zero": (a + noise < 0) * rng.random(1000),
        "skewed": rng.gamma(2, size=1000) * np.exp(-0.35 * a),
        "spread": noise * (0.2 + np.abs(a)),
    }[kind]
    edge = only_edge({"a": a, "b": b})
    assert edge["joined"] > 0.9
    assert edge["ends"] == "ab" or edge["uncertain"]


@pytest.mark.parametrize(("count", "levels_are_the_cause"), [(2, False), (5, False), (2, True), (5, True)])
def test_each_kind_has_its_own_likelihood(rng, count, levels_are_the_cause):
    amount, noise, levels = rng.uniform(0, count, 2000), rng.normal(size=2000), rng.integers(count, size=2000)
    rated = (amount + 0.4 * noise).astype(int).clip(0, count - 1)
    table = {"a": levels, "b": 2 * levels + noise} if levels_are_the_cause else {"a": amount, "b": rated}
    assert only_edge(table)["ends"] == "ab"


def test_under_a_hidden_common_cause_the_noise_fits_neither_way(rng):
    hidden = rng.uniform(0, 2 * np.pi, 2000)
    table = pd.DataFrame({"a": np.cos(hidden), "b": np.cos(hidden + 0.7)}) + 0.1 * rng.normal(size=(2000, 2))
    assert "the noise fits neither way" in cf.graph.describe(cf.discover(table))


def test_dense_linear_graphs():
    for _, table, truth, *_ in families.linear(20, 0, edges_for_each=4):
        graph = cf.discover(table)
        confident = {(a, b) for a, b, uncertain in graph.edges(data="uncertain") if not uncertain}
        assert cf.graph.structural_hamming_distance(graph.edges, truth) <= 4
        assert len(confident & truth) >= max(0.95 * len(confident), 0.6 * len(truth))


def test_many_pictures_of_one_object_count_once(rng):
    objects = pd.DataFrame(rng.normal(size=(25, 3)), columns=[*"abc"]).assign(
        d=lambda x: x.a + 0.2 * rng.normal(size=25)
    )
    table = objects.loc[objects.index.repeat(40)].assign(pose=rng.normal(size=1000))
    assert {frozenset(edge) for edge in cf.discover(table).edges} == {frozenset("ad")}


def test_a_rare_outcome_in_a_long_table(rng):
    table = pd.DataFrame(rng.normal(size=(200_000, 2)), columns=[*"ab"])
    graph = cf.discover(table.assign(y=table.a + table.b + rng.logistic(size=len(table)) > 7))
    assert {frozenset(edge) for edge in graph.edges} == {frozenset("ay"), frozenset("by")}


def test_the_order_of_the_rows_does_not_matter():
    table = next(families.mixed(0, n=5, rows=400)).table
    first, second = (cf.discover(x) for x in (table, table.sample(frac=1, random_state=0)))
    assert first.edges
    assert cf.graph.to_json(first) == cf.graph.to_json(second)


def test_a_given_edge_is_marked_and_checked_against_the_data(rng):
    table = pd.DataFrame(rng.normal(size=(500, 3)), columns=[*"abc"]).assign(c=lambda x: x.c + 0.3 * x.a)
    graph = cf.discover(table, graph=[("a", "b"), ("a", "c")])
    unsupported, supported = cf.graph.describe(graph).splitlines()
    assert unsupported.endswith("given  not supported by the data")
    assert supported.endswith("given")
    assert graph["a"]["b"]["confidence"] < 0.5
    assert cf.graph.to_dot(graph).count("given=true") == cf.graph.to_json(graph).count('"given": true') == 2
