"""The detector that is used without a checkpoint (ours). It knows no class."""

import torch
from torch import Tensor

from models.config import Scoring
from models.deformable_detr import TOP_DETECTIONS
from models.general_detr import GeneralDETR
from util.batch import Batch
from util.box_ops import ioa

NMS_IOU = 0.5
GROUP_PENALTY = 0.4


class ClassAgnosticDETR(GeneralDETR):
    """Runs the general head alone, and calls every object unknown. A lesson trains the rest."""

    def detect(self, batch: Batch, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs(batch)
        general = self.general_proposals(inputs)
        _, boxes = general.select(TOP_DETECTIONS, NMS_IOU)
        scores = general.score_of(boxes)
        # A box that holds a better one is often around several objects.
        holds = ioa(boxes[:, None], boxes[:, :, None]) * (scores[:, None] > scores[:, :, None])
        scores, order = (scores * (1 - GROUP_PENALTY * holds.amax(-1) ** 2)).sort(descending=True)
        labels = torch.full_like(order, self.classes.unknown)
        return boxes.take_along_dim(order[..., None], 1) / inputs.extent, scores, labels
