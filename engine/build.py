"""A config and a ClassSplit to a model, and a checkpoint to a model that is ready to detect."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from datasets.staged import host_of
from engine.checkpoint import Checkpoint
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from models.class_agnostic import ClassAgnosticDETR
from models.deformable_detr import DeformableDETR
from models.dense_detr import DenseDETR, on_detector
from models.faster_rcnn import FasterRCNN
from models.gan import GanDetector
from models.general_detr import GeneralDETR
from models.iod import IOD
from models.o1o import O1O
from models.oca import OCA
from models.ood_baselines import CSI, GeneralizedODIN
from models.ood_config import POST_HOC_SCORES
from models.ood_scores import PostHocScore
from models.pretrained import load_pretrained
from models.prob import PROB
from models.sr_vae import SRVAE
from models.taught_detr import LessonDETR, PrototypeDETR
from models.two_stage import TwoStage
from models.vos import VOS
from util.errors import UserError
from util.structures import ClassSplit

# The scores of a plain detector whose checkpoint lists none, as those of version 0.1 do not.
FIRST_PLAIN_SCORES = ("msp", "odin", "mahalanobis", "gram", "energy", "safe", "distance")
# The weights that every method's Faster R-CNN has.
DETECTOR_KEYS = ("backbone.", "pyramid.", "rpn.", "fc", "head.", "classifier.weight", "regressor.")
ON_GENERAL_HEAD = {"none": GeneralDETR, "prototypes": PrototypeDETR, "lesson_head": LessonDETR}


def build_model(config: Config, classes: ClassSplit, task: int) -> DeformableDETR:
    """Returns the open-world model of `--method`, with random weights."""
    method: type[DeformableDETR]
    match config.model.method:
        case "o1o":
            method = O1O
        case "prob":
            method = PROB
        case "plain":
            method = DeformableDETR
    if task == 0:
        method = on_detector(method, ClassAgnosticDETR)
    elif config.model.has_general_head:
        method = on_detector(method, ON_GENERAL_HEAD[config.model.taught_by])
    elif config.model.dense_queries:
        method = on_detector(method, DenseDETR)
    return method(config.model, config.loss, classes, task)


def build_host(config: OodConfig, classes: ClassSplit, vectors: Tensor | None) -> IOD | OCA:
    """Returns OCA if there are class vectors, and otherwise iOD."""
    plugin = (config.uncertainty, config.sr_vae) if config.model.method == "sr_vae" else None
    if vectors is None:
        return IOD(config.model, classes, config.incremental, plugin)
    return OCA(config.model, classes, vectors, config.vocabulary, plugin)


def build_ood_model(config: OodConfig, classes: ClassSplit) -> FasterRCNN:
    model, num_classes = config.model, len(classes.names)
    match config.model.method:
        case "sr_vae":
            return SRVAE(model, num_classes, config.uncertainty, config.sr_vae)
        case "vos":
            return VOS(model, num_classes, config.uncertainty, config.baselines)
        case "plain":
            return FasterRCNN(model, num_classes, POST_HOC_SCORES)
        case "generalized_odin":
            return GeneralizedODIN(model, num_classes)
        case "csi":
            return CSI(model, num_classes, config.baselines)
        case "gan":
            return GanDetector(model, num_classes, config.baselines)


def require_offered(scoring: str | None, offered: Sequence[str], refused_threshold: bool) -> None:
    """Raises if the user asked for a scoring or a threshold that the model does not have."""
    if scoring and scoring not in offered:
        raise UserError(
            f"this model has no scoring {scoring}; pass --scoring with one of " + ", ".join(offered)
        )
    if refused_threshold:
        raise UserError("only O1O has an unknown threshold; drop --threshold")


def require_scoring(model: DeformableDETR, config: Config) -> None:
    """Raises unless the model has the config's scoring and threshold."""
    refused = config.evaluation.threshold is not None and config.model.method != "o1o"
    require_offered(config.evaluation.scoring, model.scorings, refused)


def restore_model(
    checkpoint: Checkpoint[Config], config: Config, device: torch.device
) -> DeformableDETR:
    """Returns the checkpoint's model, ready to detect with the config's scoring and threshold."""
    model = build_model(config, checkpoint.classes, checkpoint.task)
    checkpoint.load_into(model)
    require_scoring(model, config)
    if config.evaluation.threshold is not None:
        model.get_buffer("threshold").fill_(config.evaluation.threshold)
    return model.to(device).eval()


def restore_ood_model(checkpoint: Checkpoint[OodConfig], device: torch.device) -> TwoStage:
    """Returns the checkpoint's OOD, iOD or OCA detector, ready to detect."""
    model: TwoStage
    if host_of(checkpoint.config.data.benchmark) == "ood":
        model = build_ood_model(checkpoint.config, checkpoint.classes)
        _restore_scores(model, checkpoint)
    else:
        model = build_host(checkpoint.config, checkpoint.classes, checkpoint.weights.get("vectors"))
        model.set_stage(checkpoint.task)
    checkpoint.load_into(model)
    return model.to(device).eval()


def _restore_scores(model: FasterRCNN, checkpoint: Checkpoint[OodConfig]) -> None:
    """Gives the model the checkpoint's scores, so that one added since then is not missed."""
    unlisted = FIRST_PLAIN_SCORES if model.config.method == "plain" else model.score_names
    names = checkpoint.provenance.get("scores", unlisted)
    for name in names:
        if name not in (*POST_HOC_SCORES, *model.score_names):
            raise UserError(
                f"{checkpoint.path} holds the score {name}, which this code lacks; open it with "
                "the code that trained it"
            )
    model.set_scores(names)
    model.default_score = checkpoint.provenance.get("default_score")


def take_weights(model: TwoStage, start: Checkpoint[OodConfig] | None, config: OodConfig) -> None:
    """Loads `start`'s weights into the model, or without one its backbone's pretrained weights.

    Any method may start from another's detector. It takes the trained weights that both have, and
    later fits its statistics and thresholds anew.
    """
    if start is None:
        load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
        return
    post_hoc = {name for name, child in model.named_children() if isinstance(child, PostHocScore)}
    trained = {key for key, _ in model.named_parameters() if key.split(".")[0] not in post_hoc}
    before = start.config
    same_method = before.model.method == config.model.method and before.sr_vae == config.sr_vae
    weights = model.state_dict()
    for key in trained | {key for key in weights if key.startswith("backbone.")}:
        if key in start.weights:
            weights[key] = start.weights[key]
        elif same_method or key.startswith(DETECTOR_KEYS):
            del weights[key]  # `load_into` then names it as missing
    replace(start, weights=weights).load_into(model)
