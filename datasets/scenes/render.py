"""Drawing one image of `scenes`: shaded solids on textured ground, with true depth and normals.

The camera is orthographic, with x right, y down and z away from it, in pixels. Colours and
textures are drawn without looking at the class, so only shape tells the classes apart, unless a
name has a colour in it: "red cube".
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from datasets.scenes.solids import SHAPES, cast
from util.structures import Array

SIDE = 96
RADII = (11.0, 19.0)
OBJECTS = (2, 5)
MIN_VISIBLE = 0.65  # of each object's outline, after occlusion and the image's border
COLOURS = {
    "red": (1, 0.2, 0.2),
    "green": (0.2, 0.9, 0.2),
    "blue": (0.25, 0.35, 1),
    "yellow": (1, 0.9, 0.2),
}
_ROWS, _COLUMNS = np.mgrid[:SIDE, :SIDE] + 0.5


class Scene(NamedTuple):
    image: Array  # (H, W, 3) uint8
    normals: Array  # (H, W, 3) unit vectors
    depth: Array  # (H, W)
    boxes: list[list[int]]  # around each object's visible pixels
    names: list[str]


class _Solid(NamedTuple):
    pixels: Array  # (P,) indices into the flattened image
    depth: Array  # (P,)
    normals: Array  # (P, 3)
    colours: Array  # (P, 3)


def _turn(axis: int, angle: float) -> Array:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[first, first] = matrix[second, second] = np.cos(angle)
    matrix[first, second], matrix[second, first] = -np.sin(angle), np.sin(angle)
    return matrix


def _blend(rng: np.random.Generator, pattern: Array, contrast: float) -> Array:
    """Returns a random colour, which a pattern in [0, 1] moves towards another."""
    base, other = rng.uniform(0.15, 1, (2, 3))
    return np.asarray(base + (other - base) * contrast * pattern[..., None])


def _ground(rng: np.random.Generator, elevation: float) -> tuple[Array, Array, Array]:
    """Returns depth, normals and colours of a rolling floor with flat marks that are no objects."""
    slope = np.array([0.0, -1 / np.tan(elevation)])
    depth = 3 * SIDE + slope[1] * (_ROWS - SIDE / 2)
    gradient = np.zeros((SIDE, SIDE, 2)) + slope
    for wave in rng.normal(0, 0.09, (2, 2)):
        phase = wave[0] * _COLUMNS + wave[1] * _ROWS + rng.uniform(0, 7)
        depth += 1.5 * np.sin(phase)
        gradient += 1.5 * np.cos(phase)[..., None] * wave
    normals = np.dstack([gradient, -np.ones((SIDE, SIDE))])
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)

    cells = rng.integers(4, 20)
    noise = Image.fromarray(rng.random((cells, cells), np.float32))
    pattern = np.asarray(noise.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    wave = rng.normal(0, 0.4, 2)
    pattern = 0.7 * pattern + 0.3 * (np.sin(wave[0] * _COLUMNS + wave[1] * _ROWS) > 0)
    colours = _blend(rng, pattern, 0.5)
    for x, y, radius in rng.uniform((0, 0, 5), (SIDE, SIDE, 16), (rng.integers(0, 3), 3)):
        mark = (_COLUMNS - x) ** 2 + ((_ROWS - y) / np.sin(elevation)) ** 2 < radius**2
        colours[mark] += 0.4 * (rng.random(3) - colours[mark])
    return depth, normals, colours


def _solid(rng: np.random.Generator, name: str, elevation: float) -> tuple[_Solid, int]:
    """Returns an object at a random place, size and pose, and its pixel count if none is hidden."""
    colour, _, shape = name.rpartition(" ")
    radius = rng.uniform(*RADII)
    x, y = rng.uniform(0.6 * radius, SIDE - 0.6 * radius, 2)
    # The object's frame has y up and z towards the camera; this turns it to the camera's.
    rotation = (
        _turn(0, np.pi + elevation)
        @ _turn(2, rng.uniform(-0.35, 0.35))
        @ _turn(1, rng.uniform(-0.9, 0.9) + np.pi * rng.integers(2))
    )
    reach = int(1.15 * radius) + 1
    rows, columns = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    rows, columns = rows + int(y), columns + int(x)
    origins = rotation[:2].T @ np.stack([columns + 0.5 - x, rows + 0.5 - y]) / radius
    distance, normals = cast(SHAPES[shape], origins, rotation[2])
    hit = np.isfinite(distance)
    shown = hit & (rows >= 0) & (rows < SIDE) & (columns >= 0) & (columns < SIDE)

    points = origins[:, shown] + rotation[2, :, None] * distance[shown]
    stripes = 0.5 + 0.5 * np.sin(rng.normal(0, 4, 3) @ points + rng.uniform(0, 7))
    centre_depth = 3 * SIDE - (y - SIDE / 2) / np.tan(elevation) - 4 * RADII[1]
    colours = _blend(rng, stripes, rng.uniform(0, 0.4))
    solid = _Solid(
        rows[shown] * SIDE + columns[shown],
        centre_depth + radius * distance[shown],
        (rotation @ normals[:, shown]).T,
        0.3 * colours + 0.7 * np.array(COLOURS[colour]) if colour else colours,
    )
    return solid, int(hit.sum())


def render(rng: np.random.Generator, frequencies: dict[str, float]) -> Scene:
    """Draws a scene whose objects' classes have these relative frequencies."""
    elevation = rng.uniform(0.35, 0.65)
    depth, normals, colours = _ground(rng, elevation)
    depth, normals, colours = depth.reshape(-1), normals.reshape(-1, 3), colours.reshape(-1, 3)
    owner = np.full(SIDE * SIDE, -1)
    chances = np.array(list(frequencies.values())) / sum(frequencies.values())
    names: list[str] = []
    areas: list[int] = []
    for name in rng.choice(list(frequencies), rng.integers(OBJECTS[0], OBJECTS[1] + 1), p=chances):
        for _ in range(6):
            solid, area = _solid(rng, name, elevation)
            front = solid.depth < depth[solid.pixels]
            pixels = solid.pixels[front]
            trial = owner.copy()
            trial[pixels] = len(names)
            visible = np.bincount(trial + 1, minlength=len(names) + 2)[1:]
            if (visible >= MIN_VISIBLE * np.array([*areas, area])).all():
                owner, names, areas = trial, [*names, str(name)], [*areas, area]
                depth[pixels], normals[pixels] = solid.depth[front], solid.normals[front]
                colours[pixels] = solid.colours[front]
                break

    light = np.array([rng.uniform(-0.9, 0.9), rng.uniform(-1, -0.4), -0.7])
    shade = 0.3 + 0.7 * np.maximum(normals @ light / np.linalg.norm(light), 0)
    lit = colours * shade[:, None] + 0.01 * rng.standard_normal(colours.shape, np.float32)
    image = (255 * lit.clip(0, 1)).astype(np.uint8).reshape(SIDE, SIDE, 3)
    boxes = []
    for index in range(len(names)):
        rows, columns = np.divmod(np.flatnonzero(owner == index), SIDE)
        box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        boxes.append([int(edge) for edge in box])
    return Scene(image, normals.reshape(SIDE, SIDE, 3), depth.reshape(SIDE, SIDE), boxes, names)
