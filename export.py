"""Export a detector of either kind to ONNX, with its scoring and its class names.

The model takes `image` (H x W x 3 uint8 RGB, of any size), resizes it as predict.py does, and
gives the `boxes`, `scores` and `labels` that predict.py shows. Its metadata holds the names.
predict.py and oddspot.load take the file too, and then need no PyTorch.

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
    add("--raw", action="store_true", help="return the whole top list, as --min-score 0 does")
    add(
        "--precision",
        choices=["int8", "fp32"],
        help="int8, the default on DINOv2, is smaller and faster on a CPU; fp32 is exact",
    )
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

    from engine.deploy.onnx_export import require_replaceable, write_onnx  # slow to import
    from engine.deploy.torch_detector import TorchDetector
    from models.backbone import Dinov2

    require_replaceable(args.output)
    options = override(DetectorOptions(device="cpu"), vars(args) | {"precision": "fp32"})
    detector = TorchDetector(args.checkpoint, options)
    on_dinov2 = isinstance(detector.model.backbone, Dinov2)
    if args.precision == "int8" and not on_dinov2:
        raise UserError(
            f"only DINOv2 is quantised, which {args.checkpoint} lacks; drop --precision"
        )
    precision = args.precision or ("int8" if on_dinov2 else "fp32")
    write_onnx(detector, args.output, args.raw, int8=precision == "int8")
    unknown = f" and unknown, {detector.scoring} scoring" if detector.scoring else ""
    size = f"{args.output.stat().st_size / 1e6:.1f} MB in {precision}"
    print(f"{args.output}: {len(detector.names)} classes{unknown}, {size}")


if __name__ == "__main__":
    main()
