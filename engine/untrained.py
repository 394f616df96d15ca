"""What `predict.py`, `oddspot.load` and `--teach` start from when they are given no checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engine.build import build_model
from engine.checkpoint import Checkpoint
from engine.config.open_world import Config
from engine.config.open_world_presets import make_config
from models.general_detr import GeneralDETR
from models.pretrained import load_pretrained
from util.errors import UserError
from util.structures import ClassSplit

NAME = Path("the untrained detector")  # stands for its path in messages


def untrained_checkpoint(typed: Mapping[str, Any]) -> Checkpoint[Config]:
    """Returns a task 0: pretrained DINOv2 and the general head, with no class and no dataset."""
    config = make_config(dict(typed) | {"benchmark": None}, task=1)
    classes = ClassSplit((), (), ())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.run.seed)
        model = build_model(config, classes, task=0) if config.model.has_general_head else None
    if not isinstance(model, GeneralDETR):
        raise UserError(
            "only a detector with a --general-head starts from a lesson; pass --checkpoint, or "
            "drop the flags that change the preset or the model"
        )
    load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
    model.load_general_head()
    provenance = {"precision": "bf16"}  # of the general head's training
    return Checkpoint(NAME, config, {}, classes, 0, model.state_dict(), provenance=provenance)
