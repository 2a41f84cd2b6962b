"""CausalVAE and its loss."""

from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor, nn

from cvae_fast.causal.scm import Mechanisms
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.interface import GraphLearner, Latents, Options
from cvae_fast.models.losses import SUPERVISION, dependence, gaussian_loss, kl_to_standard, mean_total, ramp
from cvae_fast.models.mixture import Mixture
from cvae_fast.nets import Features, GatedPatchDecoder

# The first three are α, β and γ. Terms that are not listed weigh 1.
LOSS_WEIGHTS = {"acyclicity": 1.0, "label": 1.0, "mask": 0.1, "leakage": 20.0}
# Shares of training. In a scene, the extra latents wait until the decoder draws the concepts, or they would
# stand in for them.
_REHEARSAL_STARTS, _EXTRAS_START = 0.15, 0.5
_REHEARSED_ONE_IN = 4


class CausalVAE(BackboneModel):
    """A VAE whose concepts follow the DAG `graph`. `cf.fit` makes and trains one."""

    takes_prior_knowledge = True
    guards_effects = True

    def build(self) -> None:
        graph, architecture = self.graph, self.architecture
        self.mechanisms = Mechanisms(graph, architecture.d, linear=architecture.mechanism == "linear")
        self.prior_log_deviation = nn.Parameter(torch.zeros(len(graph), 1))  # of p(z|u)
        self.extra_mixture = Mixture(architecture.extra)

    @property
    def units(self) -> Units:
        return self.mechanisms.units

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        model = cls.calibrated(data, learn_graph(options.mechanism), options)
        model.mechanisms.fit(model.units.standardise(data.train.labels))
        if isinstance(model.decoder, GatedPatchDecoder):
            model.decoder.price.mul_(model._surcharges())
        return model

    def _surcharges(self) -> Tensor:
        """What each latent costs the decoder to read. Where a cause and its effect would both do, a patch
        shows the effect, so causes cost up to double."""
        layers = list(nx.topological_generations(self.graph.reverse()))
        height = {name: level / max(1, len(layers) - 1) for level, names in enumerate(layers) for name in names}
        surcharges = 2 ** torch.tensor([height[name] for name in self.concepts]) * self.mechanisms.redundancy()
        return surcharges.repeat_interleave(self.architecture.d)

    def posterior(self, features: Features) -> tuple[Tensor, Tensor]:
        """The mean and log deviation of q(ε | x), `[B,n,d]`."""
        eps, spread = (x.unflatten(1, (len(self.concepts), -1)) for x in self.encoder.concepts(features))
        # Relative to the prior's deviation, which falls by orders of magnitude as training goes on.
        return eps, spread.tanh() + self.prior_log_deviation.detach()

    @property
    def noise_size(self) -> int:
        return 2 * self.concept_latents + self.architecture.extra + 2 * len(self.concepts)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        n, d, extras = len(self.concepts), self.architecture.d, self.architecture.extra
        eps_noise, extra_noise, gate_noise, do_noise = noise.split([n * d, extras, n * d, 2 * n], dim=1)
        u = self.units.standardise(labels)
        known, centre = ~u.isnan()[..., None], u.nan_to_num()[..., None]

        features = self.encoder(images)
        eps_mean, eps_log_deviation = self.posterior(features)
        eps = eps_mean + eps_log_deviation.exp() * eps_noise.unflatten(1, (n, d))
        both, outputs, acyclicity = self.mechanisms.block(torch.cat([eps_mean, eps]))
        (z_mean, z), z_hat = both.chunk(2), self.mechanisms.expected(outputs[: len(eps)])

        # The decoder reads a concept's label where there is one: the encoder's errors differ from concept to
        # concept, and would otherwise decide which concepts the decoder trusts. Without a label, the pixels
        # still do not steer the concept, or it would become whatever code redraws the picture best.
        read = torch.where(known, z - z.mean(2, keepdim=True) + centre, z.detach())
        extra_mean, extra_log_deviation = self.encoder.extras(features, read.flatten(1))
        in_use = ramp(progress, _EXTRAS_START) if self.architecture.networks == "scene" else 1
        extra = in_use * (extra_mean + extra_log_deviation.exp() * extra_noise)
        terms = self.decoder.losses(torch.cat([read.flatten(1), extra], 1), images, gate_noise, progress)

        terms["kl_eps"] = mean_total(kl_to_standard(eps_mean, eps_log_deviation))
        terms["kl_extra"] = mean_total(in_use * kl_to_standard(extra_mean, extra_log_deviation))
        # det(I − Aᵀ) = 1 on a DAG, so q(z|x) has the entropy of q(ε|x). The prior's deviation is fitted to
        # the error of q's mean, and q's own spread then follows it.
        log_deviation = self.prior_log_deviation
        spread = 0.5 * ((z - z_mean) / log_deviation.detach().exp()).square() - eps_log_deviation
        terms["kl_z"] = mean_total(known * (SUPERVISION * gaussian_loss(z_mean - centre, log_deviation) + spread - 0.5))
        tolerance = self.mechanisms.variance + (2 * log_deviation.detach()).exp()
        terms["mask"] = mean_total((z_mean - z_hat).square() / (2 * tolerance))
        terms["label"] = self.mechanisms.label_loss(u)
        terms["acyclicity"] = acyclicity

        terms["leakage"] = dependence(in_use * extra_mean, read.detach().mean(2))
        if self.guards_effects:
            few = slice(None, None, _REHEARSED_ONE_IN)
            terms["rehearsal"] = self._rehearsal(read[few].detach(), extra[few].detach(), do_noise[few], progress)
        return {name: LOSS_WEIGHTS.get(name, 1) * term for name, term in terms.items()}

    def _rehearsal(self, z: Tensor, extra: Tensor, noise: Tensor, progress: Tensor) -> Tensor:
        """The encoder reads the decoder's pictures of random interventions. Trained on real pictures alone,
        it would infer an effect from its causes, and misread any picture in which the effect was set."""
        with torch.no_grad():
            picks, amounts = noise.chunk(2, dim=1)
            values = self.units.at_share(torch.special.ndtr(amounts)[..., None])[..., 0]
            z = self.mechanisms.intervene(z, picks == picks.amax(1, keepdim=True), values)
            pictures = self.draw(Latents(z, extra))
        error = self.mechanisms.causal(self.posterior(self.encoder(pictures))[0]) - z
        # Absolute error, so that the decoder's failures pull no harder than a real picture does.
        pull = (
            SUPERVISION
            * ramp(progress, _REHEARSAL_STARTS)
            / (_REHEARSED_ONE_IN * self.prior_log_deviation.detach().exp())
        )
        return mean_total(pull * error.abs())

    def parameter_groups(self) -> list[dict[str, Any]]:
        # The mechanisms come fitted to the labels, and only follow along.
        return [
            {"params": [*self.mechanisms.parameters()], "lr": 1e-5},
            {"params": [self.prior_log_deviation], "lr": 0.02},
        ]

    def finish(self, split: Split) -> None:
        super().finish(split)
        self.extra_mixture.fit(self.latents_of(split, Mixture.MOST_POINTS)[0].extra)

    def infer(self, images: Tensor) -> Latents:
        features = self.encoder(images)
        z = self.mechanisms.causal(self.posterior(features)[0])
        return Latents(z, self.encoder.extras(features, z.flatten(1))[0])

    def values_of(self, latents: Latents) -> Tensor:
        return self.units.restore(latents.z.mean(2))

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        return latents._replace(z=self.mechanisms.intervene(latents.z, chosen, self.units.standardise(values)))

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        uniform = torch.rand(values.shape, generator=generator).to(values.device)
        extra = self.extra_mixture.sample(len(values), generator)
        return Latents(self.mechanisms.sample(uniform, chosen, self.units.standardise(values)), extra)


class PlainCausalVAE(CausalVAE):
    """Without the decoder's gates and the encoder's rehearsal."""

    guards_effects = False


class PaperCausalVAE(PlainCausalVAE):
    """The paper's form: plain, and with linear mechanisms."""

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        return super().for_data(data, learn_graph, options._replace(mechanism="linear"))
