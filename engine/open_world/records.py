"""What a task records of itself: the identity in config.json, the provenance in metrics.json."""

from dataclasses import asdict
from typing import Any

from engine.config.open_world import Config
from engine.config.open_world_presets import make_config
from engine.open_world.geometry_maps import geometry_source
from engine.open_world.pseudo_labels import given_file
from engine.run import Run
from models.ops.kernels import kernel_name
from util.config import to_flat_dict
from util.distributed import broadcast
from util.fingerprint import content_digests
from util.process import is_main_process
from util.structures import ClassSplit, Sample, annotation_digest

RECIPE_FLAGS = ("benchmark", "preset", "method", "architecture")  # these choose the other defaults


def task_identity(
    config: Config, classes: ClassSplit, task: int, samples: list[Sample], is_lesson: bool = False
) -> dict[str, Any]:
    """Returns the settings and annotations that decide a task's weights."""
    unused = {"data", *asdict(config.evaluation)}  # the data may move, and be scored in other ways
    if task == 1 and not is_lesson:
        unused |= {stage + name for stage in ("later_", "replay_") for name in asdict(config.train)}
        unused.add("replay")
    else:
        unused |= set(asdict(config.train))
    identity = {name: value for name, value in to_flat_dict(config).items() if name not in unused}
    identity["classes"] = list(classes.names[: classes.known(task)])
    identity["superclasses"] = list(classes.superclasses[: classes.known(task)])
    identity["training_annotations"] = annotation_digest(samples)
    if (file := given_file(config, task)) and broadcast(file.exists()):  # a finished run needs none
        digests = content_digests([file]) if is_main_process() else []
        identity["pseudo_label_digest"] = broadcast(digests)[0]
    return identity


def task_provenance(run: Run[Config], task: int, is_lesson: bool = False) -> dict[str, Any]:
    """Returns how a task was trained: its pseudo-labels, kernel and departures from the preset."""
    config = run.config
    file = None if config.pseudo.cue == "none" else config.pseudo.pseudo_labels
    settings = to_flat_dict(config)
    recipe = {name: settings[name] for name in RECIPE_FLAGS}
    preset = to_flat_dict(make_config(recipe, task, is_lesson=is_lesson))
    others = {"seed", *asdict(config.evaluation), *asdict(config.data)} - {"grouping"}
    changed = [name for name in settings if settings[name] != preset[name] and name not in others]
    return {
        "cue": file or config.pseudo.cue,
        "geometry": "none" if file else geometry_source(config),
        "kernel": kernel_name(run.runtime.device.type),
        "changed_settings": {name: settings[name] for name in changed},
    }
