"""Pictures that their labels describe only in part."""

from dataclasses import replace

import pytest
import torch

import cvae_fast as cf
from cvae_fast.models.config import Editing
from cvae_fast.models.mixture import Mixture
from cvae_fast.models.regions import Regions
from cvae_fast.nets.decoder import with_retoned_detail
from cvae_fast.nets.detail import DetailCode
from cvae_fast.train import loop


def clouds(count, seed=0):
    """Random colour fields of 12 × 14 pixels, and the brightness by which each is to be multiplied."""
    generator = torch.Generator().manual_seed(seed)
    fields = torch.nn.functional.interpolate(torch.rand(count, 3, 3, 3, generator=generator), (12, 14), mode="bilinear")
    return fields / fields.amax((1, 2, 3), keepdim=True), 0.3 + 0.7 * torch.rand(count, 1, 1, 1, generator=generator)


def test_they_are_redrawn_and_keep_their_content_under_an_intervention(tmp_path):
    fields, brightness = clouds(2000)
    cf.fit(
        cf.load_data(fields * brightness, brightness.flatten(1), ["brightness"]),
        out=tmp_path / "run",
        steps=500,
        batch_size=64,
    )
    model, (fields, brightness) = cf.load(tmp_path / "run"), clouds(100, seed=1)
    images, new = fields * brightness, brightness.flip(0)
    assert cf.metrics.psnr(model.reconstruct(images), images) > 26
    result = model.counterfactual(images, {"brightness": new}).images
    assert cf.metrics.error_ratio(result, fields * new, images) < 0.15
    torch.testing.assert_close(model.counterfactual(images, {}).images, images)
    assert (model.sample(200, {"brightness": 0.5}, seed=0).images.mean() - 0.5 * fields.mean()).abs() < 0.03


@pytest.mark.parametrize(("shape", "extra"), [((1, 1, 9), 0), ((3, 37, 150), None)])
def test_any_size(shape, extra):
    images, labels = torch.rand(40, *shape), torch.rand(40, 2)
    model = cf.fit(cf.load_data(images, labels, size=shape[2]), graph=[], extra=extra, steps=2)
    assert model.reconstruct(images).shape == images.shape
    assert model.sample(0).images.shape == model.counterfactual(images[:0], {}).images.shape == (0, *shape)


def test_a_dimmed_picture_keeps_the_texture_that_its_drawing_lacks():
    drawing = 0.8 * clouds(4)[0]
    images = drawing + 0.1 * torch.rand(drawing.shape, generator=torch.Generator().manual_seed(0))
    result = with_retoned_detail(images, drawing, drawing / 2, 0.1)
    assert cf.metrics.error_ratio(result, images / 2, drawing / 2) < 0.01


def test_a_large_change_in_one_half_leaves_the_texture_of_the_other():
    drawing = 0.8 * clouds(4)[0]
    images = drawing + 0.1 * torch.rand(drawing.shape, generator=torch.Generator().manual_seed(0))
    result = with_retoned_detail(images, drawing, drawing * (torch.arange(14) < 7), 0.1)
    torch.testing.assert_close(result[..., :6], images[..., :6])


def test_an_effect_is_edited_only_where_it_shows_unless_a_picture_has_it_elsewhere():
    regions, (left, right) = Regions(2, (1, 7, 38), Editing()), torch.zeros(2, 1, 1, 7, 38)
    left[..., :8], right[..., 30:] = 1, 1
    regions.confine(1, left + 1e-4, torch.full_like(left, 0.01))
    after, changed = torch.cat([left + 0.2 * right] * 2 + [right]), torch.tensor([[0, 1], [1, 1], [0, 1]]).bool()
    torch.testing.assert_close(regions.confined(0 * after, after, changed), torch.cat([left, after[1:]]))


