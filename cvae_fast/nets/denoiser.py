"""A small U-Net that removes Gaussian noise from pictures, given their concepts."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from cvae_fast.nets.parts import Grid, Groups, as_maps, convolution, groups_of, linear, modulated, position_map
from cvae_fast.nets.settings import Networks

_FINEST_DETAIL = 0.2  # the standard deviation of what passes by the network, which sees too few channels to carry it


class Denoiser(nn.Module):
    """Takes and gives standardised cells `[B,pixels,rows,columns]`, as `Grid.cells` cuts them.

    The concepts scale and shift the features at each place. With a shift alone they could brighten hair but not
    remove it. As a scale for whole channels they would change the contrast, which guidance then magnifies.
    """

    def __init__(self, grid: Grid, concept_latents: int, settings: Networks) -> None:
        super().__init__()
        (fine, coarse, coarsest), hidden = settings.widths.denoiser, settings.widths.dense // 2
        self._grid, self._rates = grid, settings.rates
        self._modulated = [2 * width for width in (fine, coarse, coarsest, coarse, fine)]
        self.level = nn.Sequential(linear(2, hidden), nn.SiLU(), linear(hidden, sum(self._modulated), 0.1))
        self.told = nn.Sequential(linear(concept_latents, hidden // 2), nn.SiLU())
        self.coarse_patterns = _Patterns(hidden // 2, coarse, grid.coarse)
        self.coarsest_patterns = _Patterns(hidden // 2, coarsest, grid.coarsest)
        self.embedding, self.places = convolution(grid.pixels, fine, size=1), position_map(fine, grid.fine)
        self.down = nn.ModuleList([convolution(fine, coarse, 2), convolution(coarse, coarsest, 2)])
        self.residuals = nn.ModuleList(convolution(width, width) for width in (coarse, coarsest, coarse, fine))
        self.up = nn.ModuleList([convolution(coarsest, 4 * coarse, size=1), convolution(coarse, 4 * fine, size=1)])
        self.pixels = convolution(fine, grid.pixels, size=1, gain=0.015)

    def forward(self, noisy: Tensor, level: Tensor, z: Tensor) -> Tensor:
        """The expected clean cells. `level` `[B]` is the noise's standard deviation, for cells of 4 pixels."""
        grid, told, deviation = self._grid, self.told(z), self.deviation_of(level)
        first, *later = self.level(torch.stack([level.log(), 4 * level / (1 + level) - 2], 1)).split(self._modulated, 1)

        def refined(x: Tensor, layer: int) -> Tensor:
            return x + self.residuals[layer](modulated(x, later[layer]).relu_())

        shrink = (1 + level.square()).rsqrt()[:, None, None, None]
        fine = modulated(self.embedding(noisy * (shrink * 4 / grid.side)), first) + self.places
        coarse = refined(self.coarse_patterns(self.down[0](fine.relu()), told), 0)
        coarsest = refined(self.coarsest_patterns(self.down[1](coarse.relu()), told), 1)
        above = pixel_shuffle(self.up[0](coarsest.relu()), 2)[..., : grid.coarse[0], : grid.coarse[1]]
        fine = refined(fine + pixel_shuffle(self.up[1](refined(coarse + above, 2).relu()), 2), 3)
        passed = noisy * (_FINEST_DETAIL**2 / (_FINEST_DETAIL**2 + deviation.square()))
        return torch.addcmul(passed, self.pixels(fine).float(), shrink * deviation)

    def deviation_of(self, level: Tensor) -> Tensor:
        """Larger cells average more noise away, so they get more."""
        return level[:, None, None, None] * (self._grid.side / 4)

    def parameter_groups(self) -> Groups:
        rates = self._rates
        last = {"params": [self.pixels.weight], "lr": rates.decoder}
        return groups_of(self, rates.decoder, rates.orthogonal, rates.decoder_decay, [last])


class _Patterns(nn.Module):
    def __init__(self, inputs: int, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size
        self.scale, self.shift = (linear(inputs, channels * math.prod(size), gain) for gain in (0.05, 0.3))

    def forward(self, x: Tensor, told: Tensor) -> Tensor:
        return torch.addcmul(as_maps(self.shift(told), self._size), x, 1 + as_maps(self.scale(told), self._size))
