"""Times the parts that we wrote ourselves beside the libraries that have them too."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from pycocotools.coco import COCO  # type: ignore[import-untyped]
from pycocotools.cocoeval import COCOeval  # type: ignore[import-untyped]
from torch import Tensor

from benchmarks.timing import TARGETS, Row, Setting, timed
from evaluation.coco import precision_by_class
from models.roi_align import roi_align
from util.boxes import xywh_to_xyxy
from util.structures import ClassSplit, Detections, Sample

IMAGES, CLASSES, DETECTIONS_OF_A_TARGET = 400, 20, 12


def coco_ap(setting: Setting) -> Iterator[Row]:
    """Times COCO's AP over IoU 0.5 to 0.95, for objects of all sizes."""
    rng, classes = np.random.default_rng(0), ClassSplit.flat([str(n) for n in range(CLASSES)])
    samples, found, results = [], [], []
    objects: list[dict[str, object]] = []
    for image in range(IMAGES):
        boxes, labels = rng.uniform(20, 200, (TARGETS, 4)), rng.integers(CLASSES, size=TARGETS)
        guesses = boxes.repeat(DETECTIONS_OF_A_TARGET, 0)
        guesses *= rng.uniform(0.8, 1.2, guesses.shape)
        guessed_labels, scores = labels.repeat(DETECTIONS_OF_A_TARGET), rng.random(len(guesses))
        sample = Sample(str(image), Path(), (640, 480))
        samples.append(sample.with_objects(xywh_to_xyxy(boxes), labels))
        found.append(Detections(xywh_to_xyxy(guesses), scores, guessed_labels, classes))
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            extras = {"id": len(objects) + 1, "area": box[2] * box[3], "iscrowd": 0}
            objects.append({"image_id": image, "category_id": label, "bbox": box} | extras)
        rows = zip(guesses.tolist(), guessed_labels.tolist(), scores.tolist(), strict=True)
        for box, label, score in rows:
            results.append({"image_id": image, "category_id": label, "bbox": box, "score": score})

    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(IMAGES)],
            "categories": [{"id": label} for label in range(CLASSES)],
            "annotations": objects,
        }
        truth.createIndex()
        peer = COCOeval(truth, truth.loadRes(results), "bbox")
        peer.params.areaRng, peer.params.maxDets = peer.params.areaRng[:1], [100]

        def run_peer() -> None:
            peer.evaluate()
            peer.accumulate()

        works = run_peer, partial(precision_by_class, samples, found)
        row = timed(f"COCO's AP on {IMAGES} images, against pycocotools", works, setting.repeats)
    yield row


def cpu_roi_align(setting: Setting) -> Iterator[Row]:
    """Times RoIAlign of 128 boxes on a map of stride 16, forward and backward."""
    torch.manual_seed(0)
    features = torch.randn(1, 256, 30, 40).to(memory_format=torch.channels_last).requires_grad_()
    corners = torch.rand(128, 2) * 240
    rois = torch.cat([torch.zeros(128, 1), corners, corners + 32 + torch.rand(128, 2) * 200], 1)

    def run(pool: Callable[[], Tensor]) -> None:
        torch.autograd.grad(pool().sum(), features)

    theirs = partial(torchvision.ops.roi_align, features, rois, 7, 1 / 16, 0, aligned=True)
    works = partial(run, theirs), partial(run, partial(roi_align, features, rois, 7, 16))
    yield timed("RoIAlign on a CPU, against torchvision", works, setting.repeats)
