"""The one rule that maps pixels of more than 8 bits to 8, in training and in prediction."""

import numpy as np

from util.structures import Array

FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
SAMPLED_SIDE = 512  # the range is measured on about this many rows and columns, or more
OUTLIER_DISTANCE = 4  # in widths of the range that holds nearly all other values


def to_8_bits(pixels: Array) -> Array:
    """Maps the range that (H, W) or (H, W, C) pixels use to uint8. NaN becomes black."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = _display_range(_typical_values(pixels))
    # float32 would merge the neighbouring values of a 32-bit image.
    levels: Array = pixels.astype(np.float32 if pixels.itemsize <= 2 else np.float64)
    levels -= low
    levels *= 256 / (high - low)
    return np.asarray(np.fmin(np.fmax(levels, 0), 255), np.uint8)  # fmax drops NaN


def _display_range(values: Array) -> tuple[float, float]:
    """Returns the values that become black and white.

    An image that fills at least half of a standard scale keeps that scale, and so its exposure.
    So does an 8-bit image that was stored as floats or as 16 bits. Any other is stretched.
    """
    if not values.size:
        return 0, 1
    low, high = float(values.min()), float(values.max())
    scale = next((scale for scale in FULL_SCALES if low >= 0 and high <= scale), None)
    if scale and high - low >= scale / 2:
        return 0, scale
    for full in (FULL_SCALES[0], FULL_SCALES[-1]):
        levels = values * (255 / full)
        if scale and 1 / 255 <= high / full <= 1 and np.abs(levels - levels.round()).max() < 1e-3:
            return 0, full
    return (low, high) if high > low else (low - 1, low + 1)  # a flat image is grey


def _typical_values(pixels: Array) -> Array:
    """Returns a sample of the finite values, without hot, dead or no-data pixels."""
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in pixels.shape[:2])
    sample = pixels[::rows, ::columns].astype(np.float64)
    values = _median_of_three(_median_of_three(sample, axis=0), axis=1)
    values = values[np.isfinite(values)]
    # A patch of stuck or no-data pixels survives the median, but holds an extreme value.
    inner = values[(values > values.min(initial=np.inf)) & (values < values.max(initial=-np.inf))]
    if not inner.size:
        return values
    low, high = np.quantile(inner, [0.001, 0.999])
    margin = OUTLIER_DISTANCE * (high - low) or np.inf
    return np.asarray(values[(values >= low - margin) & (values <= high + margin)])


def _median_of_three(pixels: Array, axis: int) -> Array:
    """Returns the median of each three neighbours along an axis, which shrinks by two."""
    if pixels.shape[axis] < 3:
        return pixels
    lines = pixels.swapaxes(0, axis)
    first, second, third = lines[:-2], lines[1:-1], lines[2:]
    lower, upper = np.minimum(first, second), np.maximum(first, second)
    return np.asarray(np.maximum(lower, np.minimum(upper, third))).swapaxes(0, axis)
