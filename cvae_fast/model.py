"""CausalVAE and its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import networkx as nx
import torch
from torch import Tensor, nn

from cvae_fast.concept_model import ConceptModel, Latents, Options, Recipe
from cvae_fast.data.dataset import Data
from cvae_fast.data.images import as_floats
from cvae_fast.errors import InputError
from cvae_fast.graph import Graph
from cvae_fast.mechanisms import Mechanisms
from cvae_fast.nets import ConvEncoder, Decoder, ModuleDecoder, PatchDecoder
from cvae_fast.nets.decoder import PatchGrid
from cvae_fast.units import Units

# The first three are α, β and γ. Terms that are not listed weigh 1.
LOSS_WEIGHTS = {"acyclicity": 1.0, "label": 1.0, "mask": 0.1, "leakage": 20.0}
# The weight of the encoder's error on the labels, which would otherwise give way to thousands of pixels.
_SUPERVISION = 20.0
# Shares of training. The extra latents wait until the decoder draws the concepts, or they would stand in for them.
_REHEARSAL_STARTS, _EXTRAS_START = 0.15, 0.5
_CALIBRATION_PIXELS = 1 << 24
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
        self,
        graph: Graph,
        architecture: Architecture,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__(graph, architecture.image_shape)
        self.architecture = architecture
        n, shape, extra = len(graph), architecture.image_shape, architecture.extra
        self.latents = n * architecture.d + extra
        self.encoder = ConvEncoder(shape) if encoder is None else encoder
        self.decoder: Decoder = (
            PatchDecoder(shape, n * architecture.d, extra, architecture.patches)
            if decoder is None
            else ModuleDecoder(decoder, shape)
        )
        with torch.no_grad():  # also gives lazy modules their sizes
            features = self.encoder.eval()(torch.zeros(2, *shape))[0].numel()
            self.decoder.eval()(torch.zeros(2, self.latents))
        self.head = nn.Linear(features, 2 * self.latents)
        for parameter in self.head.parameters():
            parameter.data.mul_(0.1)
        self.mechanisms = Mechanisms(graph, architecture.d)
        self.prior_log_deviation = nn.Parameter(torch.zeros(n, 1))  # of p(z|u)
        self.train()

    @property
    def units(self) -> Units:
        return self.mechanisms.units

    @classmethod
    def for_data(cls, data: Data, learn_graph: Callable[[], Graph], options: Options) -> Self:
        graph, patches = learn_graph(), PatchGrid(data.image_shape).varying(data.train.chunks())
        if not patches:
            raise InputError("all the training images are the same")
        architecture = Architecture(data.image_shape, patches, options.d or 1, options.extra)
        model = cls(graph, architecture, options.encoder, options.decoder).cpu()
        model.units.calibrate(data.train.labels)
        model.mechanisms.fit(model.units.standardise(data.train.labels))
        sample = as_floats(data.train.sample(min(1024, _CALIBRATION_PIXELS // math.prod(data.image_shape)))[0])
        if isinstance(model.encoder, ConvEncoder):
            model.encoder.calibrate(sample)
        if isinstance(model.decoder, PatchDecoder):
            model.decoder.calibrate(sample, model._surcharges())
        return model

    @classmethod
    def from_config(
        cls, graph: Graph, architecture: dict[str, Any], encoder: nn.Module | None, decoder: nn.Module | None
    ) -> Self:
        return cls(graph, Architecture(**architecture), encoder, decoder)

    def _surcharges(self) -> Tensor:
        """What each latent costs the decoder to read. Where a cause and its effect would both do, a patch
        shows the effect, so causes cost up to double."""
        layers = list(nx.topological_generations(self.graph.reverse()))
        height = {name: level / max(1, len(layers) - 1) for level, names in enumerate(layers) for name in names}
        surcharges = 2 ** torch.tensor([height[name] for name in self.concepts]) * self.mechanisms.redundancy()
        return surcharges.repeat_interleave(self.architecture.d)

    def posterior(self, images: Tensor) -> Posterior:
        n, d, extra = len(self.concepts), self.architecture.d, self.architecture.extra
        features = self.encoder(images).flatten(1)
        with torch.autocast(images.device.type, enabled=False):
            eps, eps_log, mean, log = self.head(features.float()).split([n * d, n * d, extra, extra], dim=1)
        # Relative to the prior's deviation, which falls by orders of magnitude as training goes on.
        eps_log = eps_log.unflatten(1, (n, d)).tanh() + self.prior_log_deviation.detach()
        return Posterior(eps.unflatten(1, (n, d)), eps_log, mean, (log - 2).clamp(-8, 2))

    @property
    def noise_size(self) -> int:
        return self.latents + len(self.concepts) * (self.architecture.d + 2)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        """The terms of the objective, weighted, as batch means.

        `images` are in 0..1; `labels` are in their own units, NaN where unknown; `noise` is standard normal
        `[B,noise_size]`; `progress` runs from 0 to 1 over training.
        """
        n, d, extra = len(self.concepts), self.architecture.d, self.architecture.extra
        eps_noise, extra_noise, gate_noise, do_noise = noise.split([n * d, extra, n * d, 2 * n], dim=1)
        u = self.units.standardise(labels)
        known, centre = ~u.isnan()[..., None], u.nan_to_num()[..., None]

        q = self.posterior(images)
        eps = q.eps + q.eps_log_deviation.exp() * eps_noise.unflatten(1, (n, d))
        both, outputs, acyclicity = self.mechanisms.block(torch.cat([q.eps, eps]))
        (z_mean, z), z_hat = both.chunk(2), self.mechanisms.expected(outputs[: len(eps)])
        extras_on = _ramp(progress, _EXTRAS_START)
        others = extras_on * (q.extra + q.extra_log_deviation.exp() * extra_noise)

        # The decoder reads a concept's label where there is one: the encoder's errors differ from concept to
        # concept, and would otherwise decide which concepts the decoder trusts. Without a label, the pixels
        # still do not steer the concept, or it would become whatever code redraws the picture best.
        read = torch.where(known, z - z.mean(2, keepdim=True) + centre, z.detach())
        terms = self.decoder.losses(torch.cat([read.flatten(1), others], 1), images, gate_noise, progress)

        terms["kl_eps"] = _kl_to_standard(q.eps, q.eps_log_deviation)
        terms["kl_extra"] = extras_on * _kl_to_standard(q.extra, q.extra_log_deviation)
        # det(I − Aᵀ) = 1 on a DAG, so q(z|x) has the entropy of q(ε|x). The prior's deviation is fitted to
        # the error of q's mean, and q's own spread then follows it.
        log_deviation = self.prior_log_deviation
        spread = 0.5 * ((z - z_mean) / log_deviation.detach().exp()).square() - q.eps_log_deviation
        terms["kl_z"] = _mean_total(
            known * (_SUPERVISION * _gaussian_loss(z_mean - centre, log_deviation) + spread - 0.5)
        )
        tolerance = self.mechanisms.variance + (2 * log_deviation.detach()).exp()
        terms["mask"] = _mean_total((z_mean - z_hat).square() / (2 * tolerance))
        terms["label"] = self.mechanisms.label_loss(u)
        terms["acyclicity"] = acyclicity

        terms["leakage"] = _dependence(extras_on * q.extra, read.detach().mean(2))
        few = slice(None, None, _REHEARSED_ONE_IN)
        terms["rehearsal"] = self._rehearsal(read[few].detach(), others[few].detach(), do_noise[few], progress)
        return {name: LOSS_WEIGHTS.get(name, 1) * term for name, term in terms.items()}

    def _rehearsal(self, z: Tensor, extra: Tensor, noise: Tensor, progress: Tensor) -> Tensor:
        """The encoder reads the decoder's pictures of random interventions. Trained on real pictures alone,
        it would infer an effect from its causes, and misread any picture in which the effect was set."""
        with torch.no_grad():
            picks, amounts = noise.chunk(2, dim=1)
            values = self.units.at_share(torch.special.ndtr(amounts)[..., None])[..., 0]
            z = self.mechanisms.intervene(z, picks == picks.amax(1, keepdim=True), values)
            pictures = self.draw(Latents(z, extra))
        error = self.mechanisms.causal(self.posterior(pictures).eps) - z
        # Absolute error, so that the decoder's failures pull no harder than a real picture does.
        pull = (
            _SUPERVISION
            * _ramp(progress, _REHEARSAL_STARTS)
            / (_REHEARSED_ONE_IN * self.prior_log_deviation.detach().exp())
        )
        return _mean_total(pull * error.abs())

    def recipe(self, rows: int) -> Recipe:
        # The mechanisms come fitted to the labels, and only follow along.
        slow = [*self.mechanisms.parameters()]
        groups = [
            {"params": [*self.encoder.parameters(), *self.head.parameters()], "lr": 1.5e-3},
            {"params": slow, "lr": 1e-5},
            {"params": [self.prior_log_deviation], "lr": 0.02},
            *self.decoder.parameter_groups(),
        ]
        return Recipe(groups, steps=max(4000, 3 * rows // 64))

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


def _dependence(extra: Tensor, values: Tensor) -> Tensor:
    """A kernel estimate, unbiased, that is zero when E[extra | values] is. Pairs come from groups of 32 rows,
    so that a batch gives the same however it is shared among processes."""
    rows, n = torch.arange(len(values), device=values.device), values.shape[1]
    pairs = (rows[:, None] // 32 == rows // 32) & (rows[:, None] != rows)
    kernel = values @ values.T + (-(values[:, None] - values).square().sum(2) / n).exp()
    return _mean_total(pairs * kernel * (extra @ extra.T)) / (31 * n**0.5)


def _ramp(progress: Tensor, start: Tensor | float) -> Tensor:
    """From 0 to 1 over a tenth of training. A term that came in at once would meet Adam unprepared."""
    return (10 * (progress - start)).clamp(0, 1).square()
