"""The structural causal model: how each concept follows from its parents and its own noise, and the do-operation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import networkx as nx
import torch
from torch import Tensor, nn

from cvae_fast.causal.coding import Coding
from cvae_fast.causal.graph import Graph
from cvae_fast.causal.variables import Discrete, Variable
from cvae_fast.layers import CausalLayer, MaskLayer


@dataclass(frozen=True)
class Settings:
    hidden: int = 32
    # Adam on batches finds the basin, and L-BFGS on all the rows its bottom. Each such pass replaces two steps.
    # There are fewer where the rows are few, and would be fitted too closely, or where a pass is dear.
    steps: int = 2700
    steps_without_edges: int = 300
    most_passes: int = 750
    rows_for_each_pass: int = 4
    most_multiply_adds: float = 1e10
    history: int = 50
    batch_size: int = 256
    learning_rate: float = 0.03
    most_rows: int = 8192
    quantiles: int = 257  # of each noise, for sampling
    least_variance: float = 1e-5  # of a standardised label's noise
    # The noise's spread is tabulated at these many predictions, from the lowest label to the highest. Each entry
    # also gets some rows of average spread. A smaller spread than the least is only the error of reading a concept.
    knots: int = 9
    average_rows: int = 20
    least_spread: float = 0.05


class _LinearMask(nn.Module):
    backend = "auto"

    def __init__(self, n: int, width: int) -> None:
        super().__init__()
        self.w1, self.b2 = nn.Parameter(torch.eye(width).repeat(n, n, 1, 1)), nn.Parameter(torch.zeros(n, width))

    def forward(self, A: Tensor, z: Tensor) -> Tensor:
        with torch.autocast(z.device.type, enabled=False):
            return torch.einsum("bjd,ijde->bie", z, A.T[..., None, None] * self.w1) + self.b2


class SCM(nn.Module):
    """On a DAG, a continuous zᵢ = gᵢ(A[:, i] ∘ z) + sᵢ(gᵢ)·εᵢ, where the spread sᵢ may shrink as it nears its limits.
    For a discrete concept gᵢ gives its levels' logits, and its kind says how noise picks one.

    The methods take and give states `[B,n]`, as `Coding` defines them.
    """

    variance: Tensor  # [n]: of a continuous concept's noise, as a fraction of its own
    spreads: Tensor
    noise_quantiles: Tensor

    def __init__(self, variables: Sequence[Variable], graph: Graph, linear: bool, settings: Settings) -> None:
        super().__init__()
        n, self.settings, self.coding = len(graph), settings, Coding(variables)
        edges = torch.tensor([[graph.has_edge(cause, effect) for effect in graph] for cause in graph])
        self.causal, width = CausalLayer(n, edges), self.coding.width
        self.mask = _LinearMask(n, width) if linear else MaskLayer(n, width, settings.hidden)
        self.level_logits = nn.Parameter(torch.zeros(self.coding.numbers.shape))
        depths = {name: depth for depth, names in enumerate(nx.topological_generations(graph)) for name in names}
        self._depths = [depths[name] for name in graph]
        self.register_buffer("variance", torch.ones(n))
        self.register_buffer("spreads", torch.ones(n, settings.knots))
        self.register_buffer("noise_quantiles", torch.zeros(settings.quantiles, n))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's mean given its parents `[B,n]`, and the discrete ones' log-probabilities `[B,k,levels]`."""
        outputs = self.mask(self.causal.A, self.coding.codes_of(states))
        return outputs[..., 0], (self.coding.logits_of(outputs) + self.level_logits).log_softmax(2)

    def intervene(self, states: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """Sets the `chosen` concepts to `values`, and carries the change to their descendants with the noise
        that `states` imply. A discrete one takes its most probable level."""
        means, before = self(states)
        noise, result = (states - means) / self._spread_at(means), torch.where(chosen, values, states)
        levels = self.coding.levels_in(states)
        for depth in range(1, max(self._depths) + 1):
            means, after = self(result)
            moved = means + noise * self._spread_at(means)
            for k, i, variable in self._discrete():
                moved[:, i] = result[:, i]
                if self._depths[i] == depth:
                    chances = (x[:, k, : len(variable.levels)].double().clamp(min=-25) for x in (before, after))
                    moved[:, i] = variable.counterfactual(levels[:, k], *chances).argmax(1)
            reached = (result != states).float() @ self.causal.allowed.float() > 0
            result = torch.where(chosen, values, torch.where(reached, moved, states))
        return result

    def draw(self, uniform: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """States from uniform numbers `[B,n]`, through the noise seen in the labels, with the `chosen` concepts set."""
        place, coding = uniform * (len(self.noise_quantiles) - 1), self.coding
        below = place.long().clamp(max=len(self.noise_quantiles) - 2)
        noise = self.noise_quantiles.gather(0, below).lerp(self.noise_quantiles.gather(0, below + 1), place - below)
        states, last = torch.zeros_like(uniform), coding.numbers.isfinite().sum(1) - 1
        for _ in range(max(self._depths) + 1):
            means, chances = self(states)
            levels = (chances.exp().cumsum(2) < uniform[:, coding.places, None]).sum(2).minimum(last)
            drawn = (means + self._spread_at(means) * noise).index_copy(1, coding.places, levels.float())
            states = torch.where(chosen, values, drawn)
        return states

    def fit_states(self, labels: Tensor) -> None:
        """Maximises the likelihood of `labels` `[N,n]` over the graph's edges, from A = 0, and records the noise."""
        settings, rows = self.settings, torch.randperm(len(labels))
        self.coding.units.calibrate(labels)
        states = self.coding.states_of(
            labels[rows[labels[rows].isnan().sum(1).argsort(stable=True)][: settings.most_rows]]
        )
        states = states[~states.isnan().all(1)]
        unknown, places = states.isnan(), self.coding.places
        usable = ~unknown & (unknown.float() @ self.causal.allowed.float() == 0)
        filled, levels = states.nan_to_num(), self.coding.levels_in(states)[..., None]
        weights = [x for name, x in self.named_parameters() if name.endswith(("weight", "w1", "w2"))]

        def loss(batch: Tensor | slice = slice(None)) -> Tensor:
            means, chances = self(filled[batch])
            shares = usable[batch] / usable[batch].sum(0).clamp(min=1)
            gaussian = 0.5 * (((means - filled[batch]).square() * shares).sum(0) + settings.least_variance).log()
            surprise = -(chances.gather(2, levels[batch])[..., 0] * shares[:, places]).sum(0)
            # A standard normal prior, which keeps a few labels from being fitted by a wild curve.
            prior = sum(x.square().sum() for x in weights) / (2 * len(states))
            self.zero_grad()
            (total := gaussian.index_copy(0, places, surprise).sum() + prior).backward()
            return total.detach()

        self._minimise(loss, len(states))
        self.zero_grad()
        self._record_noise(filled, usable & ~self.coding.discrete)

    def _minimise(self, loss: Callable[..., Tensor], rows: int) -> None:
        """`loss` takes some rows or by default all, and leaves its gradient in the parameters."""
        settings, size = self.settings, sum(x.numel() for x in self.parameters())
        affordable = int(settings.most_multiply_adds / (rows * size))
        passes = min(settings.most_passes, rows // settings.rows_for_each_pass, affordable)
        steps, passes = (
            (settings.steps - 2 * passes, passes) if self.causal.allowed.any() else (settings.steps_without_edges, 0)
        )
        adam = torch.optim.Adam(self.parameters(), betas=(0.9, 0.98), fused=True)
        for step in range(steps):
            adam.param_groups[0]["lr"] = settings.learning_rate * min(1, 1.3 * (1 - step / steps))
            loss(torch.randint(rows, (settings.batch_size,)))
            adam.step()
        if passes >= settings.history:
            options = {"max_iter": passes, "max_eval": passes, "history_size": settings.history}
            torch.optim.LBFGS(self.parameters(), line_search_fn="strong_wolfe", **options).step(loss)

    @torch.no_grad()
    def _record_noise(self, states: Tensor, usable: Tensor) -> None:
        settings, means = self.settings, self(states)[0]
        noise = (states - means).where(usable, math.nan)
        self.variance.copy_(noise.square().nanmean(0).nan_to_num(1) + settings.least_variance)
        nearness = self._nearness(means) * usable[..., None]
        squares = (nearness * noise.nan_to_num().square()[..., None]).sum(0) + settings.average_rows * self.variance[
            :, None
        ]
        self.spreads.copy_((squares / (nearness.sum(0) + settings.average_rows) + settings.least_spread**2).sqrt())
        fractions = torch.linspace(0, 1, settings.quantiles)
        self.noise_quantiles.copy_((noise / self._spread_at(means)).nanquantile(fractions, dim=0).nan_to_num())

    def _discrete(self) -> list[tuple[int, int, Discrete]]:
        """Each one's place among the discrete concepts, its place among all, and itself."""
        own = [(i, variable) for i, variable in enumerate(self.coding.variables) if isinstance(variable, Discrete)]
        return [(k, i, variable) for k, (i, variable) in enumerate(own)]

    def _nearness(self, means: Tensor) -> Tensor:
        """`[B,n,knots]`: the weights that interpolate between the knots."""
        units, knots = self.coding.units, self.settings.knots
        low, high = units.standardise(units.low), units.standardise(units.high)
        place = ((means - low) / (high - low)).clamp(0, 1) * (knots - 1)
        return (1 - (place[..., None] - torch.arange(knots, device=means.device)).abs()).clamp(min=0)

    def _spread_at(self, means: Tensor) -> Tensor:
        return (self._nearness(means) * self.spreads).sum(2)
