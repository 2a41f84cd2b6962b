"""Many small regressions at once, one set for each of G graphs."""

from typing import Literal

import torch
from torch import Tensor

from cvae_fast import ops

Mechanism = Literal["nonlinear", "linear"]
HIDDEN = 16
# The smallest residual that counts, as a share of a label's deviation. Without it a deterministic
# mechanism has no finite likelihood, and any extra parent that helps to approximate it would be taken.
RESOLUTION = 0.1


class Regressions:
    """For each graph, each of n targets from n inputs of width d that are masked by A."""

    def __init__(
        self,
        graphs: int,
        n: int,
        d: int,
        mechanism: Mechanism,
        backend: str,
        generator: torch.Generator,
        outputs: int = 1,
    ) -> None:
        def normal(*shape: int, deviation: float) -> Tensor:
            # The same start for every graph, so that two of them differ by their inputs and not by luck.
            drawn = torch.randn(shape, generator=generator) * deviation
            return drawn.expand(graphs, *shape).clone().requires_grad_()

        self.linear, self.backend = mechanism == "linear", backend
        hidden = outputs if self.linear else HIDDEN
        self.w1, self.b2 = normal(n, n, d, hidden, deviation=d**-0.5), normal(n, outputs, deviation=0)
        self.b1, self.w2 = normal(n, hidden, deviation=1), normal(n, hidden, outputs, deviation=0.1)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.w1, self.b2] if self.linear else [self.w1, self.b1, self.w2, self.b2]

    def __call__(self, A: Tensor, inputs: Tensor) -> Tensor:
        """A `[G,n,n]` and inputs `[G,B,n,d]` to predictions `[G,B,n]`, or `[G,B,n,outputs]` if there are several."""
        if self.linear:
            return (
                torch.einsum("gbjd,gijdo->gbio", inputs, A.mT[..., None, None] * self.w1) + self.b2[:, None]
            ).squeeze(-1)
        return ops.masked_mix(A, inputs, self.w1, self.b1, self.w2, self.b2, backend=self.backend).squeeze(-1)


def residuals(predictions: Tensor, targets: Tensor, binary: Tensor) -> Tensor:
    """The gradient of each target's negative log-likelihood, for a unit variance."""
    return (torch.where(binary, predictions.sigmoid(), predictions) if binary.any() else predictions) - targets
