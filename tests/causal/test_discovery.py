import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import cvae_fast as cf
from bench.graphs import families
from bench.graphs.random_models import random_model
from cvae_fast.data.scenes import SCENES
from tests.samples import bar_values, command


def noise(rows, names, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, len(names))), columns=list(names))


@pytest.fixture(scope="module")
def chain():
    table = noise(400, "abc")
    table["b"] = table["a"] ** 2 + 0.3 * table["b"]
    table["c"] = np.sin(table["b"]) + 0.2 * table["c"]
    return table


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_the_built_in_scenes(scene):
    graph = cf.discover(pd.DataFrame(scene.values(), columns=scene.concepts))
    assert set(graph.edges) == scene.edges
    assert not graph.graph["history"][0].any()


def test_more_columns_than_candidates():
    table, truth = random_model(10, "additive", seed=7)
    graph = cf.discover(table)
    assert nx.is_directed_acyclic_graph(graph)
    assert cf.graph.structural_hamming_distance(graph.edges, truth) <= len(truth) / 4


def test_units_offsets_and_column_order_do_not_matter(chain):
    graph, other = cf.discover(chain), cf.discover((chain * [1e4, 1e-3, 7] + [5, -1, 1e3])[["c", "a", "b"]])
    assert set(graph.edges) == set(other.edges) == {("a", "b"), ("b", "c")}
    for edge in graph.edges:
        assert graph.edges[edge] == pytest.approx(other.edges[edge], abs=0.02)


def test_independent_columns_give_no_edges():
    assert not cf.discover(noise(300, "abcd")).edges


@pytest.mark.parametrize("mechanism", ["nonlinear", "linear"])
def test_a_linear_gaussian_pair_has_no_direction(mechanism):
    table = noise(2000, "ab")
    graph = cf.discover(table.assign(b=table["b"] - table["a"]), mechanism=mechanism)
    ((_, _, edge),) = graph.edges(data=True)
    assert edge["weight"] == pytest.approx(-(0.5**0.5), abs=0.05)
    assert "direction uncertain: settle it" in cf.graph.describe(graph)


def test_a_saturating_effect_is_told_from_a_bounded_cause():
    rng = np.random.default_rng(0)
    dose, noise = rng.gamma(8, size=4000), rng.normal(size=4000)
    saturating = pd.DataFrame({"a": dose, "b": 1 / (1 + np.exp(4 - 0.5 * dose + 0.6 * noise))})
    bounded = pd.DataFrame({"a": (a := rng.uniform(-2, 2, 4000)), "b": a + noise})
    assert list(cf.discover(saturating).edges) == list(cf.discover(bounded).edges) == [("a", "b")]


def test_sachs(outside_data):
    _, table, truth, *_ = families.sachs(outside_data / "sachs")
    graph = cf.discover(table)
    assert nx.is_directed_acyclic_graph(graph)
    assert cf.graph.structural_hamming_distance(graph.edges, truth) < len(truth)


def test_binary_concepts_and_unknown_cells():
    table = noise(3000, "abc")
    table = pd.DataFrame({"a": table["a"] > 0, "b": table["b"] > 0, "c": table["c"]}).astype(float)
    table["c"] = (table["a"] + table["b"] + 0.4 * table["c"] > 1.5).astype(float)
    graph = cf.discover(table.mask(noise(3000, "abc", seed=1) > 1))
    assert set(graph.edges) == {("a", "c"), ("b", "c")}


def test_prior_knowledge_holds_against_the_data(chain):
    assert ("c", "a") in cf.discover(chain, require=[("c", "a")]).edges
    assert ("a", "b") not in cf.discover(chain, forbid=[("a", "b")]).edges
    assert not {("a", "c"), ("b", "c")} & set(cf.discover(chain, tiers=[["c"], ["a", "b"]]).edges)
    assert set(cf.discover(chain, graph=[("c", "b")]).edges) == {("c", "b")}
    ((_, table, truth, *_),) = (case for case in families.linear(10, 0) if "uniform" in case.name)
    first, second = sorted(truth)[:2]
    graph = cf.discover(table, require=[first[::-1]], forbid=[second])
    assert nx.is_directed_acyclic_graph(graph)
    assert graph.has_edge(*first[::-1])
    assert not graph.has_edge(*second)


@pytest.mark.parametrize(
    ("knowledge", "message"),
    [
        ({"require": [("a", "b"), ("b", "a")]}, "cycle: a -> b -> a"),
        ({"forbid": [("a", "z")]}, "unknown concept 'z'; the concepts are a, b, c"),
        ({"require": [("a", "b")], "tiers": [["b"], ["a"]]}, "a -> b is required, but also ruled out"),
        ({"require": ("a", "b")}, "an edge is a pair"),
    ],
)
def test_bad_prior_knowledge(chain, knowledge, message):
    with pytest.raises(cf.InputError, match=message):
        cf.discover(chain, **knowledge)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(b=1), "'b' is constant"),
        (lambda t: t.assign(c=t["a"]), "'c' duplicates 'a'"),
        (lambda t: t.assign(b=["x", *t["b"][1:]]), "column 'b', row 0: 'x' is not a number"),
        (lambda t: t[:5], "too few rows"),
    ],
)
def test_bad_columns(chain, change, message):
    with pytest.raises(cf.InputError, match=message):
        cf.discover(change(chain))


def test_the_command_with_a_prior_file_and_exports(tmp_path, capsys):
    table = bar_values(200).rename(columns={"other": '=o"x'}).rename_axis("id")
    table.to_csv(tmp_path / "table.csv", sep=";", decimal=",")
    (tmp_path / "prior.toml").write_text("require = ['=o\"x:cause']")
    arguments = "discover", tmp_path / "table.csv", "--prior", tmp_path / "prior.toml"
    assert command(*arguments, "--json", "--out", tmp_path / "graph.csv") is None
    edges = json.loads(capsys.readouterr().out)["edges"]
    assert {(edge["cause"], edge["effect"]) for edge in edges} == {("cause", "effect"), ('=o"x', "cause")}
    assert list(pd.read_csv(tmp_path / "graph.csv")["cause"]) == ["cause", "'=o\"x"]
    assert '"=o\\"x" -> "cause"' in cf.graph.to_dot(cf.graph.from_records(list(table), edges))
    assert "would overwrite" in command(*arguments, "--out", tmp_path / "table.csv")
