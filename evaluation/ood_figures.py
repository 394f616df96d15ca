"""The figures of an OOD run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from evaluation.figures import as_text, new_figure, save_figure
from util.draw import SMALLEST_SIDE, image_grid, save_image
from util.images import read_image
from util.structures import Array, Sample


def draw_panels(path: Path, samples: Sequence[Sample], maps: Sequence[Mapping[str, Array]]) -> None:
    """A row for each image: itself, then its maps between their 1st and 99th percentiles."""
    from matplotlib import colormaps  # slow to import

    pictures, titles = [], []
    for sample, own in zip(samples, maps, strict=True):
        row = {"input": read_image(sample.path, sample.size)}
        for name, values in own.items():
            low, high = np.percentile(values, [1, 99])
            colours = colormaps["inferno"]((values - low) / max(high - low, 1e-12), bytes=True)
            row[name] = Image.fromarray(colours[..., :3])
        width, height = (max(1, SMALLEST_SIDE * side // max(sample.size)) for side in sample.size)
        pictures += [picture.resize((width, height)) for picture in row.values()]
        titles += list(row)
    save_image(path, image_grid(pictures, titles, 1 + len(maps[0])))


def stack_pictures(path: Path, pictures: Mapping[str, Path]) -> None:
    save_image(
        path, image_grid([read_image(file) for file in pictures.values()], list(pictures), 1)
    )


def plot_histograms(
    path: Path, score: str, values: Mapping[str, Array], gamma: float | None
) -> None:
    figure, (axes,) = new_figure(1)
    everything = np.concatenate(list(values.values()))
    # Distances have long tails, which would squeeze all else into one bin.
    low, high = np.percentile(everything, [2, 100]) if len(everything) else (0, 1)
    edges = np.linspace(low, max(high, np.nextafter(low, np.inf) + 1e-9 * abs(low)), 41)
    for name, own in values.items():
        shares = np.histogram(own.clip(low, high), edges)[0] / max(len(own), 1)
        axes.stairs(
            100 * shares, edges, fill=True, alpha=0.5, label=as_text(f"{name} ({len(own):,})")
        )
    if gamma is not None:
        axes.axvline(gamma, color="black", linestyle="--", label="γ: 95% of ID pass")
    axes.set(xlabel=f"{score} score", ylabel="% of the set's detections")
    axes.legend(frameon=False)
    save_figure(path, figure)


def plot_rocs(path: Path, rocs: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """A panel for each OOD set, and in it a curve for each score."""
    figure, panels = new_figure(len(rocs))
    for axes, (name, curves) in zip(panels, rocs.items(), strict=True):
        for index, (score, passing) in enumerate(curves.items()):
            style = ("-", "--", ":")[index // 10 % 3]
            axes.plot(100 * np.array(passing), range(len(passing)), style, label=as_text(score))
        axes.axhline(95, color="0.7", linewidth=0.5)
        axes.set(
            title=as_text(name), xlabel="% of OOD detections accepted", ylabel="% of ID accepted"
        )
        axes.legend(fontsize="small", frameon=False, loc="lower right")
    save_figure(path, figure)
