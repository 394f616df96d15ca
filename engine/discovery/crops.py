"""Which detections the discovery page offers as crops, in one image and in the whole folder."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from util.arrays import unit
from util.boxes import iou, nms_mask
from util.structures import Array, Detections

NO_CLASS = -1  # the label of an unknown object
NMS_IOU = 0.5
MIN_SIDE = 2  # pixels
MAX_HIDDEN_PER_IMAGE = 60
MAX_UNKNOWNS, MAX_SUSPECTS = 6000, 600  # they bound the page's size


@dataclass(frozen=True)
class Crops:
    """Holds detections as a table, with one row for each box."""

    images: Array  # (N,), the number of each box's image
    boxes: Array  # (N, 4)
    scores: Array  # (N,)
    labels: Array  # (N,), a known class or NO_CLASS
    displayed: Array  # (N,), false under the display threshold
    embeddings: Array  # (N, D)

    @classmethod
    def concatenate(cls, tables: list[Self]) -> Self:
        columns = (column.name for column in fields(cls))
        return cls(*(np.concatenate([getattr(t, name) for t in tables]) for name in columns))

    def select(self, rows: Array) -> Self:
        return replace(self, **{name: column[rows] for name, column in vars(self).items()})

    @property
    def is_unknown(self) -> Array:
        return np.asarray(self.labels == NO_CLASS)

    def __len__(self) -> int:
        return len(self.scores)


def image_crops(
    number: int, size: tuple[int, int], found: Detections, displayed: Detections, embeddings: Array
) -> Crops:
    """Returns an image's displayed detections, and the best hidden unknowns that overlap none.

    `found` holds all the detections, and `embeddings` has a row for each of them.
    """
    found_boxes, displayed_boxes = (d.boxes.clip(0, size * 2) for d in (found, displayed))
    # A displayed detection has the embedding of the same box among those found.
    overlaps = iou(displayed_boxes[:, None], found_boxes)
    displayed_rows = overlaps.argmax(1) if len(displayed) else np.zeros(0, int)
    by_score = np.argsort(-found.scores, kind="stable")
    unknown_rows = by_score[found.labels[by_score] == found.classes.unknown]
    rows = np.concatenate([displayed_rows, unknown_rows])
    labels = np.concatenate([displayed.labels, found.labels[unknown_rows]])
    crops = Crops(
        images=np.full(len(rows), number),
        boxes=found_boxes[rows].astype(float),
        scores=np.concatenate([displayed.scores, found.scores[unknown_rows]]).astype(float),
        labels=np.where(labels == found.classes.unknown, NO_CLASS, labels),
        displayed=np.arange(len(rows)) < len(displayed),
        embeddings=embeddings[rows].astype(np.float16),
    )
    keep = nms_mask(crops.boxes, NMS_IOU, protected=len(displayed))
    keep &= (crops.boxes[:, 2:] - crops.boxes[:, :2] >= MIN_SIDE).all(1)
    return crops.select(np.flatnonzero(keep)[: len(displayed) + MAX_HIDDEN_PER_IMAGE])


def best_crops(crops: Crops) -> Crops:
    """Returns the best unknowns (displayed first, then by score), and then the known detections."""
    order = np.lexsort([-crops.scores, ~crops.displayed])
    is_unknown = crops.is_unknown[order]
    return crops.select(np.concatenate([order[is_unknown][:MAX_UNKNOWNS], order[~is_unknown]]))


def suspect_rows(crops: Crops, whitened: Array) -> Array:
    """Returns the half of the known detections that most deserve a review, the worst first.

    A detection is suspect if it has a low score, or is unlike the others of its class.
    """
    known = np.flatnonzero(~crops.is_unknown)
    similarity = np.zeros(len(crops))
    for label in np.unique(crops.labels[known]):
        rows = crops.labels == label
        rest_of_class = unit(whitened[rows].sum(0) - whitened[rows])
        similarity[rows] = (whitened[rows] * rest_of_class).sum(1)
    trust = (crops.scores + similarity)[known]
    count = min((len(known) + 1) // 2, MAX_SUSPECTS)
    return known[np.argsort(trust, kind="stable")[:count]]
