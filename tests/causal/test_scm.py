"""`cf.SCM` on tables whose mechanisms and noise are known."""

import numpy as np
import pandas as pd
import pytest

import cvae_fast as cf

EDGES = [
    ("soil", "crop"),
    ("rain", "crop"),
    ("rain", "flood"),
    ("crop", "grade"),
    ("flood", "income"),
    ("crop", "income"),
]
SOILS = {"clay": -2.0, "loam": 3.0, "sand": 0.0}


def farm(count=3000, seed=0, **do):
    """Every kind of concept, as a cause and as an effect. The same seed gives the same noise."""
    rng = np.random.default_rng(seed)
    noise, table = rng.normal(size=(5, count)), pd.DataFrame({"soil": rng.choice([*SOILS], count)})

    def put(name, values):
        table[name] = do.get(name, values)

    put("soil", table.soil)
    put("rain", 20 + 5 * noise[0])
    put("crop", table.soil.map(SOILS) + 6 * np.tanh((table.rain - 20) / 6) + noise[1])
    put("flood", table.rain + 2 * noise[2] > 23)
    put("grade", np.digitize(table.crop + noise[3], [-3, 0, 3]) + 1)
    put("income", 2 * table.crop - 8 * table.flood + noise[4])
    return table


@pytest.fixture(scope="module")
def scm():
    return cf.SCM.fit(farm(), EDGES)


def test_the_noise_is_the_true_noise_and_its_parts_are_independent(scm):
    rows = farm(seed=1)
    noise = scm.noise(rows)
    assert (noise.income - (rows.income - 2 * rows.crop + 8 * rows.flood)).abs().mean() < 0.15
    assert (noise.corr() - np.eye(6)).abs().max().max() < 0.08


@pytest.mark.parametrize("do", [{"rain": 26.0}, {"soil": "loam"}, {"flood": True}, {"crop": -1.0, "rain": 15.0}])
def test_counterfactual_rows_are_the_true_ones(scm, do):
    rows, truth = farm(500, 1), farm(500, 1, **do)
    result = scm.counterfactual(rows.assign(note="kept"), do)
    assert result.dtypes[:-1].tolist() == rows.dtypes.tolist()
    assert (result.note == "kept").all()
    for name in rows:
        if truth[name].equals(rows[name]):
            assert result[name].equals(rows[name])
        elif name in scm.levels:
            assert (result[name] == truth[name]).mean() > 0.75
        else:
            assert (result[name] - truth[name]).abs().median() < 0.08 * (rows[name] - truth[name]).abs().mean()


def test_setting_a_concept_to_its_own_values_changes_nothing(scm):
    rows = farm(200, 1)
    pd.testing.assert_frame_equal(scm.counterfactual(rows, {"rain": rows.rain, "soil": rows.soil.tolist()}), rows)
    assert scm.counterfactual(rows[:0], {"rain": 3}).shape == (0, 6)


@pytest.mark.parametrize("do", [{}, {"rain": 26.0}])
def test_samples_have_the_true_distribution(scm, do):
    drawn, truth = scm.sample(20000, do, seed=0), farm(20000, 2, **do)
    assert drawn.equals(scm.sample(20000, do, seed=0))
    assert set(drawn.soil) == set(SOILS)
    numbers = [x.drop(columns="soil").astype(float).agg(["mean", "std"]) for x in (drawn, truth)]
    assert ((numbers[0] - numbers[1]).abs() < 0.1 * farm().drop(columns="soil").std()).all().all()


@pytest.mark.parametrize(
    ("cause", "outcome", "start", "end"),
    [
        ("rain", "income", 15, 25),
        ("soil", "grade", "clay", "loam"),
        ("rain", "flood", 20, 24),
        ("flood", "income", 0, 1),
    ],
)
def test_an_effect_lies_in_a_narrow_interval(scm, cause, outcome, start, end):
    before, after = (farm(100_000, 2, **{cause: value})[outcome].mean() for value in (start, end))
    effect = scm.effect(cause, outcome, start, end)
    assert effect.low < effect.estimate < effect.high < effect.low + 0.5 * abs(after - before)
    assert abs(effect.estimate - (after - before)) < 0.75 * (effect.high - effect.low)
    assert scm.effect("income", cause if cause != "soil" else "rain", 0, 1) == (0, 0, 0)


