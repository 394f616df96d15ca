"""Export a detector of either kind to ONNX, with its scoring and its class names.

The model takes `image` (H x W x 3 uint8 RGB, of any size), resizes it as predict.py does, and
gives `boxes`, `scores` and `labels`. Its metadata holds the names and the fitted scores.

example:
  python export.py --checkpoint runs/scenes/o1o/task1 --output model.onnx
"""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from engine.config.common import DetectorOptions
from models.config import Scoring
from models.ood_config import OodScore
from util.config import Parser, override
from util.errors import UserError, one_line_errors


def get_parser() -> Parser:
    """Returns the parser of this command's flags."""
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, metavar="PATH", help="as for predict.py")
    add("--output", type=Path, default="model.onnx", metavar="FILE", help="default: model.onnx")
    add("--scoring", choices=get_args(Scoring) + get_args(OodScore), help="as for predict.py")
    add("--short-side", type=int, metavar="N", help="as for predict.py")
    add("--names", metavar="LIST", help="as for predict.py")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Opens the checkpoint, and writes it as an ONNX file."""
    args = get_parser().parse_args(argv)
    if args.output.suffix.lower() != ".onnx":
        raise UserError(f"--output {args.output} must end in .onnx")

    from engine.deploy.detector import Detector  # torch is slow to import
    from engine.deploy.onnx_export import require_replaceable, write_onnx

    require_replaceable(args.output)
    options = override(DetectorOptions(precision="fp32", device="cpu"), vars(args))
    detector = Detector(args.checkpoint, options)
    write_onnx(detector, args.output)
    unknown = f" and unknown, {detector.scoring} scoring" if detector.scoring else ""
    print(f"{args.output}: {len(detector.names)} classes{unknown}")


if __name__ == "__main__":
    main()
