"""The figures that a run leaves in `figures/`."""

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
    page = image_grid([_drawn(*pair) for pair in zip(samples, found, strict=True)])
    save_image(path, page)
    return page


def draw_pseudo_labels(path: Path, samples: Sequence[Sample], classes: ClassSplit) -> None:
    """True boxes and pseudo-labels, over the pictures that the proposal network saw."""
    pictures = [
        draw_boxes(
            read_image(sample.path, sample.size),
            sample.boxes,
            [classes.name(label) for label in sample.labels],
            side=SMALLEST_SIDE,
        )
        for sample in samples
    ]
    save_image(path, image_grid(pictures))


def draw_across_tasks(path: Path, sample: Sample, by_task: Mapping[int, Detections]) -> None:
    """For each true object, the best detection on it, task after task."""
    pictures = []
    for found in by_task.values():
        scores = (iou(sample.boxes[:, None], found.boxes) > 0.5) * found.scores
        best = [row.argmax() for row in scores if row.any()]
        pictures.append(_drawn(sample, found.select(np.unique(np.array(best, np.int64)))))
    save_image(path, image_grid(pictures, [f"task {task}" for task in by_task]))


def new_figure(columns: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((6 * columns, 4.5), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def as_text(name: str) -> str:
    """Matplotlib would take $ for mathematics, and hide a label that starts with _."""
    return re.sub("^_", " _", name.replace("$", r"\$"))


def save_figure(path: Path, figure: Any) -> None:
    with atomic_write(path, durable=False) as file:
        figure.savefig(file, format="png", dpi=110)


def plot_embeddings(path: Path, queries: Array, groups: Sequence[str]) -> None:
    """The (N, C) queries matched to objects, on their first two principal components."""
    centred = queries - queries.mean(0)
    points = centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, :-3:-1]
    figure, (axes,) = new_figure(1)
    for index, group in enumerate(sorted(set(groups), key=lambda name: (name != UNKNOWN, name))):
        style = (
            {"color": "0.7", "marker": "x"}
            if group == UNKNOWN
            else {"marker": "o^"[index // 10 % 2]}
        )
        axes.scatter(*points[np.array(groups) == group].T, s=10, label=as_text(group), **style)
    axes.set(title="Queries matched to test objects, by superclass (PCA)", xticks=[], yticks=[])
    figure.legend(loc="outside right center", frameon=False)
    save_figure(path, figure)


def plot_losses(
    path: Path, stages: Mapping[str, Mapping[str, Sequence[tuple[int, float]]]]
) -> None:
    figure, panels = new_figure(len(stages))
    for axes, (stage, curves) in zip(panels, stages.items(), strict=True):
        for name, points in curves.items():
            style = {"color": "black"} if name == "total" else {"linewidth": 1}
            axes.plot(
                *zip(*points, strict=True), marker="." * (len(points) < 3), label=name, **style
            )
        axes.set(title=stage, xlabel="step", ylabel="weighted loss")
        axes.semilogy(nonpositive="mask")
        axes.legend(fontsize="small", ncols=2, frameon=False)
    save_figure(path, figure)


def plot_trade_off(path: Path, rows: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Known mAP against U-Recall: each row's runs, and their mean."""
    figure, (axes,) = new_figure(1)
    for title, runs in rows.items():
        points = np.array([(run["unknown_recall"] or 0, run["map_both"]) for run in runs])
        (mean,) = axes.plot(*points.mean(0), "o", label=as_text(title))
        axes.plot(*points.T, ".", color=mean.get_color(), alpha=0.4)
    axes.set(xlabel="U-Recall", ylabel="known mAP")
    figure.legend(loc="outside right center", frameon=False)
    save_figure(path, figure)
