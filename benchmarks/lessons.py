"""Makes files for `--teach` from a dataset's true labels, which stand in for a person."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from util.boxes import iou, xywh_to_xyxy, xyxy_to_xywh
from util.files import file_digest, read_json
from util.structures import Array, ClassSplit, Sample

MIN_PURITY = 0.5
SAME_OBJECT_IOU = 0.5


class Example(NamedTuple):
    """Holds one box of a lesson."""

    sample: Sample
    box: Array
    label: int


def random_examples(
    samples: Sequence[Sample], labels: range, count: int, seed: int
) -> list[Example]:
    """Returns `count` random true boxes of each label. A larger count keeps a smaller one's."""
    by_label = defaultdict(list)
    for sample in samples:
        objects = sample.select(~sample.difficult)
        for box, label in zip(objects.boxes, objects.labels.tolist(), strict=True):
            by_label[label].append(Example(sample, box, label))
    rng, examples = np.random.default_rng(seed), []
    for label in labels:
        rows = rng.permutation(len(by_label[label]))[:count]
        examples += [by_label[label][row] for row in rows]
    return examples


def named_examples(
    discovered: Path, samples: Sequence[Sample], labels: range, first: int = 10
) -> list[Example]:
    """Returns the crops of those of the `first` groups in `discovered.json` that get a name.

    A group gets one of `labels` if most of its crops show that class. It then keeps every crop,
    right or wrong, and no box is corrected.
    """
    content = read_json(discovered)
    by_digest = {file_digest(sample.path): sample for sample in samples}
    sample_of = {  # the file names copies of the images
        image["id"]: by_digest[file_digest(discovered.parent / image["file_name"])]
        for image in content["images"]
    }
    groups = [group["id"] for group in content["categories"] if group["name"] != "ungrouped"]
    examples = []
    for group in groups[:first]:
        crops = [item for item in content["annotations"] if item["category_id"] == group]
        crop_samples = [sample_of[crop["image_id"]] for crop in crops]
        boxes = xywh_to_xyxy(np.array([crop["bbox"] for crop in crops], float))
        votes: Counter[int] = Counter()
        for sample, box in zip(crop_samples, boxes, strict=True):
            votes.update(set(sample.labels[iou(box, sample.boxes) >= SAME_OBJECT_IOU].tolist()))
        for label, count in votes.most_common(1):
            if label in labels and count > MIN_PURITY * len(crops):
                pairs = zip(crop_samples, boxes, strict=True)
                examples += [Example(sample, box, label) for sample, box in pairs]
    return examples


def as_coco(examples: Sequence[Example], classes: ClassSplit) -> dict[str, Any]:
    """Returns a COCO dataset in which these boxes are the only labelled ones."""
    images: dict[str, dict[str, Any]] = {}
    annotations: list[dict[str, Any]] = []
    for sample, box, label in examples:
        width, height = sample.size
        image = {"id": len(images) + 1, "file_name": str(sample.path)}
        image = images.setdefault(sample.id, image | {"width": width, "height": height})
        annotations.append(
            {
                "id": len(annotations) + 1,
                "image_id": image["id"],
                "category_id": classes.category_ids[label],
                "bbox": xyxy_to_xywh(box[None])[0].tolist(),
            }
        )
    labels = sorted({example.label for example in examples})
    categories = [{"id": classes.category_ids[n], "name": classes.names[n]} for n in labels]
    return {"images": list(images.values()), "annotations": annotations, "categories": categories}
