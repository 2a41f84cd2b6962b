"""The causal operators as modules, for use in any model."""

import torch
from torch import Tensor, nn

from cvae_fast import ops


class CausalLayer(nn.Module):
    """z = (I − Aᵀ)⁻¹ ε over `n` concepts, with a learned `A` that starts at zero.

    `allowed` `[n,n]` marks the edges that may exist; by default all but self-loops.
    """

    allowed: Tensor

    def __init__(self, n: int, allowed: Tensor | None = None, backend: str = "auto") -> None:
        super().__init__()
        if allowed is not None and allowed.shape != (n, n):
            raise ValueError(f"allowed must have shape [{n}, {n}], got {list(allowed.shape)}")
        self.weight = nn.Parameter(torch.zeros(n, n))
        self.register_buffer("allowed", ~torch.eye(n, dtype=torch.bool) if allowed is None else allowed.bool())
        self.backend = backend

    @property
    def A(self) -> Tensor:
        return self.weight * self.allowed

    def forward(self, eps: Tensor) -> Tensor:
        """`[B,n,d]` to `[B,n,d]`."""
        return ops.causal_solve(self.A, eps, backend=self.backend)

    def acyclicity(self, scale: float | None = None) -> Tensor:
        """H(A), to be added to the loss."""
        return ops.acyclicity(self.A, scale, backend=self.backend)


class MaskLayer(nn.Module):
    """Predicts each of `n` concepts from its parents, through one hidden layer for each concept.

    With `shared`, a concept's parents are summed before its network, as in the authors' code.
    """

    def __init__(
        self, n: int, d: int, hidden: int = 32, d_out: int | None = None, shared: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__()
        d_out = d if d_out is None else d_out
        self.w1 = _uniform((n, 1 if shared else n, d, hidden), fan_in=d)
        self.b1 = _uniform((n, hidden), fan_in=d)
        self.w2 = _uniform((n, hidden, d_out), fan_in=hidden)
        self.b2 = _uniform((n, d_out), fan_in=hidden)
        self.backend = backend

    @property
    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """In the order that `ops.masked_mix` and `ops.causal_block` take them."""
        return self.w1, self.b1, self.w2, self.b2

    def forward(self, A: Tensor, z: Tensor) -> Tensor:
        """A `[n,n]` and z `[B,n,d]` to `[B,n,d_out]`."""
        return ops.masked_mix(A, z, *self.weights, backend=self.backend)


def _uniform(shape: tuple[int, ...], fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))
