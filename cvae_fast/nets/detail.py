"""The second level of a picture's latents: what its decoding leaves out."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, pad, unfold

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
        cells = torch.cat([unfold(self._padded(x), self._side, stride=self._side).mT.flatten(0, 1) for x in residues])
        count, generator = len(self.basis), torch.Generator().manual_seed(0)
        basis = torch.randn(cells.shape[1], count, generator=generator).to(cells.device)
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr((cells.T @ (cells @ basis)).double()).Q.float()
        self.basis.copy_(basis.T.reshape_as(self.basis))

    def forward(self, residue: Tensor) -> Tensor:
        """As much of the residue `[B,C,H,W]` as its code holds."""
        code = conv2d(self._padded(residue), self.basis, stride=self._side)
        return conv_transpose2d(code, self.basis, stride=self._side)[..., : residue.shape[2], : residue.shape[3]]

    def _padded(self, x: Tensor) -> Tensor:
        return pad(x, (0, -x.shape[3] % self._side, 0, -x.shape[2] % self._side))