@pytest.mark.parametrize(("texture", "only_dims"), [(0, False), (0.2, False), (0.2, True)])
def test_a_large_change_that_the_decoder_would_blur_goes_to_the_denoiser(texture, only_dims):
    generator = torch.Generator().manual_seed(0)
    lit, grain = torch.rand(200, 1, 1, 1, generator=generator).round(), torch.rand(200, 1, 12, 14, generator=generator)
    ground, band = torch.linspace(0.15, 0.55, 14) + texture * (grain - 0.5), 0.3 * (torch.arange(12) < 5)[:, None]
    images = torch.where(lit > 0, ground, ground / 2 if only_dims else ground + band)
    data = cf.load_data(images, lit.flatten(1), ["lit"])
    model = cf.fit(data, networks="natural", extra=0, steps=100)
    model.editor._config = replace(model.config, pictured="auto")
    model.editor._settings = replace(model.config.editing, fewest_rows=0, fewest_steps=0, subtle_residue=torch.inf)
    with torch.no_grad():
        model.editor.survey(model, data.train, 100)
    assert model.editor.subtle.tolist() == [texture > 0 and not only_dims]


def test_the_detail_code_holds_what_residues_share_and_little_else():
    patterns, noise = torch.randn(2, 300, 3, 8, 12, generator=torch.Generator().manual_seed(0))
    tints, detail = patterns[..., :1, :1].expand_as(noise), DetailCode(3, 4)
    detail.fit([tints + 0.1 * noise])
    assert (detail(tints) - tints).abs().max() < 0.05
    assert detail(noise).var() < 0.1


def test_the_mixture_leaves_the_gap_between_clusters_empty():
    torch.manual_seed(0)
    mixture = Mixture(2)
    mixture.fit(0.1 * torch.randn(1000, 2) + 2 * (torch.rand(1000, 1) < 0.25))
    samples = mixture.sample(2000, None)
    assert (samples[:, 0] > 1).float().mean() == pytest.approx(0.25, abs=0.05)
    assert (samples - 1).norm(dim=1).min() > 0.6


def test_with_few_pictures_training_stops_before_it_harms_others():
    generator, progress = torch.Generator().manual_seed(0), []
    fields, brightness = clouds(160)
    images = (fields * brightness + 0.15 * torch.randn(fields.shape, generator=generator)).clamp(0, 1)
    data, unseen = cf.load_data(images[:60], brightness[:60].flatten(1)), images[60:]
    long, short = cf.fit(data, steps=3000, callback=progress.append), cf.fit(data, steps=100)
    assert progress[-1].step < 3000
    for redraw in (lambda x: x.decode(x.infer(unseen)).detach(), lambda x: x.reconstruct(unseen)):
        assert cf.metrics.psnr(redraw(long), unseen) > cf.metrics.psnr(redraw(short), unseen) - 0.3


def test_the_denoiser_edits_is_saved_and_resumes_with_the_same_bits(tmp_path, monkeypatch):
    def stop_while_denoising(progress):
        if "denoising" in progress.losses and progress.step > 300:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    fields, brightness = clouds(400)
    dark = brightness < 0.65
    data = cf.load_data(fields * torch.where(dark, 0.5, 1), dark.flatten(1).float(), ["dark"])
    options = {"networks": "natural", "steps": 200}
    unbroken = cf.fit(data, **options)
    with pytest.raises(KeyboardInterrupt):
        cf.fit(data, out=tmp_path / "run", callback=stop_while_denoising, **options)
    cf.fit(data, out=tmp_path / "run", resume=True, **options)
    model, images = cf.load(tmp_path / "run"), clouds(50, seed=1)[0]
    assert model.editor.subtle.all()
    result = model.counterfactual(images, {"dark": 1}).images
    assert torch.equal(result, unbroken.counterfactual(images, {"dark": 1}).images)
    assert cf.metrics.error_ratio(result, images / 2, images) < 0.15
    torch.testing.assert_close(model.counterfactual(images, {"dark": 0}).images, images)

    with monkeypatch.context() as patch:  # a sample that comes out bright is edited
        drawn, decode = [images], model.decode
        patch.setattr(model, "decode", lambda latents: drawn.pop() if drawn else decode(latents))
        assert cf.metrics.error_ratio(model.sample(50, {"dark": 1}, seed=0).images, images / 2, images) < 0.15

    idle = replace(model.config.editing.gentle, step_size=0)  # then it falls to the bold sweep
    model.editor.denoiser._settings = replace(model.config.editing, gentle=idle)
    assert cf.metrics.error_ratio(model.counterfactual(images, {"dark": 1}).images, images / 2, images) < 0.3
