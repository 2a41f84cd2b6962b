"""Each way of failing raises its doubt, and no score rewards doing nothing."""

import itertools
import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

import cvae_fast as cf
from cvae_fast.scoring.held_out import HeldOut
from cvae_fast.scoring.judge import reduced
from cvae_fast.scoring.pairs import Pairs
from cvae_fast.scoring.realism import Realism
from tests.samples import bar_values, command, draw_bars


def lengths(images):
    """A perfect judge of bars."""
    return images[:, 0].unflatten(1, (3, 8))[:, :, 2:6].mean(2).sum(2)


def scores_of(model, data, judge=lengths):
    return cf.evaluate(model, data, judge, features=lengths)


def untrained(values, images=None):
    data = cf.load_data(draw_bars(values.iloc[:, :3]) if images is None else images, values)
    return cf.fit(data, method="conditional-vae", steps=1), data


@pytest.fixture(scope="module")
def data(bars_folder):
    return cf.load_data(bars_folder)


@pytest.fixture
def editing_by(bars_run, monkeypatch):
    """The trained model, with `spoil(given, true result)` for its edits."""

    def make(spoil):
        def edit(images, before, after):
            return spoil(images, draw_bars(model.values_of(after)) / 255)

        model = cf.load(bars_run)
        monkeypatch.setattr(model, "edit", edit)
        return model

    return make


def pasted(given, true):
    patches = torch.rand(len(true), 1, 6, 4, generator=torch.Generator().manual_seed(0)) < 0.3
    return torch.where(interpolate(patches.float(), true.shape[2:]) > 0, true.roll((1, 2), (0, 2)), true)


def test_a_trained_model_raises_no_doubt_even_for_an_exact_effect(bars_run):
    scores = json.loads((bars_run / "metrics.json").read_text())
    assert scores["doubts"] == []
    assert all(own["obeyed"] > 0.95 for own in scores["concepts"].values())


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_obeyed_is_the_fraction_of_the_way_that_an_edit_goes(editing_by, data, fraction):
    scores = scores_of(editing_by(lambda given, true: given.lerp(true, fraction)), data)
    assert [own["obeyed"] for own in scores["concepts"].values()] == pytest.approx([fraction] * 3, abs=0.02)
    # Half of a move and half of the way back leave a quarter, which is half of the edit.
    assert scores["concepts"]["other"]["reversibility"]["1"] == pytest.approx(1 - fraction, abs=0.05)
    assert sum("ghosts" in doubt for doubt in scores["doubts"]) == (0 if fraction == 1 else 3)
    assert bool(scores["doubts"]) == (fraction < 1)


def test_no_edit_earns_nothing_from_the_default_judge(editing_by, data):
    scores = cf.evaluate(editing_by(lambda given, _: given), data)
    for name, own in scores["concepts"].items():
        assert own["obeyed"] == 0
        assert own["effectiveness"] > 1
        assert {own[key] for key in ("minimality", "reversibility", "sharpness", "seams", "novelty")} == {None}
        assert any(f"Setting {name} is not obeyed" in doubt for doubt in scores["doubts"])
    assert scores["frechet"]["counterfactuals"] is None


@pytest.mark.parametrize(
    ("spoil", "doubt"),
    [
        (lambda _, true: avg_pool2d(true, 3, 1, 1), "Setting cause blurs"),
        (pasted, "Setting cause leaves patches unlike any real picture"),
        (lambda _, true: torch.cat([true[:, :, :16], true[:, :, 16:].roll(1, 0)], 2), "Setting cause moves other"),
    ],
    ids=["blur", "patches", "side effect"],
)
def test_a_spoiled_edit_raises_its_doubt(editing_by, data, spoil, doubt):
    assert any(doubt in found for found in scores_of(editing_by(spoil), data)["doubts"])


def test_blocks_and_noise_show_in_smooth_pictures():
    generator = torch.Generator().manual_seed(0)
    real, given, true = interpolate(torch.rand(120, 3, 6, 6, generator=generator), 32, mode="bicubic").split(40)
    blocks, noisy = interpolate(avg_pool2d(true, 4), 32), true + 0.05 * torch.randn(true.shape, generator=generator)
    fine, blocks, noisy = (Realism(real).scores(x, given, given) for x in (true, blocks, noisy))
    assert fine == pytest.approx({"sharpness": 1, "seams": 0, "novelty": 1}, abs=0.07)
    assert blocks["seams"] > 0.5
    assert noisy["sharpness"] > 2


def test_realism_takes_the_judges_reduced_pictures_of_any_shape():
    real, given, results = torch.rand(3, 20, 1, 10, 127, generator=torch.Generator().manual_seed(0))
    assert Realism(reduced(real)).scores(results, given, given)["novelty"] == pytest.approx(1, abs=0.1)


