"""Whether edited pictures look like real ones: three plain statistics, with nothing trained."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad, unfold

from cvae_fast.nets.parts import dilated, window_means
from cvae_fast.scoring.held_out import spread
from cvae_fast.scoring.judge import reduced

_VISIBLE = 0.02  # a smaller change in a pixel, of 0..1, is none
_SIDE, _PATCH, _CHANGED_PATCHES = 32, 6, 8
_BANK_PICTURES, _BANK_PATCHES = 400, 8192
_TOLERANCE = 0.01  # of a change's squared size: a fault that small is no fault
_WHITENING_FLOOR = 0.01


class Realism:
    """Holds patches of the `real` pictures, which may be `reduced`. Colours are whitened, so that odd hues count."""

    def __init__(self, real: Tensor) -> None:
        small = _small(spread(real, _BANK_PICTURES))
        colours = (small - small.mean(0)).movedim(1, 0).flatten(1)
        variances, axes = torch.linalg.eigh(colours @ colours.T + 1e-6 * torch.eye(len(colours)))
        self._whitening = axes * (variances / variances[-1] + _WHITENING_FLOOR).rsqrt()
        # A blank patch, or one that every picture has, is needed only once.
        whitened, size = self._whitened(small), _patch_size(small)
        unusual, power, level = (
            window_means(window_means(x.mean(1), size[0], 1), size[1], 2)
            for x in ((whitened - whitened.mean(0)).square(), whitened.square(), whitened)
        )
        interest = (unusual * (power - level.square())).clamp(min=0).flatten() ** 0.25 + 1e-6
        count, generator = min(len(interest), _BANK_PATCHES), torch.Generator().manual_seed(0)
        chosen = np.unravel_index(torch.multinomial(interest, count, generator=generator).numpy(), unusual.shape)
        self._bank = whitened.movedim(1, 3).unfold(1, size[0], 1).unfold(2, size[1], 1)[chosen].flatten(1)

    def scores(self, results: Tensor, given: Tensor, real: Tensor) -> dict[str, float | None]:
        """Against `real` pictures, where the `given` ones have changed. All are None if those were handed back."""
        change = (results - given).abs().mean(1, keepdim=True)
        if change.max() < _VISIBLE:
            return dict.fromkeys(("sharpness", "seams", "novelty"))
        focus = dilated(change).square()
        ours, theirs = ((focus * laplacian(x)).sum().item() for x in (results, real))
        return {
            "sharpness": ours / max(theirs, 1e-12),
            "seams": _seams(results) - _seams(real),
            "novelty": self._novelty(results, given, real),
        }

    def _novelty(self, results: Tensor, given: Tensor, real: Tensor) -> float:
        """The distance from the most changed patches to the nearest real ones, results ÷ real: a geometric mean."""
        after, before, true = (
            unfold(self._whitened(x), _patch_size(x), stride=2).mT for x in map(_small, (results, given, real))
        )
        changes, places = (after - before).square().sum(2).topk(min(_CHANGED_PATCHES, after.shape[1]), 1)
        ours, theirs = (
            torch.cdist(x.take_along_dim(places[..., None], 1).flatten(0, 1), self._bank).amin(1).square()
            + _TOLERANCE * changes.mean().clamp(min=1e-6)
            for x in (after, true)
        )
        return (ours / theirs).log().mean().div(2).exp().item()

    def _whitened(self, small: Tensor) -> Tensor:
        return torch.einsum("bchw,cd->bdhw", small, self._whitening)


def _patch_size(small: Tensor) -> tuple[int, int]:
    return min(_PATCH, small.shape[2]), min(_PATCH, small.shape[3])


def _small(images: Tensor) -> Tensor:
    images = reduced(images)
    scale = min(1, _SIDE / max(images.shape[2:]))
    return interpolate(images, [max(1, round(side * scale)) for side in images.shape[2:]], mode="area")


def laplacian(images: Tensor) -> Tensor:
    """Its size at each pixel, `[B,1,H,W]`."""
    x = pad(images, (1, 1, 1, 1), mode="replicate")
    return (x.diff(2, 2)[..., 1:-1] + x.diff(2, 3)[..., 1:-1, :]).abs().mean(1, keepdim=True)


def _seams(images: Tensor) -> float:
    """The share of the gradient's energy that lies in abrupt straight steps along rows or columns."""
    length, straight, total = max(3, max(images.shape[2:]) // 10), 0.0, 1e-12
    for steps in (x.diff(dim=2) for x in (images, images.mT) if x.shape[2] > 1):
        along = pad(window_means(steps, min(length, steps.shape[3]), 3).abs().mean(1), (0, 0, 1, 1))
        straight += (along[:, 1:-1] - 2 * along[:, 2:].maximum(along[:, :-2])).relu().square().mean().item()
        total += steps.square().mean().item()
    return straight / total
