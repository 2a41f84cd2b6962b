"""Edits a picture by the difference that its new concepts make to a denoiser."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cvae_fast.data.pixels import ImageShape, as_floats
from cvae_fast.models.concepts import ConceptLatents
from cvae_fast.models.config import Config, Sweep
from cvae_fast.models.losses import mean_total
from cvae_fast.models.recipe import Recipe, RowChooser
from cvae_fast.nets.denoiser import Denoiser
from cvae_fast.nets.parts import Grid, blurred


class Diffusion(nn.Module):
    """Inversion-free editing, after FlowEdit (Kulikov et al., 2024). The given picture and the result get the same
    noise, at falling levels, and what the denoiser misses of the first is kept in the second. That is the abduction
    of the pixels' own noise. The denoiser sees the picture itself, so its changes land where the eyes and lips are.

    It is told little more of a binary concept than its level. Large degrees are so closely correlated that it would
    learn their small differences, and fail on a mixture that it has not seen.
    """

    average: Tensor
    contrast: Tensor
    focus: Tensor

    def __init__(self, image_shape: ImageShape, concept_latents: int, config: Config) -> None:
        super().__init__()
        self._grid, self._settings, self._budget = Grid(image_shape), config.editing, config.budget
        self.network = Denoiser(self._grid, concept_latents, config.networks)
        self.register_buffer("average", torch.zeros(image_shape))
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("focus", torch.ones(1, *image_shape))

    def calibrate(self, average: Tensor, contrast: Tensor, regions: Tensor) -> None:
        """`regions` `[concepts,H,W]` say how much each concept changes each pixel."""
        shown = (regions / regions.mean((1, 2), keepdim=True).clamp(min=1e-9)).mean(0)
        self.focus.copy_(1 + self._settings.focus * (blurred(shown[None, None], 2 * self._grid.side - 1) - 1))
        self.average.copy_(average)
        self.contrast.copy_(contrast)

    def recipe(self, z: ConceptLatents, read: Callable[[Tensor], Tensor], discrete: Tensor, steps: int) -> Recipe:
        """`read` is the encoder. Rare levels in the labels `discrete` are seen more often."""
        settings, budget, focus = self._settings, self._budget, self._grid.cells(self.focus)
        sizes = [1, len(z.binary), focus.numel()]

        def terms(images: Tensor, labels: Tensor | None, noise: Tensor, progress: Tensor | None) -> dict[str, Tensor]:
            of_level, of_concepts, of_pixels = noise.split(sizes, 1)
            with torch.no_grad():
                states = None if labels is None else z.coding.states_of(labels)
                told, clean = z.on_levels(z.of(read(images), states), states, *settings.levelling), self._cells(images)
                told = z.flat(told + (settings.level_noise * z.binary * of_concepts)[..., None])
            level = (settings.log_noise[0] + settings.log_noise[1] * of_level[:, 0]).exp()
            noisy = torch.addcmul(clean, self._shaped(of_pixels), self.network.deviation_of(level))
            errors = ((self.network(noisy, level, told) - clean).square() * focus).sum((1, 2, 3))
            return {"denoising": mean_total(errors / level)}

        def error(images: Tensor) -> Tensor:
            noise = torch.randn(len(images), sum(sizes), generator=torch.Generator().manual_seed(0))
            return terms(as_floats(images.to(focus.device)), None, noise.to(focus.device), None)["denoising"]

        return Recipe(
            terms,
            self.network.parameter_groups(),
            steps,
            sum(sizes),
            budget.batch_size,
            budget.betas,
            (budget.warm_up, budget.decay),
            error,
            choose_rows=_balancing(discrete),
        )

    def edit(
        self,
        images: Tensor,
        change: Tensor,
        before: Tensor,
        after: Tensor,
        z: ConceptLatents,
        read: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Gently, and then boldly for any picture in which the encoder `read`s a binary concept at its old level."""

        def missed(pictures: Tensor, rows: Tensor | slice) -> Tensor:
            wrong = -z.expected(read(pictures)) * after[rows].sign()
            return wrong.where(z.binary[:, None] & (before != after)[rows], -torch.inf).amax((1, 2))

        result = self._swept(self._settings.gentle, images, change, before, after, z, read)
        miss, margin = missed(result, slice(None)), self._settings.bold_margin
        is_large = change.abs().mean((1, 2, 3)) > self._settings.bold_change
        if len(rows := (is_large & (miss > margin)).nonzero()[:, 0]):
            bold = self._swept(self._settings.bold, images[rows], change[rows], before[rows], after[rows], z, read)
            better = missed(bold, rows) < miss[rows] - margin
            result[rows[better]] = bold[better]
        return result

    def _swept(
        self,
        sweep: Sweep,
        images: Tensor,
        change: Tensor,
        before: Tensor,
        after: Tensor,
        z: ConceptLatents,
        read: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Stays within the reach of the decoder's `change`. As it goes, the encoder `read`s the result,
        and guidance grows for each concept that is not yet where it should be, those that should stay included."""
        settings, grid, generator = self._settings, self._grid, torch.Generator().manual_seed(0)
        size = blurred(blurred(change.abs().mean(1, keepdim=True), 2 * grid.side + 1), grid.side + 1)
        reach = _soft_step(size / size.amax((2, 3), keepdim=True).clamp(min=1e-9) / settings.reach, 4)
        changed, binary = (before != after).any(2), z.binary[:, None]
        # The decoder reads degrees, and on a mixture of them that it has not seen it is no place to start from.
        start = reach * ~(changed & z.binary).any(1)[:, None, None, None]
        source, result = self._cells(images), (images + start * change).clamp(0, 1)
        was, wanted = (z.on_levels(x, None, *settings.levelling) for x in (before, after))
        push = settings.guidance * (after - before) * z.coding.discrete[:, None]
        for iteration, value in enumerate(np.geomspace(*sweep.noise_levels, sweep.iterations)):
            if iteration % 2 == 0:
                draw = self._shaped(torch.randn(1, source[0].numel(), generator=generator)).to(source.device)
            level = source.new_full((len(source),), value)
            noise = (-1) ** iteration * draw * self.network.deviation_of(level)
            if iteration:
                push = self._steered(sweep, push, z.expected(read(result)), before, after, z)
            # Guidance extends a short step between real concepts: the network has never seen ones beyond them.
            strength, target = push.abs().amax((1, 2), keepdim=True).clamp(min=1e-3), self._cells(result) + noise
            clean, nearby = (
                self.network(target, level, z.flat(x)) for x in (wanted, wanted - (1 + binary) * push / strength)
            )
            guidance = grid.pictures(strength[..., None] * (clean - nearby))
            guidance = guidance.mean(1, keepdim=True).lerp(guidance, settings.colour_guided)
            limit = (1 + guidance.square().mean(1, keepdim=True) / settings.largest_push**2).rsqrt()
            denoised = grid.pictures(clean) + limit * guidance
            if iteration >= sweep.redraws:
                missed = grid.pictures(source - self.network(source + noise, level, z.flat(was)))
                denoised += self._detail_kept(result - images) * missed
            proposal = images.lerp(self.average + self.contrast * denoised, reach)
            result = result.lerp(proposal, sweep.step_size).clamp(0, 1)
        return result

    def _detail_kept(self, change: Tensor) -> Tensor:
        """Where the picture has changed, its old detail would be a ghost."""
        settings, moved = self._settings, blurred(change.abs().mean(1, keepdim=True), self._grid.side + 1)
        partly, wholly = (_soft_step(moved / at, power) for at, power in zip(settings.dropped_at, (2, 4), strict=True))
        return (1 - settings.residue_dropped * partly) * (1 - wholly)

    def _steered(
        self, sweep: Sweep, push: Tensor, seen: Tensor, before: Tensor, after: Tensor, z: ConceptLatents
    ) -> Tensor:
        """A binary concept that is set is pushed only towards its level. Less so if the encoder is seldom sure of
        that level, or the picture would be distorted before the encoder was content."""
        (setting, holding), within, side = self._settings.feedback, self._settings.held_within, after.sign()
        most = sweep.most_guidance * after.abs().clamp(max=1).sqrt()
        towards = side * (side * (push + setting * (after - seen))).clamp(min=0).minimum(most)
        drift = after.clamp(-within, within) - seen.clamp(-within, within)
        held = (push + holding * drift).clamp(-sweep.most_holding, sweep.most_holding)
        others = (setting * (after - seen)).clamp(-sweep.most_guidance, sweep.most_guidance)
        return torch.where(z.binary[:, None], torch.where(before != after, towards, held), others)

    def _cells(self, images: Tensor) -> Tensor:
        return self._grid.cells((images - self.average) / self.contrast)

    def _shaped(self, noise: Tensor) -> Tensor:
        return noise.unflatten(1, (*self._grid.fine, -1)).movedim(3, 1)


def _soft_step(x: Tensor, steepness: int) -> Tensor:
    return 1 - (-x.pow(steepness).clamp(max=30)).exp()


def _balancing(labels: Tensor) -> RowChooser | None:
    """Each level of each column gets the same share of the batches, and rows without a label keep theirs."""
    if not labels.shape[1]:
        return None
    weights = torch.zeros(labels.shape, dtype=torch.float64)
    for weight, column in zip(weights.T, labels.T, strict=True):
        known = ~column.isnan()
        _, levels, counts = column[known].unique(return_inverse=True, return_counts=True)
        weight.fill_(1)[known] = (known.sum().double() / len(counts) / counts[levels]).clamp(max=20)
    rows_weights = weights.mean(1).numpy()

    def choose(rows: NDArray[np.int64], noise: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.choice(rows, len(noise), p=rows_weights[rows] / rows_weights[rows].sum())

    return choose
