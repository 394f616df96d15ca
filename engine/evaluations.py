"""Where an evaluation's results go. The same evaluation is never run twice."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets.transforms import ImageConfig
from engine.checkpoint import Checkpoint
from engine.run import FORMAT, other_evaluation, read_record, versions
from engine.runtime import Runtime
from util.distributed import broadcast
from util.files import digest, write_json
from util.process import is_main_process
from util.structures import Sample, annotation_digest

Record = dict[str, Any]  # what metrics.json holds


def images_key(samples: list[Sample]) -> tuple[str, str]:
    """Changes with the annotations and the image files, but not when they move."""
    return annotation_digest(samples), digest(sample.path.stat().st_size for sample in samples)


def _results_folder(folder: Path, checkpoint: Path, key: str) -> Path:
    """A run's folder holds its own first evaluation; any other gets a folder inside it."""
    if (folder / "metrics.json").exists():
        fits = read_record(folder / "metrics.json")["evaluation"]["key"] == key
    else:
        own = checkpoint.resolve().parent == folder.resolve()
        fits = own or not (folder / "config.json").exists()
    return broadcast(folder if fits else other_evaluation(folder, key))


def evaluated(
    measure: Callable[[Runtime, Path], Record],
    inputs: object,
    checkpoint: Checkpoint[Any],
    images: ImageConfig,
    runtime: Runtime,
    folder: Path,
) -> tuple[Record, Path]:
    """The metrics, and the folder that holds them. `measure` writes the other files there, and
    gives the first process its metrics. `inputs` is whatever else they depend on."""
    runtime = runtime.for_weights(checkpoint.provenance)
    key = digest(
        [checkpoint.digest, images.short_side, images.long_side, inputs, runtime.precision]
    )
    folder = _results_folder(folder, checkpoint.path, key)
    if broadcast((folder / "metrics.json").exists()):
        return read_record(folder / "metrics.json"), folder
    record = {"format": FORMAT, "method": checkpoint.config.model.method} | measure(runtime, folder)
    if is_main_process():
        settings = {"key": key, "short_side": images.short_side, "precision": runtime.precision}
        record["evaluation"] = record.get("evaluation", {}) | settings | {"versions": versions()}
        record["training"] = checkpoint.provenance
        write_json(folder / "metrics.json", record, indent=1)  # last: it vouches for the rest
    return broadcast(record), folder
