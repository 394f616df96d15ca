"""Converting a checkpoint of the authors' O1O release to ours."""

import re
from dataclasses import asdict
from typing import Any

import torch

from datasets.coco_classes import coco_classes
from engine.config.open_world_presets import make_config
from util.config import to_flat_dict

BENCHMARKS = {"TOWOD": "mowod", "OWDETR": "sowod"}
THRESHOLDS = {"mowod": (0.522, 0.750, 0.744, 0.876), "sowod": (0.563, 0.739, 0.699, 0.882)}
RENAMES = (
    (r"^module\.", ""),
    (r"^backbone\.0\.", "backbone."),
    (r"^transformer\.level_embed", "encoder.level_embed"),
    (r"^(bbox_embed|tgt_embed|refpoint_embed)\.", r"decoder.\1."),
    (r"^transformer\.", ""),  # this also merges the box heads' second name with their first
)


def convert_official(
    content: dict[str, Any], benchmark: str | None, task: int | None
) -> dict[str, Any]:
    """Returns an official file's content in our format.

    A file of another kind raises KeyError, ValueError or the like.
    """
    weights = {}
    for key, value in content["model"].items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    benchmark = benchmark or BENCHMARKS[content["args"].dataset]
    if benchmark not in THRESHOLDS:
        raise ValueError(f"official checkpoints are for mowod or sowod, not {benchmark}")
    classes = coco_classes(benchmark)
    tasks = range(1, len(classes.task_sizes) + 1)
    if task is None:
        known = content["args"].PREV_INTRODUCED_CLS + content["args"].CUR_INTRODUCED_CLS
        task = next((task for task in tasks if classes.known(task) == known), None)
    if task is None or task not in tasks:
        raise ValueError(f"its task is not one of {benchmark}'s; pass --task with 1 to 4")
    del weights["sup_label_enc.weight"]  # never reaches the decoder
    weights["label_enc.weight"] = weights["label_enc.weight"][:-1]  # its last row is never read
    weights["threshold"] = torch.tensor(THRESHOLDS[benchmark][task - 1])
    weights["shown_scores"] = torch.tensor([0.5, 0.5])
    flags = {"benchmark": benchmark, "objectness": False}
    return {
        "config": to_flat_dict(make_config(flags, task)),
        "flags": flags,
        "classes": asdict(classes),
        "task": task,
        "model": weights,
        "training": {"moments": {}, "exemplars": None},
        "provenance": {"trained_by": "the authors of O1O"},
    }