def test_an_untrained_model_is_doubted_and_told_so(bars_run, tmp_path, capsys):
    values = bar_values(200)
    np.savez(tmp_path / "bars.npz", images=draw_bars(values), labels=values.to_numpy())
    assert command("train", tmp_path / "bars.npz", "--graph", "", "--steps", 1, "--out", tmp_path / "run") is None
    scores, good = (json.loads((run / "metrics.json").read_text()) for run in (tmp_path / "run", bars_run))
    printed = "Doubts:" + "".join(f"\n- {doubt}" for doubt in scores["doubts"])
    assert printed in capsys.readouterr().out
    assert command("evaluate", tmp_path / "run") is None
    assert capsys.readouterr().out.rstrip().endswith(printed)
    for name, own in scores["concepts"].items():
        assert own["obeyed"] < 0.1
        assert own["minimality"] is None
        assert sum(name in doubt for doubt in scores["doubts"]) >= 2
    assert scores["composition"]["10"] >= scores["composition"]["1"] > 10 * good["composition"]["1"]
    assert scores["frechet"]["samples"] > 3 * scores["frechet"]["real"]


def test_a_rare_level_has_a_low_ceiling_and_must_be_obeyed_itself(monkeypatch):
    values = bar_values(4000).assign(other=12.0 * (np.arange(4000) % 46 == 0))
    model, data = untrained(values)

    def counterfactual(images, do, adds):
        new, ((name, values),) = lengths(images), do.items()
        column, values = new[:, model.concepts.index(name)], torch.tensor(values)
        column.copy_(values if adds else column.minimum(values))
        return model.sample(0)._replace(images=draw_bars(new) / 255, values=new)

    monkeypatch.setattr(model, "read", lengths)
    monkeypatch.setattr(model, "counterfactual", partial(counterfactual, adds=True))
    assert not any("Setting" in doubt for doubt in scores_of(model, data)["doubts"])
    monkeypatch.setattr(model, "counterfactual", partial(counterfactual, adds=False))
    scores = scores_of(model, data)
    own, share = scores["concepts"]["other"], data.test.labels[:, 2].mean().item() / 12
    bits = -share * np.log2(share) - (1 - share) * np.log2(1 - share)
    assert own["mic"] == own["mic_ceiling"] == pytest.approx(100 * bits, abs=0.01)
    assert (own["accuracy"], own["f1"], own["obeyed_by_level"]) == (1, 1, {"0": 1, "12": 0})
    assert any("Setting other to 12 is not obeyed" in doubt for doubt in scores["doubts"])


GRID = pd.DataFrame(itertools.product(np.arange(2.5, 14, 2), repeat=3), columns=["a", "b", "c"])


def test_a_grid_holds_true_pairs(monkeypatch):
    model, data = untrained(GRID)
    monkeypatch.setattr(model, "edit", lambda images, *_: images)
    scores = scores_of(model, data)
    assert [own["error_ratio"] for own in scores["concepts"].values()] == pytest.approx([1, 1, 1])
    assert sum("misses the true picture" in doubt for doubt in scores["doubts"]) == 3
    held_out = HeldOut(model, data)
    rows, partners = Pairs(held_out, torch.eye(3, dtype=torch.bool)).of(1, held_out.rows)
    assert (held_out.labels[rows] != held_out.labels[partners]).unique(dim=0).tolist() == [[False, True, False]]


@pytest.mark.parametrize("values", [GRID, GRID.iloc[:, :2]], ids=["one picture each", "several"])
def test_equal_labels_are_no_pair_where_more_varies(values):
    backgrounds = draw_bars(np.random.default_rng(0).uniform(0, 16, (len(GRID), 3))).roll(4, 2)
    model, data = untrained(values, torch.cat([draw_bars(GRID) // 4, backgrounds], 3))
    held_out = HeldOut(model, data)
    assert Pairs(held_out, torch.eye(values.shape[1], dtype=torch.bool)).of(0, held_out.rows) is None


def test_a_blind_judge_verifies_nothing(editing_by, data):
    scores = scores_of(editing_by(lambda _, true: true), data, lambda images: lengths(images) * torch.nan)
    assert scores["obeyed"] == 0
    assert sum("can hardly read" in doubt for doubt in scores["doubts"]) == 3


@pytest.mark.parametrize(("judge", "message"), [(lambda x: x.sum((1, 2, 3)), r"give \[\d+, 3\]"), ("mine", "function")])
def test_a_bad_judge(bars_run, data, judge, message):
    with pytest.raises(cf.InputError, match=message):
        scores_of(cf.load(bars_run), data, judge)
