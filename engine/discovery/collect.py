"""Collecting the detections of many images for the page where a person names the unknown ones."""

import base64
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from engine.discovery.assets import CONTEXT, store_image, thumbnail
from engine.discovery.cluster import cluster, whiten
from engine.discovery.crops import NO_CLASS, Crops, best_crops, image_crops, suspect_rows
from engine.discovery.page import teach_command, write_page
from util.files import file_stamp
from util.images import read_image
from util.process import log, progress
from util.structures import Array, Detections

MAX_IMAGES = 1000  # it bounds the memory, and the copies in the output folder
NO_CONTENT = dict.fromkeys(["images", "crops", "groups", "ungrouped", "hidden", "suspects"], ())


@dataclass(order=True)
class Candidate:
    """Holds an image that may reach the page. Candidates compare by their best unknown object."""

    priority: tuple[bool, float]  # whether that object is displayed, and its score
    number: int
    name: str = field(compare=False)
    path: Path = field(compare=False)
    stamp: str | None = field(compare=False)  # of the file when it was read; None for a frame
    crops: Crops = field(compare=False)

    def is_unchanged(self) -> bool:
        """Returns whether the file still holds the pixels that the boxes were found on."""
        return self.stamp is None or (self.path.exists() and file_stamp(self.path) == self.stamp)


class Discovery:
    """Keeps the images with the best unknown objects, and writes the page from them.

    `known` are the detector's class names. `checkpoint` and `flags` go into the page's closing
    command.
    """

    def __init__(
        self,
        output: Path,
        known: Sequence[str],
        checkpoint: Path | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        self.output, self.known = output, list(known)
        self.command = teach_command(checkpoint, flags)
        self.heap: list[Candidate] = []  # the worst comes first
        self.seen = 0
        self.frames = TemporaryDirectory(prefix="oddspot-frames-")

    def add(
        self,
        name: str,
        image: Image.Image,
        path: Path | None,
        found: Detections,
        displayed: Detections,
        embeddings: Array,
    ) -> None:
        """Takes an upright image with all its detections, and those that pass the thresholds.

        `path` is None for a video frame. `embeddings` has a row for each of `found`.
        """
        self.seen += 1
        crops = image_crops(self.seen, image.size, found, displayed, embeddings)
        if not len(crops) or (path and not path.exists()):
            return
        unknown = crops.select(crops.is_unknown)
        priority = bool(unknown.displayed.any()), float(unknown.scores.max(initial=0))
        frame = Path(self.frames.name) / f"frame{self.seen}.jpg"
        stamp = file_stamp(path) if path else None
        candidate = Candidate(priority, self.seen, name, path or frame, stamp, crops)
        heapq.heappush(self.heap, candidate)
        worst = heapq.heappop(self.heap) if len(self.heap) > MAX_IMAGES else None
        if worst and worst.stamp is None:
            worst.path.unlink(missing_ok=True)
        if path is None and worst is not candidate:
            image.save(frame, quality=95)

    def write(self) -> int:
        """Writes the page and the files that it needs, and returns the number of groups."""
        unchanged = [candidate for candidate in self.heap if candidate.is_unchanged()]
        if changed := len(self.heap) - len(unchanged):
            log(f"{changed:,} images changed or vanished meanwhile, and are left off the page")
        self.heap = unchanged
        data: dict[str, Any] = {"known": self.known, "command": self.command, "context": CONTEXT}
        with self.frames:
            data |= self._content() if self.heap else NO_CONTENT
        write_page(self.output, data)
        return len(data["groups"])

    def _content(self) -> dict[str, Any]:
        crops = best_crops(Crops.concatenate([candidate.crops for candidate in self.heap]))
        whitened = whiten(crops.embeddings)
        shown = np.flatnonzero(crops.is_unknown & crops.displayed)
        clusters = cluster(whitened[shown], crops.scores[shown])
        groups = [shown[rows].tolist() for rows in clusters]
        suspects = suspect_rows(crops, whitened)
        offered = crops.is_unknown | np.isin(np.arange(len(crops)), suspects)
        images, thumbnails = self._store_images(crops, offered)
        image_indices = np.unique(crops.images, return_inverse=True)[1]
        return {
            "images": images,
            "crops": [
                {
                    "image": int(image_indices[row]),
                    "box": crops.boxes[row].round(1).tolist(),
                    "score": round(float(crops.scores[row]), 4),
                    "known": None if label == NO_CLASS else self.known[label],
                    "displayed": bool(crops.displayed[row]),
                    "thumbnail": thumbnails.get(row),
                }
                for row, label in enumerate(crops.labels.tolist())
            ],
            "groups": groups,
            "ungrouped": sorted(set(shown.tolist()).difference(*groups)),
            "hidden": np.flatnonzero(~crops.displayed).tolist(),
            "suspects": suspects.tolist(),
            "embeddings": base64.b64encode(np.rint(127 * whitened).astype(np.int8)).decode(),
        }

    def _store_images(
        self, crops: Crops, offered: Array
    ) -> tuple[list[dict[str, Any]], dict[int, str]]:
        """Stores the crops' images, and returns their records and each offered row's thumbnail."""
        by_number = {candidate.number: candidate for candidate in self.heap}
        images, thumbnails = [], {}
        for number in progress(np.unique(crops.images), "writing the page", unit="image"):
            candidate = by_number[number]
            image = read_image(candidate.path)
            images.append(store_image(self.output, candidate.name, candidate.path, image))
            for row in np.flatnonzero(offered & (crops.images == number)).tolist():
                thumbnails[row] = thumbnail(image, crops.boxes[row])
        return images, thumbnails
