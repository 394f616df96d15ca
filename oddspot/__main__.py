"""usage: oddspot COMMAND [flags]

commands:
  open-world   train or evaluate an open-world task, or teach a run new classes
  ood          train or evaluate an out-of-distribution detector
  predict      find known and unknown objects in images and videos
  score        score any detector's results on an open-world benchmark
  export       write a detector as ONNX

Each has its own --help. On several devices: torchrun --nproc-per-node 4 -m oddspot open-world
"""

import sys

from export import main as export
from main_ood import main as ood
from main_open_world import main as open_world
from predict import main as predict
from score import main as score
from util.errors import UserError, nearest, one_line_errors

COMMANDS = {
    "open-world": open_world,
    "ood": ood,
    "predict": predict,
    "score": score,
    "export": export,
}


@one_line_errors()
def main() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
    elif name in COMMANDS:
        sys.argv[0] = f"oddspot {name}"  # as its help and its errors should name it
        COMMANDS[name](flags)
    else:
        raise UserError(f"there is no command {name}{nearest(name, COMMANDS)}; see oddspot --help")


if __name__ == "__main__":
    main()
