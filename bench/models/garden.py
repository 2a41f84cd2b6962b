"""A scene with noisy mechanisms, overlapping objects, and an unlabelled sky."""

from typing import ClassVar

import numpy as np

from cvae_fast.data.canvas import Canvas
from cvae_fast.data.scenes import Drawing, Values


class Garden(Drawing):
    concepts = ("sun", "cloud", "trunk", "crown", "puddle", "sky")
    labelled = 5
    mechanisms: ClassVar = {
        "trunk": (("sun", "cloud"), lambda sun, cloud: 4 + 3 * np.sin(sun / 6.5) + 0.4 * cloud**2),
        "crown": (("trunk",), lambda trunk: 3 + np.tanh((trunk - 9) / 2)),
        "puddle": (("sun", "cloud"), lambda sun, cloud: 1.5 + 2 * cloud / (0.8 + (sun / 14) ** 2)),
    }
    vertical_span = (0, 20)

    def noise(self) -> Values:
        rng, count = np.random.default_rng(0), 7000
        roots = rng.uniform([3, 1.5, 0], [17, 3.5, 1], (count, 3))
        return np.column_stack([roots[:, :2], rng.normal(0, [0.7, 0.3, 0.5], (count, 3)), roots[:, 2]])

    def draw(self, canvas: Canvas, *values: float) -> None:
        sun, cloud, trunk, crown, puddle, sky = values

        def box(left: float, right: float, top: float, colour: str) -> None:
            canvas.polygon([(left, 0), (right, 0), (right, top), (left, top)], colour)

        box(0, 20, 20, f"#{round(120 + 130 * sky):02x}c8{round(250 - 90 * sky):02x}")
        canvas.disc(sun, 16.5, 2.2, "orangered")
        canvas.disc(13, 15, cloud, "dimgray")
        box(11 - puddle, 11 + puddle, 2, "mediumblue")
        box(6.2, 7.8, trunk, "saddlebrown")
        canvas.disc(7, trunk, crown, "darkgreen")
