"""A trained model, through the library and the command line."""

import copy
import json
import re
import runpy
import shutil

import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import cvae_fast as cf
from tests.emulation import ROOT
from tests.samples import bar_values, command, draw_bars

VALUES = torch.tensor(bar_values(50, seed=1).to_numpy(), dtype=torch.float32)
IMAGES = draw_bars(VALUES)


@pytest.fixture(scope="module")
def model(bars_run):
    return cf.load(bars_run)


def test_it_learns_the_graph_the_concepts_and_the_pictures(model):
    assert list(model.graph.edges) == [("cause", "effect")]
    assert (model.encode(IMAGES) - VALUES).abs().mean() < 0.1
    assert cf.metrics.psnr(model.reconstruct(IMAGES), IMAGES / 255) > 30


@pytest.mark.parametrize("name", ["cause", "effect", "other"])
def test_counterfactuals_match_the_truth(model, name):
    truth = pd.DataFrame(VALUES.numpy(), columns=model.concepts).assign(**{name: torch.linspace(3, 13, 50).numpy()})
    if name == "cause":
        truth["effect"] = 2 + (truth["cause"] - 8) ** 2 / 3
    result = model.counterfactual(IMAGES, {name: truth[name].tolist()})
    assert (result.values - torch.tensor(truth.to_numpy())).abs().mean() < 0.15
    assert cf.metrics.error_ratio(result.images, draw_bars(truth) / 255, IMAGES / 255) < 0.05


def test_setting_an_effect_moves_nothing_else_and_setting_nothing_changes_nothing(model):
    assert torch.equal(model.counterfactual(IMAGES, {"effect": 5}).values[:, [0, 2]], model.encode(IMAGES)[:, [0, 2]])
    torch.testing.assert_close(model.counterfactual(IMAGES, {}).images, IMAGES / 255)


def test_samples_follow_the_intervened_distribution(model):
    drawn = model.sample(300, do={"cause": 11}, seed=0)
    assert drawn.values.mean(0).tolist() == pytest.approx([11, 5, 8], abs=0.6)
    assert drawn.values[:, 2].std() > 3
    assert torch.equal(drawn.images, model.sample(300, do={"cause": 11}, seed=0).images)
    assert cf.metrics.psnr(drawn.images, draw_bars(drawn.values) / 255) > 25


def test_the_noise_is_what_the_causes_do_not_explain(model):
    shifted = VALUES + torch.tensor([0, 1.5, 0])
    noise, moved = (model.noise(draw_bars(x)) for x in (VALUES, shifted))
    assert noise[:, 1].abs().mean() < 0.15
    assert (moved - noise).median(0).values.tolist() == pytest.approx([0, 1.5, 0], abs=0.3)
    torch.testing.assert_close(
        noise,
        torch.tensor(model.scm.noise(model.table(model.encode(IMAGES))).values),
        atol=1e-4,
        rtol=0,
        check_dtype=False,
    )


def test_a_saved_copy_is_a_run(model, tmp_path):
    model.save(tmp_path / "copy")
    assert torch.equal(cf.load(tmp_path / "copy").reconstruct(IMAGES), model.reconstruct(IMAGES))
    with pytest.raises(cf.InputError, match="overwrite"):
        model.save(tmp_path / "copy")
    assert command("report", tmp_path / "copy") is None


def test_every_form_of_images(model, bars_folder):
    path = bars_folder / "0000.png"
    pixels = draw_bars(bar_values())[:1]
    for images in ([path], str(path), [Image.open(path).convert("RGBA")], pixels / 255, pixels.numpy(), pixels[0]):
        torch.testing.assert_close(model.encode(images), model.encode(pixels))
    assert model.counterfactual(IMAGES[:0], {"cause": 3}).images.shape == (0, 1, 24, 16)


@pytest.mark.parametrize(
    ("images", "do", "message"),
    [
        (IMAGES, {"size": 1}, "unknown concept 'size'; the concepts are cause, effect, other"),
        (IMAGES, {"cause": [1, 2]}, "needs one value or 50"),
        (IMAGES, {"cause": float("nan")}, "not a finite number"),
        (IMAGES.float(), {}, r"must lie in 0\.\.1"),
        (["nowhere.png"], {}, "nowhere.png is not a readable image"),
    ],
)
def test_bad_arguments(model, images, do, message):
    with pytest.raises(cf.InputError, match=message):
        model.counterfactual(images, do)


def test_own_modules_wider_concepts_and_few_labels(tmp_path):
    def modules():
        encoder = nn.Sequential(nn.Flatten(), nn.LazyLinear(64), nn.ELU())
        return {"encoder": encoder, "decoder": nn.Sequential(nn.LazyLinear(64), nn.ELU(), nn.Linear(64, 24 * 16))}

    values = bar_values()
    data = cf.load_data(draw_bars(values), values.where(pd.Series(values.index % 4 == 0), axis=0))
    trained = cf.fit(data, out=tmp_path / "run", d=3, steps=400, **modules())
    assert (trained.encode(IMAGES) - VALUES).abs().mean() < 0.5
    assert torch.equal(cf.load(tmp_path / "run", **modules()).reconstruct(IMAGES), trained.reconstruct(IMAGES))
    with pytest.raises(cf.InputError, match="trained with its own encoder"):
        cf.load(tmp_path / "run")


