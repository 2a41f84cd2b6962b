"""Average causal effects by simulation, with the bootstrap replicas along the G axis."""

from collections.abc import Sequence

import networkx as nx
import torch
from torch import Tensor

from cvae_fast.causal.mechanisms import FITTED
from cvae_fast.causal.structure import StructuralModel

_REPLICAS = slice(1, None)
_ROWS_FOR_EACH = 10  # simulated for the estimate, for each that was fitted
_T_QUANTILE = 2.04  # Student's, at 97.5%, for 32 replicas


def average_effect(
    model: StructuralModel, cause: int, outcome: int, values: Sequence[Tensor], generator: torch.Generator
) -> tuple[float, float]:
    """The outcome's mean change between the cause's two `values` `[1,n]`, and half the width of its 95% interval.

    Each replica simulates as many rows as were fitted, so the noise's own sampling error is in the interval too.
    """
    n, rows, units = len(model.order), int(model.rows), model.coding.units
    chosen = torch.arange(n, device=model.rows.device) == cause
    among = nx.ancestors(nx.restricted_view(model.dag, [cause], []), outcome)

    def expected(uniform: Tensor, value: Tensor, copies: slice) -> Tensor:
        outputs = model(model.draw(uniform, chosen, value, among, copies), [outcome], copies)[:, 0]
        if outcome not in model.discrete:
            return outputs[:, 0] * units.scale[outcome].float()
        numbers = torch.tensor(model.discrete[outcome].numbers, device=outputs.device)
        return model.log_chances(outcome, outputs).exp() @ (numbers - numbers[0]).float()

    def mean_change(copies: slice, count: int, rows: int) -> Tensor:
        total, step = torch.zeros(count, dtype=torch.float64), max(1, 4 * model.chunk_rows // count)
        for first in range(0, rows, step):
            uniform = torch.rand(count * min(step, rows - first), n, generator=generator).to(chosen.device)
            before, after = (expected(uniform, value, copies) for value in values)
            total += (after - before).view(count, -1).sum(1).cpu()
        return total / rows

    estimate = mean_change(FITTED, 1, _ROWS_FOR_EACH * rows).item()
    variance = mean_change(_REPLICAS, model.settings.replicas, rows).var().item() * (1 + 1 / _ROWS_FOR_EACH)
    return estimate, _T_QUANTILE * variance**0.5
