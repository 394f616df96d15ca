"""A run: its settings, where it starts from, and how its results reach its folder."""

import platform
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from PIL import Image
from torch import nn

from datasets.benchmark import list_digest
from engine.checkpoint import FILE_NAME, C, Checkpoint, OptimizerState, open_checkpoint
from engine.checks import check_images, image_digests
from engine.config.open_world import Config
from engine.identity import ConflictError, first_difference, with_file_contents
from engine.run_folder import (
    EVALUATION_RESULTS,
    Record,
    clear_for_training,
    holds_training,
    is_writable,
    other_evaluation,
    read_record,
    reserve,
    unused_folder,
    write_record,
)
from engine.runtime import Runtime
from evaluation.figures import plot_losses
from evaluation.results import write_detections
from evaluation.tables import Table, markdown, show_tables
from oddspot import __version__
from util.distributed import all_gather, barrier, broadcast, world_size
from util.errors import UserError
from util.files import digest
from util.outputs import RUN_NAMES, TABLE_SUFFIXES
from util.process import is_main_process, log
from util.structures import ClassSplit, Detections, Sample, annotation_digest
from util.tensorboard import TensorBoardLogger, read_losses

T = TypeVar("T")


def once(path: Path, make: Callable[[], T], write: Callable[[Path, T], None]) -> Path:
    """Returns `path` once it exists, which is how a stage is skipped when a run resumes.

    If it is missing, all processes call `make`, and the main one writes the result.
    """
    if not _exists(path):
        result = make()
        if is_main_process():
            write(path, result)
        barrier()
    return path


@dataclass(frozen=True)
class Run(Generic[C]):
    """Holds what every stage needs: the settings, the starting checkpoint, device and folder.

    It holds no model, and calls no stage.
    """

    config: C
    flags: dict[str, Any]  # as typed; the next task inherits them
    start: Checkpoint[C] | None
    runtime: Runtime
    folder: Path

    def claim(self, identity: Record, samples: Sequence[Sample] = ()) -> Checkpoint[C] | None:
        """Records what this folder's run is, and returns its checkpoint if it is already trained.

        `identity` is all that decides the weights, besides `start` and the pixels of the training
        images `samples`, which are checked here. Raises if the folder holds work on another run.
        """
        folder, path = self.folder, self.folder / "config.json"
        digests = image_digests(samples)
        identity = broadcast(with_file_contents(identity) if is_main_process() else {})
        identity["training_images"] = digest(digests)
        identity["starting_weights"] = self.start and self.start.digest
        if not _exists(folder / FILE_NAME):
            reserve(folder, RUN_NAMES)
        if is_main_process() and not holds_training(folder):
            clear_for_training(folder)
            write_record(path, identity)
        if not _exists(path):
            raise UserError(f"{folder} holds a run but no config.json; choose another --output")
        if not all(all_gather(path.exists())):
            raise UserError(f"some nodes cannot see {folder}; put --output on a shared file system")
        stored = read_record(path)
        if difference := first_difference(stored, identity, self.config):
            raise ConflictError(self._conflict_message(difference), difference, stored)
        if done := self.finished(folder / FILE_NAME):
            log(f"{folder} is already trained")
            self._remove_resume_files()
            return done
        check_images(samples, digests)
        return None

    def finished(self, path: Path) -> Checkpoint[C] | None:
        """Returns the checkpoint that `finish` wrote to `path`, if it has."""
        return open_checkpoint(path) if _exists(path) else None

    def finish(
        self,
        model: nn.Module,
        classes: ClassSplit,
        task: int,
        *,
        samples: list[Sample],
        batch_size: int,
        optimizer_state: OptimizerState | None = None,
        exemplars: list[Sample] | None = None,
        provenance: Mapping[str, Any] | None = None,
        path: Path | None = None,
    ) -> Checkpoint[C]:
        """Saves the checkpoint, and returns it to every process as it was saved.

        `samples` are the training images. `path` is for a stage that is not the run's last.
        """
        training = asdict(self.config.run) | {
            "backbone_weights": self.config.model.backbone_weights,
            "total_batch": min(batch_size, len(samples)),
            "processes": world_size(),
            "precision": self.runtime.precision,
            "images": len(samples),
            "list_digest": list_digest(samples),
            "versions": versions(),
        }
        replayed = [sample for sample in exemplars or [] if sample.path.exists()]
        trained_before = self.start.trained_images if self.start else frozenset()
        checkpoint = Checkpoint(
            path=path or self.folder / FILE_NAME,
            config=self.config,
            flags=self.flags,
            classes=classes,
            task=task,
            weights=model.state_dict(),
            optimizer_state=optimizer_state or OptimizerState(),
            exemplars=exemplars,
            provenance=training | dict(provenance or {}),
            trained_images=trained_before.union(image_digests(samples + replayed)),
        )
        if is_main_process():
            checkpoint.save()
        barrier()
        if checkpoint.path.parent == self.folder:
            self._remove_resume_files()
        return open_checkpoint(checkpoint.path)

    def evaluate_once(
        self,
        checkpoint: Checkpoint[C],
        inputs: object,
        detect: Callable[["Run[C]"], T],
        measure: Callable[["Run[C]", T], Record],
    ) -> tuple[Record, Path]:
        """Returns an evaluation's metrics and their folder, and never repeats an evaluation.

        All processes call `detect`. The main one hands its result to `measure`, which writes the
        other files. Both get this run with the evaluation's precision and folder. `inputs` is
        whatever the metrics depend on, besides the weights, the image size and the precision.
        """
        runtime, images = self.runtime.for_weights(checkpoint.provenance), self.config.images
        key = digest(
            [checkpoint.digest, images.short_side, images.long_side, inputs, runtime.precision]
        )
        run = replace(self, runtime=runtime, folder=self._results_folder(checkpoint, key))

        def make() -> T:
            reserve(self.folder, [*EVALUATION_RESULTS, "eval-????????"])
            return detect(run)

        def write(path: Path, detected: T) -> None:
            record: Record = {"method": checkpoint.config.model.method, **measure(run, detected)}
            settings = {
                "key": key,
                "short_side": images.short_side,
                "precision": runtime.precision,
                "versions": versions(),
            }
            record["evaluation"] = record.get("evaluation", {}) | settings
            write_record(path, record | {"training": checkpoint.provenance})

        return read_record(once(run.folder / "metrics.json", make, write)), run.folder

    def _results_folder(self, checkpoint: Checkpoint[C], key: str) -> Path:
        """Returns the run's folder for its first evaluation, and one inside it for any other."""
        folder = self.folder
        if (folder / "metrics.json").exists():
            fits = read_record(folder / "metrics.json")["evaluation"]["key"] == key
        else:
            trained_here = checkpoint.path.resolve().parent == folder.resolve()
            fits = trained_here or not (folder / "config.json").exists()
        return broadcast(folder if fits else other_evaluation(folder, key))

    def _conflict_message(self, difference: str) -> str:
        output = self.folder.parent if isinstance(self.config, Config) else self.folder
        flags = ["--output", str(unused_folder(output))]
        if self.start:
            flags += ["--checkpoint", str(self.start.path)]
        return (
            f"{self.folder} holds a run with {difference}; repeat that run's flags and inputs, "
            f"delete it, or add `{shlex.join(flags)}` to keep both"
        )

    def _remove_resume_files(self) -> None:
        if is_main_process():
            shutil.rmtree(self.folder / "stages", ignore_errors=True)


