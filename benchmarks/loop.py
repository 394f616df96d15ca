"""The whole loop on a dataset whose YAML file leaves classes out: train, discover, name, teach.

The true labels stand in for the person: each of the first ten groups gets a left-out class's name
if most of its crops show that class. No crop is dropped and no box is corrected. Other flags go to
main_open_world.py.

example:
  python -m benchmarks.loop --benchmark cells.yaml --output runs/loop
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import main_open_world
import predict
from datasets.custom.dataset import CustomDataset
from util.boxes import iou, xywh_to_xyxy
from util.config import Parser
from util.errors import UserError, one_line_errors
from util.files import read_json, write_json

FIRST_GROUPS = 10
NAMED_PURITY = 0.5


def named_groups(found: dict[str, Any], dataset: CustomDataset) -> dict[str, Any]:
    """What the page would save. A crop shows the object that its box overlaps by IoU 0.5."""
    classes, by_path = dataset.classes, {str(s.path): s for s in dataset.splits["train"]}
    samples = {image["id"]: by_path[image["file_name"]] for image in found["images"]}
    annotations = []
    for group in found["categories"][:-1][:FIRST_GROUPS]:
        members = [item for item in found["annotations"] if item["category_id"] == group["id"]]
        shown: Counter[int] = Counter()
        for item in members:
            sample = samples[item["image_id"]]
            overlaps = iou(xywh_to_xyxy(np.array([item["bbox"]])), sample.boxes)
            shown.update(set(sample.labels[overlaps >= 0.5].tolist()))
        label, count = (shown.most_common(1) or [(classes.unknown, 0)])[0]
        purity = count / len(members)
        print(f"{group['name']}: {len(members)} crops, {purity:.0%} {classes.name(label)}")
        if purity > NAMED_PURITY and label >= classes.known(1):
            annotations += [item | {"category_id": label} for item in members]
    if not annotations:
        raise UserError("none of these groups shows a left-out class, so there is nothing to teach")
    used = {item["image_id"] for item in annotations}
    return {
        "images": [image for image in found["images"] if image["id"] in used],
        "annotations": annotations,
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes.names)],
    }


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--benchmark", type=Path, required=True, metavar="YAML")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--precision", default="auto")
    args, training = parser.parse_known_args(argv)
    dataset, output, found = CustomDataset(args.benchmark), args.output, args.output / "found"
    shared = [f"--precision={args.precision}", f"--output={output}"]
    run = f"--checkpoint={output / 'task1'}"

    main_open_world.main([f"--benchmark={args.benchmark}", *shared, *training])
    if not (found / "discovered.json").exists():
        images = [str(sample.path) for sample in dataset.splits["train"]]
        predict.main([run, *shared, f"--output={found}", "--discover", *images])
    write_json(found / "named.json", named_groups(read_json(found / "discovered.json"), dataset))
    main_open_world.main([run, *shared, f"--teach={found / 'named.json'}"])

    before, after = (read_json(output / f"task{task}/metrics.json") for task in (1, 2))
    print(f"\nold classes: mAP50 {before['map_both']:.1f} -> {after['map_previous']:.1f}")
    for name in dataset.classes.names[dataset.classes.known(1) :]:
        print(f"{name}: AP50 {after['ap_per_class'].get(name) or 0:.1f}")


if __name__ == "__main__":
    main()
