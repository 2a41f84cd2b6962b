"""Learns A by gradient descent from zero, under the acyclicity term, on several bootstrap samples at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cvae_fast import ops
from cvae_fast.causal.discovery.columns import Columns
from cvae_fast.causal.discovery.regression import RESOLUTION, Mechanism, Regressions, residuals
from cvae_fast.descent import Adam

_STEPS, _BATCH, _SNAPSHOTS = 160, 128, 20
_RATE, _SPARSITY = 0.035, 0.02
_FREE_SHARE = 0.4  # of the steps, before cycles start to cost


@dataclass(frozen=True)
class Relaxation:
    history: Tensor  # [snapshots,n,n]: |A| averaged over the samples, from zero to the end
    dependence: Tensor  # [n,n]: how much column j helps to predict column i while cycles are still free
    strengths: Tensor  # [G,n,n]: |A| at the end


def relax(
    columns: Columns, allowed: Tensor, mechanism: Mechanism, backend: str, generator: torch.Generator
) -> Relaxation:
    """Minimises Σᵢ NLL(label i | its masked parents) + λ‖A‖₁ + α·H(A), with α rising from zero."""
    n, rows = columns.values.shape
    graphs = max(1, min(8, 100 // n))
    A = torch.zeros(graphs, n, n, requires_grad=True)
    regressions = Regressions(graphs, n, 1, mechanism, backend, generator)
    adam = Adam([A, *regressions.parameters], (0.9, 0.99))
    values, targets, known = (x.T.contiguous() for x in (columns.values, columns.targets, columns.known))
    samples = torch.randint(rows, (graphs, rows), generator=generator)
    variance, history = torch.ones(graphs, 1, n), [A.detach().mean(0)]
    for step in range(1, _STEPS + 1):
        progress = step / _STEPS
        batch = samples[:, torch.randint(rows, (_BATCH,), generator=generator)]
        masked = A * allowed
        predictions = regressions(masked, values[batch, :, None])
        with torch.no_grad():
            errors = residuals(predictions, targets[batch], columns.binary) * known[batch]
            variance.lerp_(errors.square().mean(1, keepdim=True) + RESOLUTION**2, 0.1)
            errors /= _BATCH * variance.where(~columns.binary, 1)
        penalty = _SPARSITY * min(1, 4 * progress) * masked.abs().sum()
        if progress > _FREE_SHARE:
            weight = 0.01 * 1e5 ** ((progress - _FREE_SHARE) / (1 - _FREE_SHARE))
            penalty = penalty + weight * ops.acyclicity(masked, backend=backend).sum()
        ((predictions * errors).sum() + penalty).backward()
        adam.step(_RATE * min(1, 3 * (1 - progress) + 0.05))
        with torch.no_grad():
            # Bounded weights cannot make up for a shrinking A, so A alone says how much an edge carries.
            regressions.w1 /= regressions.w1.square().mean(-1, keepdim=True).sqrt().clamp(min=1)
            regressions.w2 /= (regressions.w2.norm(dim=-2, keepdim=True) / 2).clamp(min=1)
        if step % (_STEPS // _SNAPSHOTS) == 0:
            history.append(A.detach().abs().mean(0))
    free = round(_FREE_SHARE * _SNAPSHOTS)
    return Relaxation(torch.stack(history), torch.stack(history[free - 2 : free + 1]).mean(0), A.detach().abs())
