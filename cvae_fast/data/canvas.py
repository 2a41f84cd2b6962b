"""Draws simple shapes on matplotlib's rasteriser, without the cost of a figure for each picture."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import to_rgba
from matplotlib.path import Path
from matplotlib.transforms import Affine2D, Bbox, BboxTransform
from numpy.typing import NDArray

SIZE = 96
# Where matplotlib puts its default axes in a figure, which the published scenes inherit.
_AXES = Bbox.from_extents(0.125 * SIZE, 0.11 * SIZE, 0.9 * SIZE, 0.88 * SIZE)

Points = Sequence[tuple[float, float]] | NDArray[np.float64]


class Canvas:
    """A one-inch white picture at 96 dpi, whose axes span 0..20 across and `bottom`..`top` upwards."""

    def __init__(self, bottom: float, top: float) -> None:
        self._renderer = RendererAgg(SIZE, SIZE, SIZE)
        self._to_pixels = BboxTransform(Bbox.from_extents(0, bottom, 20, top), _AXES).get_matrix()
        self._placed = Affine2D()  # one for all the shapes, since making one takes longer than drawing
        self._pen = self._renderer.new_gc()
        self._pen.set_clip_rectangle(_AXES)
        self._pen.set_joinstyle("miter")
        self._rgba = np.asarray(self._renderer.buffer_rgba())
        self._rgba[...] = 255

    def line(self, points: Points, colour: str, width: float) -> None:
        self._draw(Path(points), self._to_pixels, colour, width, filled=False)

    def polygon(self, points: Points, colour: str) -> None:
        """A filled shape without an outline, whose edges may fall between pixels."""
        self._pen.set_snap(False)
        self._draw(Path(points), self._to_pixels, colour, 0, filled=True)
        self._pen.set_snap(None)

    def disc(self, x: float, y: float, radius: float, colour: str) -> None:
        placement = self._to_pixels @ [[radius, 0, x], [0, radius, y], [0, 0, 1]]
        self._draw(Path.unit_circle(), placement, colour, 1, filled=True)

    def take(self, picture: NDArray[np.uint8]) -> None:
        """Moves what has been drawn into `picture` `[3,H,W]`, and leaves the canvas white."""
        picture[...] = self._rgba[..., :3].transpose(2, 0, 1)
        self._rgba[...] = 255

    def _draw(self, path: Path, placement: NDArray[np.float64], colour: str, width: float, filled: bool) -> None:
        rgba = to_rgba(colour)
        self._pen.set_foreground(rgba, isRGBA=True)
        self._pen.set_linewidth(width)
        self._placed.set_matrix(placement)
        self._renderer.draw_path(self._pen, path, self._placed, rgba if filled else None)
