"""Between the labels' own units and the standardised ones that models work in."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cvae_fast.causal.variables import Variable


class Units(nn.Module):
    """Each buffer is `[n]`, in float64 so that Unix times keep their seconds. `low` and `high` bound the labels."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        self.variables = list(variables)
        for name, start in (("centre", 0.0), ("scale", 1.0), ("low", -1.0), ("high", 1.0)):
            self.register_buffer(name, torch.full((len(variables),), start, dtype=torch.float64))

    @property
    def dtype(self) -> torch.dtype:
        """For values in the labels' units."""
        largest = torch.maximum(self.low.abs(), self.high.abs())
        return torch.float64 if needs_float64(largest, self.scale, self.variables) else torch.float32

    def calibrate(self, labels: Tensor) -> None:
        for i, column in enumerate(labels.double().T):
            known = column[~column.isnan()]
            self.centre[i], self.scale[i] = known.mean(), known.std()
            self.low[i], self.high[i] = known.aminmax()

    def standardise(self, labels: Tensor) -> Tensor:
        return ((labels - self.centre) / self.scale).float()

    def restore(self, values: Tensor) -> Tensor:
        return values * self.scale + self.centre


def needs_float64(largest: Tensor, deviations: Tensor, variables: Sequence[Variable]) -> bool:
    """Whether float32 would blur labels of this size and spread, or merge levels."""
    rounding, discrete = largest * 2.0**-24, torch.tensor([bool(x.levels) for x in variables], device=largest.device)
    return bool((rounding > torch.where(discrete, 1, 1e-4 * deviations)).logical_and(deviations > 0).any())
