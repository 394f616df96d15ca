"""The settings that both training programs, and prediction, have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

from models.config import Scoring
from models.ood_config import OodScore
from util.config import require, require_at_least_zero, require_fraction, require_positive

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Tiles = Literal["auto", "always", "never"]
_PRECISION = (
    "the number format of matrix products. auto is bf16 where that is native, but fp32 for weights "
    "that were not trained in bf16"
)
_DEVICE = "cpu, cuda, cuda:1 and so on; auto takes a GPU if there is one"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """These settings say how one stage is optimised."""

    epochs: Annotated[
        float, "passes over the stage's images; with a general head, 0 fits classes in closed form"
    ] = 30
    batch_size: Annotated[int, "images in a step, over all processes"] = 24
    lr: Annotated[float, "peak learning rate"] = 2e-4
    backbone_lr: Annotated[float | None, "the backbone's peak learning rate, if not --lr"] = 2e-5
    lr_drops: Annotated[tuple[float, ...], "epochs after which the learning rates fall tenfold"] = (
        17,
    )
    cosine: Annotated[bool, "let the learning rates fall to 0 along a cosine"] = False
    warmup: Annotated[int, "steps over which the learning rates rise to their peak"] = 0
    optimizer: Annotated[
        Literal["adamw", "sgd", "muon"], "sgd has momentum 0.9; muon needs fewer steps"
    ] = "adamw"
    weight_decay: Annotated[float, "the weight decay of every trained parameter"] = 1e-4
    clip: Annotated[float, "largest gradient norm; 0 does not clip"] = 0.1
    steps: Annotated[int | None, "takes the place of --epochs; --lr-drops then counts steps"] = None
    least_steps: Annotated[int, "train for at least this many steps, unless --epochs is typed"] = 0

    def __post_init__(self) -> None:
        require_at_least_zero(self, "epochs")
        require_positive(self, "batch_size lr steps")
        require_at_least_zero(self, "backbone_lr lr_drops warmup weight_decay clip least_steps")

    @property
    def is_empty(self) -> bool:
        """Tells whether the stage takes no step."""
        return not (self.steps or self.epochs or self.least_steps)

    def implied(self, flags: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Returns what makes a typed length replace this one, with rate drops in proportion."""
        steps, least_steps = self.steps, self.least_steps
        if f"{prefix}epochs" in flags:
            steps, least_steps = None, 0
        steps = flags.get(f"{prefix}steps", steps)
        length = steps or flags.get(f"{prefix}epochs", self.epochs)
        stretch = length / (self.steps or self.epochs)
        return {
            f"{prefix}steps": steps,
            f"{prefix}lr_drops": [drop * stretch for drop in self.lr_drops],
            f"{prefix}least_steps": flags.get(f"{prefix}least_steps", least_steps),
        }


# Typed for the first stage, these also set the later stages.
SHARED_BY_STAGES = {field.name for field in fields(Schedule)} - {"lr_drops"}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """These settings concern every stage of a run."""

    preset: Annotated[
        Literal["paper", "laptop", "tiny"] | None,
        "the recipe that the other flags change. Default: paper; on your own dataset laptop, which "
        "a CPU can train; on scenes tiny, which downloads nothing",
    ] = None
    seed: Annotated[int, "seeds the weights, the data order and the augmentation"] = 42
    max_steps: Annotated[int | None, "end each training stage after this many steps"] = None

    def __post_init__(self) -> None:
        require_at_least_zero(self, "seed")
        require_positive(self, "max_steps")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """These settings say how the work is done. They may change when a run resumes."""

    device: Annotated[str, _DEVICE] = "auto"
    precision: Annotated[Precision, _PRECISION] = "auto"
    device_batch: Annotated[
        int | None, "images on a device at once; a step accumulates the rest. Default: by size"
    ] = None
    workers: Annotated[int | None, "loader processes. Default: up to 8 on a GPU, else 0"] = None
    feature_cache: Annotated[
        float, "gigabytes of a frozen DINOv2's features that a CPU keeps in the cache folder"
    ] = 10
    compile: Annotated[
        bool, "train the transformer's layers through torch.compile; open world only"
    ] = False
    log_every: Annotated[int, "steps between points of the TensorBoard curves"] = 20
    save_every: Annotated[float, "seconds between the checkpoints that a run resumes from"] = 120

    def __post_init__(self) -> None:
        require_positive(self, "device_batch log_every")
        require_at_least_zero(self, "workers save_every feature_cache")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions:
    """These are the options of `predict.py` and `oddspot.load`."""

    min_score: Annotated[
        float | None,
        "keep detections from this score on; 0 keeps the whole top 100, unfiltered, as the "
        "benchmark scores it. Default: scores fitted on the training images",
    ] = None
    max_distance: Annotated[
        float | None,
        "a box of --known becomes unknown beyond this distance from its class. Default: the "
        "distance that 95% of held-out training objects stay within",
    ] = None
    short_side: Annotated[int | None, "resize images to this. Default: as in testing"] = None
    tiles: Annotated[
        Tiles,
        "auto tiles panoramas, and large images unless their objects are large too",
    ] = "auto"
    scoring: Annotated[
        Literal[Scoring, OodScore] | None,
        "default: objectness if the model has it, else paper; for an OOD detector its method's "
        "score, and for a plain one distance, or energy without pretrained weights",
    ] = None
    precision: Annotated[Precision, _PRECISION] = "auto"
    device: Annotated[str, _DEVICE] = "auto"
    benchmark: Annotated[
        Literal["mowod", "sowod"] | None,
        "the benchmark of an official O1O file, if it names another",
    ] = None
    task: Annotated[int | None, "the task of an official O1O file, if it names another"] = None
    threshold: Annotated[float | None, "replaces O1O's unknown threshold"] = None
    names: Annotated[
        str | None, "an open-vocabulary detector's classes, with commas between", "LIST"
    ] = None
    font: Annotated[
        str | None, "for drawn names in a script that DejaVu Sans lacks, such as Chinese", "FILE"
    ] = None
    feature_cache: Annotated[
        float,
        "gigabytes of DINOv2 features to keep in the cache folder on a CPU, where teaching finds "
        "them again; 0 stores none. Unless it is typed, only --discover on images stores any",
    ] = 10

    def __post_init__(self) -> None:
        require_fraction(self, "min_score threshold")
        require(self, "max_distance", "a number", math.isfinite)
        require_positive(self, "short_side task")
        require_at_least_zero(self, "feature_cache")
        precisions = get_args(Precision)  # `oddspot.load` has no parser to check it
        require(self, "precision", "auto, fp32, bf16 or fp16", lambda name: name in precisions)
        require(self, "tiles", "auto, always or never", lambda name: name in get_args(Tiles))
