"""Score any detector's results on an open-world benchmark, with the official arithmetic.

FILE is a COCO results list of {"image_id", "category_id", "bbox", "score"}, where bbox is [x, y,
width, height] in pixels from 0. "category", a class name or "unknown", may stand for category_id.

example:
  python score.py --benchmark scenes --task 1 runs/scenes/o1o/task1/detections.json
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from datasets.benchmark import checked_benchmark, default_benchmark, require_data_folder
from datasets.open_world import BUILT_IN, Benchmark, CustomBenchmark, DataConfig, open_benchmark
from evaluation.class_report import ClassReport
from evaluation.open_world import evaluate, intervals
from evaluation.results import ResultsFile, recorded_classes
from evaluation.tables import TITLES, task_summary
from util.config import Parser, add_flags, override
from util.errors import UserError, one_line_errors
from util.process import tune_allocators
from util.structures import UNKNOWN, ClassSplit, Detections, Sample, name_key, relabelled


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


def open_for_scoring(config: DataConfig, file: ResultsFile) -> Benchmark:
    """Opens the benchmark that a results file is scored on.

    Of a dataset without splits, the fifth that training holds out is scored if the file has
    detections in no other image, and otherwise every image.
    """
    whole = open_benchmark(config, test_only=True)
    if not isinstance(whole, CustomBenchmark) or "train" in whole.dataset.splits:
        return whole
    ids = whole.file_ids(file.category_ids, file.path)
    everything = [sample.id for sample in whole.dataset.split("test")]
    detected = set(file.find_images(everything, ids.images).values()) - {None}
    for split_by_id in (False, True):
        with suppress(UserError):  # it has a test split alone, or a single image
            parted = CustomBenchmark(replace(config, split_by_id=split_by_id))
            held_out = {sample.id for sample in parted.dataset.split("test")}
            if detected <= held_out | parted.dataset.left_out:
                return parted
    return whole


def classes_at(task: int, benchmark: Benchmark, file: ResultsFile) -> ClassSplit:
    """Returns the benchmark's classes, or those of a run that was taught others by `task`."""
    planned = benchmark.classes
    tasks: list[list[str]] = []
    for number in range(1, task + 1):
        if recorded := recorded_classes(file.path, number):
            names = recorded
        elif number <= benchmark.tasks:
            names = list(planned.names[: planned.known(number)])
        else:  # the file's other classes can only be those of one more task
            names = [name for name in file.names if name_key(name) != UNKNOWN and number == task]
        earlier = ClassSplit.flat(*tasks, aliases=planned.aliases)
        labels = ClassSplit.flat(names).labels_in(earlier)
        tasks.append([name for name, i in zip(names, labels, strict=True) if i == earlier.unknown])
    if not tasks or not all(tasks):
        raise UserError(
            f"--task is {task}, but must be from 1 to {benchmark.tasks}; for a taught task, pass "
            "the detections.json that lies in its run's folder"
        )
    learned = ClassSplit.flat(*tasks, aliases=planned.aliases)
    is_planned = task <= benchmark.tasks and learned.task_sizes == planned.task_sizes[:task]
    if is_planned and learned.labels_in(planned) == list(range(learned.unknown)):
        return planned
    return learned


def read_results(
    file: ResultsFile, benchmark: Benchmark, samples: list[Sample], classes: ClassSplit, task: int
) -> list[Detections]:
    """Returns each sample's detections, and counts the others in the benchmark's report."""
    report, ids = benchmark.report, benchmark.file_ids(file.category_ids, file.path)
    images = file.find_images([s.id for s in samples] + list(ids.left_out), ids.images)
    unscored = {*benchmark.classes.names, *ids.categories.values()}
    found = file.detections(samples, images, classes, ids.categories, unscored, report)

    scored = {sample.id for sample in samples}
    if strays := [reference for reference, image_id in images.items() if image_id not in scored]:
        foreign = [stray for stray in strays if images[stray] not in ids.left_out]
        if foreign and not (benchmark.is_partial and any(map(len, found))):
            raise UserError(
                f"{file.path} has detections in {len(foreign):,} images that {benchmark.name}'s "
                f"test list lacks, such as {foreign[0]!r}; check --benchmark, or pass --subset to "
                "skip them"
            )
        report.add("other images whose detections are skipped", repr(strays[0]), len(strays))
    for sample, detections in zip(samples, found, strict=True):
        labels = detections.labels
        is_later = (labels >= classes.known(task)) & (labels < classes.unknown)
        what = f"detections of classes after task {task}, skipped"
        report.add(what, f"in {sample.id}", int(is_later.sum()))
        if not len(detections):
            report.add("test images without any detection", sample.id)
    return found


def interval_lines(by_source: dict[str, dict[str, list[float] | None]]) -> Iterator[str]:
    for source, ranges in by_source.items():
        parts = [
            f"{TITLES[n]} {ends[0]:.1f} to {ends[1]:.1f}" for n, ends in ranges.items() if ends
        ]
        yield f"{source}, 95% intervals: {', '.join(parts)}"


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = get_parser().parse_args(argv)
    tune_allocators()
    typed = {"benchmark": default_benchmark("mowod", vars(args).get("data"), False)} | vars(args)
    if "data" in typed:
        require_data_folder(Path(args.data))
    typed["benchmark"] = checked_benchmark(typed["benchmark"], BUILT_IN)
    task, repeats = args.task, args.test_list == "repeats"

    file = ResultsFile(args.file)
    benchmark = open_for_scoring(override(DataConfig(), typed), file)
    classes = classes_at(task, benchmark, file)
    samples = relabelled(benchmark.test("test", repeats), benchmark.classes, classes)
    found = read_results(file, benchmark, samples, classes, task)
    if summary := benchmark.summary():
        print(summary, file=sys.stderr)

    record = {"task": task} | benchmark.describe(samples, "test", repeats)
    is_published = benchmark.counts_absent_classes and classes == benchmark.classes
    if benchmark.counts_absent_classes and not is_published:
        record["list"] += " with taught classes"
    record |= evaluate(samples, found, classes, task, is_published)
    if args.intervals:
        record["intervals"] = intervals(samples, found, classes, task, is_published)
    if args.json:
        print(json.dumps(record, indent=1))
        return
    if not is_published and not args.intervals:
        record |= ClassReport(samples, classes, task, found=found, shown=found).fields()
    print("\n".join([task_summary(record), *interval_lines(record.get("intervals", {}))]))


if __name__ == "__main__":
    main()
