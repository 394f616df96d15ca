"""A lesson is the annotated set that `--teach` is given. This reads one, and claims its task."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from datasets.custom.dataset import CUSTOM_IDENTITY, CustomDataset
from datasets.open_world import Benchmark, DataConfig, open_benchmark
from engine.checkpoint import FILE_NAME, Checkpoint
from engine.checks import check_images
from engine.config.open_world import Config
from engine.config.open_world_presets import with_prototypes
from engine.identity import ConflictError
from engine.open_world.evaluation_set import EvaluationSet, all_test_images
from engine.open_world.records import task_identity
from engine.run import Run
from engine.run_folder import unused_folder
from engine.trained_images import LESSON_PREFIX, copies_among, without_trained
from util.boxes import read_boxes, xywh_to_xyxy
from util.config import override_sections
from util.errors import UserError, describe
from util.files import digest, read_json
from util.process import log
from util.structures import UNKNOWN, Array, ClassSplit, Sample, relabelled

LARGE_LESSON = 100  # labelled images, of which it can spare a fifth


@dataclass(frozen=True)
class Lesson:
    """Holds the examples that `--teach` is given: of new classes, of known ones, or of both."""

    path: Path
    task: int
    classes: ClassSplit  # the run's known classes, and then the new ones as one task more
    samples: list[Sample]
    rejected: dict[Path, Array]  # by image: the boxes that the user marked as no object
    has_test: bool  # a split that it came with, or images that were held out

    @property
    def labels(self) -> list[int]:
        """Returns the classes that the lesson has examples of."""
        return sorted({label for sample in self.samples for label in sample.labels.tolist()})

    @property
    def rejected_crops(self) -> list[Sample]:
        """Returns the images that have rejected crops, with those as their only boxes."""
        return [
            sample.with_objects(boxes, np.full(len(boxes), self.classes.unknown))
            for sample in self.samples
            if (boxes := self.rejected.get(sample.path)) is not None
        ]


def read_lesson(
    path: Path, start: Checkpoint[Config], config: Config, benchmark: Benchmark | None
) -> Lesson:
    """Reads a lesson's training images, without those that copy the benchmark's test images."""
    tested = all_test_images(config, benchmark) if benchmark else []
    tested_names = (
        {benchmark.classes.name(n) for s in tested for n in s.labels} if benchmark else set()
    )
    dataset = _open_lesson(path, config, ClassSplit.flat(sorted(tested_names - {UNKNOWN})))
    samples, given = dataset.split("train"), dataset.classes
    copies = copies_among(samples, [sample.path for sample in tested])
    for copy, original in copies.items():
        dataset.report.add("images skipped as copies of test images", f"{copy}, of {original}")
    samples = [sample for sample in samples if sample.path not in copies]
    log(dataset.summary())

    known = start.classes.extended(start.task, given, ())
    named = range(given.known(dataset.tasks))
    as_known = given.labels_in(known)
    new = [label for label in named if as_known[label] == known.unknown]
    shown = {label for sample in samples for label in sample.labels.tolist()}
    lost = [label for label in new if label not in shown]
    if lost or shown.isdisjoint(named):
        name = given.names[lost[0] if lost else 0]
        raise UserError(f"{path} shows {name!r} only in test images; add others")

    task, classes = start.task + 1, start.classes.extended(start.task, given, new)
    samples = [
        replace(sample.only(range(classes.unknown)), id=LESSON_PREFIX.format(task) + sample.id)
        for sample in relabelled(samples, given, classes)
    ]
    is_benchmark = str(path.resolve()) == config.data.benchmark
    has_test = "test" in dataset.splits and not is_benchmark
    return Lesson(path, task, classes, samples, _read_rejected(path, samples), has_test)


def _open_lesson(path: Path, config: Config, tested: ClassSplit) -> CustomDataset:
    """Reads a lesson. A large one holds images out, if no test image shows one of its classes."""
    dataset = CustomDataset(path, config.data.subset, needs_test=False)
    is_measured = "test" in dataset.splits or tested.unknown not in dataset.classes.labels_in(
        tested
    )
    if is_measured or sum(len(s.labels) > 0 for s in dataset.split("train")) < LARGE_LESSON:
        return dataset
    return CustomDataset(path, config.data.subset)


def lesson_test_set(lesson: Lesson, checkpoint: Checkpoint[Config]) -> EvaluationSet | None:
    """Returns those of the lesson's test or held-out images that the run was never trained on."""
    if not lesson.has_test:
        return None
    path = str(lesson.path.resolve())
    benchmark = open_benchmark(DataConfig(benchmark=path, subset=checkpoint.config.data.subset))
    if not (unseen := without_trained(benchmark.test(), [checkpoint], path)):
        return None
    check_images(unseen)
    log(f"scoring on {lesson.path} too, where finding an object without a box counts as a mistake")
    return EvaluationSet(benchmark, unseen, left_out=len(benchmark.test()) - len(unseen))


