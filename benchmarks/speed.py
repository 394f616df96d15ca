"""Time oddspot beside its peers: in turns, in one run, with the same allocator settings.

examples:
  python -m benchmarks.speed                 (every part but compiled, which takes long to compile)
  python -m benchmarks.speed o1o op compiled
"""

import platform
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.commands import flags, padding, scoring, start
from benchmarks.detectors import compiled, memory, o1o, op, sr_vae, training
from benchmarks.hand_written import coco_ap, cpu_roi_align
from benchmarks.laptop import laptop, onnx, predict
from benchmarks.timing import Setting
from engine.config.common import Machine
from engine.runtime import Runtime
from evaluation.tables import markdown
from util.config import Parser
from util.errors import UserError, one_line_errors
from util.process import progress, tune_allocators

PARTS = {
    part.__name__: part
    for part in (
        laptop,
        onnx,
        predict,
        o1o,
        training,
        op,
        sr_vae,
        cpu_roi_align,
        coco_ap,
        memory,
        padding,
        scoring,
        start,
        flags,
        compiled,
    )
}


@one_line_errors()
def main() -> None:
    parser = Parser(__doc__, "[PART...]")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=list(PARTS)[:-1], help=", ".join(PARTS))
    add("--repeats", type=int, default=3, help="after one warm-up (default: 3)")
    add("--device", default="auto")
    add(
        "--default-allocator",
        action="store_true",
        help="on both sides, let glibc return freed memory; our commands tell it not to",
    )
    args = parser.parse_args()
    if wrong := set(args.parts) - PARTS.keys():
        raise UserError(f"there is no part {wrong.pop()}; see --help")
    if not args.default_allocator:
        tune_allocators()
    table = [["Work", "Theirs", "Ours", "Ratio"]]
    with TemporaryDirectory() as folder:
        setting = Setting(Path(folder), args.device, args.repeats, not args.default_allocator)
        for name in progress(args.parts, "timing"):
            table += [row.cells() for row in PARTS[name](setting)]
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    where = torch.cuda.get_device_name() if Runtime(Machine(device=args.device)).on_gpu else cpu
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "torchvision", "transformers")
    )
    print(f"{where}, {torch.get_num_threads()} threads, {libraries}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
