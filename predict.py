"""Find the known and the unknown objects in images.

Writes DIR/detections.json, and a picture with the boxes for each image under DIR/drawn/.

example:
  python predict.py --checkpoint runs/scenes/o1o/task1 --output found photos/ one_more.jpg
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.config import DetectorOptions
from evaluation.results import write_detections
from util.config import Parser, add_flags, override
from util.draw import draw_detections, save_picture
from util.errors import UserError, one_line_errors
from util.images import find_images, read_image
from util.process import keep_freed_memory, progress
from util.structures import UNKNOWN, Detections


def get_parser() -> Parser:
    parser = Parser(__doc__, "INPUT...")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="images or folders")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        required=True,
        metavar="PATH",
        help="a task's folder, a checkpoint or an official O1O .pth",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="default: predictions",
    )
    add_flags(parser, DetectorOptions, "detector")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = get_parser().parse_args(argv)
    options, drawn = override(DetectorOptions(), vars(args)), args.output / "drawn"
    if (args.output / "config.json").exists() or (args.output / "metrics.json").exists():
        raise UserError(f"{args.output} holds a run's own detections; choose another --output")
    images = find_images(args.inputs, skipped=drawn)
    keep_freed_memory()
    from engine.detector import Detector  # torch is slow to import

    detector = Detector(args.checkpoint, options)
    faults: list[UserError] = []
    counts: Counter[bool] = Counter()

    def results() -> Iterator[tuple[str, str, Detections]]:
        for image_id, file_name, path in progress(images, "detecting", unit="image"):
            try:
                image = read_image(path)
            except UserError as fault:  # one bad file must not cost the others their results
                faults.append(fault)
                continue
            found = detector(image)
            counts.update(name == UNKNOWN for name in found.names)
            save_picture(drawn / f"{image_id}.jpg", draw_detections(image, found))
            yield image_id, file_name, found
        if len(faults) == len(images):  # leave earlier results in place
            raise faults[0]

    write_detections(args.output / "detections.json", results())
    print(
        f"{counts[False]:,} known and {counts[True]:,} unknown objects in "
        f"{len(images) - len(faults):,} images: {args.output / 'detections.json'}, {drawn}"
    )
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    if faults:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
