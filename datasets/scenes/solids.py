"""The 3D shapes of `scenes`, and exact ray casting against them.

A shape is a union of convex parts that fits in about the unit ball, with y up.
"""

from dataclasses import dataclass, field

import numpy as np

from util.structures import Array

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Part:
    """Describes a convex piece of a solid.

    Its points p have n·p <= d for each plane (n, d), and Σ scale·(p - centre)² <= limit.
    """

    planes: Array = field(default_factory=lambda: np.zeros((0, 4)))
    scale: Vector | None = None
    centre: Vector = (0, 0, 0)
    limit: float = 1.0

    def cast(self, origins: Array, direction: Array) -> tuple[Array, Array]:
        """Returns where parallel rays from (3, P) origins enter, or inf, and the normal there."""
        count = origins.shape[1]
        enter, leave = np.full(count, -np.inf), np.full(count, np.inf)
        normals = np.zeros_like(origins)
        if self.scale is not None:
            # The camera never looks down a cone's axis, so `a` is positive for cones too.
            scale = np.array(self.scale)
            offset = origins - np.array(self.centre)[:, None]
            a, b = scale @ direction**2, (scale * direction) @ offset
            discriminant = b**2 - a * (scale @ offset**2 - self.limit)
            root = np.sqrt(np.abs(discriminant))
            enter, leave = (-b - root) / a, np.where(discriminant > 0, (root - b) / a, -np.inf)
            normals = scale[:, None] * (offset + direction[:, None] * enter)
        if len(self.planes):
            facing = self.planes[:, :3] @ direction
            crossings = (self.planes[:, 3:] - self.planes[:, :3] @ origins) / facing[:, None]
            front = facing < 0
            leave = np.minimum(leave, crossings[~front].min(0, initial=np.inf))
            for plane, crossing in zip(self.planes[front], crossings[front], strict=True):
                normals = np.where(crossing > enter, plane[:3, None], normals)
                enter = np.maximum(enter, crossing)
        return np.where(enter < leave, enter, np.inf), normals


def cast(parts: list[Part], origins: Array, direction: Array) -> tuple[Array, Array]:
    """Returns each ray's nearest hit on a whole shape, and the unit normal there."""
    distance, normals = parts[0].cast(origins, direction)
    for part in parts[1:]:
        other, other_normals = part.cast(origins, direction)
        normals = np.where(other < distance, other_normals, normals)
        distance = np.minimum(distance, other)
    return distance, normals / np.maximum(np.linalg.norm(normals, axis=0), 1e-9)


def _slab(axis: int, low: float, high: float) -> Array:
    normal = np.eye(3)[axis]
    return np.array([[*normal, high], [*-normal, -low]])


def _ball(radius: float, centre: Vector = (0, 0, 0)) -> Part:
    return Part(scale=(1, 1, 1), centre=centre, limit=radius**2)


def _block(half: Vector, centre: Vector = (0, 0, 0)) -> Part:
    spans = enumerate(zip(centre, half, strict=True))
    return Part(np.concatenate([_slab(axis, c - h, c + h) for axis, (c, h) in spans]))


def _rod(radius: float, low: float, high: float, axis: int = 1) -> Part:
    scale = (float(axis != 0), float(axis != 1), float(axis != 2))
    return Part(_slab(axis, low, high), scale, limit=radius**2)


def _cap(radius: float, floor: float) -> Part:
    return Part(_slab(1, floor, 2), (1, 1, 1), (0, floor, 0), radius**2)


def _faces(*planes: tuple[float, float, float, float]) -> Part:
    return Part(np.array(planes, float))


_SIDES = ((1, 0), (-1, 0), (0, 1), (0, -1))
_CORNERS = ((1, 1), (1, -1), (-1, 1), (-1, -1))
_CIRCLE = np.linspace(0, 2 * np.pi, 12, endpoint=False)

SHAPES: dict[str, list[Part]] = {
    "sphere": [_ball(0.8)],
    "capsule": [_rod(0.42, -0.58, 0.58), _ball(0.42, (0, 0.58, 0)), _ball(0.42, (0, -0.58, 0))],
    "cube": [_block((0.58, 0.58, 0.58))],
    "arch": [
        _block((0.75, 0.2, 0.25), (0, 0.45, 0)),
        *(_block((0.2, 0.55, 0.25), (x, -0.1, 0)) for x in (-0.55, 0.55)),
    ],
    "cone": [Part(_slab(1, -0.75, 1), (1, -0.14, 1), (0, 1, 0), 0)],
    "diamond": [_faces(*((x, y, z, 0.6) for x, z in _SIDES for y in (-0.6, 0.6)))],
    "cylinder": [_rod(0.55, -0.7, 0.7)],
    "dumbbell": [_rod(0.15, -0.6, 0.6), _ball(0.42, (0, 0.6, 0)), _ball(0.42, (0, -0.6, 0))],
    "steps": [_block((0.7, 0.27, 0.45), (0, -0.3, 0)), _block((0.3, 0.33, 0.45), (0.4, 0.3, 0))],
    "dome": [_cap(0.9, -0.35)],
    "mushroom": [_cap(0.8, 0.05), _rod(0.24, -0.9, 0.1)],
    "hourglass": [Part(_slab(1, -0.75, 0.75), (1, -0.45, 1), limit=0.03)],
    "wedge": [Part(np.vstack([_block((0.8, 0.45, 0.45)).planes, [-0.45, 0.8, 0, 0]]))],
    "table": [
        _block((0.62, 0.11, 0.62), (0, 0.36, 0)),
        *(_block((0.12, 0.4, 0.12), (0.5 * x, -0.1, 0.5 * z)) for x, z in _CORNERS),
    ],
    "jack": [_rod(0.2, -0.95, 0.95, axis) for axis in range(3)],
    "ring": [_ball(0.27, (0.68 * np.cos(angle), 0.68 * np.sin(angle), 0)) for angle in _CIRCLE],
}
