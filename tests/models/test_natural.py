"""Pictures that their labels describe only in part."""

import networkx as nx
import pytest
import torch

import cvae_fast as cf
from cvae_fast.causal.scm import Mechanisms
from cvae_fast.models.interventions import retoned, with_own_detail
from cvae_fast.models.mixture import Mixture
from cvae_fast.nets.detail import DetailCode


def clouds(count, seed=0):
    """Random colour fields of 12 × 14 pixels, and the brightness by which each is to be multiplied."""
    generator = torch.Generator().manual_seed(seed)
    fields = torch.nn.functional.interpolate(torch.rand(count, 3, 3, 3, generator=generator), (12, 14), mode="bilinear")
    return fields / fields.amax((1, 2, 3), keepdim=True), 0.3 + 0.7 * torch.rand(count, 1, 1, 1, generator=generator)


def test_they_are_redrawn_and_keep_their_content_under_an_intervention(tmp_path, bars_run):
    fields, brightness = clouds(2000)
    cf.fit(cf.load_data(fields * brightness, brightness.flatten(1), ["brightness"]), out=tmp_path / "run", steps=500)
    model, (fields, brightness) = cf.load(tmp_path / "run"), clouds(100, seed=1)
    assert (model.architecture.networks, cf.load(bars_run).architecture.networks) == ("natural", "scene")
    images, new = fields * brightness, brightness.flip(0)
    assert cf.metrics.psnr(model.reconstruct(images), images) > 26
    result = model.counterfactual(images, {"brightness": new}).images
    assert cf.metrics.error_ratio(result, fields * new, images) < 0.15
    torch.testing.assert_close(model.counterfactual(images, {}).images, images)
    assert (model.sample(200, {"brightness": 0.5}, seed=0).images.mean() - 0.5 * fields.mean()).abs() < 0.03


@pytest.mark.parametrize(("shape", "extra"), [((1, 1, 9), 0), ((3, 37, 150), None)])
def test_any_size(shape, extra):
    images, labels = torch.rand(40, *shape), torch.rand(40, 2)
    model = cf.fit(cf.load_data(images, labels, size=shape[2]), networks="natural", graph=[], extra=extra, steps=2)
    assert model.reconstruct(images).shape == images.shape
    assert model.sample(0).images.shape == model.counterfactual(images[:0], {}).images.shape == (0, *shape)


def test_a_dimmed_picture_keeps_the_texture_that_its_drawing_lacks():
    drawing = 0.8 * clouds(4)[0]
    images = drawing + 0.1 * torch.rand(drawing.shape, generator=torch.Generator().manual_seed(0))
    result = with_own_detail(*retoned(images, drawing, drawing / 2), drawing / 2)
    assert cf.metrics.error_ratio(result, images / 2, drawing / 2) < 0.01


def test_the_detail_code_holds_what_residues_share_and_little_else():
    patterns, noise = torch.randn(2, 300, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    tints, detail = patterns[..., :1, :1].expand_as(noise), DetailCode(3, 4)
    detail.fit([tints + 0.1 * noise])
    assert (detail(tints) - tints).abs().max() < 0.05
    assert detail(noise).var() < 0.1


def test_noise_shrinks_as_an_effect_nears_its_limit():
    torch.manual_seed(0)
    cause, noise = torch.randn(2, 3000)
    labels, mechanisms = torch.stack([cause, (2 * cause + noise / 2).sigmoid()], 1), Mechanisms(nx.DiGraph(["ab"]), 1)
    mechanisms.units.calibrate(labels)
    mechanisms.fit(z := mechanisms.units.standardise(labels))

    def error():
        result = mechanisms.intervene(z[..., None], torch.tensor([[True, False]]), z.flip(0))
        return (mechanisms.units.restore(result[..., 0])[:, 1] - (2 * cause.flip(0) + noise / 2).sigmoid()).abs().mean()

    fitted = error()
    mechanisms.spreads.fill_(1)
    assert fitted < 0.7 * error()


def test_the_mixture_leaves_the_gap_between_clusters_empty():
    torch.manual_seed(0)
    mixture = Mixture(2)
    mixture.fit(0.1 * torch.randn(1000, 2) + 2 * (torch.rand(1000, 1) < 0.25))
    samples = mixture.sample(2000, None)
    assert (samples[:, 0] > 1).float().mean() == pytest.approx(0.25, abs=0.05)
    assert (samples - 1).norm(dim=1).min() > 0.6
