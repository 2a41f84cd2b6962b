"""Plain measurements of pictures: for each of their main colours, how much there is and where it lies."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

from cvae_fast.models.mixture import k_means

_COLOURS, _BANDS = 16, 4
_SAMPLED_PIXELS, _LONGEST_SIDE = 20_000, 96
_FRACTIONS = (0.04, 0.5, 0.96)  # of a colour's area, at which its places are taken
_SHARPNESSES = (
    10.0,
    25.0,
)  # a soft assignment to colours follows an edge more finely, and a sharp one keeps them apart


class Gauges:
    """The palette comes from a sample of `images` in 0..1, by k-means."""

    def __init__(self, images: Tensor) -> None:
        generator, images = torch.Generator().manual_seed(0), _reduced(images)
        # Pixels count as far as they are unusual for their place and like their neighbours, so small objects get
        # a colour of their own and blended edges do not.
        edges = sum(
            (images - images.roll(1, axis)).square() + (images - images.roll(-1, axis)).square() for axis in (2, 3)
        )
        weights = ((images - images.mean(0)).square().sum(1) + 1e-3) / (1 + 100 * torch.as_tensor(edges).sum(1))
        rows = torch.multinomial(weights.flatten(), _SAMPLED_PIXELS, replacement=True, generator=generator)
        pixels = images.movedim(1, 3).flatten(0, 2)[rows]
        palette = pixels[:1]
        while len(palette) < _COLOURS and (distances := torch.cdist(pixels, palette).amin(1) - 0.05).max() > 0:
            palette = torch.cat(
                [palette, pixels[torch.multinomial(distances.clamp(min=0) ** 2, 1, generator=generator)]]
            )
        self.palette = k_means(pixels, palette)[0]

    def __call__(self, images: Tensor) -> Tensor:
        """`[B,gauges]`: each channel's mean; and for each colour, in the whole picture and in bands across and down
        it, its area and its extent."""
        images = _reduced(images)
        closeness = (
            torch.einsum("kc,bchw->bkhw", 2 * self.palette, images) - self.palette.square().sum(1)[:, None, None]
        )
        shares = torch.cat([(sharpness * closeness).softmax(1) for sharpness in _SHARPNESSES], 1)
        parts = [images.mean((2, 3)), images.std((2, 3)), images.amax((2, 3))]
        for maps in (shares, shares.mT):
            bands = torch.stack([band.sum(2) for band in maps.tensor_split(min(_BANDS, maps.shape[2]), 2)], 2)
            profiles = torch.cat([bands, bands.sum(2, keepdim=True)], 2)
            areas, totals = profiles.sum(3), pad(profiles.cumsum(3), (1, 0))
            wanted = areas[..., None] * torch.tensor(_FRACTIONS)
            above = torch.searchsorted(totals, wanted).clamp(1, profiles.shape[3])
            places = above - (totals.gather(3, above) - wanted) / profiles.gather(3, above - 1).clamp(min=1e-6)
            places = places.clamp(0, profiles.shape[3])
            parts += [areas, areas.sqrt(), places, places[..., -1] - places[..., 0], places[..., -1] + places[..., 0]]
        return torch.cat([part.flatten(1) for part in parts], 1)


def _reduced(images: Tensor) -> Tensor:
    sizes = [min(side, _LONGEST_SIDE) for side in images.shape[2:]]
    return images if sizes == [*images.shape[2:]] else adaptive_avg_pool2d(images, sizes)  # type: ignore[arg-type]
