"""CausalVAE and its loss."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import networkx as nx
import torch
from torch import Tensor

from cvae_fast.causal.fitting import fit_labels
from cvae_fast.causal.scm import SCM
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.concepts import ConceptLatents
from cvae_fast.models.editing import Editor
from cvae_fast.models.interface import GraphLearner, HeldBackError, Latents, Options
from cvae_fast.models.losses import dependence, kl_to_standard, mean_total, ramp
from cvae_fast.models.mixture import Mixture
from cvae_fast.models.recipe import Recipe, Terms
from cvae_fast.models.rounds import rounds_of
from cvae_fast.nets.encoder import Features


class CausalVAE(BackboneModel):
    """A VAE whose concepts follow the DAG `graph`. `cf.fit` makes and trains one."""

    takes_prior_knowledge = True
    guards_effects = True
    exact: Tensor  # [n]: effects that their causes decide exactly, and those causes
    uses_extras: Tensor  # false where the concepts alone have proved enough

    def build(self) -> int:
        config = self.config
        self.scm = SCM(self.variables, self.graph, config.mechanism == "linear", config.mechanisms)
        self.z = ConceptLatents(self.scm.coding, config.d)
        self.editor = Editor(self.z, self.image_shape, config)
        self.extra_mixture = Mixture(config.extra)
        self.register_buffer("exact", torch.zeros(len(self.concepts), dtype=torch.bool))
        self.register_buffer("uses_extras", torch.tensor(True))
        return len(self.z.slots)

    @property
    def units(self) -> Units:
        return self.scm.coding.units

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        model = cls.calibrated(data, learn_graph(options.mechanism or "nonlinear"), options)
        fit_labels(model.scm, data.train.labels)
        if cls.guards_effects:
            model._guard_effects()
        return model

    def _guard_effects(self) -> None:
        """A concept is dear to read as far as the others can stand in for it, as in a mechanism with little noise.
        Where a cause and its effect would both do, a patch shows the effect, so causes cost up to double."""
        objective, variance, edges = self.config.objective, self.scm.variance, self.scm.edges
        determined, exact = 1 / (1 + variance / objective.little_noise), variance < objective.exact_noise
        redundancy = torch.maximum(determined, (edges * determined).amax(1)).clamp(min=objective.least_redundancy)
        layers = list(nx.topological_generations(self.graph.reverse()))
        height = {name: level / max(1, len(layers) - 1) for level, names in enumerate(layers) for name in names}
        self.exact.copy_(exact | (edges & exact).any(1))
        penalties = 2 ** torch.tensor([height[name] for name in self.concepts]) * redundancy
        self.decoder.guard(*map(self.z.for_each_latent, (penalties, self.exact)))

    @property
    def noise_size(self) -> int:
        return self.concept_latents + self.config.extra + 1 + 2 * len(self.concepts)

    def recipe(self, rows: int) -> Recipe:
        return replace(super().recipe(rows), terms=self.terms(extras_start=0), later_terms=("denoising",))

    def rounds(self, whole: Recipe, split: Split, error_of: HeldBackError | None) -> Iterator[Recipe]:
        return rounds_of(self, whole, split, error_of)

    def terms(self, extras_start: float | None) -> Terms:
        """The objective, with the extra latents from that progress on, or never."""
        return partial(self, consistent=bool(self.exact.any()), extras_start=extras_start)

    def forward(
        self,
        images: Tensor,
        labels: Tensor,
        noise: Tensor,
        progress: Tensor,
        consistent: bool = False,
        extras_start: float | None = 0,
    ) -> dict[str, Tensor]:
        objective, states = self.config.objective, self.scm.coding.states_of(labels)
        sizes = [self.concept_latents, self.config.extra, 1, 2 * len(self.concepts)]
        gate_noise, extra_noise, coin, do_noise = noise.split(sizes, dim=1)
        features = self.encoder(images)
        outputs = self._outputs(features)

        # The decoder reads a concept's label where there is one: the encoder's errors differ from concept to
        # concept, and would otherwise decide which concepts the decoder trusts. Without a label, the pixels
        # still do not steer the concept, or it would become whatever code decodes to the picture best.
        z = self.z.of(outputs.detach(), states)
        flat = self.z.flat(z)
        extra, of_extras = flat[:, :0], {}
        if extras_start is not None:
            mean, log_deviation = self.encoder.extras(features, flat)
            in_use = ramp(progress, extras_start) if extras_start else 1
            kept = (torch.special.ndtr(coin) > objective.extra_dropout) | (progress > objective.dropout_ends)
            extra = in_use * kept * mean.addcmul(log_deviation.exp(), extra_noise)
            weight = objective.first_kl_weight ** (1 - progress / objective.kl_falls_until).clamp(min=0)
            of_extras["kl_extra"] = in_use * weight * mean_total(kl_to_standard(mean, log_deviation))
            of_extras["leakage"] = objective.leakage * dependence(in_use * mean, flat)

        terms = self.decoder.losses(torch.cat([flat, extra], 1), images, gate_noise, progress)
        terms["label"] = mean_total(self.z.label_loss(outputs, states, objective.label_smoothing))
        terms |= of_extras
        if consistent:
            few = slice(None, None, objective.consistency_one_in)
            error = self._consistency(Latents(z[few], extra[few].detach()), do_noise[few])
            terms["consistency"] = objective.consistency * ramp(progress, objective.consistency_starts) * error
        return terms

    def _consistency(self, latents: Latents, noise: Tensor) -> Tensor:
        """The encoder reads the decoder's pictures of random interventions. Trained on real pictures alone,
        it would infer an exact effect from its causes, and misread any picture in which the effect was set."""
        coding, units = self.scm.coding, self.units
        with torch.no_grad():
            picks, amounts = noise.chunk(2, dim=1)
            values = coding.states_of(units.low.lerp(units.high, torch.special.ndtr(amounts).double()))
            settable = self.exact & ~coding.discrete
            picks = picks.masked_fill(~settable, -torch.inf)
            chosen = settable & (picks == picks.amax(1, keepdim=True))
            z = self.z.set_to(latents.z, values, chosen, 0)
            pictures = self.decode(latents._replace(z=z))
        return mean_total(settable * (self._outputs(self.encoder(pictures)) - z)[..., 0].abs())

    @torch.no_grad()
    def finish(self, split: Split, steps: int) -> Recipe | None:
        super().finish(split, steps)
        needs_many = self.uses_extras or self.z.binary.any()
        (z, extra), labels = self.latents_of(split, Mixture.MOST_POINTS if needs_many else 1)
        self.extra_mixture.fit(extra)
        editing = self.config.editing
        self.z.calibrate(z, self.scm.coding.states_of(labels), editing.degree_quantiles, editing.least_degree)
        self.editor.survey(self, split, steps)
        self.config = replace(self.config, denoiser=self.editor.denoiser is not None)
        return self.editor.recipe(self, split, steps)

    def noise_in(self, images: Tensor) -> Tensor:
        return self.scm.noise_in_units(self.scm.coding.likeliest(self.outputs_of(images)))

    def outputs_of(self, images: Tensor) -> Tensor:
        """What the encoder gives in place of each concept's code, `[B,n,width]`."""
        return self._outputs(self.encoder(images))

    def read(self, images: Tensor) -> Tensor:
        return self.z.values_of(self.z.of(self.outputs_of(images)))

    def infer(self, images: Tensor) -> Latents:
        features = self.encoder(images)
        return self._with_extras(features, self.z.of(self._outputs(features)))

    def infer_given(self, images: Tensor, known: Tensor, labels: Tensor) -> Latents:
        features, states = self.encoder(images), self.scm.coding.states_of(labels)
        return self._with_extras(features, self.z.set_to(self.z.of(self._outputs(features)), states, known, 0))

    def values_of(self, latents: Latents) -> Tensor:
        return self.z.values_of(latents.z)

    def decode(self, latents: Latents) -> Tensor:
        return super().decode(latents._replace(z=self.z.flat(latents.z)))

    def edit(self, images: Tensor, before: Latents, after: Latents) -> Tensor:
        return self.editor.edit(self, images, before, after)

    def render(self, latents: Latents) -> Tensor:
        """The extra latents hold some of a subtle concept, so a drawn picture may show another level. It is edited."""
        pictures, coding = self.decode(latents), self.scm.coding
        if not (subtle := self.editor.subtle & coding.discrete).any():
            return pictures
        seen, states = self.infer(pictures), coding.likeliest(latents.z)
        wrong = subtle & (coding.likeliest(seen.z) != states)
        return self.edit(pictures, seen, seen._replace(z=self.z.set_to(seen.z, states, wrong, torch.inf)))

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        states = self.scm.coding.likeliest(latents.z)
        result = self.scm.intervene(states, chosen, self.scm.coding.states_of(values))
        changed = chosen | (result != states)
        return latents._replace(z=self.z.set_to(latents.z, result, changed, self.config.editing.sure_degree))

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        uniform = torch.rand(values.shape, generator=generator).to(values.device)
        states = self.scm.draw(uniform, chosen, self.scm.coding.states_of(values))
        z = self.z.set_to(self.scm.coding.codes_of(states), states, torch.ones_like(chosen), torch.inf)
        return Latents(z, self.extra_mixture.sample(len(values), generator)[:, : None if self.uses_extras else 0])

    def _outputs(self, features: Features) -> Tensor:
        return self.z.padded(self.encoder.concepts(features)[0])

    def _with_extras(self, features: Features, z: Tensor) -> Latents:
        flat = self.z.flat(z)
        return Latents(z, self.encoder.extras(features, flat)[0] if self.uses_extras else flat[:, :0])


class PlainCausalVAE(CausalVAE):
    """Without the decoder's gates, the consistency loss and the denoiser."""

    guards_effects = False

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        options.refuse(networks=("auto", "scene"))
        return super().for_data(data, learn_graph, options._replace(networks="scene"))
