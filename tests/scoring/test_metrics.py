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


FACTORS = np.random.default_rng(0).normal(size=(4000, 2))
MIXED = FACTORS @ np.array([[1, 1], [1, -1]])
NOISE = np.random.default_rng(1).normal(size=(4000, 3))


def test_mcc_ignores_order_sign_scale_and_spare_codes():
    assert cf.metrics.mcc(np.c_[NOISE, -3 * FACTORS[:, ::-1] + 7], FACTORS) == pytest.approx(1)
    assert cf.metrics.mcc(MIXED, FACTORS) == pytest.approx(0.5**0.5, abs=0.02)
    assert cf.metrics.mcc(FACTORS[:, [0, 0]], FACTORS) == pytest.approx(0.5, abs=0.02)
    assert cf.metrics.mcc(np.ones((4000, 2)), FACTORS) == 0


def test_dci_tells_its_three_faults_apart():
    assert cf.metrics.dci(-FACTORS[:, ::-1], FACTORS) == pytest.approx((1, 1, 1), abs=0.01)
    assert cf.metrics.dci(MIXED, FACTORS) == pytest.approx((0, 0, 1), abs=0.01)
    # Each factor is the sum of two codes of the four: one bit of the possible two.
    halves = np.c_[FACTORS + NOISE[:, :2], FACTORS - NOISE[:, :2]]
    assert cf.metrics.dci(halves, FACTORS) == pytest.approx((1, 0.5, 1), abs=0.01)
    assert cf.metrics.dci(NOISE, FACTORS).informativeness < 0.01
    assert cf.metrics.dci(np.ones((4000, 2)), FACTORS) == (0, 0, 0)


def test_dci_is_perfect_for_factors_that_go_together():
    factors = np.c_[FACTORS[:, 0], FACTORS[:, 0] + 0.1 * FACTORS[:, 1]]
    assert cf.metrics.dci(factors, factors) == pytest.approx((1, 1, 1), abs=0.01)


def test_f1_counts_a_rare_level_fully():
    assert cf.metrics.f1([0] * 100, [0] * 98 + [1] * 2) == pytest.approx(98 / 198)
    assert cf.metrics.f1([0, 2, 1, 0, 0, 1], [0, 1, 2, 0, 1, 2]) == pytest.approx(0.8 / 3)


def test_the_frechet_distance_has_its_closed_form():
    assert cf.metrics.frechet_distance(MIXED, MIXED + np.array([3, 4])) == pytest.approx(25)
    first, second = FACTORS * [1, 3], MIXED * [2, 1] + NOISE[:, :1]
    a, b = np.cov(first.T), np.cov(second.T)
    spreads = np.trace(a + b) - 2 * np.sqrt(np.linalg.eigvals(a @ b).real).sum()
    assert cf.metrics.frechet_distance(first, second) == pytest.approx(spreads + np.sum((first - second).mean(0) ** 2))
    wide = NOISE.reshape(4, -1)  # far more features than rows
    assert cf.metrics.frechet_distance(wide, 2 * wide - wide.mean(0)) == pytest.approx(wide.var(0, ddof=1).sum())


@pytest.mark.parametrize("metric", ["mcc", "dci", "f1", "frechet_distance"])
def test_shapes_that_do_not_match(metric):
    with pytest.raises(cf.InputError, match="got"):
        getattr(cf.metrics, metric)(FACTORS, NOISE[:9])
