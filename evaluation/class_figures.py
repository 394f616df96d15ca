"""Plots a `ClassReport`: its precision-recall curves and its confusion matrix."""

from pathlib import Path
from typing import Any

import numpy as np

from evaluation.class_report import ClassReport
from evaluation.coco import RECALLS
from evaluation.figures import as_text, new_figure, save_figure
from util.structures import UNKNOWN, Array

MAX_NAME_LENGTH = 28
MAX_NAMED_CURVES = 9  # Matplotlib's ten colours, without grey
CURVE_COLOURS = [f"C{index}" for index in range(10) if index != 7]
MAX_MATRIX_CLASSES = 100
CELL_INCHES = 0.27


def plot_class_report(folder: Path, report: ClassReport) -> None:
    """Writes `precision_recall.png` and `confusion_matrix.png` into the folder."""
    save_figure(folder / "precision_recall.png", precision_recall_figure(report))
    save_figure(folder / "confusion_matrix.png", confusion_figure(report))


def _short(name: str) -> str:
    """Returns a class name as a label, with its middle cut out if it is long."""
    half = MAX_NAME_LENGTH // 2
    return as_text(name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[-half:]}")


def precision_recall_figure(report: ClassReport) -> Any:
    """Returns the curves at IoU 0.5. Of many classes, only those with the lowest AP are named."""
    figure, (axes,) = new_figure(1)
    figure.set_size_inches(8.5, 5)

    def plot(labels: list[int], name: str, **style: Any) -> None:
        row = report.row(labels)
        precision = np.mean([report.curves[label][0] for label in labels], 0)
        axes.plot(100 * RECALLS, 100 * precision, label=f"{name}: {row['ap50']:.1f}", **style)
        if len(labels) == 1 and row["precision"] is not None:
            axes.plot(row["recall"], row["precision"], "o", color=style["color"], clip_on=False)

    known = [label for label in report.curves if label != report.unknown]
    known.sort(key=lambda label: report.curves[label][0].mean())
    named, others = known[:MAX_NAMED_CURVES], known[MAX_NAMED_CURVES:]
    if len(known) > 1:
        plot(known, "mean of known classes", color="black", linewidth=2.5, zorder=3)
    if report.unknown in report.curves:
        plot([report.unknown], UNKNOWN, color="black", linewidth=2, linestyle="--", zorder=3)
    for label, colour in zip(named, CURVE_COLOURS, strict=False):
        plot([label], _short(report.classes.name(label)), color=colour, linewidth=1.2)
    if others:
        precision = np.stack([report.curves[label][0] for label in others], 1)
        lines = axes.plot(100 * RECALLS, 100 * precision, color="0.85", linewidth=0.7, zorder=1)
        lines[0].set_label(f"{len(others):,} more, with higher AP50")
    axes.plot([], [], "o", color="0.4", label="the shown detections")
    axes.set(title="Precision and recall at IoU 0.5", xlabel="recall (%)", ylabel="precision (%)")
    axes.set(xlim=(0, 101), ylim=(0, 102))
    figure.legend(loc="outside right center", title="AP50", frameon=False)
    return figure


def _most_confused(confusion: Array, known: int) -> list[int]:
    """Returns the known labels that the matrix has room for: those with the most errors."""
    errors = confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal()
    return sorted(np.argsort(-errors[:known], kind="stable")[:MAX_MATRIX_CLASSES].tolist())


def confusion_figure(report: ClassReport) -> Any:
    """Returns the matrix of counts, in which a cell's colour is its share of its row."""
    known = _most_confused(report.confusion, report.known)
    labels = [*known, report.unknown, report.background]
    names = [*(_short(report.classes.name(label)) for label in known), UNKNOWN, "background"]
    counts = report.confusion[np.ix_(labels, labels)]
    shares = counts / report.confusion[labels].sum(1, keepdims=True).clip(1)

    figure, (axes,) = new_figure(1)
    side = max(3, CELL_INCHES * len(labels)) + 1.5 + 0.07 * max(map(len, names))
    figure.set_size_inches(side + 1, side)
    image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        text = str(count) if count < 10_000 else f"{count / 1000:.0f}k"
        colour = "white" if shares[row, column] > 0.6 else "black"
        size = 10 if len(labels) <= 6 else 7
        axes.text(
            column, row, text, color=colour, size=size, ha="center", va="center", in_layout=False
        )
    borders = np.arange(1, len(labels)) - 0.5
    colours = ["0.4" if border > len(known) - 1 else "0.9" for border in borders]
    for draw_lines in (axes.hlines, axes.vlines):
        draw_lines(borders, -0.5, len(labels) - 0.5, colors=colours, linewidth=0.6)
    axes.set_xticks(range(len(labels)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), names)
    title = "The shown detections, matched at IoU 0.5"
    if len(known) < report.known:
        title += f" (the {len(known)} classes with the most errors, of {report.known:,})"
    axes.set(title=title, xlabel="shown as", ylabel="true class")
    figure.colorbar(image, label="share of the row (%)", shrink=min(0.8, 4 / side))
    return figure
