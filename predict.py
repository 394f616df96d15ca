"""Find the known and the unknown objects in images and videos.

Writes DIR/detections.json, and each input with its boxes under DIR/drawn/. With --discover, it
also groups similar unknown objects, on a page where you can name them.

examples:
  python predict.py --output found --discover photos/
  python predict.py --checkpoint runs/scenes/o1o/task1 --output found photos/ clip.mp4
  python predict.py --checkpoint runs/parts/o1o/task1 --output found --discover new_photos/
  python predict.py --checkpoint parts.onnx --output found --yolo new_photos/
"""

import atexit
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from engine.config.common import DetectorOptions
from engine.deploy.inputs import Input, find_inputs
from engine.deploy.output_folder import DETECTIONS, DRAWN, NOT_DONE, RETIRED_PAGES, OutputFolder
from engine.discovery.assets import ASSETS
from engine.discovery.page import GROUPS, PAGE
from util.config import Parser, add_flags, override, require_positive
from util.errors import UserError, one_line_errors
from util.outputs import claim_outputs, lock_outputs
from util.process import log, tune_allocators
from util.report import InputReport

if TYPE_CHECKING:
    from engine.deploy.detector import Detector
    from engine.deploy.known_files import KnownResults
    from engine.deploy.predict import Prediction

MAX_PRINTED_FAULTS = 20


def get_parser() -> Parser:
    """Returns the parser of this command's flags."""
    parser = Parser(__doc__, "INPUT...")
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="images, videos or folders")
    add(
        "--checkpoint",
        type=Path,
        metavar="PATH",
        help="the folder of a task or an OOD run, a checkpoint, a file of export.py, or an "
        "official O1O .pth. Without it, every object is unknown",
    )
    add("--output", type=Path, default="predictions", metavar="DIR", help="default: predictions")
    add("--discover", action="store_true", help="also write discover.html and discovered.json")
    add(
        "--known",
        type=Path,
        metavar="PATH",
        help="another detector's COCO results file or YOLO label folder, to check and to add to",
    )
    add("--yolo", action="store_true", help="also write a YOLO dataset, in DIR/yolo/")
    add("--coco", action="store_true", help="also write a COCO dataset, in DIR/coco/")
    add("--every", type=int, default=1, metavar="N", help="take every Nth frame (default: 1)")
    add_flags(parser, DetectorOptions, "detector")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Finds the inputs, opens the detector, replaces the folder's results and says what it did."""
    args = get_parser().parse_args(argv)
    require_positive(args, "every")
    if "max_distance" in args and not args.known:
        raise UserError("--max-distance applies to another detector's boxes; pass --known")
    options = override(DetectorOptions(), vars(args))
    report = InputReport()
    inputs = find_inputs(args.inputs, report)
    for line in report.lines():
        log(line)
    tune_allocators()
    atexit.register(gc.freeze)  # or exiting would search all of torch for garbage

    from engine.deploy.load import load_detector  # slow to import

    detector = load_detector(args.checkpoint, options)
    known = read_known(args.known, inputs, detector) if args.known else None
    # Teaching will need the features of discovered images again, but of few of a video's frames.
    has_video = any(source.is_video for source in inputs)
    if "feature_cache" in args or (args.discover and not has_video):
        detector.cache_features()
    formats = [name for name in ("yolo", "coco") if getattr(args, name)]
    names = [DETECTIONS, DRAWN, NOT_DONE, RETIRED_PAGES, *formats]
    names += [PAGE, GROUPS, ASSETS] if args.discover else []
    claim_outputs(args.output, "predictions", names)
    with lock_outputs(args.output):
        output = OutputFolder(args.output)
        output.require_replaceable()
        prediction = build_prediction(args, detector, output, formats, known)
        prediction.run(inputs)
    print_summary(prediction, len(inputs))


def read_known(path: Path, inputs: Sequence[Input], detector: "Detector") -> "KnownResults":
    """Reads another detector's results, and says what was left out of them."""
    from engine.deploy.known_files import KnownResults

    detector.require_class_statistics()
    known = KnownResults(path, inputs, detector.classes, len(detector.names))
    for line in known.report.lines():
        log(line)
    return known


def build_prediction(
    args: Namespace,
    detector: "Detector",
    output: OutputFolder,
    formats: Sequence[str],
    known: "KnownResults | None",
) -> "Prediction":
    """Returns the job that the flags ask for, importing only the parts that it needs."""
    from engine.deploy.predict import Prediction

    discovery, exports = None, []
    if args.discover:
        from engine.discovery.collect import Discovery

        start = args.checkpoint if detector.is_teachable else None
        flags = [
            f"--{name}={getattr(args, name)}" for name in ("benchmark", "task") if name in args
        ]
        discovery = Discovery(output.path, detector.names, start, flags)
    if formats:
        from engine.deploy.dataset_export import EXPORTS

        exports = [EXPORTS[name](output, detector.classes, len(detector.names)) for name in formats]
    return Prediction(detector, output, args.every, discovery, exports, known)


def print_summary(prediction: "Prediction", input_count: int) -> None:
    """Says what was written and what was not done, and exits with a status to match."""
    counts, folder = prediction.counts, prediction.output.path
    if counts["images"]:
        log(
            f"{counts['known']:,} known and {counts['unknown']:,} unknown objects in "
            f"{counts['images']:,} images: {folder / DETECTIONS}, {folder / DRAWN}"
        )
        for export in prediction.exports:
            log(f"Model-labelled {export.folder.upper()} dataset: {folder / export.folder}")
            for line in export.report.lines():
                log(f"  {line}")
        if prediction.discovery:
            log(
                f"{counts['groups']} groups to name: open {folder / PAGE}. "
                f"As COCO JSON: {folder / GROUPS}"
            )
    faults = list(prediction.faults.values())
    for fault in faults[:MAX_PRINTED_FAULTS]:
        print(f"error: {fault}", file=sys.stderr)
    listed = f"; {folder / NOT_DONE} lists them" if counts["images"] else ""
    if len(faults) > MAX_PRINTED_FAULTS:
        print(f"{len(faults):,} files failed in all{listed}", file=sys.stderr)
    if unfinished := prediction.unfinished:
        print(
            f"interrupted: {len(unfinished):,} of {input_count:,} files were not done, from "
            f"{unfinished[0].path} on{listed}",
            file=sys.stderr,
        )
        raise SystemExit(130)
    if faults:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
