"""Measure `predict.py --known` beside DETR, on objects that COCO has no class for.

It fits a run on COCO's training images with --epochs 0, and lets DETR detect in the validation
images and in each --foreign dataset's test images. A threshold keeps 95% of DETR's right detections
on COCO. The table gives the share of its detections on the foreign objects that are then flagged,
by our distance and by DETR's own confidence. A second call reuses the steps that have finished.
Flags that are not listed here go to both commands.

example:
  python -m benchmarks.known --coco data/coco --foreign aquarium.yaml fish --foreign chess.yaml
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.domains import PREDICT, TRAIN
from benchmarks.steps import run_step
from datasets.benchmark import deterministic_subset
from datasets.open_world import DataConfig, open_benchmark
from evaluation.tables import show_tables
from util.boxes import iou, xywh_to_xyxy
from util.config import Parser
from util.errors import one_line_errors
from util.files import digest, file_digest, read_json, write_json, write_text
from util.images import read_image
from util.process import progress
from util.structures import UNKNOWN, Array, ClassSplit, Sample

DETR = "facebook/detr-resnet-50"
CONFIDENT = 0.5  # the default of `transformers`
KEPT = 0.95

Record = dict[str, Any]  # of detections.json


@cache
def load_detr() -> tuple[Any, Any]:
    from transformers import AutoImageProcessor, AutoModelForObjectDetection  # slow to import

    return AutoImageProcessor.from_pretrained(DETR), AutoModelForObjectDetection.from_pretrained(
        DETR
    )


def run_detr(samples: Sequence[Sample], short_side: int, path: Path) -> None:
    """Writes DETR's confident detections as a COCO results file, with their class names."""
    processor, model = load_detr()
    size, records = {"shortest_edge": short_side, "longest_edge": 1333}, []
    for sample in progress(samples, "DETR", unit="image"):
        image = read_image(sample.path)
        with torch.no_grad():
            outputs = model(**processor(image, size=size, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, CONFIDENT, [image.size[::-1]])
        rows = zip(*(found[key].tolist() for key in ("boxes", "scores", "labels")), strict=True)
        records += [
            {"image_id": sample.path.stem, "category": model.config.id2label[label]}
            | {"bbox": [left, top, right - left, bottom - top], "score": score}
            for (left, top, right, bottom), score, label in rows
        ]
    write_json(path, records)


def on_objects(
    records: list[Record], samples: Sequence[Sample], classes: ClassSplit | None
) -> list[Record]:
    """Returns the records that overlap a true box by 0.5. With `classes`, it must be of theirs."""
    by_stem, matched = {sample.path.stem: sample for sample in samples}, []
    for record in records:
        sample = by_stem[record["image_id"]]
        hits = iou(xywh_to_xyxy(np.array([record["bbox"]])), sample.boxes) >= 0.5
        if classes:
            name = record["given_category"]
            hits &= sample.labels == classes.label_or_unknown(name)
        matched += [record] if hits.any() else []
    return matched


def _values(records: list[Record], key: str) -> Array:
    return np.array([record[key] for record in records])


def flagged_row(name: str, records: list[Record], right: list[Record]) -> list[str]:
    """Returns the shares flagged at the thresholds that keep 95% of `right`, and by default."""
    flags = [
        _values(records, "distance") > np.quantile(_values(right, "distance"), KEPT),
        _values(records, "score") < np.quantile(_values(right, "score"), 1 - KEPT),
        _values(records, "category") == UNKNOWN,
    ]
    return [name, str(len(records)), *(f"{100 * x.mean():.1f}" if records else "-" for x in flags)]


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Fits the run, checks DETR's detections in each set of images, and prints the table."""
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--coco", type=Path, required=True, metavar="DIR", help="holds annotations/ and the images")
    add("--foreign", nargs="+", action="append", required=True, help="a dataset, and any classes")
    add("--train-images", type=int, default=3000, metavar="N", help="of COCO (default: 3000)")
    add("--images", type=int, default=1000, metavar="N", help="of COCO, to test (default: 1000)")
    add("--foreign-images", type=int, default=200, metavar="N", help="of each (default: 200)")
    add("--detr-side", type=int, default=800, metavar="N", help="its short side (default: 800)")
    add("--output", type=Path, default="runs/known", metavar="DIR", help="default: runs/known")
    args, flags = parser.parse_known_args(argv)
    output = args.output.resolve()

    train, val = (
        args.coco.resolve() / f"annotations/instances_{s}2017.json" for s in ("train", "val")
    )
    write_text(output / "coco.yaml", json.dumps({"train": str(train), "test": str(val)}))
    coco = open_benchmark(DataConfig(benchmark=str(output / "coco.yaml")))
    # The fitting command ends with an evaluation, which one image keeps short.
    fitted = {"train": str(train), "test": str(output / "one.json")}
    write_json(output / "one.json", _first_image(val, coco.test()[0]))
    write_text(output / "fitted.yaml", json.dumps(fitted))
    arguments = [f"--benchmark={output / 'fitted.yaml'}", f"--max-images={args.train_images}"]
    run_step(output / "run", TRAIN, [*arguments, "--task=1", "--epochs=0", *flags], None)
    run = output / "run/task1"

    def check(name: str, samples: list[Sample]) -> list[Record]:
        """Returns the records of `predict.py --known` on DETR's detections."""
        key = digest([args.detr_side, *(sample.id for sample in samples)])
        if not (results := output / f"detr-{name}-{key}.json").exists():
            run_detr(samples, args.detr_side, results)
        arguments = [f"--checkpoint={run}", f"--known={results}", *flags]
        paths = [sample.path for sample in samples]
        run_step(output / name, PREDICT, [*arguments, *paths], file_digest(run / "checkpoint.pt"))
        return list(read_json(output / name / "detections.json"))

    samples = deterministic_subset(coco.test(), args.images)
    records = check("coco", samples)
    right = on_objects([r for r in records if "distance" in r], samples, coco.classes)
    table = [["Detections on", "Count", "Our distance", "DETR's confidence", "Our default"]]
    table.append(flagged_row("COCO, the right ones", right, right))
    notes, pooled = [_added("COCO", records, samples)], []
    for path, *names in args.foreign:
        foreign = open_benchmark(DataConfig(benchmark=path))
        labels = [foreign.classes.label(name, path) for name in names or foreign.classes.names]
        samples = [sample for sample in foreign.test() if np.isin(sample.labels, labels).any()]
        samples = deterministic_subset(samples, args.foreign_images)
        records = check(foreign.name, samples)
        notes.append(_added(foreign.name, records, samples))
        samples = [sample.select(np.isin(sample.labels, labels)) for sample in samples]
        wrong = on_objects([r for r in records if "distance" in r], samples, None)
        table.append(flagged_row(" ".join([foreign.name, *names]), wrong, right))
        pooled += wrong
    table.append(flagged_row("All foreign objects", pooled, right))
    show_tables(output, {"known": table}, "DETR's detections that are flagged, in %", notes)


def _first_image(file: Path, sample: Sample) -> Record:
    """Returns a COCO file's content for one of its images."""
    content = read_json(file)
    (image,) = (i for i in content["images"] if Path(i["file_name"]).name == sample.path.name)
    return {
        "images": [image | {"file_name": str(sample.path)}],
        "annotations": [a for a in content["annotations"] if a["image_id"] == image["id"]],
        "categories": content["categories"],
    }


def _added(name: str, records: list[Record], samples: Sequence[Sample]) -> str:
    """Says how many boxes were added to DETR's, and how many of those lie on a labelled object."""
    added = [record for record in records if "distance" not in record]
    hits = len(on_objects(added, samples, None))
    return f"{name}: {len(added):,} boxes were added to DETR's, {hits:,} on a labelled object."


if __name__ == "__main__":
    main()
