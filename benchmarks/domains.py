"""Measure finding and teaching unknown objects on several datasets, through the public commands.

In each YAML file, task 1 lists the known classes, and all others are left out of training. Every
figure is of the test images, and AP is COCO's. A second call reuses the steps that have finished.
Flags that are not listed here go to main_open_world.py's training, and follow the YAML files.

columns:
  unknown     unknown AP50, and the precision and recall of the unknowns that predict.py shows
  loop        teach the first ten groups of predict.py --discover, named from the true labels
  1-box       teach 1 random box of each left-out class, with --epochs 0
  10-boxes    teach 10 random boxes of each, with --epochs 0
  10-trained  teach the same 10 boxes with the default training
  no-labels   with no checkpoint, name and teach the first 15 groups: the AP50 of all classes, and
              the seconds of both commands

Known AP50, known mAP and the minutes of task 1 are given unless no-labels is the only column. A
lesson's columns are the old classes' AP50 after it, the left-out classes' AP50 (0 for one that was
not taught), and seconds.

example:
  python -m benchmarks.domains aquarium.yaml chess.yaml --columns unknown loop --precision fp32
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import main_open_world
from benchmarks.lessons import Example, as_coco, named_examples, random_examples
from benchmarks.steps import run_step
from datasets.open_world import DataConfig, open_benchmark
from engine.config.common import Machine, RunConfig
from evaluation.class_report import ClassReport
from evaluation.results import read_detections
from evaluation.tables import Table, cell, show_tables
from util.config import Parser, override
from util.errors import UserError, one_line_errors
from util.files import file_digest, read_json, write_json
from util.image_files import distinct_ids
from util.structures import annotation_digest

TRAIN, PREDICT = (Path(__file__).parents[1] / name for name in ("main_open_world.py", "predict.py"))
RESERVED_FLAGS = ("benchmark", "task", "checkpoint", "teach", "eval", "eval_on")
RANDOM_LESSONS = {  # boxes of each class, and flags
    "1-box": (1, ["--epochs=0"]),
    "10-boxes": (10, ["--epochs=0"]),
    "10-trained": (10, []),
}
COLUMNS = {
    "known": ["Known AP50", "Known mAP", "Minutes"],
    "unknown": ["Unknown AP50", "Shown precision", "Shown recall"],
} | {name: [f"{name} old", f"{name} new", f"{name} s"] for name in ("loop", *RANDOM_LESSONS)}
COLUMNS["no-labels"] = ["no-labels AP50", "no-labels s"]

Cells = Sequence[float | None]


class Domain:
    """Runs the commands on one dataset, each in a folder named after its columns."""

    def __init__(self, path: Path, output: Path, flags: Sequence[str], cpu_time: bool) -> None:
        typed = vars(main_open_world.get_parser().parse_args(flags))
        if reserved := [name for name in RESERVED_FLAGS if name in typed]:
            raise UserError(f"this benchmark sets --{reserved[0].replace('_', '-')}; drop it")
        self.path, self.flags, self.cpu_time = path.resolve(), flags, cpu_time
        machine = override(Machine(), typed)
        self.machine_flags = [  # which no checkpoint passes on
            f"--device={machine.device}",
            f"--precision={machine.precision}",
            f"--feature-cache={machine.feature_cache}",  # typed, it lets predict.py read the cache
        ]
        self.seed = override(RunConfig(), typed).seed
        benchmark = open_benchmark(override(DataConfig(), typed | {"benchmark": str(self.path)}))
        self.name, self.classes = benchmark.name, benchmark.classes
        self.train, self.test = benchmark.train(1), benchmark.test()
        self.left_out = range(self.classes.known(1), self.classes.unknown)
        self.tested = {label for s in self.test for label in s.labels[~s.difficult].tolist()}
        self.new_names = [self.classes.names[n] for n in self.left_out if n in self.tested]
        if not self.new_names:
            raise UserError(f"{path}'s test images show no unknown class; take one out of task 1")
        self.folder = output / self.name
        self.start = self.folder / "known" / "task1"
        self.notes: list[str] = []

    def measure(self, columns: str) -> Cells:
        """Returns the cells of one group of columns. Most start from "known"."""
        if columns == "known":
            return self._known()
        if columns == "unknown":
            return self._unknown()
        if columns == "loop":
            return self._loop()
        if columns == "no-labels":
            return self._no_labels()
        count, flags = RANDOM_LESSONS[columns]
        examples = random_examples(self.train, self.left_out, count, self.seed)
        return self._teach(columns, examples, flags)

    def _run(self, name: str, program: Path, arguments: Sequence[object], inputs: object) -> float:
        """Runs a step unless it has finished, and returns the seconds that it took."""
        step = run_step(self.folder / name, program, arguments, inputs)
        if step.attempts > 1:
            self.notes.append(f"The time of {name} is the sum of {step.attempts} attempts.")
        return step.cpu_seconds if self.cpu_time else step.wall_seconds

    def _continue(
        self, name: str, program: Path, arguments: Sequence[object], inputs: object = None
    ) -> float:
        """Runs a step that starts from task 1's checkpoint, and returns its seconds."""
        arguments = [f"--checkpoint={self.start}", *self.machine_flags, *arguments]
        checkpoint = file_digest(self.start / "checkpoint.pt")
        return self._run(name, program, arguments, [checkpoint, inputs])

    def _known(self) -> Cells:
        inputs = [self.classes, annotation_digest(self.train), annotation_digest(self.test)]
        seconds = self._run("known", TRAIN, [f"--benchmark={self.path}", *self.flags], inputs)
        known = self._report(self.start)["known"]
        return known["ap50"], known["ap"], seconds / 60

    def _unknown(self) -> Cells:
        paths = [sample.path for sample in self.test]
        self._continue("unknown", PREDICT, paths)
        ids = distinct_ids(paths)  # as predict.py names the images that it is given
        samples = [replace(s, id=image_id) for s, image_id in zip(self.test, ids, strict=True)]
        detections = self.folder / "unknown" / "detections.json"
        shown, strays = read_detections(detections, samples, self.classes)
        if strays:
            raise UserError(f"{detections} names {strays[0]!r}, which is no test image")
        report = ClassReport(samples, self.classes, 1, found=shown, shown=shown)
        row = report.row([self.classes.unknown])
        # Showing nothing must lower the mean precision, not leave it.
        return self._report(self.start)["unknown"]["ap50"], row["precision"] or 0, row["recall"]

    def _loop(self) -> Cells:
        self._continue("discover", PREDICT, ["--discover", *(s.path for s in self.train)])
        discovered = self.folder / "discover" / "discovered.json"
        return self._teach("loop", named_examples(discovered, self.train, self.left_out), [])

    def _no_labels(self) -> Cells:
        arguments = [*self.machine_flags, "--discover", *(s.path for s in self.train)]
        seconds = self._run("no-labels-discover", PREDICT, arguments, None)
        discovered = self.folder / "no-labels-discover" / "discovered.json"
        labels = range(self.classes.unknown)
        if not (examples := named_examples(discovered, self.train, labels, first=15)):
            return 0, seconds
        lesson, content = self.folder / "no-labels.json", as_coco(examples, self.classes)
        write_json(lesson, content)
        arguments = [*self.machine_flags, f"--teach={lesson}", f"--benchmark={self.path}"]
        seconds += self._run("no-labels", TRAIN, arguments, content)
        rows = self._report(self.folder / "no-labels" / "task1")["known_classes"]
        names = [self.classes.names[label] for label in labels if label in self.tested]
        if missing := [name for name in names if name not in rows]:
            self.notes.append(f"The lesson of no-labels has no box of {', '.join(missing)}.")
        return fmean(rows[name]["ap50"] if name in rows else 0 for name in names), seconds

    def _teach(self, name: str, examples: Sequence[Example], flags: Sequence[str]) -> Cells:
        taught = {self.classes.names[example.label] for example in examples}
        if missing := [class_name for class_name in self.new_names if class_name not in taught]:
            self.notes.append(f"The lesson of {name} has no box of {', '.join(missing)}.")
        if not examples:
            return self._report(self.start)["known"]["ap50"], 0, None
        lesson, content = self.folder / f"{name}.json", as_coco(examples, self.classes)
        write_json(lesson, content)
        seconds = self._continue(name, TRAIN, [f"--teach={lesson}", *flags], content)
        report = self._report(self.folder / name / "task2")
        rows = report["known_classes"]
        new_ap50 = fmean(rows[new]["ap50"] if new in taught else 0 for new in self.new_names)
        return report["previous"]["ap50"], new_ap50, seconds

    def _report(self, task_folder: Path) -> dict[str, Any]:
        """Returns a task's class report, and notes if it is not of all the test images."""
        record = read_json(task_folder / "metrics.json")
        if record["images"] != len(self.test):
            self.notes.append(
                f"{task_folder.parent.name} was scored on {record['images']:,} images, not on the "
                f"{len(self.test):,} test images."
            )
        if "class_report" not in record:
            raise UserError(f"{task_folder.parent} is from an earlier version; delete it")
        return dict(record["class_report"])


