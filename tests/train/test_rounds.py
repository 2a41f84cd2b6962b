"""The data sets the length of training."""

from functools import partial

import torch

import cvae_fast as cf
from cvae_fast.models.causal_vae import CausalVAE
from cvae_fast.models.config import Budget, Config
from cvae_fast.train import loop
from cvae_fast.train.matrices import Whitening
from tests.samples import bar_values, draw_bars

VALUES = bar_values(400)


def shorten(monkeypatch, first, whole):
    budget = Budget(steps=(whole,) * 3, first_steps=first)
    monkeypatch.setattr(CausalVAE, "config_type", partial(Config, budget=budget))


def bars(*concepts):
    return cf.load_data(draw_bars(VALUES), VALUES[[*concepts]])


def fit_until(last, data, **options):
    """The model, unless it is stopped after the step `last`; and each callback's progress."""

    def watch(progress):
        seen.append(progress)
        if progress.step == last:
            raise KeyboardInterrupt

    seen = []
    try:
        return cf.fit(data, callback=watch, **options), seen
    except KeyboardInterrupt:
        return None, seen


def test_pictures_that_their_labels_decide_take_one_round(tmp_path, monkeypatch):
    shorten(monkeypatch, 300, 750)
    data = bars("cause", "other")  # the effect follows from its cause
    model, seen = fit_until(None, data, graph=[])
    assert seen[-1][:2] == (300, 300)
    assert "kl_extra" not in seen[-1].losses
    monkeypatch.undo()
    model.save(tmp_path / "run")
    for each in (model, cf.load(tmp_path / "run")):
        assert cf.metrics.psnr(each.reconstruct(data.test.images), data.test.images / 255) > 33
        drawn = each.sample(8, seed=0)
        torch.testing.assert_close(each.encode(drawn.images), drawn.values, atol=0.4, rtol=0)


def test_an_unlabelled_bar_gets_a_second_round_which_resumes_with_the_same_bits(tmp_path, monkeypatch):
    shorten(monkeypatch, 100, 250)
    data, graph = bars("cause", "effect"), [("cause", "effect")]
    unbroken, seen = fit_until(None, data, graph=graph)
    assert [progress.steps for progress in seen] == [100] * 2 + [250] * 3
    assert unbroken.sample(64, seed=0).images[:, 0, 18].sum(1).std() > 2  # that bar's length

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("cvae_fast.train.write_report", lambda *_: None)
    monkeypatch.setattr("cvae_fast.train.evaluate", lambda *_: {})
    attempt = partial(fit_until, data=data, graph=graph, out=tmp_path / "run", resume=True)
    assert [attempt(last)[1][0].step for last in (50, 100, 200)] == [50, 100, 150]
    torch.testing.assert_close(attempt(None)[0].state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_unrelated_labels_skip_the_first_round_and_given_steps_are_all_taken():
    data = bars("cause", "effect")
    assert fit_until(50, data, graph=[])[1][0].steps == Budget().steps_for(len(data.train))
    _, seen = fit_until(None, bars(*VALUES), graph=[("cause", "effect")], steps=60)
    assert [progress[:2] for progress in seen] == [(42, 60), (50, 60), (60, 60)]


def test_whitening_fits_weights_that_correlated_inputs_hide():
    torch.manual_seed(0)
    inputs, truth = torch.randn(5, 64, 6) * torch.logspace(0, -2, 6), torch.randn(5, 6, 8)
    inputs = inputs @ torch.linalg.qr(torch.randn(6, 6)).Q
    rule = Whitening([weights := torch.zeros_like(truth, requires_grad=True)])
    for rate in torch.linspace(0.1, 0, 600):
        (inputs @ (weights - truth)).square().sum().backward()
        rule.step(rate)
    assert (weights - truth).norm() < 0.1 * truth.norm()
