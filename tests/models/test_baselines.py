"""The baselines, and the table that compares them."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import torch

import cvae_fast as cf
from cvae_fast.models.baselines.base import best_assignment
from cvae_fast.models.interface import Options
from cvae_fast.models.methods import named
from cvae_fast.train import loop
from cvae_fast.train.batches import Batches
from tests.samples import bar_values, command, draw_bars

VALUES = bar_values()
IMAGES = draw_bars(VALUES)
DATA = cf.load_data(IMAGES, VALUES)
UNSUPERVISED = ["beta-vae", "ladder-vae", "causalvae-unsup"]


@pytest.mark.parametrize("method", [*UNSUPERVISED, "dc-ign", "conditional-vae", "causalvae-paper"])
def test_each_learns_the_pictures_and_obeys_the_interface(method, tmp_path):
    trained = cf.fit(DATA, out=tmp_path / "run", method=method, steps=1000 if method == "dc-ign" else 300)
    model = cf.load(tmp_path / "run")
    assert torch.equal(model.encode(IMAGES), trained.encode(IMAGES))
    average = (IMAGES / 255).mean(0).expand_as(IMAGES)
    assert cf.metrics.psnr(model.reconstruct(IMAGES), IMAGES / 255) > cf.metrics.psnr(average, IMAGES / 255) + 5
    assert torch.corrcoef(torch.stack([model.encode(IMAGES)[:, 2], torch.tensor(VALUES["other"])]))[0, 1] > 0.5
    longer, shorter = (model.counterfactual(IMAGES, {"other": value}).images[..., 16:, :] for value in (12, 4))
    assert longer.mean() > shorter.mean()
    assert model.sample(5, do={"other": 9}, seed=0).values[:, 2].tolist() == [9] * 5


@pytest.mark.parametrize("method", UNSUPERVISED)
def test_labels_only_name_an_unsupervised_methods_latents(method):
    shuffled = cf.load_data(IMAGES, VALUES.sample(frac=1, random_state=0))
    first, second = (cf.fit(data, method=method, steps=5, extra=4, networks="scene") for data in (DATA, shuffled))
    assert torch.equal(first.reconstruct(IMAGES), second.reconstruct(IMAGES))


def test_the_assignment_is_the_best_one_and_not_the_greedy_one():
    a, b, noise = torch.randn(3, 400, generator=torch.Generator().manual_seed(0))
    labels, code = torch.stack([a, a + 0.8 * b], 1), torch.stack([noise, a + 0.3 * b, a - 0.4 * b], 1)
    assert best_assignment(code, labels).tolist() == [2, 1]


def test_dc_ign_trains_on_groups_in_which_one_concept_changes():
    model = named("dc-ign").for_data(DATA, None, Options())
    batches = Batches(
        DATA.train, torch.arange(len(DATA.train)), replace(model.recipe(1), batch_size=512), 0, model.device
    )
    _, labels, noise, _ = batches(0, 0)
    spreads = labels.view(-1, 8, 3).std(1)[noise[::8, -4:].argmax(1) == 2].mean(0)
    assert spreads[2] > 10 * spreads[:2].max()


def test_compare_goes_on_after_a_stop_and_writes_three_tables(bars_folder, tmp_path, capsys, monkeypatch):
    arguments = ["compare", bars_folder, "--out", tmp_path, "--seeds", 2, "--method", "beta-vae", "--steps", 60]
    record, records = loop.Journal.record, []

    def stop_in_the_second_run(journal, names, losses):
        records.append(len(losses))
        if len(records) == 4:
            raise OSError("stopped")
        record(journal, names, losses)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Journal, "record", stop_in_the_second_run)
    assert "stopped" in command(*arguments)
    assert command(*arguments) is None
    assert records == [50, 10, 50, 10, 10]

    runs = (tmp_path / f"beta-vae-{seed}" for seed in (0, 1))
    mic = pd.Series([json.loads((run / "metrics.json").read_text())["mic"] for run in runs])
    printed = capsys.readouterr().out
    assert f"| beta-vae | {mic.mean():.1f} ± {mic.std():.1f} |" in printed
    assert "beta-vae: latents were matched" in printed
    assert rf"beta-vae & {mic.mean():.1f} $\pm$ {mic.std():.1f} &" in (tmp_path / "comparison.tex").read_text()
    assert pd.read_csv(tmp_path / "comparison.csv")["mic_deviation"].tolist() == pytest.approx([mic.std()])
    assert "other settings" in command(*arguments[:-1], 70)
    assert "other data" in command(*arguments, "--concepts", "cause,other")
    assert "unknown method 'gan'" in command(*arguments, "--method", "gan")


def test_the_papers_procedure_learns_a_with_the_pictures(tmp_path):
    values = VALUES.assign(effect=16 - VALUES["cause"] + VALUES["effect"] / 8)
    data, images = cf.load_data(draw_bars(values), values), draw_bars(values[:50])
    cf.fit(data, out=tmp_path / "run", method="causalvae-paper", forbid=[("effect", "cause")], steps=250)
    model = cf.load(tmp_path / "run")
    history = model.graph.graph["history"]
    assert list(model.graph.edges) == [("cause", "effect")]
    assert history[0].max() == 0 < history[1, 0, 1] < history[-1, 0, 1]
    assert "A during training" in (tmp_path / "run" / "report.html").read_text()
    low, high = (model.counterfactual(images, {"cause": value}).values for value in (4, 12))
    assert (low - high)[:, 1].mean() == pytest.approx(8, abs=2)
    assert torch.equal(low[:, 2], high[:, 2])
