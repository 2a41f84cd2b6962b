"""The structural model over the latents: how each concept follows from its parents, and the do-operation."""

import math

import networkx as nx
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cvae_fast import ops
from cvae_fast.causal.graph import Graph
from cvae_fast.causal.units import Units
from cvae_fast.layers import CausalLayer, MaskLayer

_QUANTILES = 257
_LITTLE_NOISE = 0.02  # as a share of the concept's variance
_LEAST_REDUNDANCY = 0.03
_MOST_ROWS = 4096
_LEAST_VARIANCE = 1e-5  # of a standardised label's noise
# The noise's spread is tabulated at these many predictions, from the lowest label to the highest. Each entry
# also gets some rows of average spread. A smaller spread than the least is only the error of reading a concept.
_KNOTS, _AVERAGE_ROWS, _LEAST_SPREAD = 9, 20, 0.05


class _LinearMask(nn.Module):
    """ẑ = Aᵀz + b."""

    def __init__(self, n: int, d: int) -> None:
        super().__init__()
        self.b2 = nn.Parameter(torch.zeros(n, d))

    def forward(self, A: Tensor, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            return A.T @ z + self.b2


class Mechanisms(nn.Module):
    """zᵢ = gᵢ(A[:, i] ∘ z) + sᵢ(gᵢ)·noiseᵢ on a DAG, where the spread sᵢ may shrink as a concept nears its limits.

    For a binary concept gᵢ is a logit. Every z is `[B,n,d]`.
    """

    variance: Tensor
    spreads: Tensor
    noise_quantiles: Tensor

    def __init__(self, graph: Graph, d: int, linear: bool = False) -> None:
        super().__init__()
        n = len(graph)
        edges = torch.tensor([[graph.has_edge(cause, effect) for effect in graph] for cause in graph])
        self.causal, self.units = CausalLayer(n, edges), Units(n)
        self.mask = _LinearMask(n, d) if linear else MaskLayer(n, d)
        self.d, self._depth = d, nx.dag_longest_path_length(graph, weight="")
        self.register_buffer("variance", torch.ones(n, 1))
        self.register_buffer("spreads", torch.ones(n, _KNOTS))
        self.register_buffer("noise_quantiles", torch.zeros(_QUANTILES, n))

    def block(self, eps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, the mask layer's output for it, and H(A)."""
        if isinstance(self.mask, _LinearMask):
            z = self.causal(eps)
            return z, self(z), self.causal.acyclicity()
        return ops.causal_block(self.causal.A, eps, *self.mask.weights, backend=self.mask.backend)

    def forward(self, z: Tensor) -> Tensor:
        return self.mask(self.causal.A, z)

    def expected(self, outputs: Tensor) -> Tensor:
        """ẑ, from the mask layer's output."""
        return torch.where(self.units.binary[:, None], self.units.at_share(outputs.sigmoid()), outputs)

    def redundancy(self) -> Tensor:
        """`[n]`, up to 1: how far the others can stand in for a concept, as in a mechanism with little noise."""
        determined = 1 / (1 + self.variance[:, 0] / _LITTLE_NOISE)
        return torch.maximum(determined, (self.causal.allowed * determined).amax(1)).clamp(min=_LEAST_REDUNDANCY)

    def label_loss(self, labels: Tensor) -> Tensor:
        """l_u for standardised labels `[B,n]`: the negative log-likelihood of each, given its parents'."""
        squares, surprise, _ = self._label_errors(labels)
        return torch.where(self.units.binary[:, None], surprise, squares / (2 * self.variance)).mean((0, 2)).sum()

    def intervene(self, z: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """Sets the `chosen` concepts `[B,n]` to `values` `[B,n]`, and carries the change to their descendants."""
        before, chosen = self(z), chosen[..., None]
        changed, result = chosen, torch.where(chosen, z + (values - z.mean(2))[..., None], z)
        edges = self.causal.allowed.T.float()
        for _ in range(self._depth):
            changed = chosen | (edges @ changed.float() > 0)
            result = torch.where(changed & ~chosen, self._with_same_noise(z, before, self(result)), result)
        return result

    def sample(self, uniform: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """z from uniform numbers `[B,n]`, through the noise seen in the labels, with the `chosen` concepts set."""
        place = uniform * (_QUANTILES - 1)
        below = place.long().clamp(max=_QUANTILES - 2)
        noise = self.noise_quantiles.gather(0, below).lerp(self.noise_quantiles.gather(0, below + 1), place - below)
        z = uniform.new_zeros(*uniform.shape, self.d)
        for _ in range(self._depth + 1):
            outputs = self(z)
            coin = self.units.at_share((uniform[..., None] < outputs.mean(2, keepdim=True).sigmoid()).float())
            z = torch.where(self.units.binary[:, None], coin, outputs + self._spread_at(outputs) * noise[..., None])
            z = torch.where(chosen[..., None], values[..., None], z)
        return z

    def fit(self, labels: Tensor) -> None:
        """Minimises l_u alone over the graph's edges, from A = 0, and records the noise that is left."""
        rows = torch.randperm(len(labels))
        labels = labels[rows[labels[rows].isnan().sum(1).argsort(stable=True)][:_MOST_ROWS]]
        labels = labels[~labels.isnan().all(1)]
        optimiser, steps = torch.optim.Adam(self.parameters(), betas=(0.9, 0.98), fused=True), 2500
        weights = [x for name, x in self.named_parameters() if name not in ("mask.b1", "mask.b2")]
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 0.03 * min(1, 1.3 * (1 - step / steps))
            squares, surprise, usable = self._label_errors(labels[torch.randint(len(labels), (256,))])
            counts = usable.sum(0).clamp(min=1)
            gaussian = 0.5 * (squares.sum(0) / counts + _LEAST_VARIANCE).log()
            loss = torch.where(self.units.binary[:, None], surprise.sum(0) / counts, gaussian).mean(1).sum()
            # A standard normal prior, which keeps a few labels from being fitted by a wild curve.
            prior = sum(x.square().sum() for x in weights) / (2 * len(labels))
            optimiser.zero_grad()
            (loss + prior).backward()
            optimiser.step()
        with torch.no_grad():
            z = self._as_latents(labels)
            usable = self._label_errors(labels)[2]
            outputs = self(z)
            noise = (z - self.expected(outputs)).mean(2).where(usable[..., 0], math.nan)
            self.variance.copy_(noise.square().nanmean(0).nan_to_num(1)[:, None] + _LEAST_VARIANCE)
            nearness = self._nearness(outputs) * usable
            squares = (nearness * noise.nan_to_num().square()[..., None]).sum(0) + _AVERAGE_ROWS * self.variance
            self.spreads.copy_((squares / (nearness.sum(0) + _AVERAGE_ROWS) + _LEAST_SPREAD**2).sqrt())
            noise /= self._spread_at(outputs)[..., 0]
            self.noise_quantiles.copy_(noise.nanquantile(torch.linspace(0, 1, _QUANTILES), dim=0).nan_to_num())

    def _nearness(self, outputs: Tensor) -> Tensor:
        """`[B,n,knots]`: the weights that interpolate between the knots."""
        place = self.units.share_of(outputs.mean(2, keepdim=True)).clamp(0, 1) * (_KNOTS - 1)
        return (1 - (place - torch.arange(_KNOTS, device=outputs.device)).abs()).clamp(min=0)

    def _spread_at(self, outputs: Tensor) -> Tensor:
        return (self._nearness(outputs) * self.spreads).sum(2, keepdim=True)

    def _as_latents(self, labels: Tensor) -> Tensor:
        return labels.nan_to_num()[..., None].expand(-1, -1, self.d)

    def _label_errors(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Squared errors and cross-entropies, zero unless the label and its parents' are known; and where they are."""
        z, unknown = self._as_latents(labels), labels.isnan()
        usable = (~unknown & (unknown.float() @ self.causal.allowed.float() == 0))[..., None]
        outputs = self(z)
        surprise = binary_cross_entropy_with_logits(outputs, self.units.share_of(z).clamp(0, 1), reduction="none")
        return (outputs - z).square() * usable, surprise * usable, usable

    def _with_same_noise(self, z: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """z once its mechanism's output has moved. A binary concept is on when a uniform noise lies below
        its probability, and becomes the chance of that given what it was."""
        was_on = self.units.share_of(z).clamp(0, 1)
        stays_on = (nn.functional.logsigmoid(after) - nn.functional.logsigmoid(before)).clamp(max=0).exp()
        stays_off = (nn.functional.logsigmoid(-after) - nn.functional.logsigmoid(-before)).clamp(max=0).exp()
        binary = self.units.at_share(was_on * stays_on + (1 - was_on) * (1 - stays_off))
        continuous = after + (z - before) * self._spread_at(after) / self._spread_at(before)
        return torch.where(self.units.binary[:, None], binary, continuous)
