"""Format 1's CausalVAE, in which every concept is a number and a binary one a probability."""

from typing import Any, NoReturn

import networkx as nx
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from cvae_fast.causal.units import Units
from cvae_fast.layers import CausalLayer, MaskLayer
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.interface import Latents
from cvae_fast.models.mixture import Mixture

_QUANTILES, _KNOTS = 257, 9
_INFERENCE_ONLY = "a model of format 1 cannot be trained"


class CausalVAE1(BackboneModel):
    def build(self) -> int:
        self.mechanisms = _Mechanisms(self)
        self.prior_log_deviation = nn.Parameter(torch.zeros(len(self.concepts), 1))
        self.extra_mixture = Mixture(self.config.extra)
        return len(self.concepts) * self.config.d

    @property
    def units(self) -> Units:
        return self.mechanisms.units

    def infer(self, images: Tensor) -> Latents:
        features = self.encoder(images)
        z = self.mechanisms.causal(self.encoder.concepts(features)[0].unflatten(1, (len(self.concepts), -1)))
        return Latents(z, self.encoder.extras(features, z.flatten(1))[0])

    def noise_in(self, images: Tensor) -> Tensor:
        return self.mechanisms.noise_of(self.infer(images).z) * self.units.scale

    def values_of(self, latents: Latents) -> Tensor:
        return self.units.restore(latents.z.mean(2))

    def intervene(self, latents: Latents, chosen: Tensor, values: Tensor) -> Latents:
        return latents._replace(z=self.mechanisms.intervene(latents.z, chosen, self.units.standardise(values)))

    def generate(self, chosen: Tensor, values: Tensor, generator: torch.Generator | None) -> Latents:
        uniform = torch.rand(values.shape, generator=generator).to(values.device)
        extra = self.extra_mixture.sample(len(values), generator)
        return Latents(self.mechanisms.sample(uniform, chosen, self.units.standardise(values)), extra)

    @classmethod
    def for_data(cls, *_: Any) -> NoReturn:
        raise TypeError(_INFERENCE_ONLY)

    @property
    def noise_size(self) -> NoReturn:
        raise TypeError(_INFERENCE_ONLY)

    def forward(self, *_: Any) -> NoReturn:
        raise TypeError(_INFERENCE_ONLY)


class _LinearMask(nn.Module):
    def __init__(self, n: int, d: int) -> None:
        super().__init__()
        self.b2 = nn.Parameter(torch.zeros(n, d))

    def forward(self, A: Tensor, z: Tensor) -> Tensor:
        return A.T @ z + self.b2


class _Mechanisms(nn.Module):
    """Every z is `[B,n,d]`. For a binary concept the mask layer gives a logit."""

    variance: Tensor
    spreads: Tensor
    noise_quantiles: Tensor
    binary: Tensor

    def __init__(self, model: BackboneModel) -> None:
        super().__init__()
        n, self.d = len(model.concepts), model.config.d
        self.causal, self.units = CausalLayer(n), Units(model.variables)
        self.mask = _LinearMask(n, self.d) if model.config.mechanism == "linear" else MaskLayer(n, self.d)
        self._depth = nx.dag_longest_path_length(model.graph, weight="")
        for name, shape in (("variance", (n, 1)), ("spreads", (n, _KNOTS)), ("noise_quantiles", (_QUANTILES, n))):
            self.register_buffer(name, torch.ones(shape))
        self.register_buffer("binary", torch.tensor([[bool(x.levels)] for x in model.variables]), persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        return self.mask(self.causal.A, z)

    def noise_of(self, z: Tensor) -> Tensor:
        outputs, (low, high) = self(z), self._bounds()
        scale = self.variance.sqrt() / self._spread_at(outputs)
        return torch.where(self.binary, z - low.lerp(high, outputs.sigmoid()), (z - outputs) * scale).mean(2)

    def intervene(self, z: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        before, chosen = self(z), chosen[..., None]
        changed, result = chosen, torch.where(chosen, z + (values - z.mean(2))[..., None], z)
        for _ in range(self._depth):
            changed = chosen | (self.causal.allowed.T.float() @ changed.float() > 0)
            result = torch.where(changed & ~chosen, self._with_same_noise(z, before, self(result)), result)
        return result

    def sample(self, uniform: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        place = uniform * (_QUANTILES - 1)
        below = place.long().clamp(max=_QUANTILES - 2)
        noise = self.noise_quantiles.gather(0, below).lerp(self.noise_quantiles.gather(0, below + 1), place - below)
        z, (low, high) = uniform.new_zeros(*uniform.shape, self.d), self._bounds()
        for _ in range(self._depth + 1):
            outputs = self(z)
            coin = torch.where(uniform[..., None] < outputs.mean(2, keepdim=True).sigmoid(), high, low)
            z = torch.where(self.binary, coin, outputs + self._spread_at(outputs) * noise[..., None])
            z = torch.where(chosen[..., None], values[..., None], z)
        return z

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.units.standardise(self.units.low)[:, None], self.units.standardise(self.units.high)[:, None]

    def _fraction_of(self, z: Tensor) -> Tensor:
        low, high = self._bounds()
        return ((z - low) / (high - low)).clamp(0, 1)

    def _spread_at(self, outputs: Tensor) -> Tensor:
        place = self._fraction_of(outputs.mean(2, keepdim=True)) * (_KNOTS - 1)
        nearness = (1 - (place - torch.arange(_KNOTS, device=outputs.device)).abs()).clamp(min=0)
        return (nearness * self.spreads).sum(2, keepdim=True)

    def _with_same_noise(self, z: Tensor, before: Tensor, after: Tensor) -> Tensor:
        was_on, (low, high) = self._fraction_of(z), self._bounds()
        stays_on, stays_off = ((logsigmoid(s * after) - logsigmoid(s * before)).clamp(max=0).exp() for s in (1, -1))
        binary = low + (was_on * stays_on + (1 - was_on) * (1 - stays_off)) * (high - low)
        return torch.where(self.binary, binary, after + (z - before) * self._spread_at(after) / self._spread_at(before))
