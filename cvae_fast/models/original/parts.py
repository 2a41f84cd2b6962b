"""The parts of the authors' network, with the names and methods by which their users read latents and decode."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import ELU, Linear, Module, ModuleDict, Parameter, Sequential
from torch.nn.functional import softplus

from cvae_fast import ops
from cvae_fast.models.original.wide import WideLinear, averaged


def _network(*sizes: int, wide: int | None = None) -> Sequential:
    layers = [(WideLinear if i == wide else Linear)(*pair) for i, pair in enumerate(itertools.pairwise(sizes))]
    return Sequential(*[module for layer in layers for module in (layer, ELU())][:-1])


class Encoder(Module):
    def __init__(self, pixels: int, latents: int) -> None:
        super().__init__()
        self.net = _network(pixels, 900, 300, 2 * latents, wide=0)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of ε and a variance that the authors never use, each `[B,n·d]`."""
        mean, spread = self.net(x.flatten(1)).chunk(2, 1)
        return mean, softplus(spread) + 1e-8


class Dag(Module):
    def __init__(self, A: Tensor) -> None:
        super().__init__()
        self.A = Parameter(A)

    def calculate_dag(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """z for ε `[B,n,d]` or `[B,n]`, and `v` as it is."""
        return ops.causal_solve(self.A, torch.atleast_3d(x)).view_as(x), v

    def mask_z(self, x: Tensor) -> Tensor:
        return self.A.T @ x

    def mask_u(self, x: Tensor) -> Tensor:
        return self.mask_z(x.reshape(len(x), -1, 1))


class Attention(Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.M = Parameter(torch.randn(d, d))

    def attention(self, z: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture of ε `[B,n,d]`, and its weights `[B,n,n]`."""
        weights = (z @ self.M @ e.mT).sigmoid().softmax(1)
        return weights @ e, weights


class _PerConcept(ModuleDict):
    def __init__(self, n: int, *sizes: int, wide: int | None = None) -> None:
        super().__init__({f"net{i + 1}": _network(*sizes, wide=wide) for i in range(n)})
        self._shape = -1, n, sizes[0]

    @property
    def nets(self) -> list[Any]:
        return list(self.values())


class Mask(_PerConcept):
    def __init__(self, n: int, d: int) -> None:
        super().__init__(n, d, 32, d)

    def mixing_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The two-layer networks as `masked_mix` takes them, with summed parents."""
        w1, b1, w2, b2 = map(torch.stack, zip(*(net.parameters() for net in self.nets), strict=True))
        return w1.mT[:, None], b1, w2.mT, b2

    def mix(self, z: Tensor) -> Tensor:
        """Each concept's network on its own part of `z`, which `dag.mask_z` has summed: `[B,n·d]`."""
        identity = torch.eye(len(self), dtype=z.dtype, device=z.device)
        return ops.masked_mix(identity, z.reshape(self._shape), *self.mixing_weights()).flatten(1)


class Decoder(_PerConcept):
    def __init__(self, n: int, d: int, pixels: int) -> None:
        super().__init__(n, d, 300, 300, 1024, pixels, wide=3)

    def decode_sep(self, z: Tensor, u: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Flat logits, the mean of each concept's own network, five times over as the authors return them."""
        hidden = [net[:-1](x) for net, x in zip(self.nets, z.reshape(self._shape).unbind(1), strict=True)]
        logits = averaged([net[-1] for net in self.nets], hidden)
        return logits, logits, logits, logits, logits
