"""A config and a ClassSplit to a model, and a checkpoint to a model that is ready to detect."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from datasets.staged import host_of
from engine.checkpoint import Checkpoint
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from models.deformable_detr import DeformableDETR
from models.dense_detr import with_dense_queries
from models.gan import GanDetector
from models.iod import IOD
from models.o1o import O1O
from models.oca import OCA
from models.ood_baselines import CSI, GeneralizedODIN
from models.ood_scores import PlainDetector
from models.pretrained import load_pretrained
from models.prob import PROB
from models.sr_vae import SRVAE
from models.two_stage import TwoStage
from models.vos import VOS
from util.errors import UserError
from util.structures import ClassSplit


def build_model(config: Config, classes: ClassSplit, task: int) -> DeformableDETR:
    method: type[DeformableDETR]
    match config.model.method:
        case "o1o":
            method = O1O
        case "prob":
            method = PROB
        case "plain":
            method = DeformableDETR
    if config.model.dense_queries:
        method = with_dense_queries(method)
    return method(config.model, config.loss, classes, task)


def build_host(config: OodConfig, classes: ClassSplit, vectors: Tensor | None) -> IOD | OCA:
    """OCA if there are class vectors, and else iOD."""
    plugin = (config.uncertainty, config.sr_vae) if config.model.method == "sr_vae" else None
    if vectors is None:
        return IOD(config.model, classes, config.incremental, plugin)
    return OCA(config.model, classes, vectors, config.vocabulary, plugin)


def build_ood_model(config: OodConfig, classes: ClassSplit) -> TwoStage:
    detector = config.model, len(classes.names)
    match config.model.method:
        case "sr_vae":
            return SRVAE(*detector, config.uncertainty, config.sr_vae)
        case "vos":
            return VOS(*detector, config.uncertainty, config.baselines)
        case "plain":
            return PlainDetector(*detector)
        case "generalized_odin":
            return GeneralizedODIN(*detector)
        case "csi":
            return CSI(*detector, config.baselines)
        case "gan":
            return GanDetector(*detector, config.baselines)


def require_offered(scoring: str | None, offered: Sequence[str], refused_threshold: bool) -> None:
    if scoring and scoring not in offered:
        raise UserError(
            f"this model has no scoring {scoring}; pass --scoring with one of " + ", ".join(offered)
        )
    if refused_threshold:
        raise UserError("only O1O has an unknown threshold; drop --threshold")


def require_scoring(model: DeformableDETR, config: Config) -> None:
    refused = config.evaluation.threshold is not None and config.model.method != "o1o"
    require_offered(config.evaluation.scoring, model.scorings, refused)


def restore_model(
    checkpoint: Checkpoint[Config], config: Config, device: torch.device
) -> DeformableDETR:
    """With the config's scoring and threshold."""
    model = build_model(config, checkpoint.classes, checkpoint.task)
    checkpoint.load_into(model)
    require_scoring(model, config)
    if config.evaluation.threshold is not None:
        model.get_buffer("threshold").fill_(config.evaluation.threshold)
    return model.to(device).eval()


def restore_ood_model(checkpoint: Checkpoint[OodConfig], device: torch.device) -> TwoStage:
    model: TwoStage
    if host_of(checkpoint.config.data.benchmark) == "ood":
        model = build_ood_model(checkpoint.config, checkpoint.classes)
    else:
        model = build_host(checkpoint.config, checkpoint.classes, checkpoint.weights.get("vectors"))
        model.set_stage(checkpoint.task)
    checkpoint.load_into(model)
    return model.to(device).eval()


def take_weights(model: TwoStage, start: Checkpoint[OodConfig] | None, config: OodConfig) -> None:
    """Its backbone's pretrained ones, or `start`'s. Any method may start from any other's detector:
    it takes the trained weights that it has too, and fits its own statistics."""
    if start is None:
        load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
        return
    with torch.random.fork_rng([]):
        restore_ood_model(start, torch.device("cpu"))  # raises unless it is whole
    shared = {name for name, _ in model.named_parameters() if not name.startswith("safe.")}
    shared |= {name for name in model.state_dict() if name.startswith("backbone.")}
    taken = {name: value for name, value in start.weights.items() if name in shared}
    replace(start, weights=model.state_dict() | taken).load_into(model)