def measure_domain(domain: Domain, columns: Sequence[str]) -> tuple[Cells, list[UserError]]:
    """Returns a dataset's row, and the errors of the steps that left its cells empty."""
    cells: list[float | None] = []
    errors = []
    for name in columns:
        try:
            cells += domain.measure(name)
        except UserError as error:
            errors.append(error)
            if name == "known":  # every other step starts from its checkpoint
                return [None] * sum(len(COLUMNS[group]) for group in columns), errors
            cells += [None] * len(COLUMNS[name])
    return cells, errors


def domains_table(rows: Mapping[str, Cells], columns: Sequence[str]) -> Table:
    """Returns the rows and their mean. A column that lacks a dataset's value has no mean."""
    titles = [title for name in columns for title in COLUMNS[name]]
    by_column = zip(*rows.values(), strict=True)
    means = [None if None in values else fmean(values) for values in by_column]
    body = [[name, *map(cell, titles, cells)] for name, cells in [*rows.items(), ("Mean", means)]]
    return [["Dataset", *titles], *body]


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Measures each dataset, prints the table, and fails at the end if any step did."""
    parser, optional = Parser(__doc__, "YAML..."), list(COLUMNS)[1:]
    add = parser.add_argument
    add("datasets", type=Path, nargs="+", metavar="YAML", help="the datasets' files")
    add("--output", type=Path, default="runs/domains", metavar="DIR", help="default: runs/domains")
    add("--columns", nargs="+", choices=list(COLUMNS), default=optional, help="default: all")
    add("--cpu-time", action="store_true", help="give CPU time in place of wall time")
    args, flags = parser.parse_known_args(argv)
    columns = [name for name in optional if name in args.columns]
    if args.columns != ["no-labels"]:
        columns.insert(0, "known")
    output = args.output.resolve()

    domains: dict[str, Domain] = {}
    for path in args.datasets:
        if not path.exists():
            raise UserError(f"{path} does not exist; give the YAML files first, then the flags")
        domain = Domain(path, output, flags, args.cpu_time)
        if (other := domains.setdefault(domain.name, domain)) is not domain:
            raise UserError(f"{other.path} and {path} are both named {domain.name}; rename one")

    rows, errors = {}, []
    for name, domain in domains.items():
        rows[name], domain_errors = measure_domain(domain, columns)
        errors += domain_errors
    caption = f"{' '.join(flags) or 'Default flags'}; {'CPU' if args.cpu_time else 'wall'} time"
    notes = [f"{name}: {note}" for name in domains for note in dict.fromkeys(domains[name].notes)]
    show_tables(output, {"domains": domains_table(rows, columns)}, caption, notes)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    if errors:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
