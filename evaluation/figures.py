"""Draws the figures that a run leaves in `figures/`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from util.boxes import iou
from util.draw import SMALLEST_SIDE, draw_boxes, draw_detections, image_grid, save_image
from util.files import atomic_write
from util.images import read_image
from util.structures import UNKNOWN, Array, ClassSplit, Detections, Sample


def _drawn(sample: Sample, found: Detections) -> Image.Image:
    return draw_detections(read_image(sample.path, sample.size), found, SMALLEST_SIDE)


def draw_images(path: Path, samples: Sequence[Sample], found: Sequence[Detections]) -> Image.Image:
    """Saves and returns a grid of the images with their detections."""
    grid = image_grid(list(map(_drawn, samples, found)))
    save_image(path, grid)
    return grid


def draw_pseudo_labels(path: Path, samples: Sequence[Sample], classes: ClassSplit) -> None:
    """Saves a grid of the proposal network's inputs, with their true boxes and pseudo-labels."""
    images = [
        draw_boxes(
            read_image(sample.path, sample.size),
            sample.boxes,
            [classes.name(label) for label in sample.labels],
            side=SMALLEST_SIDE,
        )
        for sample in samples
    ]
    save_image(path, image_grid(images))


def draw_across_tasks(path: Path, sample: Sample, by_task: Mapping[int, Detections]) -> None:
    """Saves one image once for each task, with the best detection on each of its objects."""
    images = []
    for found in by_task.values():
        hits = iou(sample.boxes[:, None], found.boxes) > 0.5  # (objects, detections)
        best = {scores.argmax() for scores in hits * found.scores if scores.any()}
        images.append(_drawn(sample, found.select(np.array(sorted(best), np.int64))))
    save_image(path, image_grid(images, [f"task {task}" for task in by_task]))


def new_figure(columns: int) -> tuple[Any, Any]:
    """Returns a Matplotlib figure and its row of axes."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((6 * columns, 4.5), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def as_text(name: str) -> str:
    """Escapes a label: Matplotlib takes $ for mathematics, and hides one that starts with _."""
    return re.sub("^_", " _", name.replace("$", r"\$"))


def save_figure(path: Path, figure: Any) -> None:
    """Writes a Matplotlib figure atomically, as a PNG."""
    with atomic_write(path, durable=False) as file:
        figure.savefig(file, format="png", dpi=110)


def plot_embeddings(path: Path, queries: Array, groups: Sequence[str]) -> None:
    """Plots the (N, C) queries that were matched to objects, on two principal components."""
    centred = queries - queries.mean(0)
    components = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]  # the largest first
    points = centred @ components[:, :2]
    figure, (axes,) = new_figure(1)
    unknown_first = sorted(set(groups), key=lambda name: (name != UNKNOWN, name))
    for index, group in enumerate(unknown_first):
        style = {"marker": "o" if index % 20 < 10 else "^"}  # the colours repeat after ten
        if group == UNKNOWN:
            style = {"color": "0.7", "marker": "x"}
        x, y = points[np.array(groups) == group].T
        axes.scatter(x, y, s=10, label=as_text(group), **style)
    axes.set(title="Queries matched to test objects, by superclass (PCA)", xticks=[], yticks=[])
    figure.legend(loc="outside right center", frameon=False)
    save_figure(path, figure)


def plot_losses(
    path: Path, stages: Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]
) -> None:
    """Plots each stage's losses in a panel, from each loss's pairs of step and value."""
    figure, panels = new_figure(len(stages))
    for axes, (stage, curves) in zip(panels, stages.items(), strict=True):
        for name, points in curves.items():
            style = {"color": "black"} if name == "total" else {"linewidth": 1}
            steps, values = zip(*points, strict=True)
            marker = "." if len(points) < 3 else ""  # a line of one point is invisible
            axes.plot(steps, values, marker=marker, label=name, **style)
        axes.set(title=stage, xlabel="step", ylabel="weighted loss")
        axes.semilogy(nonpositive="mask")
        axes.legend(fontsize="small", ncols=2, frameon=False)
    save_figure(path, figure)


def plot_trade_off(path: Path, rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Plots known mAP against U-Recall, for each row's runs and for their mean."""
    figure, (axes,) = new_figure(1)
    for title, runs in rows.items():
        points = np.array([(run["unknown_recall"] or 0, run["map_both"]) for run in runs])
        (mean,) = axes.plot(*points.mean(0), "o", label=as_text(title))
        axes.plot(*points.T, ".", color=mean.get_color(), alpha=0.4)
    axes.set(xlabel="U-Recall", ylabel="known mAP")
    figure.legend(loc="outside right center", frameon=False)
    save_figure(path, figure)