def write_outputs(
    folder: Path,
    detections: Mapping[str, tuple[Sequence[Sample], Sequence[Detections]]],
    images: Mapping[str, Image.Image],
    scalars: Mapping[str, Any],
    step: int,
) -> None:
    """Writes what every evaluation leaves, besides its metrics and its own figures.

    That is `detections` by file name, the plot of the losses, and for TensorBoard the `images` and
    those of the `scalars` that are numbers.
    """
    for name, (samples, found) in detections.items():
        pairs = zip(samples, found, strict=True)
        write_detections(folder / name, ((s.id, s.path.name, boxes) for s, boxes in pairs))
    if losses := read_losses(folder):
        plot_losses(folder / "figures" / "losses.png", losses)
    with TensorBoardLogger(folder, "evaluation") as logger:
        for name, image in images.items():
            logger.image(name, image, step)
        logger.scalars({k: v for k, v in scalars.items() if isinstance(v, int | float)}, step)


def report_tables(
    folder: Path, tables: Mapping[str, Table], caption: str, notes: list[str]
) -> None:
    """Prints the tables, and writes them into `folder` under their names unless it is read-only."""
    if is_writable(folder):
        reserve(folder, [name + suffix for name in tables for suffix in TABLE_SUFFIXES])
        show_tables(folder, tables, caption, notes)
    else:
        notes = [*notes, f"{folder} is read-only, so the tables are not written"]
        log("\n\n".join(["", caption, *map(markdown, tables.values()), "\n".join(notes)]))


def images_key(samples: Sequence[Sample]) -> tuple[str, str]:
    """Returns a key that changes with the annotations and the images, wherever they lie."""
    return annotation_digest(samples), digest(image_digests(samples))


def versions() -> dict[str, str]:
    """Returns the versions of oddspot, Python and the libraries that results depend on."""
    libraries = {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
    return {"oddspot": __version__, "python": platform.python_version()} | libraries


def log_locations(folder: Path) -> None:
    """Prints where an evaluation's results, figures and curves are."""
    log(f"Results: {folder}    Figures: {folder / 'figures'}")
    log(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


def _exists(path: Path) -> bool:
    """Returns the main process's answer, so that all processes take the same branch."""
    return broadcast(is_main_process() and path.exists())
