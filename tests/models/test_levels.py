"""A class in words and a yes/no effect, from the sheet to the pictures."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cvae_fast as cf
from tests.samples import command, draw_bars

LENGTHS = {"ball": 13, "box": 3, "can": 8}


def scene(count, seed):
    rng = np.random.default_rng(seed)
    dark = rng.uniform(2, 14, count)
    lamp = np.where(dark + 0.7 * rng.normal(size=count) > 8, "on", "off")
    return pd.DataFrame({"shape": rng.choice([*LENGTHS], count), "dark": dark, "lamp": lamp})


def pictures(table):
    return draw_bars(table.assign(shape=table["shape"].map(LENGTHS), lamp=12.0 * (table["lamp"] == "on")))


TABLE = scene(40, seed=1)
IMAGES = pictures(TABLE)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table, run = scene(700, seed=0), tmp_path_factory.mktemp("levels") / "run"
    cf.fit(cf.load_data(pictures(table), table), out=run, steps=500)
    return run


def test_words_are_levels(run):
    model = cf.load(run)
    assert model.levels == {"shape": ["ball", "box", "can"], "lamp": ["off", "on"]}
    assert list(model.graph.edges) == [("dark", "lamp")]
    assert model.table(model.encode(IMAGES))[["shape", "lamp"]].to_dict() == TABLE[["shape", "lamp"]].to_dict()
    wanted = TABLE.assign(shape=["box", "can"] * 20)
    result = model.counterfactual(IMAGES, {"shape": wanted["shape"].tolist()})
    assert cf.metrics.error_ratio(result.images, pictures(wanted) / 255, IMAGES / 255) < 0.02
    for value in ("cone", 0.4):
        with pytest.raises(cf.InputError, match="is not a level of 'shape'; its levels are ball, box"):
            model.counterfactual(IMAGES, {"shape": value})


def test_a_yes_no_effect_is_never_half_on(run):
    model, sweep = cf.load(run), {"dark": torch.linspace(5, 11, 40)}
    for images, values in (model.counterfactual(IMAGES, sweep), model.sample(40, sweep, seed=0)):
        assert set(values[:, 2].tolist()) == {0, 1}
        assert set(values[:, 0].tolist()) == {0, 1, 2}
        assert (images[:, 0, 18:22, :12].mean((1, 2)) - values[:, 2]).abs().max() < 0.1


def test_known_labels_replace_the_encoders_values(run):
    result = cf.load(run).counterfactual(IMAGES, {"shape": "box"}, labels=TABLE.assign(dark=9.0))
    assert result.values[:, 1].tolist() == pytest.approx([9] * 40)


def test_the_command_line_and_the_report_show_words(run, tmp_path, capsys):
    Image.fromarray(IMAGES[0, 0].numpy()).save(tmp_path / "a.png")
    assert command("intervene", run, tmp_path / "a.png", "--set", "shape=can", "--out", tmp_path / "b.png") is None
    assert "can" in capsys.readouterr().out.split("after")[1]
    assert "ball" in (run / "report.html").read_text()
