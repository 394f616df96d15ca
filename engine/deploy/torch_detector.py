"""A detector that runs a checkpoint in PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datasets.loader import collate
from datasets.transforms import Example
from engine.checkpoint import Checkpoint, open_checkpoint
from engine.config.common import DetectorOptions, Machine
from engine.deploy.detector import Description, Detector, ModelInfo
from engine.deploy.restore import restore
from engine.deploy.tiles import TrainingSizes
from engine.predictions import split_predictions
from engine.runtime import Runtime
from engine.untrained import untrained_checkpoint
from models.backbone import Dinov2
from models.dense_detr import DenseDETR
from models.general_detr import GeneralDETR
from models.novelty import box_embedding
from models.predictions import DetectionModel, Predictions
from util.batch import Batch
from util.errors import UserError
from util.structures import Array, Detections

WITH_CLASS_STATISTICS = (DenseDETR, GeneralDETR)
MAX_BATCH_SIZE = 8  # a batch's images are all in memory, at their full size


class Features(NamedTuple):
    """Holds one view's map from the pretrained backbone."""

    cells: Tensor  # (h, w, D)
    extent: Tensor  # (4,): the view's width and height in cells, twice


class TorchDetector(Detector):
    def __init__(self, checkpoint: Path | None, options: DetectorOptions) -> None:
        machine = Machine(
            device=options.device, precision=options.precision, feature_cache=options.feature_cache
        )
        runtime = Runtime(machine)
        stored = _open(checkpoint, options)
        self.runtime = runtime.for_weights(stored.provenance)
        self.model, classes, scoring = restore(stored, options, self.runtime)
        known, images = self.model.known, stored.config.images
        sizes = TrainingSizes.of(stored.exemplars or [], known, images)
        thresholds = self.model.display_thresholds(scoring)
        limit = None
        if isinstance(self.model, WITH_CLASS_STATISTICS) and self.model.distance.fitted:
            limit = float(self.model.distance.limit)
        info = ModelInfo(classes, known, scoring, images, thresholds, sizes, limit)
        super().__init__(info, options)
        self.is_teachable = stored.program == "open_world"
        if self.runtime.on_gpu:
            fitting = self.runtime.images_at_once(self.images.short_side)
            self.batch_size = min(fitting, MAX_BATCH_SIZE)

    def to_batch(self, pixels: Sequence[Array]) -> Batch:
        """Returns views as a batch on the model's device."""
        examples = [Example(view, np.zeros((0, 4)), np.zeros(0, int)) for view in pixels]
        return collate(examples).to(self.runtime.device)

    def run(self, pixels: Sequence[Array]) -> list[tuple[Detections, Features]]:
        with torch.no_grad(), self.runtime.autocast():
            batch = self.to_batch(pixels)
            predictions, features = predict_with_features(self.model, batch, self.scoring)
        found = split_predictions(predictions, len(pixels), self.classes, self.scoring)
        return list(zip(found, features, strict=True))

    def describe_view(self, features: Features, boxes: Array) -> Description:
        corners = torch.from_numpy(boxes).to(self.runtime.device) * features.extent
        values = describe_boxes(self.model, features.cells, corners)
        return Description(*(tensor.cpu().numpy() for tensor in values))

    def cache_features(self) -> None:
        self.runtime.place(self.model)


def predict_with_features(
    model: DetectionModel, batch: Batch, scoring: Any
) -> tuple[Predictions, list[Features]]:
    """Returns the model's predictions, and the pretrained features that it computed on the way."""
    backbone = model.backbone
    width, stride = backbone.pretrained_shape
    first_maps: dict[int, Tensor] = {}  # by thread: several may share the model

    def keep(_module: object, _inputs: object, output: Any) -> None:
        maps = output if isinstance(backbone, Dinov2) else output[-1]
        first_maps.setdefault(get_ident(), maps[:, -width:].permute(0, 2, 3, 1))

    with (backbone.body if isinstance(backbone, Dinov2) else backbone).register_forward_hook(keep):
        predictions = model.predict(batch, scoring)
    extents = batch.sizes.repeat(1, 2) / stride
    return predictions, list(map(Features, first_maps[get_ident()], extents))


def describe_boxes(model: DetectionModel, cells: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values of a `Description` of boxes, given in the cells of a pretrained map."""
    embeddings = box_embedding(cells, boxes)
    if not isinstance(model, WITH_CLASS_STATISTICS):
        return embeddings, embeddings[:, :0]
    # A class that had no object cannot be judged, so its boxes pass.
    distances = model.distance(embeddings) * (model.distance.usual > -torch.inf)
    return embeddings, distances[:, : model.known]


def _open(checkpoint: Path | None, options: DetectorOptions) -> Checkpoint[Any]:
    if checkpoint is None:
        for name in ("scoring", "threshold", "benchmark", "task"):
            if getattr(options, name) is not None:
                raise UserError(f"--{name} applies to a trained detector; pass --checkpoint")
        return untrained_checkpoint({})
    stored = open_checkpoint(checkpoint, options.benchmark, options.task)
    stored.require(options.benchmark, options.task)
    return stored
