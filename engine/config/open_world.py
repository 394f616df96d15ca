"""Every setting of an open-world run. The defaults are the paper's, on M-OWOD."""

from dataclasses import dataclass
from typing import Annotated, Literal

from datasets.open_world import DataConfig
from datasets.pseudo_labels import PseudoLabelConfig
from datasets.transforms import ImageConfig
from engine.config.common import RunConfig, Schedule
from models.config import LossConfig, ModelConfig, ProposalConfig, Scoring
from util.config import require_at_least_zero, require_fraction, require_positive


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """These settings choose the exemplars, which keep earlier classes from being forgotten."""

    replay: Annotated[bool, "after a later task's training, fine-tune on exemplars"] = True
    exemplars: Annotated[
        int, "keep this many of a class's highest-scoring objects, and of its lowest-scoring"
    ] = 25
    keep_all: Annotated[int, "a task with up to this many images keeps them all as exemplars"] = 0
    replay_caps: Annotated[tuple[int, ...], "the most replay images after each task"] = (
        850,
        1743,
        2361,
        2749,
    )
    replay_lists: Annotated[
        Literal["own", "authors"], "select exemplars, or download the authors' choice"
    ] = "own"
    keep_moments: Annotated[bool, "carry the optimiser's moments from stage to stage"] = True

    def __post_init__(self) -> None:
        require_positive(self, "exemplars replay_caps")
        require_at_least_zero(self, "keep_all")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """These settings choose the test images and the scoring. No weight depends on them."""

    scoring: Annotated[
        Scoring,
        "how unknown objects are scored: objectness is ours, and the default under tiny and "
        "laptop; paper is O1O's equations 1 and 2; the rest are its ablations. metrics.json gives "
        "them all under by_scoring",
    ] = "paper"
    threshold: Annotated[float | None, "replaces O1O's fitted unknown threshold"] = None
    eval_on: Annotated[
        Literal["test", "val", "train"], "the split to evaluate on; only scenes has val"
    ] = "test"
    test_list: Annotated[
        Literal["clean", "repeats"], "M-OWOD's 9,119 test images, or its older 10,246 lines"
    ] = "clean"
    official_batches: Annotated[
        bool, "pad test images into the release's batches, which changes the detections"
    ] = False

    def __post_init__(self) -> None:
        require_fraction(self, "threshold")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds the sections of a task's settings. A third string is the prefix of their flags."""

    run: Annotated[RunConfig, "recipe"] = RunConfig()
    data: Annotated[DataConfig, "data"] = DataConfig()
    train: Annotated[Schedule, "training; typed, all but --lr-drops also reach later tasks"] = (
        Schedule()
    )
    evaluation: Annotated[EvaluationConfig, "evaluation"] = EvaluationConfig()
    images: Annotated[ImageConfig, "images"] = ImageConfig()
    model: Annotated[ModelConfig, "detector"] = ModelConfig()
    loss: Annotated[LossConfig, "losses and denoising"] = LossConfig()
    pseudo: Annotated[PseudoLabelConfig, "pseudo-labels"] = PseudoLabelConfig()
    proposals: Annotated[ProposalConfig, "proposal network", "proposal_"] = ProposalConfig()
    train_proposals: Annotated[Schedule, "training of the proposal network", "proposal_"] = (
        Schedule(
            epochs=8,
            batch_size=16,
            lr=0.02,
            backbone_lr=None,
            lr_drops=(6, 7),
            warmup=500,
            optimizer="sgd",
            clip=0,
        )
    )
    train_later: Annotated[Schedule, "training on a later task's classes", "later_"] = Schedule(
        epochs=10, lr=2e-5, lr_drops=()
    )
    replay: Annotated[ReplayConfig, "exemplars"] = ReplayConfig()
    train_replay: Annotated[Schedule, "training on the exemplars", "replay_"] = Schedule(
        epochs=20, lr_drops=(10,)
    )

    def __post_init__(self) -> None:
        require_positive(self.train_proposals, "epochs")
