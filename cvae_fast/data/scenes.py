"""The built-in scenes: simulators that draw any values, and so know the true counterfactual."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from cvae_fast.data.canvas import SIZE, Canvas

Values = NDArray[np.float64]


class Scene(ABC):
    """A structural causal model with additive noise, and a way to draw its values."""

    concepts: ClassVar[tuple[str, ...]]
    # Each effect's parents, and its value as a function of them. Causes come before their effects.
    mechanisms: ClassVar[dict[str, tuple[tuple[str, ...], Callable[..., Values]]]]

    @abstractmethod
    def noise(self) -> Values:
        """Each concept's own part `[N,n]` for the whole data set; a root's is its value."""

    @abstractmethod
    def render(self, values: ArrayLike) -> Tensor:
        """uint8 pictures `[B,C,H,W]` of `values` `[B,n]`."""

    @property
    def edges(self) -> set[tuple[str, str]]:
        return {(cause, effect) for effect, (causes, _) in self.mechanisms.items() for cause in causes}

    def values(self) -> Values:
        """The data set's labels `[N,n]`."""
        return self._propagate(self.noise(), {})

    def held_out(self, count: int) -> NDArray[np.bool_]:
        """Every fourth row but the first, as in the published split."""
        rows = np.arange(count)
        return (rows % 4 == 0) & (rows > 0)

    def counterfactual(self, values: ArrayLike, do: Mapping[str, ArrayLike]) -> Values:
        """What `values` `[B,n]` would have been, had the concepts in `do` been set."""
        values = np.asarray(values, dtype=np.float64)
        explained = np.stack([self._from_parents(name, values) for name in self.concepts], axis=1)
        return self._propagate(values - explained, do)

    def _from_parents(self, name: str, values: Values) -> Values:
        if name not in self.mechanisms:
            return np.zeros(len(values))
        causes, mechanism = self.mechanisms[name]
        return mechanism(*(values[:, self.concepts.index(cause)] for cause in causes))

    def _propagate(self, noise: Values, do: Mapping[str, ArrayLike]) -> Values:
        values = noise.copy()
        for name in [*do, *self.mechanisms]:
            i = self.concepts.index(name)
            values[:, i] = do[name] if name in do else noise[:, i] + self._from_parents(name, values)
        return values


class Drawing(Scene):
    """Flat shapes on a canvas of 96 × 96."""

    vertical_span: ClassVar[tuple[float, float]]

    @abstractmethod
    def draw(self, canvas: Canvas, *values: float) -> None:
        """Draws one row of values."""

    def render(self, values: ArrayLike) -> Tensor:
        rows = np.asarray(values).tolist()
        canvas = Canvas(*self.vertical_span)
        images = np.empty((len(rows), 3, SIZE, SIZE), dtype=np.uint8)
        for image, row in zip(images, rows, strict=True):
            self.draw(canvas, *row)
            canvas.take(image)
        return torch.from_numpy(images)


_ANGLE_UNIT = math.pi / 200


def _shadow_ends(angle: Values, light: Values) -> tuple[Values, Values]:
    """Where the light projects the pivot and the far side of the ball onto the ground at y = -0.5."""
    theta, slope = angle * _ANGLE_UNIT, np.tan(light * _ANGLE_UNIT)
    return 10 - 11 / slope, 10 + 9.5 * np.sin(theta) - (11 - 9.5 * np.cos(theta)) / slope


def _shadow_length(angle: Values, light: Values) -> Values:
    pivot, tip = _shadow_ends(angle, light)
    return np.abs(pivot - tip).clip(min=3)


def _shadow_position(angle: Values, light: Values) -> Values:
    pivot, tip = _shadow_ends(angle, light)
    return (pivot + tip) / 2


class Pendulum(Drawing):
    """A pendulum under a moving sun. Both angles are in units of π/200."""

    concepts = ("angle", "light", "shadow_length", "shadow_position")
    mechanisms: ClassVar = {
        "shadow_length": (("angle", "light"), _shadow_length),
        "shadow_position": (("angle", "light"), _shadow_position),
    }
    vertical_span = (-1, 21)

    def noise(self) -> Values:
        lights = [light for light in range(60, 148) if light != 100]
        return np.array(list(itertools.product(range(-40, 44), lights, [0], [0])), dtype=np.float64)

    def draw(self, canvas: Canvas, *values: float) -> None:
        angle, light, length, position = values
        theta = angle * _ANGLE_UNIT
        ball = (10 + 8 * math.sin(theta), 10.5 - 8 * math.cos(theta))
        canvas.line([(10, 10.5), ball], "black", 3)
        canvas.disc(*ball, 1.5, "firebrick")
        canvas.disc(10 + 10 / math.tan(light * _ANGLE_UNIT), 20.5, 3, "orange")
        canvas.line([(position - length / 2, -0.5), (position + length / 2, -0.5)], "black", 3)


def _displaced_water(ball: Values) -> Values:
    return (ball / 30) ** 3


def _reach(height: Values, hole: Values) -> Values:
    return 10 * np.sqrt(np.maximum(0, 2 * 0.98 * height * (hole / 3 - 0.5)))


class Flow(Drawing):
    """A ball in a cup of water with a hole. `flow` is how far the jet reaches."""

    concepts = ("ball", "height", "flow", "hole")
    mechanisms: ClassVar = {"height": (("ball",), _displaced_water), "flow": (("height", "hole"), _reach)}
    vertical_span = (0, 20)

    def noise(self) -> Values:
        water = np.arange(10, 40) / 10
        return np.array(list(itertools.product(range(5, 35), water, [0], range(6, 15))), dtype=np.float64)

    def draw(self, canvas: Canvas, *values: float) -> None:
        ball, height, flow, hole = values
        canvas.polygon([(3, 0), (8, 0), (8, 5 + height), (3, 5 + height)], "lightskyblue")
        canvas.disc(5.5, ball / 30 + 0.5, ball / 30, "firebrick")
        for wall in (3, 8):
            canvas.line([(wall, 0), (wall, 19)], "black", 2)
        time = np.linspace(0, 1, 16)
        canvas.line(np.stack([8 + time * flow / 10, hole / 3 - time**2 * (hole / 3 - 0.5)], 1), "lightskyblue", 2)
        canvas.line([(0, 0.4), (20, 0.4)], "black", 0.75)


SCENES: dict[str, Scene] = {"pendulum": Pendulum(), "flow": Flow()}