def trains_lesson_head(lesson: Lesson, config: Config, start: Checkpoint[Config]) -> bool:
    """Tells whether the lesson head alone trains, as it does if no class is the decoder's."""
    if not config.model.has_general_head or config.train_later.is_empty:
        return False
    in_decoder = start.weights["is_trained"][: start.classes.known(start.task)].nonzero()
    return set(lesson.labels).isdisjoint(in_decoder.flatten().tolist())


def with_model_for(lesson: Lesson, config: Config, start: Checkpoint[Config]) -> Config:
    """Returns the config of a detector with the parts that this lesson needs."""
    if trains_lesson_head(lesson, config, start):
        return override_sections(config, {"taught_by": "lesson_head"})
    return with_prototypes(config) if config.model.has_general_head else config


def claim_lesson(
    run: Run[Config], lesson: Lesson, benchmark: Benchmark | None, argv: Sequence[str]
) -> Checkpoint[Config] | None:
    """Claims the run's folder as `Run.claim` does. A conflict names the commands that work."""
    identity = task_identity(run.config, lesson.classes, lesson.task, lesson.samples, True)
    identity |= benchmark.identity() if benchmark else CUSTOM_IDENTITY
    identity["rejected_boxes"] = digest(boxes.tolist() for boxes in lesson.rejected.values())
    try:
        return run.claim(identity, lesson.samples)
    except ConflictError as conflict:
        raise UserError(_conflict_message(conflict, run.folder, lesson, argv)) from None


def _read_rejected(path: Path, samples: list[Sample]) -> dict[Path, Array]:
    """Returns the crops that the discovery page's file lists as rejected. Other files have none."""
    content = read_json(path) if path.suffix.lower() == ".json" else None
    if not isinstance(content, dict) or not content.get("rejected"):
        return {}
    boxes_by_name: dict[str, list[Array]] = {}  # the page gives each image a name of its own
    try:
        names = {image["id"]: Path(image["file_name"]).name for image in content["images"]}
        for crop in content["rejected"]:
            box = xywh_to_xyxy(read_boxes([crop["bbox"]]))
            boxes_by_name.setdefault(names[crop["image_id"]], []).append(box)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} has a faulty entry under rejected ({describe(error)}); save it again"
        ) from error
    rejecting = [sample.path for sample in samples if sample.path.name in boxes_by_name]
    return {image: np.concatenate(boxes_by_name[image.name]) for image in rejecting}


def _conflict_message(
    conflict: ConflictError, folder: Path, lesson: Lesson, argv: Sequence[str]
) -> str:
    output = folder.parent
    instead = _command(argv, {"--output": unused_folder(output)})
    message = f"{folder} holds a run with {conflict.difference}"
    if not (folder / FILE_NAME).exists():
        return f"{message}, which is unfinished; delete it, or run `{instead}`"
    last = lesson.task
    while (output / f"task{last + 1}" / FILE_NAME).exists():
        last += 1
    on_top = _command(argv, {"--checkpoint": output / f"task{last}", "--task": None})
    choices = [
        f"To teach this lesson in its place, run `{instead}`",
        f"To keep what task {last} knows and add this lesson, run `{on_top}`",
    ]
    names = {lesson.classes.names[label] for label in lesson.labels}
    learnt = conflict.stored.get("classes", [])[lesson.classes.known(lesson.task - 1) :]
    if learnt and names.isdisjoint(learnt):  # it is a further lesson, not a corrected one
        choices.reverse()
    return ". ".join([message, *choices])


def _command(argv: Sequence[str], changes: dict[str, Path | None]) -> str:
    """Returns the typed command with other values for some flags. None drops a flag."""
    kept, words = [], iter(argv)
    for word in words:
        if word in changes:
            next(words)  # its value
        elif word.partition("=")[0] not in changes:
            kept.append(word)
    added = [word for flag, value in changes.items() if value for word in (flag, str(value))]
    return shlex.join(["torchrun", "main_open_world.py", *kept, *added])
