"""A shaded scene: a ball, a box or a can with its cast shadow, and perhaps a red marker, on unlabelled colours."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from cvae_fast.data.scenes import Scene, Values

# From rays' origins relative to a solid, their directions, and its radius, to each ray's distance (NaN for a miss)
# and the normal there. Vectors are `[3,rays]`.
Solid = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]

_RAYS_ACROSS_A_PIXEL = 3


def _vector(*parts: float) -> Tensor:
    return torch.tensor(parts, dtype=torch.float32)[:, None]


def _ball(origins: Tensor, rays: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    along = (origins * rays).sum(0)
    distance = -along - (along**2 - origins.square().sum(0) + radius**2).sqrt()
    return distance, (origins + distance * rays) / radius


def _box(origins: Tensor, rays: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    turn = torch.tensor([[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]])
    origins, rays = turn @ origins, turn @ rays
    (distance, axis), leaves = (
        ((-origins - radius * rays.sign()) / rays).max(0),
        (radius * rays.sign() - origins) / rays,
    )
    return distance.where(distance < leaves.amin(0), torch.nan), turn.T @ (
        -rays.sign() * (axis == torch.arange(3)[:, None])
    )


def _can(origins: Tensor, rays: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    level = _vector(1, 0, 1)
    a, b, c = ((x * y * level).sum(0) for x, y in ((rays, rays), (origins, rays), (origins, origins)))
    root = (b * b - a * (c - (0.8 * radius) ** 2)).sqrt()
    side, (lid, base) = (-b - root) / a, ((sign * radius * rays[1].sign() - origins[1]) / rays[1] for sign in (-1, 1))
    distance = side.maximum(lid)
    normals = torch.where(side > lid, (origins + distance * rays) * level / (0.8 * radius), 1 - level)
    return distance.where(distance < base.minimum((root - b) / a), torch.nan), normals


def _colour(hue: float, saturation: float) -> Tensor:
    return 1 - saturation * (0.5 + 0.5 * (2 * math.pi * (hue + _vector(0, 1 / 3, 2 / 3))).cos())


class Studio(Scene):
    concepts = ("shape", "size", "place", "light", "tint", "marker", "chance", "floor", "wall")
    labelled = 6
    mechanisms: ClassVar = {
        "tint": (("shape", "size"), lambda shape, size: 0.15 * shape + 0.5 * (size - 0.6)),
        "marker": (("place", "light", "chance"), lambda place, light, chance: 1.0 * (place + 0.8 * light + chance > 0)),
    }

    def __init__(self, side: int = 64) -> None:
        across = torch.linspace(-0.42, 0.42, side * _RAYS_ACROSS_A_PIXEL)
        up, right = torch.meshgrid(-across - 0.28, across, indexing="ij")
        self._side, self._rays = side, normalize(torch.stack([right, up, -torch.ones_like(up)]).flatten(1), dim=0)

    def noise(self) -> Values:
        rng, count = np.random.default_rng(0), 5400
        roots, colours = rng.uniform([0.6, -1.2, -1.1], [1.1, 1.2, 1.1], (count, 3)), rng.random((count, 2))
        own = rng.normal(0, 0.05, count), np.zeros(count), rng.logistic(0, 0.15, count)
        return np.column_stack([rng.integers(3, size=count), roots, *own, colours])

    def render(self, values: ArrayLike) -> Tensor:
        return torch.stack([self._picture(*row) for row in np.asarray(values).tolist()])

    def _picture(self, *values: float) -> Tensor:
        shape, size, place, light, tint, marker, _, floor, wall = values
        eye, rays, radius = _vector(0, 2.4, 6), self._rays, size * (1, 0.8, 1)[round(shape)]
        solids: list[tuple[Solid, Tensor, float, Tensor]] = [
            ((_ball, _box, _can)[round(shape)], _vector(place, radius, 0), radius, _colour(tint, 0.85)),
            *[(_ball, _vector(-1.2, 0.3, 2), 0.3, _vector(0.95, 0.2, 0.15))] * round(marker),
        ]
        to_floor, to_wall = (-eye[1] / rays[1]).where(rays[1] < 0, torch.inf), (-2.5 - eye[2]) / rays[2]
        distance, on_floor = to_floor.minimum(to_wall), to_floor < to_wall
        normals = torch.where(on_floor, _vector(0, 1, 0), _vector(0, 0, 1))
        colours = torch.where(on_floor, _colour(floor, 0.45), _colour(wall, 0.45))
        for solid, centre, own_radius, colour in solids:
            own, own_normals = solid(eye - centre, rays, own_radius)
            hit = own < distance
            distance, normals, colours = (
                own.where(hit, distance),
                own_normals.where(hit, normals),
                colour.where(hit, colours),
            )
        sun, points = (
            normalize(_vector(math.sin(light), 1, math.cos(light)), dim=0),
            eye + distance * rays + 1e-3 * normals,
        )
        lit = (normals * sun).sum(0).clamp(min=0)
        for solid, centre, own_radius, _ in solids:
            lit *= ~(solid(points - centre, sun, own_radius)[0] > 0)
        fine = (colours * (0.35 + 0.65 * lit)).view(3, self._side * _RAYS_ACROSS_A_PIXEL, -1)
        return avg_pool2d(fine, _RAYS_ACROSS_A_PIXEL).mul(255).round().byte()