def test_linear_mechanisms_go_through_the_linear_solve(monkeypatch):
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
    table = pd.DataFrame({"a": a, "b": 2 * a + b, "c": a - 3 * (2 * a + b) + c, "d": a + c > b})
    scm = cf.SCM.fit(table, [("a", "b"), ("a", "c"), ("b", "c"), ("a", "d")], mechanism="linear")
    solve, calls = cf.ops.causal_solve, []
    monkeypatch.setattr(cf.ops, "causal_solve", lambda *arguments: calls.append(1) or solve(*arguments))
    assert (scm.counterfactual(table, {"a": table.a + 1}).c - table.c).to_numpy() == pytest.approx(-5, abs=0.2)
    assert calls
    assert scm.effect("b", "c", 0, 1).estimate == pytest.approx(-3, abs=0.08)
    assert scm.sample(5000, {"a": 1}, seed=0).c.mean() == pytest.approx(-5, abs=0.3)


def test_noise_shrinks_as_an_effect_nears_its_limit():
    cause, noise = np.random.default_rng(0).normal(size=(2, 3000))
    table, truth = (pd.DataFrame({"a": a, "b": 1 / (1 + np.exp(-2 * a - noise / 2))}) for a in (cause, cause[::-1]))
    scm = cf.SCM.fit(table, [("a", "b")])
    with_one_spread = (table.b + 1 / (1 + np.exp(-2 * truth.a)) - 1 / (1 + np.exp(-2 * table.a)) - truth.b).abs().mean()
    assert (scm.counterfactual(table, {"a": truth.a}).b - truth.b).abs().mean() < 0.7 * with_one_spread


def test_unknown_cells_stay_unknown_and_the_rest_is_still_answered():
    table = farm(1500)
    holed = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    scm = cf.SCM.fit(holed, EDGES)
    result = scm.counterfactual(holed, {"rain": 26.0})
    assert result.drop(columns="rain").isna().equals(holed.drop(columns="rain").isna())
    assert (result.crop - farm(1500, rain=26.0).crop).abs().median() < 0.4
    assert scm.noise(holed).crop.isna().equals(holed[["soil", "rain", "crop"]].isna().any(axis=1))


def test_without_a_graph_it_discovers_one():
    assert {frozenset(edge) for edge in cf.SCM.fit(farm(800)[["soil", "rain", "crop"]]).graph.edges} == {
        frozenset(edge) for edge in EDGES[:2]
    }


def test_it_saves_and_loads_and_replaces_no_other_file(scm, tmp_path):
    for _ in range(2):
        scm.save(tmp_path / "scm.safetensors")
    loaded, rows = cf.SCM.load(tmp_path / "scm.safetensors"), farm(50, 1)
    assert loaded.counterfactual(rows, {"rain": 9}).equals(scm.counterfactual(rows, {"rain": 9}))
    assert loaded.effect("rain", "crop", 15, 25) == scm.effect("rain", "crop", 15, 25)
    (notes := tmp_path / "notes.txt").write_text("mine")
    for action in (scm.save, cf.SCM.load):
        with pytest.raises(cf.InputError, match=r"notes\.txt"):
            action(notes)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scm: scm.counterfactual(farm(5), {"snow": 1}), "snow"),
        (lambda scm: scm.counterfactual(farm(5), {"soil": "peat"}), "not a level"),
        (lambda scm: scm.counterfactual(farm(5), {"rain": [1, 2]}), "rain"),
        (lambda scm: scm.noise(farm(5).drop(columns="crop")), "crop"),
        (lambda scm: scm.noise(farm(5).assign(soil="peat")), "peat"),
        (lambda scm: scm.effect("rain", "soil", 0, 1), "categorical"),
        (lambda scm: cf.SCM.fit(farm(50), [("rain", "crop"), ("crop", "rain")]), "cycle"),
    ],
)
def test_bad_input_is_named(scm, call, message):
    with pytest.raises(cf.InputError, match=message):
        call(scm)


def test_a_real_table(outside_data):
    cars = pd.read_csv(outside_data / "tables" / "auto-mpg.tsv", sep="\t")
    edges = [("cylinders", "horsepower"), ("cylinders", "weight"), ("weight", "mpg"), ("horsepower", "mpg")]
    scm = cf.SCM.fit(cars, [*edges, ("modelyear", "mpg")])
    assert -12 < scm.effect("weight", "mpg", 2500, 3500).low < scm.effect("weight", "mpg", 2500, 3500).high < -2
    assert scm.sample(5000, seed=0).mpg.mean() == pytest.approx(cars.mpg.mean(), rel=0.05)
