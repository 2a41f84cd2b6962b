"""The functions gᵢ of a structural causal model, in the form that the operators take."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cvae_fast import ops
from cvae_fast.causal.settings import Settings
from cvae_fast.ops.reference import Parents

FITTED = slice(1)  # along the weights' first axis; the bootstrap replicas follow


class Part(NamedTuple):
    """Some concepts to compute, in causal order, after the `inputs` that only serve as their parents."""

    concepts: list[int]
    inputs: int
    edges: list[int]
    parents: Parents  # as places in `concepts`


class Layers(NamedTuple):
    """One concept's weights without their padding, as `[...,inputs + 1,outputs]` with the bias last."""

    inner: Tensor | None
    outer: Tensor


class Wiring(NamedTuple):
    mask: Tensor  # like the inner layer: the weights that may be other than zero
    groups: Tensor  # [inputs of the outer layer]: for each unit 0, or 1 + the place of the one parent that it reads


class Mechanisms(nn.Module, ABC):
    """Each maps its parents' codes to an output as wide as its own code, and one more number for its noise's spread."""

    w1: Tensor
    b2: Tensor

    def __init__(self, parents: Sequence[Sequence[int]], widths: Sequence[int], settings: Settings) -> None:
        super().__init__()
        self.parents, self.widths, self.width, self._copies = parents, widths, max(widths), 1 + settings.replicas
        numbers = iter(range(self._edge_count))
        self._edges = [[next(numbers) for _ in own] for own in parents]
        self._add("b2", len(parents), self.width + 1)

    def part(self, computed: Sequence[int]) -> Part:
        inputs = sorted({j for i in computed for j in self.parents[i]} - set(computed))
        place = {i: k for k, i in enumerate([*inputs, *computed])}
        parents = ((),) * len(inputs) + tuple(tuple(place[j] for j in self.parents[i]) for i in computed)
        return Part([*place], len(inputs), [edge for i in computed for edge in self._edges[i]], parents)

    def weights_of(self, part: Part, copies: slice = FITTED) -> dict[str, Tensor]:
        return {name: x[copies, part.edges if name == "w1" else part.concepts] for name, x in self.named_buffers()}

    def parent_of_each_input(self, i: int) -> Tensor:
        return torch.repeat_interleave(torch.tensor([self.widths[j] for j in self.parents[i]]))

    def store(self, part: Part, weights: dict[str, Tensor]) -> None:
        """Those of the concepts that it computes, in every copy."""
        for name, x in self.named_buffers():
            own, first = (part.edges, 0) if name == "w1" else (part.concepts, part.inputs)
            x[:, own[first:]] = weights[name][:, first:].detach()

    @abstractmethod
    def forward(self, part: Part, x: Tensor, fixed: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """As `ops.structural_solve` with the G axis, except that `fixed` `[B,m]` is shared."""

    @abstractmethod
    def layers_of(self, i: int) -> Layers: ...

    @abstractmethod
    def wiring_of(self, i: int) -> Wiring: ...

    @abstractmethod
    def set_layers(self, i: int, layers: Layers) -> None:
        """With a leading axis for the copies."""

    @property
    def _edge_count(self) -> int:
        return sum(map(len, self.parents))

    def _add(self, name: str, *shape: int) -> None:
        self.register_buffer(name, torch.zeros(self._copies, *shape))

    def _inputs_of(self, i: int) -> tuple[list[int], list[int]]:
        """The edges and the places in a code that are not padding."""
        pairs = [
            (edge, k) for edge, j in zip(self._edges[i], self.parents[i], strict=True) for k in range(self.widths[j])
        ]
        return [edge for edge, _ in pairs], [k for _, k in pairs]


class Networks(Mechanisms):
    """Some hidden units read all of a concept's parents, and the others one each. A sum of one curve for each parent
    then needs far fewer rows."""

    b1: Tensor
    w2: Tensor

    def __init__(self, parents: Sequence[Sequence[int]], widths: Sequence[int], settings: Settings) -> None:
        super().__init__(parents, widths, settings)
        self._add("w1", self._edge_count, self.width, settings.hidden)
        self._joint = settings.joint_units
        self._add("b1", len(parents), settings.hidden)
        self._add("w2", len(parents), settings.hidden, self.width + 1)

    def forward(self, part: Part, x: Tensor, fixed: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return ops.structural_solve(part.parents, x, fixed.expand(x.shape[:-1]), **weights)  # type: ignore[arg-type]

    def layers_of(self, i: int) -> Layers:
        inner = torch.cat([self.w1[0][self._inputs_of(i)], self.b1[0, i, None]])
        return Layers(inner, torch.cat([self.w2[0, i], self.b2[0, i, None]])[:, : self.widths[i]])

    def wiring_of(self, i: int) -> Wiring:
        units = torch.arange(self.b1.shape[2])
        groups = (1 + units % len(self.parents[i])) * (units >= self._joint) * (len(self.parents[i]) > 1)
        reads = (groups == 0) | (groups == 1 + self.parent_of_each_input(i)[:, None])
        return Wiring(pad(reads, (0, 0, 0, 1), value=True), groups)

    def set_layers(self, i: int, layers: Layers) -> None:
        (inner, outer), own = layers, slice(self.widths[i])
        assert inner is not None
        self.w1[:, self._edges[i]], self.w2[:, i] = 0, 0  # what descent left in the padding would reach the effects
        self.w1[:, *self._inputs_of(i)], self.b1[:, i] = inner[:, :-1], inner[:, -1]
        self.w2[:, i, :, own], self.b2[:, i, own] = outer[:, :-1], outer[:, -1]

    def set_spread(self, i: int, weights: Tensor) -> None:
        self.w2[:, i, :, -1], self.b2[:, i, -1] = weights[:-1], weights[-1]


class Lines(Mechanisms):
    """Linear, with noise of one spread."""

    def __init__(self, parents: Sequence[Sequence[int]], widths: Sequence[int], settings: Settings) -> None:
        super().__init__(parents, widths, settings)
        self._add("w1", self._edge_count, self.width, self.width + 1)

    def forward(self, part: Part, x: Tensor, fixed: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Only continuous concepts may be free. The fixed ones add to their effects' noise."""
        pairs = [(j, i) for i, own in enumerate(part.parents) for j in own]
        causes, effects = torch.tensor(pairs, dtype=torch.int64, device=x.device).view(-1, 2).T
        w1, b2 = weights["w1"], weights["b2"]

        def outputs(z: Tensor) -> Tensor:
            along_edges = torch.einsum("gbed,gedo->gbeo", z[:, :, causes], w1)
            return b2[:, None].expand(*z.shape[:3], -1).index_add(2, effects, along_edges)

        if fixed.all():
            return x, outputs(x)
        A = x.new_zeros(len(x), *[len(part.parents)] * 2)
        A[:, causes, effects] = w1[..., 0, 0]
        eps, solved = (x + outputs(x * fixed[..., None])[..., :-1])[..., :1], torch.empty_like(x[..., :1])
        for pattern in fixed[:1] if (fixed == fixed[0]).all() else fixed.unique(dim=0):
            rows = (fixed == pattern).all(1).expand(x.shape[1])
            solved[:, rows] = ops.causal_solve(A * ~(pattern[:, None] | pattern), eps[:, rows])
        z = torch.where(fixed[..., None], x, pad(solved, (0, self.width - 1)))
        return z, outputs(z)

    def layers_of(self, i: int) -> Layers:
        return Layers(None, torch.cat([self.w1[0][self._inputs_of(i)], self.b2[0, i, None]])[:, : self.widths[i]])

    def wiring_of(self, i: int) -> Wiring:
        return Wiring(torch.zeros(0, 0, dtype=torch.bool), torch.zeros_like(self.parent_of_each_input(i)))

    def set_layers(self, i: int, layers: Layers) -> None:
        own = slice(self.widths[i])
        self.w1[:, *self._inputs_of(i), own], self.b2[:, i, own] = layers.outer[:, :-1], layers.outer[:, -1]
