"""Find the known and the unknown objects in images and videos.

Writes DIR/detections.json, and each input with its boxes under DIR/drawn/. With --discover, it
also groups the unknown objects by their looks, on a page where you can name them.

examples:
  python predict.py --checkpoint runs/scenes/o1o/task1 --output found photos/ clip.mp4
  python predict.py --checkpoint runs/parts/o1o/task1 --output found --discover new_photos/
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from engine.config.common import DetectorOptions
from evaluation.results import write_detections
from util.config import Parser, add_flags, override, require_positive
from util.errors import UserError, one_line_errors
from util.image_files import find_inputs
from util.process import tune_allocators


def get_parser() -> Parser:
    parser = Parser(__doc__, "INPUT...")
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="images, videos or folders")
    add(
        "--checkpoint",
        type=Path,
        required=True,
        metavar="PATH",
        help="the folder of a task or an OOD run, a checkpoint, or an official O1O .pth",
    )
    add("--output", type=Path, default="predictions", metavar="DIR", help="default: predictions")
    add("--discover", action="store_true", help="also write discover.html and discovered.json")
    add("--every", type=int, default=1, metavar="N", help="take every Nth frame (default: 1)")
    add_flags(parser, DetectorOptions, "detector")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = get_parser().parse_args(argv)
    require_positive(args, "every")
    options, output = override(DetectorOptions(), vars(args)), args.output
    if (output / "config.json").exists() or (output / "metrics.json").exists():
        raise UserError(f"{output} holds a run's own detections; choose another --output")
    inputs = find_inputs(args.inputs, skipped=[output / "drawn", output / "frames"])
    tune_allocators()

    from engine.deploy.detector import Detector  # torch is slow to import
    from engine.deploy.discover import GROUPS, PAGE
    from engine.deploy.predict import Prediction
    from engine.run import locked

    detector = Detector(args.checkpoint, options)
    prediction = Prediction(detector, output, args.every, args.discover)
    with locked(output):
        write_detections(output / "detections.json", prediction.results(inputs))
        groups = prediction.discovery and prediction.discovery.write(output, detector.names)
    counts = prediction.counts
    print(
        f"{counts['known']:,} known and {counts['unknown']:,} unknown objects in "
        f"{counts['images']:,} images: {output / 'detections.json'}, {output / 'drawn'}"
    )
    if prediction.discovery:
        print(f"{groups} groups to name: open {output / PAGE}. As COCO JSON: {output / GROUPS}")
    for fault in prediction.faults:
        print(f"error: {fault}", file=sys.stderr)
    if prediction.faults:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
