import numpy as np
import pytest
import torch

import cvae_fast as cf


def test_every_reference_case(outside_data):
    reference = np.load(outside_data / "mic_reference.npz")
    cases = {key.split("/")[0] for key in reference}
    assert len(cases) == 24
    for case in cases:
        mic, _, tic = reference[f"{case}/mic_tic_ticnorm"]
        assert cf.metrics.mic_tic(reference[f"{case}/x"], reference[f"{case}/y"]) == pytest.approx((mic, tic), abs=1e-4)


def test_a_function_scores_one_and_noise_does_not():
    x, noise = np.random.default_rng(0).normal(size=(2, 600))
    assert cf.metrics.mic_tic(x, np.exp(x)) == pytest.approx((1, 1), abs=0.01)
    assert max(cf.metrics.mic_tic(x, noise)) < 0.2


def test_symmetric_and_takes_tensors_and_lists():
    x = torch.randn(200, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = x.sin().round().tolist()
    assert cf.metrics.mic_tic(x, y) == cf.metrics.mic_tic(y, x)


def test_a_constant_scores_zero():
    assert cf.metrics.mic_tic(np.arange(50), np.ones(50)) == (0, 0)


@pytest.mark.parametrize("y", [[1, 2], [1, np.nan, 3], [[1, 2, 3]]])
def test_bad_vectors(y):
    with pytest.raises(ValueError, match="mic_tic"):
        cf.metrics.mic_tic([1, 2, 3], y)
