"""The detector of `--dense-queries` and `--preset laptop` (ours).

It differs from the paper's in where its queries start (`models/dense.py`), in how they are assigned
to targets, and in how an unknown object is scored (`models/novelty.py`).

B images, Q queries, K known classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.config import LossConfig, ModelConfig, Scoring
from models.criterion import gather_targets, relative_targets
from models.deformable_detr import DeformableDETR, Outputs, count_boxes
from models.dense import DenseOutputs, DenseQueries, QueryInit
from models.layers import inverse_sigmoid
from models.novelty import ClassDistance, UnknownScore, box_embedding, context_embedding
from util.batch import Batch, Targets
from util.box_ops import box_cxcywh_to_xyxy, gather_rows, iou, nms_topk
from util.structures import ClassSplit, DisplayThresholds

MATCH_IOU = 0.35
QUERIES_PER_TARGET = 8  # about so many are assigned to each, which the losses are divided by
NMS_IOU = 0.5


def assign_by_iou(anchors: Tensor, targets: Targets) -> Tensor:
    """Returns the target that each query's anchor overlaps most, or -1, as (1, B, Q)."""
    anchors, boxes = box_cxcywh_to_xyxy(anchors), box_cxcywh_to_xyxy(targets.boxes)
    overlaps = iou(anchors[:, :, None], boxes[:, None]) * targets.valid[:, None]
    best, nearest = F.pad(overlaps, (0, 1)).max(-1)
    return nearest.where(best > MATCH_IOU, -1)[None]


class OneToManyDETR(DeformableDETR):
    """In this DETR, every query that overlaps an object learns it, and NMS removes duplicates."""

    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        self.denoises = False  # many queries learn each object already
        self.label_enc.requires_grad_(False)

    def decoder_losses(
        self, queries: Tensor, boxes: Tensor, anchors: Tensor, batch: Batch
    ) -> dict[str, Tensor]:
        """Returns the losses of the decoder's queries, which are assigned by their anchors."""
        targets = relative_targets(batch)
        divisor = QUERIES_PER_TARGET * count_boxes(targets, batch.num_boxes)
        assigned = assign_by_iou(anchors, targets)
        goals = gather_targets(assigned, targets, self.classes.unknown, divisor)
        overlaps = iou(box_cxcywh_to_xyxy(boxes.detach()), box_cxcywh_to_xyxy(goals.boxes))
        goals = goals._replace(quality=overlaps * goals.matched)
        return self.ordinary_losses(self.heads(queries, boxes), goals)

    def top_pairs(
        self, outputs: Outputs, scoring: Scoring, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the best (query, column) pairs that are left after NMS."""
        if scoring != "objectness":  # the queries added at test time serve that scoring alone
            outputs = {name: x[:, : self.config.queries] for name, x in outputs.items()}
        boxes, scores, columns = super().top_pairs(outputs, scoring, 4 * count)
        rows, scores = nms_topk(boxes, scores, NMS_IOU, count, columns)
        return gather_rows(boxes, rows), scores, columns.gather(1, rows)


class DenseDETR(OneToManyDETR):
    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        patch_width = self.backbone.pretrained_shape[0]
        self.dense = DenseQueries(config.width, patch_width, self.known, classes.unknown + 1)
        self.distance = ClassDistance(classes.unknown, patch_width)
        self.unknown_score = UnknownScore()

    def decode_dense(
        self, batch: Batch, patches: list[Tensor]
    ) -> tuple[Tensor, Tensor, DenseOutputs, QueryInit]:
        """Returns every layer's queries and boxes, and the dense outputs that they started from.
        DINOv2's two maps are appended to `patches`."""
        tokens, levels = self.encode(batch, patches)
        dense = self.dense(tokens, levels, patches)
        init = self.dense.queries(dense, self.config.queries)
        queries, boxes = self.decoder(tokens, levels, None, (init.content, init.anchors))
        return queries, boxes, dense, init

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        queries, boxes, dense, init = self.decode_dense(batch, [])
        losses = self.decoder_losses(queries, boxes, init.anchors, batch)
        targets = relative_targets(batch)
        num_boxes = count_boxes(targets, batch.num_boxes)
        return losses | self.dense.losses(dense, targets, num_boxes)

    def last_layer(self, batch: Batch) -> Outputs:
        """Returns the last layer's outputs, with the dense head's evidence added."""
        patches: list[Tensor] = []
        queries, boxes, dense, init = self.decode_dense(batch, patches)
        outputs, count = self.last_heads(queries, boxes), self.config.queries
        # Queries for unknown objects keep their anchors: the decoder would pull them to known ones.
        boxes = torch.cat([outputs["boxes"][:, :count], init.anchors[:, count:]], 1)
        # A class's probability is the geometric mean of both heads'.
        logits = outputs["class"]
        class_prob = (init.class_prob * logits[..., : self.known].sigmoid()).sqrt()
        logits = torch.cat([inverse_sigmoid(class_prob), logits[..., self.known :]], -1)
        maps, corners = patches[-1].permute(0, 2, 3, 1), box_cxcywh_to_xyxy(boxes) * dense.extent
        images = list(zip(maps, corners, strict=True))
        cores = torch.stack([box_embedding(*image) for image in images])
        rings = torch.stack([context_embedding(*image) for image in images])
        evidence = {
            "distances": torch.stack([self.distance(core) for core in cores])[..., : self.known],
            "ring_similarity": (cores * rings).sum(-1),
            "iou_score": init.iou_score,
        }
        return outputs | {"boxes": boxes, "class": logits} | evidence

    def unknown_cues(self, outputs: Outputs, distance: Tensor, best_known: Tensor) -> Tensor:
        """Returns what `UnknownScore` reads of each query, as (B, Q, 5)."""
        ious = outputs["iou_score"], outputs["objectness"][..., 0].sigmoid()
        logs = [predicted.clamp(min=1e-12).log() for predicted in ious]
        return torch.stack([distance, outputs["ring_similarity"], *logs, best_known], -1)

    def unknown_objectness(self, outputs: Outputs, best_known: Tensor) -> Tensor:
        cues = self.unknown_cues(outputs, outputs["distances"].amin(-1), best_known)
        scores: Tensor = self.unknown_score(cues)
        return scores

    def display_thresholds(self, scoring: Scoring) -> DisplayThresholds:
        thresholds = super().display_thresholds(scoring)
        if scoring != "objectness":
            return thresholds
        return thresholds._replace(max_unknowns=int(self.unknown_score.max_shown) or None)


def on_detector(
    method: type[DeformableDETR], detector: type[OneToManyDETR]
) -> type[DeformableDETR]:
    """Returns a class with this method's heads and losses on another detector than the paper's."""
    if method is DeformableDETR:
        return detector
    return type(f"{method.__name__}{detector.__name__}", (method, detector), {})
