"""Finds the thumbnails that show one photograph, or nearly the same moment of one scene.

Nearest neighbours among descriptors propose a few candidates for each thumbnail. Each pair is then
aligned, and compared window by window. Points and maps are those of util/keypoints.py.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, sparse

from util.arrays import unit
from util.keypoints import Keypoints, blur, estimate_affine, find_keypoints
from util.process import progress
from util.structures import Array

TREES, LEAF_SIZE = 3, 1024  # of the random projection forest
MIN_VOTES = 3  # keypoints that must have their nearest neighbour in a candidate
MAX_CANDIDATES = 3
FREQUENCIES = 10  # along each axis of the global descriptor

FINE, COARSE = 0.8, 4.0  # the Gaussians between which images are compared, in pixels
WINDOW = 8
MAX_SHIFT = 2  # in pixels: an object may move this far, and the alignment be this far off
NOISE_FLOOR = 0.5  # of an image's mean energy; it keeps flat windows from counting
MIN_CORRELATION = 0.4  # below which a flip or right angle is not worth comparing
MIN_OVERLAP = 0.25
MIN_WARP = 0.1  # from the identity: no fixed camera gives this, so it comes from augmentation
MAX_ERROR = 0.3  # in any window of near copies
MAX_MEDIAN_ERROR = 0.1
MAX_UNWARPED_ERROR = 0.05  # of a copy; two photographs from one tripod differ by little more
MIN_TEXTURE = 0.45  # plain shapes reach about 0.3, and copies of photographs 0.5 to 0.9
MIN_DETAIL = 0.14  # in grey levels
MAX_OFFSET = 0.01  # of the image's side
MAX_COLOUR_ERROR = 8  # in levels of 255

# The four rotations by right angles, and their mirror images.
DIHEDRAL = [
    np.eye(3)[axes] * (up, left, 1)
    for axes in ([0, 1, 2], [1, 0, 2])
    for up in (1, -1)
    for left in (1, -1)
]


class Match(NamedTuple):
    first: int
    second: int
    error: float  # 0 for equal images, and about 1 for unrelated ones
    affine: Array  # from the first's points to the second's


def match_between(thumbnails: Array, count: int) -> list[Match]:
    """Returns near copies between the first `count` of (N, S, S) thumbnails and the others."""
    rows = np.arange(len(thumbnails))
    return _match(thumbnails, _all_keypoints(thumbnails), rows, rows >= count, set())


def match_within(thumbnails: Array) -> list[Match]:
    """Returns enough pairs of near copies among (N, S, S) thumbnails to connect each group.

    A video's frames first pair up with their very nearest. So, as in Borůvka's algorithm, the
    groups that have just grown search again, each outside itself.
    """
    keypoints, count = _all_keypoints(thumbnails), len(thumbnails)
    rows = groups = np.arange(count)
    matches: list[Match] = []
    compared: set[tuple[int, int]] = set()
    while new := _match(thumbnails, keypoints, rows, groups[rows], compared):
        matches += new
        ends = [match.first for match in matches], [match.second for match in matches]
        graph = sparse.coo_array((np.ones(len(matches)), ends), shape=(count, count))
        _, groups = sparse.csgraph.connected_components(graph, directed=False)
        rows = np.flatnonzero(np.isin(groups, groups[[match.first for match in new]]))
    return matches


def is_same_photograph(first: Array, second: Array, affine: Array) -> bool:
    """Tells whether two (S, S, 3) images that `affine` aligns agree in every window."""
    first_grey, second_grey = first.mean(-1), second.mean(-1)
    errors = _window_errors(first_grey, second_grey, affine)
    is_warped = _warp_size(affine) >= MIN_WARP
    if not errors.size or errors.min(0).max() > (MAX_ERROR if is_warped else MAX_UNWARPED_ERROR):
        return False
    if _shared_texture(first_grey, second_grey, affine) >= MIN_TEXTURE:
        # A cropped copy has another scale. A mere shift is a camera that has moved.
        keeps_scale = _warp_size(affine) < 2 * MAX_OFFSET
        return not (keeps_scale and np.abs(affine[2, :2]).max() > MAX_OFFSET)
    # Any two plain shapes on a plain ground are warps of each other, so colours must agree too.
    nearest = min(DIHEDRAL, key=lambda dihedral: np.abs(dihedral - affine).max())
    differences = (first[..., c] - _warp(second[..., c], nearest) for c in range(3))
    return all(np.abs(blur(change, COARSE)).max() < MAX_COLOUR_ERROR for change in differences)


def _all_keypoints(thumbnails: Array) -> list[Keypoints]:
    return [find_keypoints(image) for image in progress(thumbnails, "keypoints", delay=2)]


def _match(
    thumbnails: Array,
    keypoints: list[Keypoints],
    rows: Array,
    owners: Array,
    compared: set[tuple[int, int]],
) -> list[Match]:
    """Returns near copies among `rows` whose `owners` differ. It skips and extends `compared`."""

    def as_rows(pairs: Iterable[Sequence[int]]) -> set[tuple[int, int]]:
        return {(int(rows[min(pair)]), int(rows[max(pair)])) for pair in pairs}

    voted = as_rows(_voted_pairs([keypoints[row] for row in rows], owners))
    descriptors = np.array([_global_descriptor(thumbnails[row]) for row in rows])
    candidates = (voted | as_rows(_neighbours(descriptors, owners).tolist())) - compared
    compared |= candidates
    matches = []
    for first, second in progress(sorted(candidates), "near copies", delay=2):
        image, other = thumbnails[first], thumbnails[second]
        affines = [_best_dihedral(image, other)]
        if (first, second) in voted:
            affines.append(estimate_affine(keypoints[first], keypoints[second]))
        found = [
            Match(first, second, _error(image, other, affine), affine)
            for affine in affines
            if affine is not None
        ]
        if found and (best := min(found, key=lambda match: match.error)).error <= MAX_ERROR:
            matches.append(best)
    return matches


def _leaves(vectors: Array, rows: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yields the leaves of one random projection tree."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    start, end = vectors[rng.choice(rows, 2, replace=False)].astype(np.float32)
    projections = np.einsum("nd,d->n", vectors[rows], end - start)  # makes no float copy of them
    for half in np.array_split(rows[np.argpartition(projections, len(rows) // 2)], 2):
        yield from _leaves(vectors, half, rng)


def _neighbours(vectors: Array, owners: Array) -> Array:
    """Returns (M, 2): each row beside its approximate nearest neighbours of another owner."""
    rng, count = np.random.default_rng(0), len(vectors)
    nearest = np.zeros((count, TREES), np.int64)
    for tree in range(TREES if count else 0):
        for rows in _leaves(vectors, np.arange(count), rng):
            leaf = vectors[rows].astype(np.float32)
            similarity = leaf @ leaf.T
            similarity[owners[rows, None] == owners[rows]] = -np.inf
            nearest[rows, tree] = rows[similarity.argmax(1)]
    nearest.sort(1)
    is_new = np.diff(nearest, axis=1, prepend=-1) > 0
    rows, trees = np.nonzero(is_new & (owners[nearest] != owners[:, None]))
    return np.column_stack([rows, nearest[rows, trees]])


def _voted_pairs(keypoints: list[Keypoints], owners: Array) -> Iterator[tuple[int, int]]:
    """Yields each image with those few that share the most keypoints with it, the lower first."""
    count = len(keypoints)
    image_of = np.repeat(np.arange(count), [len(found.points) for found in keypoints])
    descriptors = np.concatenate([found.descriptors for found in keypoints])
    pairs = np.sort(image_of[_neighbours(descriptors, owners[image_of])], 1)
    codes, votes = np.unique(pairs @ (count, 1), return_counts=True)
    codes, votes = codes[votes >= MIN_VOTES], votes[votes >= MIN_VOTES]
    seen = [0] * count
    for code in codes[np.argsort(-votes, kind="stable")].tolist():
        first, second = divmod(code, count)
        if min(seen[first], seen[second]) < MAX_CANDIDATES:
            yield first, second
        seen[first] += 1
        seen[second] += 1


def _global_descriptor(thumbnail: Array) -> Array:
    """Returns magnitudes of low frequencies, which flips and right angles leave as they are."""
    spectrum = np.abs(fft.dctn(thumbnail.astype(np.float32))[:FREQUENCIES, :FREQUENCIES])
    spectrum[0, 0] = 0  # the brightness
    return unit(np.sqrt(spectrum + spectrum.T)[np.triu_indices(FREQUENCIES)])


def _best_dihedral(first: Array, second: Array) -> Array | None:
    """Returns the flip or right angle under which two images correlate best, if they do at all."""
    first, second = (blur(image, FINE) - blur(image, COARSE) for image in (first, second))
    flips = [second[::up, ::left] for up in (1, -1) for left in (1, -1)]
    turned = np.array([*flips, *(flip.T for flip in flips)])  # in DIHEDRAL's order
    correlations = unit(turned.reshape(len(turned), -1)) @ unit(first.reshape(-1))
    return DIHEDRAL[correlations.argmax()] if correlations.max() > MIN_CORRELATION else None


def _is_dihedral(affine: Array) -> bool:
    return any(np.array_equal(affine, dihedral) for dihedral in DIHEDRAL)


def _warp_size(affine: Array) -> float:
    return float(np.linalg.norm(affine[:2, :2] - np.eye(2)))


def _error(first: Array, second: Array, affine: Array) -> float:
    """Returns the worst window's error, so that one object that differs sets two images apart."""
    errors = _window_errors(first, second, affine)
    if not errors.size:
        return np.inf
    worst, is_warped = float(errors.min(0).max()), _warp_size(affine) >= MIN_WARP
    if _shared_texture(first, second, affine) < MIN_TEXTURE:
        return worst if is_warped or _is_dihedral(affine) else np.inf  # shifted shapes are no clue
    # An augmented copy may have clipped highlights and cut-outs, so its median is enough.
    unshifted = errors[len(errors) // 2]
    if is_warped and np.median(unshifted) <= MAX_MEDIAN_ERROR:
        return min(worst, MAX_ERROR)
    return worst


def _shared_texture(first: Array, second: Array, affine: Array) -> float:
    """Returns the share of two images' overlap whose fine detail agrees, less that which differs.

    Flat parts count for neither.
    """
    aligned = first, _warp(second, affine)
    first, second = (blur(image, FINE) - blur(image, 2 * FINE) for image in aligned)
    overlap = (np.abs(_points(len(first)) @ affine)[..., :2] < 0.5).all(-1)
    products = (first * second)[overlap]
    return float(np.mean(np.sign(products) * (np.abs(products) > MIN_DETAIL**2)))


@cache
def _points(side: int) -> Array:
    """Returns the point of every pixel, as (side, side, 3)."""
    rows, columns = (np.mgrid[:side, :side] + 0.5) / side - 0.5
    return np.dstack([rows, columns, np.ones((side, side))])


@cache
def _pooling(side: int) -> Array:
    """Returns the matrix that averages over windows which overlap by half."""
    offsets = np.arange(side) - np.arange(0, side - WINDOW + 1, WINDOW // 2)[:, None]
    return np.asarray((offsets >= 0) & (offsets < WINDOW), np.float32) / WINDOW


def _warp(image: Array, affine: Array) -> Array:
    """Returns, for each pixel, the image's value where `affine` takes that pixel."""
    side = len(image)
    where = ((_points(side) @ affine)[..., :2] + 0.5) * side - 0.5
    warped = ndimage.map_coordinates(image, np.moveaxis(where, -1, 0), np.float32, 1, "nearest")
    return np.asarray(warped)


def _window_errors(first: Array, second: Array, affine: Array) -> Array:
    """Returns each window's relative squared error at each shift, as (shifts, windows).

    There are no windows if the images overlap too little.
    """
    side = len(first)
    valid = np.ones((side, side), np.float32)
    if not _is_dihedral(affine):
        for points in (_points(side), _points(side) @ affine):  # rotation blanks the corners
            valid *= np.linalg.norm(points[..., :2], axis=-1) < 0.485
    if valid.mean() < MIN_OVERLAP:
        return np.zeros((1, 0))

    def detail(image: Array) -> Array:
        background = blur(image * valid, COARSE) / blur(valid, COARSE).clip(1e-3)
        band = (blur(image, FINE) - background) * valid
        return np.asarray(band / max(band.std(), 1e-3))

    def pool(values: Array) -> Array:
        return np.asarray(_pooling(side) @ values @ _pooling(side).T)

    first, second = detail(first.astype(np.float32)), detail(_warp(second, affine))
    shifted = sliding_window_view(np.pad(second, MAX_SHIFT, "edge"), (side, side))
    shifted = shifted.reshape(-1, side, side) * valid
    energy = pool(first**2 + shifted**2)
    errors = pool((first - shifted) ** 2) / (energy + NOISE_FLOOR)
    return np.asarray(errors[:, pool(valid) > 0.5])
