"""The second level of a picture's latents: what its decoding leaves out."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cvae_fast.nets.parts import cut_up, put_together

_PIXELS_FOR_EACH, _MOST_COMPONENTS = 16, 16
_ITERATIONS = 8


class DetailCode(nn.Module):
    """The leading principal components of the residue in each square cell, one for every 16 numbers or more.

    It is fitted after training. Latents for each cell that were trained with the rest would come to hold
    a smile or a beard too, and an intervention could then not change it.
    """

    basis: Tensor

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self._side = side
        count = min(_MOST_COMPONENTS, math.ceil(channels * side**2 / _PIXELS_FOR_EACH))
        self.register_buffer("basis", torch.zeros(count, channels, side, side))

    def fit(self, residues: Iterable[Tensor]) -> None:
        """By subspace iteration, whose time grows only as the pixels do."""
        cells = torch.cat([self._cells(x).flatten(3).flatten(0, 2) for x in residues])
        count, generator = len(self.basis), torch.Generator().manual_seed(0)
        basis = torch.randn(cells.shape[1], count, generator=generator).to(cells.device)
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr((cells.T @ (cells @ basis)).double()).Q.float()
        self.basis.copy_(basis.T.reshape_as(self.basis))

    def forward(self, residue: Tensor) -> Tensor:
        """As much of the residue `[B,C,H,W]` as its code holds."""
        cells, basis = self._cells(residue), self.basis.flatten(1)
        # Products, since a transposed convolution with so long a stride is several times slower.
        kept = (cells.flatten(3) @ basis.T @ basis).view_as(cells)
        return put_together(kept)[..., : residue.shape[2], : residue.shape[3]]

    def _cells(self, x: Tensor) -> Tensor:
        padding = 0, -x.shape[3] % self._side, 0, -x.shape[2] % self._side
        return cut_up(pad(x, padding) if any(padding) else x, self._side)
