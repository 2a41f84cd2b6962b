"""The part of the picture in which each effect shows."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cvae_fast.data.pixels import ImageShape
from cvae_fast.models.config import Editing
from cvae_fast.nets.parts import Grid, dilated


class Regions(nn.Module):
    """An effect that is set far from what its causes predict is a mixture that the decoder has never seen, and it may
    then distort the causes too. So the edit stays in the cells that the effect's own noise moves in training."""

    cells: Tensor  # [n,rows,columns]: all of them, for a concept that is not confined

    def __init__(self, concepts: int, image_shape: ImageShape, settings: Editing) -> None:
        super().__init__()
        self._grid, self._settings = Grid(image_shape), settings
        self.register_buffer("cells", torch.ones(concepts, *self._grid.fine, dtype=torch.bool))

    def confine(self, concept: int, change: Tensor, error: Tensor) -> None:
        """From some pictures' squared `change` under new noise for the concept, and the decoder's squared `error`."""
        moved, missed = (self._grid.cells(x.mean(0, keepdim=True)).mean(1, keepdim=True) for x in (change, error))
        ratios, (of_error, of_largest) = moved / missed.clamp(min=1e-12), self._settings.least_shown
        shown = ratios >= (of_largest * ratios.max()).clamp(max=of_error)
        self.cells[concept] = dilated(shown.float())[0, 0] > 0

    def confined(self, before: Tensor, after: Tensor, changed: Tensor) -> Tensor:
        """The decoding `after` within the regions of the `changed` concepts `[B,n]`, and `before` elsewhere."""
        inside = (changed.float() @ self.cells.flatten(1).float()).clamp(max=1).view(-1, 1, *self._grid.fine)
        if inside.all():
            return after
        outside = 1 - interpolate(inside, scale_factor=self._grid.side, mode="bilinear")
        change = after - before
        stray = change * outside[..., : self._grid.height, : self._grid.width]
        # More than a stray part means that this picture has the object in a place where the survey never saw it.
        is_stray = stray.square().sum((1, 2, 3)) < self._settings.most_stray * change.square().sum((1, 2, 3))
        return after - is_stray[:, None, None, None] * stray
