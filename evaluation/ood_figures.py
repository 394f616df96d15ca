"""The figures of an OOD run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from evaluation.figures import as_text, new_figure, save_figure
from evaluation.ood import ConfidentDetections, DetectedSet
from evaluation.ood_tables import Rows, line_title
from evaluation.roc import RocMetrics
from util.draw import SMALLEST_SIDE, image_grid, save_image
from util.files import read_json, write_json
from util.images import read_image
from util.structures import Array, Sample


def draw_panels(path: Path, samples: Sequence[Sample], maps: Sequence[Mapping[str, Array]]) -> None:
    """Draws a row for each image: the image, then its maps from the 1st to the 99th percentile."""
    from matplotlib import colormaps  # slow to import

    images, titles = [], []
    for sample, by_name in zip(samples, maps, strict=True):
        row = {"input": read_image(sample.path, sample.size)}
        for name, values in by_name.items():
            low, high = np.percentile(values, [1, 99])
            colours = colormaps["inferno"]((values - low) / max(high - low, 1e-12), bytes=True)
            row[name] = Image.fromarray(colours[..., :3])
        width, height = (max(1, SMALLEST_SIDE * side // max(sample.size)) for side in sample.size)
        images += [image.resize((width, height)) for image in row.values()]
        titles += list(row)
    save_image(path, image_grid(images, titles, 1 + len(maps[0])))


def plot_scores(
    folder: Path,
    test: DetectedSet,
    ood: Mapping[str, DetectedSet],
    theta: float,
    gammas: Mapping[str, float | None],
) -> None:
    """Plots each score's histograms and ROC curves, and saves the curves as `roc.json`."""
    id_set = ConfidentDetections(test, theta)
    ood_sets = {name: ConfidentDetections(detected, theta) for name, detected in ood.items()}
    rocs: dict[str, dict[str, list[float]]] = {name: {} for name in ood}
    for score, gamma in gammas.items():
        inliers = id_set.scores(score)
        values = {"in distribution": inliers.values}
        for name, ood_set in ood_sets.items():
            outliers = ood_set.scores(score)
            values[name] = outliers.values
            rocs[name][score] = RocMetrics(inliers, outliers).roc()
        plot_histograms(folder / f"scores-{score}.png", score, values, gamma)
    write_json(folder / "roc.json", rocs)
    plot_rocs(folder / "roc.png", rocs)


def compare_runs(folder: Path, figure_folders: Mapping[str, Path], rows: Rows) -> None:
    """Plots all runs' ROC curves together, and stacks their drawn detections, the plain first."""
    rocs: dict[str, dict[str, list[float]]] = {}
    grids: dict[str, dict[str, Path]] = {}
    for title in sorted(figure_folders, key=lambda title: title != "plain"):
        figures = figure_folders[title]
        stored = read_json(figures / "roc.json") if (figures / "roc.json").exists() else {}
        for name, curves in stored.items():
            for score, curve in curves.items():
                rocs.setdefault(name, {})[line_title(title, rows[title][0], score)] = curve
        for path in sorted(figures.glob("detections-*.png")):
            grids.setdefault(path.name, {})[title] = path
    if rocs:
        plot_rocs(folder / "roc.png", rocs)
    for file_name, paths in grids.items():
        images = [read_image(path) for path in paths.values()]
        save_image(folder / file_name, image_grid(images, list(paths), 1))


def plot_histograms(
    path: Path, score: str, values: Mapping[str, Array], gamma: float | None
) -> None:
    """Plots the distribution of one score on each set."""
    figure, (axes,) = new_figure(1)
    everything = np.concatenate(list(values.values()))
    # Distances have long tails, which would squeeze all else into one bin.
    low, high = np.percentile(everything, [2, 100]) if len(everything) else (0, 1)
    high = max(high, np.nextafter(low, np.inf) + 1e-9 * abs(low))  # all scores may be equal
    edges = np.linspace(low, high, 41)
    for name, scores in values.items():
        shares = np.histogram(scores.clip(low, high), edges)[0] / max(len(scores), 1)
        label = as_text(f"{name} ({len(scores):,})")
        axes.stairs(100 * shares, edges, fill=True, alpha=0.5, label=label)
    if gamma is not None:
        axes.axvline(gamma, color="black", linestyle="--", label="γ: 95% of ID pass")
    axes.set(xlabel=f"{score} score", ylabel="% of the set's detections")
    axes.legend(frameon=False)
    save_figure(path, figure)


def plot_rocs(path: Path, rocs: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """Plots a panel for each OOD set, and in it a ROC curve for each score."""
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