def test_a_binary_effect_keeps_its_own_noise():
    values = bar_values()
    values["effect"] = 4.0 + 8 * (values["cause"] + values["other"][::-1].to_numpy() / 3 > 10.7)
    model = cf.fit(cf.load_data(draw_bars(values), values), graph=[("cause", "effect")], steps=300)
    images = draw_bars([[8, 4, 8], [8, 12, 8]])
    for cause, expected in ((8, [4, 12]), (13, [12, 12]), (3, [4, 4])):
        assert model.counterfactual(images, {"cause": cause}).values[:, 1].tolist() == pytest.approx(expected, abs=2)
    assert set(model.sample(50, seed=0).values[:, 1].round().tolist()) == {4, 12}


def test_evaluate_repeats_the_runs_scores(bars_run, capsys):
    assert command("evaluate", bars_run, "--json") is None
    scores, saved = json.loads(capsys.readouterr().out), json.loads((bars_run / "metrics.json").read_text())
    assert scores["concepts"] == saved["concepts"]
    assert scores["mic"] > 95
    assert scores["concepts"]["effect"]["effectiveness"] < 0.3


def test_intervene_draws_a_grid_or_an_animation(bars_run, bars_folder, tmp_path, capsys):
    start = "intervene", bars_run, bars_folder / "0000.png", bars_folder / "0001.png"
    assert command(*start, "--set", "cause=99", "--set", "other=3", "--out", tmp_path / "grid.png") is None
    printed = capsys.readouterr()
    assert "cause = 99 is outside the training range" in printed.err
    assert re.search(r"after +99 ", printed.out)
    assert command(*start, "--set", "cause=3:13:4", "--out", tmp_path / "sweep.gif") is None
    assert Image.open(tmp_path / "sweep.gif").n_frames == 4
    assert "the concepts are cause, effect, other" in command(*start, "--set", "x=1", "--out", tmp_path / "x.png")
    assert "would overwrite" in command(*start, "--set", "cause=3", "--out", bars_folder / "0001.png")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda x: x.replace(b'"format": 2', b'"format": 99'), "newer format 99"),
        ("config.json", lambda x: x[:40], "damaged"),
        ("model.safetensors", lambda x: x[:-100], "damaged"),
    ],
)
def test_damaged_and_newer_runs_say_so(bars_run, tmp_path, file, change, message):
    run = shutil.copytree(bars_run, tmp_path / "run")
    (run / file).write_bytes(change((run / file).read_bytes()))
    assert message in command("evaluate", run)


def test_the_report_keeps_names_as_text_and_states_doubts(tmp_path):
    name = "</script><img src=x onerror=alert(1)> $\\x$ 高さ"
    values = bar_values(100).rename(columns={"cause": name})
    cf.fit(cf.load_data(draw_bars(values), values), out=tmp_path / "run", steps=2)
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<img src=x" not in page
    assert "高さ is read poorly" in page
    assert "http" not in re.sub(r"base64,[^\"]*", "", page)


def test_the_example_learns_the_edge():
    A = runpy.run_path(ROOT / "examples" / "own_model.py")["model"].causal.A.abs()
    assert A[0, 1] > 10 * A[1, 0]


def test_the_augmentation_example_compares_fairly():
    worst = runpy.run_path(ROOT / "examples" / "augmentation.py")["results"]["worst group", "mean"]
    assert list(worst.index) == ["as it is", "resampled", "augmented", "a new, unbiased one"]
    assert worst["augmented"] > worst["as it is"] + 0.1


def test_info(capsys):
    assert command("info") is None
    assert re.search(
        r"backend cpu: available, instruction set \w+\nbackend triton: .+\nbackend cuda: ", capsys.readouterr().out
    )


@pytest.mark.parametrize("still", [nn.Module.eval, lambda module: module.requires_grad_(False)], ids=["eval", "frozen"])
def test_a_frozen_or_eval_mode_module_stays_untouched(still):
    pretrained, head = still(nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))), nn.Conv2d(4, 2, 3)
    before, head_before = copy.deepcopy(pretrained), head.weight.clone()
    cf.fit(cf.load_data(IMAGES, VALUES), graph=[], encoder=nn.Sequential(pretrained, head), steps=3)
    torch.testing.assert_close(pretrained.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [x.training for x in pretrained.modules()] == [x.training for x in before.modules()]
    assert not torch.equal(head.weight, head_before)


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("beta-vae", {"mechanism": "linear"}),
        ("conditional-vae", {"networks": "natural"}),
        ("causalvae-paper", {"mechanism": "nonlinear"}),
        ("original", {"encoder": nn.Flatten()}),
    ],
)
def test_an_option_that_a_method_would_ignore_is_an_error(method, option):
    with pytest.raises(cf.InputError, match=f"would ignore the option {next(iter(option))}"):
        cf.fit(cf.load_data(IMAGES, VALUES), method=method, **option)
