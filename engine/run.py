"""A run: its settings, where it starts from, and the folder that holds its results."""

import platform
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from PIL import Image
from torch import nn

from datasets.benchmark import list_digest
from engine.checkpoint import FILE_NAME, C, Checkpoint, OptimizerState, open_checkpoint
from engine.runtime import Runtime
from evaluation.figures import plot_losses
from evaluation.results import write_detections
from oddspot import __version__
from util.distributed import all_gather, barrier, broadcast, world_size
from util.errors import UserError
from util.files import digest, read_json, write_json
from util.process import is_main_process, log
from util.structures import ClassSplit, Detections, Sample, annotation_digest
from util.tensorboard import TensorBoardLogger, read_losses

T = TypeVar("T")
Record = dict[str, Any]  # what metrics.json holds

FORMAT = 1  # of config.json and metrics.json, and so of the folder
PARTIAL = ".*.partial"  # what a killed write leaves
OWN_FOLDERS = ("stage*", "figures", "eval-*", "drawn", "frames")  # any other may be another run's


def once(path: Path, make: Callable[[], T], write: Callable[[Path, T], None]) -> Path:
    """Returns `path` once it exists. If it is missing, all processes call `make`, and the main
    one writes the result. This is how a stage is skipped when a run resumes."""
    if not _exists(path):
        result = make()
        if is_main_process():
            write(path, result)
        barrier()
    return path


@dataclass(frozen=True)
class Run(Generic[C]):
    """What every stage needs. It holds no model, and calls no stage."""

    config: C
    flags: dict[str, Any]  # as typed; the next task inherits them
    start: Checkpoint[C] | None
    runtime: Runtime
    folder: Path

    def claim(self, identity: dict[str, Any]) -> Checkpoint[C] | None:
        """Records what this folder's run is, and returns its checkpoint if it is already trained.
        Raises if the folder holds work on a run with another identity."""
        folder, path = self.folder, self.folder / "config.json"
        identity = identity | {"starting_weights": self.start and self.start.digest}
        results = FILE_NAME, "stages", "stage1", "stage2", "pseudo_labels.json"
        if is_main_process() and not any((folder / name).exists() for name in results):
            _start_afresh(folder, identity)
        if not _exists(path):
            raise UserError(f"{folder} holds a run but no config.json; choose another --output")
        if not all(all_gather(path.exists())):
            raise UserError(f"some nodes cannot see {folder}; put --output on a shared file system")
        stored = read_record(path)
        for name, value in identity.items():
            if stored.get(name) != value:
                raise UserError(
                    f"{folder} holds a run with {name.replace('_', '-')} {stored.get(name)}, not "
                    f"{value}; repeat its flags, or choose another --output"
                )
        if done := self.finished(folder / FILE_NAME):
            log(f"{folder} is already trained")
            self._remove_resume_files()
        return done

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
        """Saves the checkpoint, and returns it to every process as it was saved. `samples` are
        the training images. `path` is for a stage that is not the run's last."""
        training = asdict(self.config.run) | {
            "backbone_weights": self.config.model.backbone_weights,
            "total_batch": min(batch_size, len(samples)),
            "processes": world_size(),
            "precision": self.runtime.precision,
            "images": len(samples),
            "list_digest": list_digest(samples),
            "versions": versions(),
        }
        checkpoint = Checkpoint(
            path=path or self.folder / FILE_NAME,
            config=self.config,
            flags=self.flags,
            classes=classes,
            task=task,
            weights=model.state_dict(),
            optimizer_state=optimizer_state or {},
            exemplars=exemplars,
            provenance=training | dict(provenance or {}),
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

        def write(path: Path, detected: T) -> None:
            record: Record = {"format": FORMAT, "method": checkpoint.config.model.method}
            record |= measure(run, detected)
            record["evaluation"] = record.get("evaluation", {}) | {
                "key": key,
                "short_side": images.short_side,
                "precision": runtime.precision,
                "versions": versions(),
            }
            record["training"] = checkpoint.provenance
            write_json(path, record, indent=1)  # last, since it vouches for the other files

        path = once(run.folder / "metrics.json", lambda: detect(run), write)
        return read_record(path), run.folder

    def _results_folder(self, checkpoint: Checkpoint[C], key: str) -> Path:
        """Returns the run's folder for its first evaluation, and one inside it for any other."""
        folder = self.folder
        if (folder / "metrics.json").exists():
            fits = read_record(folder / "metrics.json")["evaluation"]["key"] == key
        else:
            trained_here = checkpoint.path.resolve().parent == folder.resolve()
            fits = trained_here or not (folder / "config.json").exists()
        return broadcast(folder if fits else other_evaluation(folder, key))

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
    """Writes what every evaluation leaves: `detections` by file name, the plot of the losses, and
    for TensorBoard the `images` and those of the `scalars` that are numbers."""
    for name, (samples, found) in detections.items():
        pairs = zip(samples, found, strict=True)
        write_detections(folder / name, ((s.id, s.path.name, boxes) for s, boxes in pairs))
    if losses := read_losses(folder):
        plot_losses(folder / "figures" / "losses.png", losses)
    with TensorBoardLogger(folder, "evaluation") as logger:
        for name, image in images.items():
            logger.image(name, image, step)
        logger.scalars({k: v for k, v in scalars.items() if isinstance(v, int | float)}, step)


def images_key(samples: list[Sample]) -> tuple[str, str]:
    """Returns a key that changes with the annotations and the image files, wherever they lie."""
    return annotation_digest(samples), digest(sample.path.stat().st_size for sample in samples)


def _exists(path: Path) -> bool:
    """Returns the main process's answer, so that all processes take the same branch."""
    return broadcast(is_main_process() and path.exists())


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UserError(f"{path} is not from this version of oddspot; choose another --output")
    return record


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, so a killed run never blocks the next."""
    with ExitStack() as stack:
        free = True
        if is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
                own = [part for name in OWN_FOLDERS for part in folder.glob(f"{name}/**/{PARTIAL}")]
                for partial in (*folder.glob(PARTIAL), *own):
                    partial.unlink()
            except Timeout:
                free = False
        if not broadcast(free):
            raise UserError(
                f"another run is using {folder}; wait for it, or choose another --output"
            )
        yield


def other_evaluation(folder: Path, key: str) -> Path:
    return folder / f"eval-{key[:8]}"


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
    return {"oddspot": __version__, "python": platform.python_version()} | libraries


def log_locations(folder: Path) -> None:
    log(f"Results: {folder}    Pictures: {folder / 'figures'}")
    log(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


def _start_afresh(folder: Path, identity: dict[str, Any]) -> None:
    if (folder / "metrics.json").exists():  # of some other checkpoint: it makes way, and is kept
        aside = other_evaluation(folder, read_record(folder / "metrics.json")["evaluation"]["key"])
        aside.mkdir(exist_ok=True)
        detections = [path.name for path in folder.glob("detections*.json")]
        for name in ("figures", "tensorboard", *detections, "metrics.json"):
            if (folder / name).exists():
                (folder / name).replace(aside / name)
    for name in ("exemplars.txt", "class_vectors.npz"):
        (folder / name).unlink(missing_ok=True)
    write_json(folder / "config.json", {"format": FORMAT} | identity, indent=1)
