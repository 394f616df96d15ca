"""The detector that is used without a checkpoint (ours). It knows no class."""

import torch
from torch import Tensor

from models.config import Scoring
from models.deformable_detr import TOP_DETECTIONS
from models.general_detr import GeneralDETR
from util.batch import Batch

NMS_IOU = 0.5


class ClassAgnosticDETR(GeneralDETR):
    """Runs the general head alone, and calls every object unknown. A lesson trains the rest."""

    def detect(self, batch: Batch, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs(batch)
        general = self.general_proposals(inputs)
        _, boxes = general.select(TOP_DETECTIONS, NMS_IOU)
        scores, order = general.score_of(boxes).sort(descending=True)
        labels = torch.full_like(order, self.classes.unknown)
        return boxes.take_along_dim(order[..., None], 1) / inputs.extent, scores, labels
