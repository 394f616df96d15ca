"""Grouping the unknown objects of many images by their looks, for a person to name."""

import base64
import heapq
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

from util.boxes import xyxy_to_xywh
from util.files import write_json, write_text
from util.structures import Array

MOST_OBJECTS = 3000  # the best-scoring ones; it bounds the memory and the page
THUMBNAIL = 112
SMALLEST_GROUP, WHOLE_IOU, ALIKE = 4, 0.5, 0.2
PAGE, GROUPS = "discover.html", "discovered.json"


@dataclass(order=True)
class Candidate:
    score: float
    number: int
    path: Path = field(compare=False)
    size: tuple[int, int] = field(compare=False)
    box: Array = field(compare=False)
    look: Array = field(compare=False)
    wholeness: float = field(compare=False)
    thumbnail: str = field(compare=False)  # a JPEG, in base 64


def group_by_looks(looks: Array, scores: Array, wholeness: Array) -> tuple[list[Array], Array]:
    """Each group's rows, the best group and its most typical rows first; and the rows of none.

    Whole objects are grouped apart from the rest: a part looks like its object, but its box would
    teach the wrong thing.
    """
    # By the folder's own variety: cells under a microscope all look much alike.
    reach = 0.8 * np.median(1 - looks @ looks.T) if len(looks) else 0
    ranked, others = [], np.ones(len(looks), bool)
    for pool in map(np.flatnonzero, (wholeness > WHOLE_IOU, wholeness <= WHOLE_IOU)):
        if len(pool) < SMALLEST_GROUP:
            continue
        distances = pdist(looks[pool], "sqeuclidean") / 2  # 1 - cosine
        labels = fcluster(linkage(distances, "average"), reach, "distance")
        if np.bincount(labels).max() < SMALLEST_GROUP and distances.max() < ALIKE:
            labels[:] = 0  # they have no variety to divide by
        for label in np.flatnonzero(np.bincount(labels) >= SMALLEST_GROUP):
            rows = pool[labels == label]
            likeness, others[rows] = looks[rows] @ looks[rows].mean(0), False
            worth = scores[rows].mean() * (0.2 + wholeness[rows].mean()) * np.log(len(rows) / 2)
            ranked.append((worth, rows[np.argsort(-likeness, kind="stable")]))
    ranked.sort(key=lambda group: -group[0])
    return [rows for _, rows in ranked], np.flatnonzero(others)


def _thumbnail(image: Image.Image, box: Array) -> str:
    low = np.floor(box[:2])
    crop = image.crop((*low.tolist(), *np.maximum(np.ceil(box[2:]), low + 1).tolist()))
    scale = THUMBNAIL / max(crop.size)
    crop = crop.resize((max(1, round(crop.width * scale)), max(1, round(crop.height * scale))))
    crop.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


class Discovery:
    def __init__(self) -> None:
        self.best: list[Candidate] = []  # a heap, with the worst first
        self.seen = 0

    def wants(self, scores: Array) -> Array:
        return scores > (self.best[0].score if len(self.best) == MOST_OBJECTS else 0)

    def add(
        self,
        path: Path,
        image: Image.Image,
        boxes: Array,
        scores: Array,
        looks: Array,
        wholeness: Array,
    ) -> None:
        for box, score, look, whole in zip(boxes, scores.tolist(), looks, wholeness, strict=True):
            self.seen += 1
            found = Candidate(
                score, self.seen, path, image.size, box, look, whole, _thumbnail(image, box)
            )
            (heapq.heappushpop if len(self.best) == MOST_OBJECTS else heapq.heappush)(
                self.best, found
            )

    def write(self, folder: Path, known: tuple[str, ...]) -> int:
        """Writes the page and the COCO file, and returns the number of groups."""
        objects = sorted(self.best, reverse=True)
        traits = (
            np.array([getattr(o, name) for o in objects]) for name in ("look", "score", "wholeness")
        )
        groups, others = group_by_looks(*traits)
        names = [f"group {number + 1}" for number in range(len(groups))] + ["ungrouped"]
        members = [[objects[row] for row in rows] for rows in (*groups, others)]
        coco = _as_coco(dict(zip(names, members, strict=True)))
        write_json(folder / GROUPS, coco)
        thumbnails = [item.thumbnail for group in members for item in group]
        # With no "<" left in it, no name can end the script element that holds the data.
        data = json.dumps(coco | {"thumbnails": thumbnails, "known": known}).replace("<", "\\u003c")
        page = Path(__file__).with_suffix(".html").read_text("utf-8")
        write_text(folder / PAGE, page.replace("__DATA__", data))
        return len(groups)


def _as_coco(groups: dict[str, list[Candidate]]) -> dict[str, Any]:
    images: dict[Path, dict[str, Any]] = {}
    annotations: list[dict[str, Any]] = []
    for category, members in enumerate(groups.values(), 1):
        for item in members:
            image = {"id": len(images) + 1, "file_name": str(item.path.absolute())}
            image = images.setdefault(
                item.path, image | {"width": item.size[0], "height": item.size[1]}
            )
            box = xyxy_to_xywh(item.box[None].astype(float))[0].round(1).tolist()
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image["id"], "category_id": category}
                | {"bbox": box, "area": round(box[2] * box[3], 1), "iscrowd": 0}
                | {"score": round(item.score, 4)}
            )
    return {
        "info": {"description": "Model-labelled unknown objects, grouped by their looks"},
        "images": list(images.values()),
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(groups, 1)],
    }
