"""Between the labels' own units and the standardised ones that the model works in."""

import torch
from torch import Tensor, nn


class Units(nn.Module):
    """Each buffer is `[n]`. `low` and `high` bound the training labels, and are a binary concept's two values."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    binary: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        for name, start in (("centre", 0.0), ("scale", 1.0), ("low", -1.0), ("high", 1.0), ("binary", False)):
            self.register_buffer(name, torch.full((n,), start))

    def calibrate(self, labels: Tensor) -> None:
        for i, column in enumerate(labels.double().T):
            known = column[~column.isnan()]
            self.centre[i], self.scale[i] = known.mean(), known.std()
            self.low[i], self.high[i] = known.aminmax()
            self.binary[i] = len(known.unique()) == 2

    def standardise(self, labels: Tensor) -> Tensor:
        return (labels - self.centre) / self.scale

    def restore(self, values: Tensor) -> Tensor:
        labels = values * self.scale + self.centre
        return torch.where(self.binary, labels.clamp(self.low, self.high), labels)

    def share_of(self, z: Tensor) -> Tensor:
        """Where z `[B,n,d]` lies between `low`, 0, and `high`, 1. For a binary concept this is a probability."""
        low, high = self._bounds()
        return (z - low) / (high - low)

    def at_share(self, share: Tensor) -> Tensor:
        low, high = self._bounds()
        return low + share * (high - low)

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.standardise(self.low)[:, None], self.standardise(self.high)[:, None]
