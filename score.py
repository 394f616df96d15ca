"""Score any detector's results on an open-world benchmark, with the official arithmetic.

FILE is a JSON list of {"image_id", "category", "bbox", "score"}, where category is a class name
or "unknown", and bbox is [x, y, width, height] in pixels from 0.

example:
  python score.py --benchmark scenes --task 1 runs/scenes/o1o/task1/detections.json
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from datasets.benchmark import checked_benchmark, default_benchmark, is_custom, require_data_folder
from datasets.open_world import BUILT_IN, DataConfig, open_benchmark
from evaluation.open_world import evaluate, intervals
from evaluation.results import read_detections
from evaluation.tables import TITLES, caption, markdown, metrics_table, notes
from util.config import Parser, add_flags, override
from util.errors import UserError, one_line_errors
from util.process import tune_allocators


def get_parser() -> Parser:
    parser = Parser(__doc__, "FILE")
    parser.add_argument("file", type=Path, metavar="FILE", help="the detections")
    parser.add_argument("--task", type=int, default=1, help="default: 1")
    parser.add_argument("--json", action="store_true", help="print the fields of metrics.json")
    parser.add_argument("--intervals", action="store_true", help="add 95%% bootstrap intervals")
    parser.add_argument(
        "--test-list",
        choices=("clean", "repeats"),
        default="clean",
        help="M-OWOD's 9,119 test images (the default), or its older 10,246 lines",
    )
    add_flags(parser, DataConfig, "data")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = get_parser().parse_args(argv)
    tune_allocators()
    typed = {"benchmark": default_benchmark("mowod", vars(args).get("data"), False)} | vars(args)
    if "data" in typed:
        require_data_folder(Path(args.data))
    typed["benchmark"] = checked_benchmark(typed["benchmark"], BUILT_IN)
    benchmark, repeats = open_benchmark(override(DataConfig(), typed)), args.test_list == "repeats"
    if not 1 <= args.task <= benchmark.tasks:
        raise UserError(f"--task is {args.task}, but must be from 1 to {benchmark.tasks}")
    samples, classes = benchmark.test("test", repeats), benchmark.classes
    found, strays = read_detections(args.file, samples, classes)
    if strays and not (benchmark.is_partial and any(map(len, found))):
        raise UserError(
            f"{args.file} has detections in {len(strays):,} images that {benchmark.name}'s test "
            f"list lacks, such as {strays[0]!r}; check --benchmark, or pass --subset to skip them"
        )
    if strays:
        print(f"skipped the detections of {len(strays):,} other images", file=sys.stderr)
    known = classes.known(args.task)
    if later := sum(
        ((own.labels >= known) & (own.labels < classes.unknown)).sum() for own in found
    ):
        print(f"skipped {later:,} detections of classes after task {args.task}", file=sys.stderr)

    scored = samples, found, classes, args.task, not is_custom(typed["benchmark"])
    metrics = evaluate(*scored) | ({"intervals": intervals(*scored)} if args.intervals else {})
    description = benchmark.describe(samples, "test", repeats)
    if args.json:
        print(json.dumps({"task": args.task} | description | metrics, indent=1))
    else:
        sources = metrics["by_source"] if len(metrics["by_source"]) > 1 else {}
        table = metrics_table({f"task {args.task}": metrics} | sources)
        print("\n".join([caption(description), markdown(table), *notes(metrics)]))
        for source, ranges in metrics.get("intervals", {}).items():
            parts = [
                f"{TITLES[name]} {own[0]:.1f} to {own[1]:.1f}"
                for name, own in ranges.items()
                if own
            ]
            print(f"{source}, 95% intervals: {', '.join(parts)}")


if __name__ == "__main__":
    main()
