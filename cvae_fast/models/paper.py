"""CausalVAE by the paper's own procedure: A is learned along with the pictures."""

import math
from dataclasses import dataclass
from typing import Self

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from cvae_fast import ops
from cvae_fast.causal.discovery.columns import check_columns
from cvae_fast.causal.graph import from_records, strongest_edges
from cvae_fast.causal.units import Units
from cvae_fast.data.dataset import Data, Split
from cvae_fast.layers import CausalLayer, MaskLayer
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.config import Config
from cvae_fast.models.interface import GraphLearner, Latents, Options
from cvae_fast.models.losses import kl_to_standard, mean_total
from cvae_fast.models.mixture import Mixture
from cvae_fast.nets.encoder import log_deviation_of
from cvae_fast.nets.parts import Groups


@dataclass(frozen=True)
class PaperConfig(Config):
    prior_deviation: float = 0.1  # of p(z|u), in deviations of the labels
    label: float = 100.0  # β; with γ = 1. Much less, and the pull of p(z|u) holds A at zero.
    acyclicity: tuple[float, float] = (30.0, 3e5)  # α rises, as the penalty of the paper's augmented Lagrangian does
    causal_rate: float = 0.01
    weakest_edge: float = 0.2
    moments: int = 41  # at which A is kept


class PaperCausalVAE(BackboneModel):
    """The encoder gives ε, z = (I − Aᵀ)⁻¹ε, and the loss is −ELBO + α·H(A) + β·l_u + γ·l_m.

    Concepts of every kind are numbers to it.
    """

    config: PaperConfig
    config_type = PaperConfig
    takes_prior_knowledge = True
    required: Tensor  # [n,n]
    history: Tensor  # [moments,n,n]

    def build(self) -> int:
        n, config = len(self.concepts), self.config
        self._units, self.causal, self.mask = Units(self.variables), CausalLayer(n), MaskLayer(n, config.d)
        self.mixture = Mixture(n * config.d + config.extra)
        self.register_buffer("required", torch.zeros(n, n, dtype=torch.bool))
        self.register_buffer("history", torch.zeros(config.moments, n, n))
        return n * config.d

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        options.refuse("mechanism", networks=("auto", "scene"))
        check_columns(data.train.labels.double().numpy(), data.concepts)
        model = cls.calibrated(data, from_records(data.concepts, []), options)
        if options.knowledge:
            model.required.copy_(torch.from_numpy(options.knowledge.required))
            model.causal.allowed.copy_(torch.from_numpy(options.knowledge.allowed))
        return model

    @property
    def units(self) -> Units:
        return self._units

    @property
    def noise_size(self) -> int:
        return self.concept_latents + self.config.extra

    def parameter_groups(self) -> Groups:
        return [{"params": [*self.causal.parameters(), *self.mask.parameters()], "lr": self.config.causal_rate}]

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        config, A, features = self.config, self.causal.A, self.encoder(images)
        own_noise, extra_noise = noise.tensor_split([self.concept_latents], 1)
        mean, spread = self.encoder.concepts(features)
        log_deviation = log_deviation_of(spread)
        eps = self._by_concept(mean + log_deviation.exp() * own_noise)
        z, from_parents, h = ops.causal_block(A, eps, *self.mask.weights)
        extra, extra_log_deviation = self.encoder.extras(features, z.flatten(1))
        latents = torch.cat([z.flatten(1), extra + extra_log_deviation.exp() * extra_noise], 1)

        u = self.units.standardise(labels)
        known, u = ~u.isnan(), u.where(~u.isnan(), z.detach().mean(2))
        # On a DAG the solve keeps volumes, so z has the entropy of ε.
        narrowing = self._by_concept(log_deviation) - math.log(config.prior_deviation)
        kl_z = 0.5 * (((z - u[..., None]) / config.prior_deviation).square() - 1) - narrowing
        first, last = config.acyclicity
        self.history.index_copy_(0, (progress * (config.moments - 1)).ceil().long().view(1), A.detach().abs()[None])
        return self.decoder.losses(latents, images, noise[:, :0], progress) | {
            "kl_eps": mean_total(kl_to_standard(mean, log_deviation)),
            "kl_z": mean_total(known[..., None] * kl_z),
            "kl_extra": mean_total(kl_to_standard(extra, extra_log_deviation)),
            "mask": mean_total((z - from_parents).square()),
            "label": config.label * mean_total(known * (u - u @ A).square()),
            "acyclicity": first * (last / first) ** progress * h,
        }

    @torch.no_grad()
    def finish(self, split: Split, steps: int) -> None:
        super().finish(split, steps)
        z, extra = self.latents_of(split, Mixture.MOST_POINTS)[0]
        self.mixture.fit(torch.cat([(z - self.causal.A.T @ z).flatten(1), extra], 1))
        weights, required, history = (x.cpu().numpy() for x in (self.causal.A, self.required, self.history))
        self.graph = strongest_edges(self.concepts, weights, self.config.weakest_edge, required)
        self.graph.graph["history"] = history[
            : max(2, np.count_nonzero(history.sum((1, 2))) + 1)
        ]  # if it stopped early

    def infer(self, images: Tensor) -> Latents:
        features = self.encoder(images)
        z = self.causal(self._by_concept(self.encoder.concepts(features)[0]))
        return Latents(z, self.encoder.extras(features, z.flatten(1))[0])

    def noise_in(self, images: Tensor) -> Tensor:
        return self._by_concept(self.encoder.concepts(self.encoder(images))[0]).mean(2) * self.units.scale

    def values_of(self, latents: Latents) -> Tensor:
        return self.units.restore(latents.z.mean(2))

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        """The mask layer carries the change, one generation at a time. What it leaves unexplained stays."""
        z, A = latents.z, self.causal.A
        reach = torch.from_numpy(nx.to_numpy_array(nx.transitive_closure_dag(self.graph), self.concepts, weight=""))
        moves = (~chosen & (chosen.float() @ reach.to(z) > 0))[..., None]
        result = torch.where(chosen[..., None], z + (self.units.standardise(values) - z.mean(2))[..., None], z)
        unexplained = z - self.mask(A, z)
        for _ in range(nx.dag_longest_path_length(self.graph, weight="")):
            result = torch.where(moves, unexplained + self.mask(A, result), result)
        return latents._replace(z=result)

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        eps, extra = self.mixture.sample(len(values), generator).tensor_split([self.concept_latents], 1)
        return self.intervene(Latents(self.causal(self._by_concept(eps)), extra), chosen, values)

    def _by_concept(self, latents: Tensor) -> Tensor:
        return latents.unflatten(1, (len(self.concepts), -1))
