"""Baselines that train on the pictures alone."""

import itertools
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from cvae_fast.data.dataset import Data
from cvae_fast.layers import CausalLayer
from cvae_fast.models.baselines.base import Baseline, Gaussian
from cvae_fast.models.interface import GraphLearner, Latents, Options
from cvae_fast.models.losses import kl_to_standard, mean_total

_BETA = 4.0
_RUNG_WIDTH, _WARM_UP = 64, 0.1


class BetaVAE(Baseline):
    """Higgins et al., 2017: a VAE whose KL term weighs β."""

    unsupervised = True

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        q = self.posterior(self.encoder(images))
        kl = mean_total(kl_to_standard(*q))
        return self.reconstruction(q.sample(noise), images, progress) | {"kl": _BETA * kl}


class UnsupervisedCausalVAE(Baseline):
    """Yang et al., 2021, without the mask layer and p(z|u): four latents for each node, and no others."""

    unsupervised = True

    @classmethod
    def for_data(cls, data: Data, learn_graph: GraphLearner, options: Options) -> Self:
        return super().for_data(data, learn_graph, options._replace(d=options.d or 4, extra=options.extra or 0))

    def build(self) -> int:
        self.causal = CausalLayer(len(self.concepts))
        return super().build()

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        q, h = self.posterior(self.encoder(images)), self.causal.acyclicity()
        terms = self.reconstruction(self._solved(q.sample(noise)), images, progress)
        return terms | {
            "kl": mean_total(kl_to_standard(*q)),
            "acyclicity": 3 * h + h * h / 2,
        }

    def infer(self, images: Tensor) -> Latents:
        return self.latents_from(self._solved(self.posterior(self.encoder(images)).mean))

    def prior_sample(self, noise: Tensor) -> Tensor:
        return self._solved(noise)

    def propagate(self, code: Tensor, fixed: Tensor, targets: Tensor) -> Tensor:
        result = torch.where(fixed, targets, code)
        for _ in self.concepts[1:]:
            change = self.causal.A.T @ self._nodes(result - code)
            result = torch.where(fixed, targets, code + nn.functional.pad(change.flatten(1), (0, self.config.extra)))
        return result

    def _nodes(self, inputs: Tensor) -> Tensor:
        return inputs[:, : self.concept_latents].unflatten(1, (len(self.concepts), -1))

    def _solved(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.causal(self._nodes(inputs)).flatten(1), inputs[:, self.concept_latents :]], 1)


class LadderVAE(Baseline):
    """Sønderby et al., 2016: three layers of latents, each half as wide as the one below. Inference weighs
    what comes up from the picture against what comes down from the prior by their precisions."""

    unsupervised = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sizes = [math.ceil(self.decoded_size / 2**level) for level in range(3)]
        self.up = nn.ModuleList(_mlp(width) for width in (self.encoder.width, _RUNG_WIDTH))
        self.evidence = nn.ModuleList(nn.Linear(_RUNG_WIDTH, 2 * size) for size in self._sizes[1:])
        self.down = nn.ModuleList(
            _mlp(above).append(nn.Linear(_RUNG_WIDTH, 2 * below)) for below, above in itertools.pairwise(self._sizes)
        )

    @property
    def code_size(self) -> int:
        return sum(self._sizes)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, progress: Tensor) -> dict[str, Tensor]:
        code, kl = self._descend(self._climb(images), noise)
        terms = self.reconstruction(code[:, : self.decoded_size], images, progress)
        return terms | {"kl": (progress / _WARM_UP).clamp(max=1) * kl}

    def infer(self, images: Tensor) -> Latents:
        return self.latents_from(self._descend(self._climb(images), images.new_zeros(len(images), self.code_size))[0])

    def prior_sample(self, noise: Tensor) -> Tensor:
        layers = list(noise.split(self._sizes, 1))
        for level in (1, 0):
            layers[level] = self._prior(level, layers[level + 1]).sample(layers[level])
        return torch.cat(layers, 1)

    def propagate(self, code: Tensor, fixed: Tensor, targets: Tensor) -> Tensor:
        before, held = code.split(self._sizes, 1), fixed.split(self._sizes, 1)
        after = list(torch.where(fixed, targets, code).split(self._sizes, 1))
        for level in (1, 0):
            shift = self._prior(level, after[level + 1]).mean - self._prior(level, before[level + 1]).mean
            after[level] = after[level] + shift * ~held[level]
        return torch.cat(after, 1)

    def _climb(self, images: Tensor) -> list[Gaussian]:
        """What the picture alone says of each layer, from the bottom."""
        features = self.encoder(images)
        evidence, hidden = [self.posterior(features)], features.summary
        for up, head in zip(self.up, self.evidence, strict=True):
            hidden = up(hidden)
            evidence.append(_gaussian(head(hidden)))
        return evidence

    def _descend(self, evidence: list[Gaussian], noise: Tensor) -> tuple[Tensor, Tensor]:
        """The code, and its KL."""
        layers = list(noise.split(self._sizes, 1))
        layers[2], kl = evidence[2].sample(layers[2]), mean_total(kl_to_standard(*evidence[2]))
        for level in (1, 0):
            seen, prior = evidence[level], self._prior(level, layers[level + 1])
            share = (2 * (prior.log_deviation - seen.log_deviation)).sigmoid()
            log_precision = torch.logaddexp(-2 * seen.log_deviation, -2 * prior.log_deviation)
            q = Gaussian(prior.mean.lerp(seen.mean, share), -log_precision / 2)
            layers[level] = q.sample(layers[level])
            offset = (q.mean - prior.mean) / prior.log_deviation.exp()
            kl = kl + mean_total(kl_to_standard(offset, q.log_deviation - prior.log_deviation))
        return torch.cat(layers, 1), kl

    def _prior(self, level: int, above: Tensor) -> Gaussian:
        return _gaussian(self.down[level](above))


def _mlp(inputs: int) -> nn.Sequential:
    """Layer normalisation stands in for the paper's batch normalisation: the trainer keeps no batch statistics."""
    blocks = (
        (nn.Linear(size, _RUNG_WIDTH), nn.LayerNorm(_RUNG_WIDTH), nn.LeakyReLU(0.1)) for size in (inputs, _RUNG_WIDTH)
    )
    return nn.Sequential(*itertools.chain(*blocks))


def _gaussian(outputs: Tensor) -> Gaussian:
    mean, spread = outputs.float().chunk(2, 1)
    return Gaussian(mean, 0.5 * (nn.functional.softplus(spread) + 1e-6).log())
