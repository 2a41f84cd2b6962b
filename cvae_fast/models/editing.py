"""From a picture and its new concepts to the counterfactual picture."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from cvae_fast.causal.scm import SCM
from cvae_fast.causal.variables import Binary, Categorical
from cvae_fast.data.dataset import Split
from cvae_fast.data.pixels import ImageShape, as_floats
from cvae_fast.models.concepts import ConceptLatents
from cvae_fast.models.config import Config
from cvae_fast.models.diffusion import Diffusion
from cvae_fast.models.interface import Latents
from cvae_fast.models.recipe import Recipe
from cvae_fast.models.regions import Regions
from cvae_fast.nets.decoder import retoned
from cvae_fast.nets.parts import blurred

if TYPE_CHECKING:
    from cvae_fast.models.causal_vae import CausalVAE

_SURVEYED_PIXELS, _MOST_SURVEYED, _FEWEST_SURVEYED = 1 << 24, 256, 16


class Editor(nn.Module):
    """Most concepts change a picture by far more than the decoder gets wrong, and its own edit is then right. A
    *subtle* one, such as a smile, does not, and its edit goes through the denoiser. A survey after training finds
    those, the continuous ones whose edit lands far enough off to be worth correcting, and where each effect shows.
    """

    subtle: Tensor  # [n]
    corrected: Tensor

    def __init__(self, latents: ConceptLatents, image_shape: ImageShape, config: Config) -> None:
        super().__init__()
        self._config, self._settings = config, config.editing
        wanted = config.denoiser and config.pictured != "scene"
        self.denoiser = Diffusion(image_shape, len(latents.slots), config) if wanted else None
        self.regions = Regions(len(latents.binary), image_shape, config.editing)
        for name in ("subtle", "corrected"):
            self.register_buffer(name, torch.zeros_like(latents.binary))

    def edit(self, model: "CausalVAE", images: Tensor, before: Latents, after: Latents) -> Tensor:
        changed = (before.z != after.z).any(2)
        subtle = (changed & self.subtle).any(1)
        if changed.any(1).all() and not subtle.any():  # the usual case, which needs no copies
            return self._by_decoder(model, images, before, after)
        result = images.clone()
        for rows, method in ((changed.any(1) & ~subtle, self._by_decoder), (subtle, self._by_denoiser)):
            if rows.any():
                result[rows] = method(
                    model, images[rows], *(Latents(x.z[rows], x.extra[rows]) for x in (before, after))
                )
        return result

    def _by_decoder(self, model: "CausalVAE", images: Tensor, before: Latents, after: Latents) -> Tensor:
        settings, decoded, changed = self._settings, model.decode(before), before.z != after.z

        def edited(z: Tensor) -> Tensor:
            redrawn = self.regions.confined(decoded, model.decode(after._replace(z=z)), changed.any(2))
            return model.decoder.edit(images, decoded, redrawn)

        asked, result, corrected = after.z, edited(after.z), changed & self.corrected[:, None]
        for _ in range(settings.corrections if corrected.any() else 0):
            miss = (after.z - model.outputs_of(result)).clamp(-0.5, 0.5)
            result = edited(asked := asked + settings.correction_gain * corrected * miss)
        return result

    def _by_denoiser(self, model: "CausalVAE", images: Tensor, before: Latents, after: Latents) -> Tensor:
        assert self.denoiser
        change = model.decode(after) - model.decode(before)
        return self.denoiser.edit(images, change, before.z, after.z, model.z, model.outputs_of)

    def survey(self, model: "CausalVAE", split: Split, steps: int) -> None:
        """Changes each concept in turn, and sees how the decoder's edit does."""
        settings, n, asked_for = self._settings, len(self.subtle), self._config.pictured == "natural"
        if not asked_for and (len(split) < settings.fewest_rows or steps < settings.fewest_steps):
            self.denoiser = None
            return
        count = min(_MOST_SURVEYED, max(_FEWEST_SURVEYED, _SURVEYED_PIXELS // (n * split.images[0].numel())))
        pixels, _ = split.take(split.by_labels()[:count])
        images, coding = as_floats(pixels.to(model.device)), model.scm.coding
        before, sizes = model.infer(images), []
        states, decoded = coding.likeliest(before.z), model.decode(before)
        error = (images - decoded).square()
        for i, only in enumerate(torch.eye(n, dtype=torch.bool, device=model.device)):
            wanted = states.where(~only, 1 - states) if model.z.binary[i] else _redrawn(model.scm, states, only)
            after = model.decode(before._replace(z=model.z.set_to(before.z, wanted, wanted != states, torch.inf)))
            toned, gain = retoned(decoded, after)
            change = (after - decoded).square()
            residue = (gain.square() * error * (after - toned).square()).sum() / change.square().sum()
            unblurred = after.addcmul(gain, images - decoded).clamp_(0, 1)
            result = model.decoder.edit(images, decoded, after)  # which overwrites `after`
            blurs = coding.discrete[i] and _detail(result, change) < settings.subtle_sharpness * _detail(
                unblurred, change
            )
            miss = (coding.likeliest(model.outputs_of(result)) - wanted)[:, i].abs()
            asked = (wanted - states)[:, i].abs()
            if isinstance(model.variables[i], (Binary, Categorical)):
                missed = (miss > 0).sum() > settings.subtle_failures * (asked > 0).sum()
            else:
                missed = miss.sum() > settings.subtle_miss * asked.sum()
            self.subtle[i] = asked_for or (~model.exact[i] & (missed | blurs | (residue > settings.subtle_residue)))
            off = miss.sum() > settings.corrected_miss * asked.sum()
            self.corrected[i] = off & ~(missed | coding.discrete[i] | model.exact[i])
            if model.guards_effects and model.scm.edges[:, i].any() and not model.exact[i]:
                self.regions.confine(i, change, error)
            sizes.append(change.mean((0, 1)).sqrt())
        if self.denoiser and self.subtle.any():
            self.denoiser.calibrate(model.encoder.average, model.encoder.contrast, torch.stack(sizes)[self.subtle])
        else:
            self.denoiser = None
            self.subtle.zero_()

    def recipe(self, model: "CausalVAE", split: Split, steps: int) -> Recipe | None:
        discrete = split.labels[:, (self.subtle & model.scm.coding.discrete).cpu()]
        steps = round(
            self._settings.denoiser_steps[math.prod(model.image_shape[1:]) > self._settings.small_picture] * steps
        )
        return self.denoiser.recipe(model.z, model.outputs_of, discrete, steps) if self.denoiser else None


def _detail(pictures: Tensor, change: Tensor) -> Tensor:
    """How much fine detail they have where the squared `change` is."""
    return (change.sqrt() * (pictures - blurred(pictures, 3)).abs()).sum()


def _redrawn(scm: SCM, states: Tensor, only: Tensor) -> Tensor:
    """With new noise for one concept. The result is like the training pictures, so the encoder is a fair judge."""
    uniform = torch.rand(states.shape, generator=torch.Generator().manual_seed(0)).to(states.device)
    return scm.intervene(states, only, scm.draw(uniform, ~only, states))
