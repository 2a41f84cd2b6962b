"""A structural causal model on tensors: how each concept follows from its parents and its own noise."""

import math
from collections.abc import Callable, Collection, Sequence

import networkx as nx
import torch
from torch import Tensor, nn
from torch.special import ndtri

from cvae_fast.causal.coding import Coding
from cvae_fast.causal.graph import Graph
from cvae_fast.causal.mechanisms import FITTED, Lines, Networks
from cvae_fast.causal.settings import Settings
from cvae_fast.causal.variables import Discrete, Variable
from cvae_fast.ops.reference import spread_of

# From a discrete concept's position and its levels' log-probabilities `[B,levels]` to the level that it takes.
Pick = Callable[[int, Tensor], Tensor]

_ROUNDING = 1e-4  # of a state: what abducting the noise and solving again may leave
_LEAST_LOG_CHANCE = -25.0
_NUMBERS_IN_CHUNK = 1 << 18


class StructuralModel(nn.Module):
    """On a DAG, a continuous zᵢ = gᵢ(its parents) + sᵢ(its parents)·εᵢ, where the spread sᵢ is 1 unless the data show
    otherwise. For a discrete concept gᵢ gives its levels' logits, and its kind says how noise picks one.

    The methods take and give states `[B,n]`, as `Coding` defines them.
    """

    edges: Tensor  # [n,n]: [j, i] for j → i
    variance: Tensor  # [n]: of a continuous concept's noise, as a fraction of its own
    level_logits: Tensor  # [k,levels]: the levels' log-frequencies, to which the mechanisms add
    noise_quantiles: Tensor
    rows: Tensor  # that it was fitted to

    def __init__(self, variables: Sequence[Variable], graph: Graph, linear: bool, settings: Settings) -> None:
        super().__init__()
        self.graph, self.settings, self.coding, n = graph, settings, Coding(variables), len(graph)
        edges = nx.to_numpy_array(graph, weight="") > 0
        self.dag: nx.DiGraph[int] = nx.from_numpy_array(edges, create_using=nx.DiGraph)
        self.order = list(nx.lexicographical_topological_sort(self.dag))
        parents = [sorted(self.dag.pred[i]) for i in range(n)]
        self.mechanisms = (Lines if linear else Networks)(parents, self.coding.widths, settings)
        self.discrete = {i: x for i, x in enumerate(variables) if isinstance(x, Discrete)}
        self.place = {i: k for k, i in enumerate(self.discrete)}  # among the discrete concepts
        self.register_buffer("edges", torch.from_numpy(edges), persistent=False)
        self.register_buffer("variance", torch.ones(n))
        self.register_buffer("level_logits", torch.zeros(self.coding.numbers.shape))
        self.register_buffer("noise_quantiles", torch.zeros(settings.quantiles, n))
        self.register_buffer("rows", torch.tensor(0))

    @property
    def chunk_rows(self) -> int:
        """How many to take at a time."""
        return max(
            256, _NUMBERS_IN_CHUNK // (len(self.order) * max(self.coding.width, self.level_logits.shape[1] // 4))
        )

    def forward(self, states: Tensor, among: Sequence[int] | None = None, copies: slice = FITTED) -> Tensor:
        """The mechanisms' outputs `[B,n,width + 1]`, or only those `among` some concepts, given in causal order.
        With several `copies` of the mechanisms, each takes its share of the rows."""
        part = self.mechanisms.part(self.order if among is None else among)
        weights = self.mechanisms.weights_of(part, copies)
        x = _columns(self.coding.codes_of(states), part.concepts).unflatten(0, (len(weights["b2"]), -1))
        outputs = self.mechanisms(part, x, x.new_ones(x.shape[1:3], dtype=torch.bool), weights)[1].flatten(0, 1)
        if among is not None:
            return outputs[:, part.inputs :]
        return _columns(outputs, sorted(range(len(self.order)), key=self.order.__getitem__))

    def log_chances(self, i: int, outputs: Tensor) -> Tensor:
        """`[B,levels]` for the discrete concept i, from its own outputs."""
        own = self.place[i], slice(len(self.discrete[i].levels))
        return torch.addmm(self.level_logits[own], outputs[:, :-1], self.coding.vectors[own].T).log_softmax(1)

    def solve(
        self, x: Tensor, fixed: Tensor, pick: Pick | None, among: Collection[int] | None = None, copies: slice = FITTED
    ) -> Tensor:
        """The states from `x`, which holds the state where a concept is `fixed` and elsewhere its noise, or any level.
        Only those `among` some are computed. It is one sweep, plus one after each generation of discrete concepts."""
        stages: list[list[int]] = []
        known_after: dict[int, int] = {}
        for i in (i for i in self.order if among is None or i in among):
            stage = max((known_after.get(j, 0) for j in self.mechanisms.parents[i]), default=0)
            known_after[i] = stage + (i in self.discrete)
            stages += [[] for _ in range(stage + 1 - len(stages))]
            stages[stage].append(i)
        codes, held, levels = self.coding.codes_of(x), fixed | self.coding.discrete, {}
        for part in map(self.mechanisms.part, stages):
            weights, own_held = self.mechanisms.weights_of(part, copies), _columns(held, part.concepts)
            own_held[:, : part.inputs] = True
            given = _columns(codes, part.concepts).unflatten(0, (count := len(weights["b2"]), -1))
            z, outputs = (y.flatten(0, 1) for y in self.mechanisms(part, given, own_held[: len(x) // count], weights))
            codes = codes.index_copy_(1, _indices(part.concepts, x), z)
            for k, i in enumerate(part.concepts):
                if pick and k >= part.inputs and i in self.discrete:
                    levels[i] = x[:, i].where(fixed[:, i], pick(i, self.log_chances(i, outputs[:, k])))
                    codes[:, i] = self.coding.vectors[self.place[i], levels[i].long()]
        states = torch.where(self.coding.discrete, x, codes[..., 0]) if self.discrete else codes[..., 0]
        for i, level in levels.items():
            states[:, i] = level
        return states

    def completed(self, states: Tensor) -> Tensor:
        """With what is unknown at what its parents make most likely."""
        unknown = states.isnan()
        if not unknown.any():
            return states
        among = set(unknown.any(0).nonzero().flatten().tolist())
        return self.solve(states.nan_to_num(), ~unknown, lambda _, chances: chances.argmax(1), among)

    def noise_of(self, states: Tensor) -> Tensor:
        """ε. A discrete concept's is the mean of a standard normal number, given that it picked this level."""
        outputs = self(states)
        noise = _continuous_noise(states, outputs)
        for i in self.discrete:
            chances = self.log_chances(i, outputs[:, i]).double().clamp(min=_LEAST_LOG_CHANCE).softmax(1)
            bounds = ndtri(nn.functional.pad(chances.cumsum(1), (1, 0)).clamp(max=1))
            density = (-bounds.square() / 2).exp() / math.sqrt(2 * math.pi)
            noise[:, i] = (-density.diff(dim=1) / chances).gather(1, states[:, i, None].nan_to_num().long())[:, 0]
        return noise.where(self.usable(states), math.nan)

    def noise_in_units(self, states: Tensor) -> Tensor:
        return self.noise_of(states) * self.coding.units.scale.where(~self.coding.discrete, 1)

    def usable(self, states: Tensor) -> Tensor:
        """Where a concept and all its parents are known."""
        unknown = states.isnan()
        return ~(unknown | (unknown.float() @ self.edges.float() > 0))

    def intervene(self, states: Tensor, chosen: Tensor, values: Tensor) -> Tensor:
        """Sets the `chosen` concepts to `values`, and carries the change to their descendants with the noise
        that `states` imply. A discrete one takes its most probable level."""
        reached = self.descendants(chosen.any(0).nonzero().flatten().tolist())
        moves, before = (
            torch.zeros_like(self.coding.discrete).index_fill_(0, _indices(reached, states), True),
            self(states),
        )

        def pick(i: int, after: Tensor) -> Tensor:
            chances = (x.double().clamp(min=_LEAST_LOG_CHANCE) for x in (self.log_chances(i, before[:, i]), after))
            return self.discrete[i].counterfactual(states[:, i].long(), *chances).argmax(1)

        x = torch.where(moves & ~self.coding.discrete, _continuous_noise(states, before), states)
        result = self.solve(torch.where(chosen, values, x), chosen | ~moves, pick, reached)
        return torch.where((result - states).abs_() > _ROUNDING, result, states)

    def draw(
        self,
        uniform: Tensor,
        chosen: Tensor,
        values: Tensor,
        among: Collection[int] | None = None,
        copies: slice = FITTED,
    ) -> Tensor:
        """States from uniform numbers `[B,n]`, through the noise seen in the data, with the `chosen` concepts set."""
        count = len(self.noise_quantiles)
        place = (uniform * count - 0.5).clamp_(0, count - 1)
        below = place.long().clamp_(max=count - 2)
        noise = self.noise_quantiles.gather(0, below).lerp_(self.noise_quantiles[1:].gather(0, below), place - below)

        def pick(i: int, chances: Tensor) -> Tensor:
            return (chances.exp().cumsum(1)[:, :-1] < uniform[:, i, None]).sum(1)

        return self.solve(torch.where(chosen, values, noise), chosen.expand_as(noise), pick, among, copies)

    def descendants(self, concepts: Sequence[int]) -> set[int]:
        children = {child for i in concepts for child in self.dag.succ[i]}
        return {i for layer in nx.bfs_layers(self.dag, [*children]) for i in layer}


def _continuous_noise(states: Tensor, outputs: Tensor) -> Tensor:
    return (states - outputs[..., 0]) / spread_of(outputs[..., -1].contiguous())


def _indices(concepts: Collection[int], like: Tensor) -> Tensor:
    return torch.tensor([*concepts], dtype=torch.int64, device=like.device)


def _columns(x: Tensor, concepts: list[int]) -> Tensor:
    """A copy. torch selects along the last axis several times faster than along another."""
    width = x.shape[2:].numel()
    places = (_indices(concepts, x)[:, None] * width + torch.arange(width, device=x.device)).flatten()
    return x.flatten(1).index_select(1, places).view(len(x), len(concepts), *x.shape[2:])
