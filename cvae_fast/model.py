"""CausalVAE and its loss."""

from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor, nn

from cvae_fast.concept_model import ConceptModel, Latents, Recipe
from cvae_fast.graph import Graph
from cvae_fast.mechanisms import Mechanisms
from cvae_fast.nets import ConvEncoder, Decoder, ModuleDecoder, PatchDecoder
from cvae_fast.units import Units

# α, β and γ of the objective. The other terms weigh 1.
LOSS_WEIGHTS = {"acyclicity": 1.0, "label": 1.0, "mask": 0.1}
_LEAKAGE = 20.0
_EXTRA = 4.0
_DREAM = 1.0
_REHEARSED_ONE_IN = 4


@dataclass(frozen=True)
class Architecture:
    image_shape: tuple[int, int, int]
    patches: list[int]  # those that the default decoder draws
    d: int = 1  # latents for each concept
    extra: int = 16  # latents for what the labels do not describe


class Posterior(NamedTuple):
    """q(ε | x), with ε `[B,n,d]`, and the same for the extra latents, `[B,extra]`."""

    eps: Tensor
    eps_log_deviation: Tensor
    extra: Tensor
    extra_log_deviation: Tensor


class CausalVAE(ConceptModel):
    """A VAE whose concepts follow the DAG `graph`. `cf.fit` makes and trains one.

    `encoder` is any module from images `[B,C,H,W]` in 0..1 to features `[B,...]`, and `decoder` any module
    from latents `[B, n·d + extra]` to logits `[B,C,H,W]`.
    """

    def __init__(
        self, graph: Graph, architecture: Architecture, encoder: nn.Module | None = None, decoder: nn.Module | None = None
    ) -> None:
        super().__init__(graph, architecture.image_shape)
        self.architecture = architecture
        n, shape, extra = len(graph), architecture.image_shape, architecture.extra
        self.latents = n * architecture.d + extra
        self.encoder = ConvEncoder(shape) if encoder is None else encoder
        self.decoder: Decoder = (
            PatchDecoder(shape, self.latents, architecture.patches) if decoder is None else ModuleDecoder(decoder, shape)
        )
        with torch.no_grad():  # also gives lazy modules their sizes
            features = self.encoder.eval()(torch.zeros(2, *shape))[0].numel()
            self.decoder.eval()(torch.zeros(2, self.latents))
        self.head = nn.Linear(features, 2 * self.latents)
        self.mechanisms = Mechanisms(graph, architecture.d)
        # The deviation of p(z|u) for real pictures and for rehearsed ones, as logarithms.
        self.prior_log_deviation = nn.Parameter(torch.zeros(2, n, 1))
        self.leak_detector = nn.Sequential(nn.Linear(n, 32), nn.ELU(), nn.Linear(32, max(extra, 1)))
        self.train()

    @property
    def units(self) -> Units:
        return self.mechanisms.units

    def calibrate(self, images: Tensor, labels: Tensor) -> None:
        """Takes scales from a sample of pictures in 0..1 and from all the labels, before training."""
        self.units.calibrate(labels)
        if isinstance(self.encoder, ConvEncoder):
            self.encoder.calibrate(images)
        if isinstance(self.decoder, PatchDecoder):
            # Where a cause and its effect would both do, the patch shows the effect, so causes cost more.
            # The extra latents cost most: they are for what no concept explains.
            layers = list(nx.topological_generations(self.graph.reverse()))
            price = {name: 2 ** (height / max(1, len(layers) - 1)) for height, names in enumerate(layers) for name in names}
            concepts = [price[name] for name in self.concepts for _ in range(self.architecture.d)]
            self.decoder.calibrate(images, torch.tensor(concepts + [_EXTRA] * self.architecture.extra))

    def posterior(self, images: Tensor) -> Posterior:
        n, d, extra = len(self.concepts), self.architecture.d, self.architecture.extra
        features = self.encoder(images).flatten(1)
        with torch.autocast(images.device.type, enabled=False):
            eps, eps_log, mean, log = self.head(features.float()).split([n * d, n * d, extra, extra], dim=1)
        # Relative to the prior's deviation, which falls by orders of magnitude as training goes on.
        eps_log = eps_log.unflatten(1, (n, d)).tanh() + self.prior_log_deviation[0].detach()
        return Posterior(eps.unflatten(1, (n, d)), eps_log, mean, log.clamp(-8, 2))

    @property
    def noise_size(self) -> int:
        return 2 * self.latents + 2 * len(self.concepts)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """The terms of the objective, weighted, as batch means.

        `images` are in 0..1; `labels` are in their own units, NaN where unknown; `noise` is standard normal
        `[B,noise_size]`; `progress` runs from 0 to 1 over training.
        """
        n, d, extra = len(self.concepts), self.architecture.d, self.architecture.extra
        eps_noise, extra_noise, gate_noise, do_noise = noise.split([n * d, extra, self.latents, 2 * n], dim=1)
        u = self.units.standardise(labels)
        known, centre = ~u.isnan()[..., None], u.nan_to_num()[..., None]

        q = self.posterior(images)
        eps = q.eps + q.eps_log_deviation.exp() * eps_noise.unflatten(1, (n, d))
        both, outputs, acyclicity = self.mechanisms.block(torch.cat([q.eps, eps]))
        (z_mean, z), z_hat = both.chunk(2), self.mechanisms.expected(outputs[: len(eps)])
        others = q.extra + q.extra_log_deviation.exp() * extra_noise

        # The decoder reads a concept's label where there is one: the encoder's errors differ from concept to
        # concept, and would otherwise decide which concepts the decoder trusts.
        read = torch.where(known, z - z.mean(2, keepdim=True) + centre, z)
        terms = self.decoder.losses(torch.cat([read.flatten(1), others], 1), images, gate_noise, progress)

        terms["kl_eps"] = _kl_to_standard(q.eps, q.eps_log_deviation) + _kl_to_standard(q.extra, q.extra_log_deviation)
        # det(I − Aᵀ) = 1 on a DAG, so q(z|x) has the entropy of q(ε|x). The prior's deviation is fitted to
        # the error of q's mean, and q's own spread then follows it.
        log_deviation = self.prior_log_deviation[0]
        spread = 0.5 * ((z - z_mean) / log_deviation.detach().exp()).square() - q.eps_log_deviation
        terms["kl_z"] = _mean_total(known * (_gaussian_loss(z_mean - centre, log_deviation) + spread - 0.5))
        tolerance = self.mechanisms.variance + (2 * log_deviation.detach()).exp()
        terms["mask"] = _mean_total((z_mean - z_hat).square() / (2 * tolerance))
        terms["label"] = self.mechanisms.label_loss(u)
        terms["acyclicity"] = acyclicity

        terms["leakage"] = self._leakage(read.detach().mean(2), q.extra)
        few = slice(None, None, _REHEARSED_ONE_IN)
        terms["rehearsal"] = self._rehearsal(read[few].detach(), q.extra[few].detach(), do_noise[few], progress)
        return {name: LOSS_WEIGHTS.get(name, 1) * term for name, term in terms.items()}

    def _leakage(self, values: Tensor, extra: Tensor) -> Tensor:
        """A detector learns E[extra | concepts], and the encoder is pushed to make that zero."""
        guess = self.leak_detector(values)[:, : extra.shape[1]]
        return _mean_total((guess - extra.detach()).square() + _LEAKAGE * guess.detach() * extra)

    def _rehearsal(self, z: Tensor, extra: Tensor, noise: Tensor, progress: Tensor) -> Tensor:
        """The encoder reads the decoder's pictures of random interventions. Trained on real pictures alone,
        it would infer an effect from its causes, and misread any picture in which the effect was set."""
        with torch.no_grad():
            picks, amounts = noise.chunk(2, dim=1)
            values = self.units.at_share(torch.special.ndtr(amounts)[..., None])[..., 0]
            z = self.mechanisms.intervene(z, picks == picks.amax(1, keepdim=True), values)
            pictures = self.draw(Latents(z, extra))
        error = self.mechanisms.causal(self.posterior(pictures).eps) - z
        return _DREAM * (progress > 0.25) * _mean_total(_gaussian_loss(error, self.prior_log_deviation[1])) / _REHEARSED_ONE_IN

    def recipe(self, rows: int) -> Recipe:
        # The mechanisms come fitted to the labels, and only follow along.
        slow = [*self.mechanisms.parameters()]
        groups = [
            {"params": [*self.encoder.parameters(), *self.head.parameters(), *self.leak_detector.parameters()], "lr": 1.5e-3},
            {"params": slow, "lr": 1e-5},
            {"params": [self.prior_log_deviation], "lr": 0.02},
            *self.decoder.parameter_groups(),
        ]
        return Recipe(groups, steps=max(6000, 3 * rows // 64))

    def infer(self, images: Tensor) -> Latents:
        q = self.posterior(images)
        return Latents(self.mechanisms.causal(q.eps), q.extra)

    def values_of(self, latents: Latents) -> Tensor:
        return self.units.restore(latents.z.mean(2))

    def draw(self, latents: Latents) -> Tensor:
        return self.decoder(torch.cat([latents.z.flatten(1), latents.extra], 1))

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        return latents._replace(z=self.mechanisms.intervene(latents.z, chosen, self.units.standardise(values)))

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        uniform = torch.rand(values.shape, generator=generator).to(values.device)
        extra = torch.randn(len(values), self.architecture.extra, generator=generator).to(values.device)
        return Latents(self.mechanisms.sample(uniform, chosen, self.units.standardise(values)), extra)


def _mean_total(terms: Tensor) -> Tensor:
    return terms.sum() / len(terms)


def _kl_to_standard(mean: Tensor, log_deviation: Tensor) -> Tensor:
    return _mean_total(0.5 * (mean.square() + (2 * log_deviation).exp() - 1) - log_deviation)


def _gaussian_loss(error: Tensor, log_deviation: Tensor) -> Tensor:
    return 0.5 * (error * (-log_deviation).exp()).square() + log_deviation
