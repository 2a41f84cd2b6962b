"""Labels on only a few of the pictures."""

import numpy as np
import torch

import cvae_fast as cf
from cvae_fast.train.unlabelled import Readings, read_unlabelled, under_prior
from tests.samples import bar_values, draw_bars

VALUES = bar_values()


def test_the_graph_the_mechanisms_and_the_encoder_learn_from_all_the_pictures():
    data = cf.load_data(draw_bars(VALUES), VALUES.where(VALUES.index.to_series() < 36))
    model, new = cf.fit(data, steps=250), bar_values(100, seed=1)
    assert list(model.graph.edges) == [("cause", "effect")]
    assert model.scm.rows == len(data.train)
    assert np.abs(model.encode(draw_bars(new)).numpy() - new.to_numpy()).mean() < 0.2


def test_labels_that_the_pictures_do_not_show_are_not_made_up():
    unrelated = bar_values(seed=1)
    assert read_unlabelled(cf.load_data(draw_bars(VALUES), unrelated.where(unrelated.index.to_series() < 40))) is None


def test_the_prior_mends_readings_and_leaves_labels():
    scm, truth = cf.SCM.fit(VALUES, [("cause", "effect")]), torch.tensor(VALUES.to_numpy())
    errors = torch.tensor([0.05, 0.6, 0.05]).double() * (torch.arange(len(truth)) >= 30)[:, None]
    read = truth + errors * torch.randn(truth.shape, generator=torch.Generator().manual_seed(0))
    result = under_prior(Readings(read, errors, torch.tensor([True, False, True])), scm)
    assert torch.equal(result[:30], truth[:30])
    assert (result - truth)[:, 1].abs().mean() < 0.4 * (read - truth)[:, 1].abs().mean()
