"""Adds classes to a `GeneralDETR` without changing any weight of its trained ones (ours).

`PrototypeDETR` finds them in closed form. `LessonDETR` also holds a copy of the dense head, which
learns them by gradient. Both append their boxes to the decoder's.

B images, S points, N boxes, K known classes. Boxes are corners, in cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.config import LossConfig, ModelConfig, Scoring
from models.deformable_detr import Outputs, count_boxes
from models.dense_detr import NMS_IOU
from models.dense_proposals import best_proposals
from models.dinov2 import PATCH
from models.general_detr import DenseHead, GeneralDETR, Inputs, to_anchors
from models.general_head import GeneralOutputs, point_losses
from models.layers import inverse_sigmoid
from models.prototypes import Prototypes
from util.batch import Batch, Targets
from util.box_ops import box_cxcywh_to_xyxy, gather_rows, ioa, iou, nms_topk
from util.structures import ClassSplit

PEAKS = 32
PEAK_OBJECTNESS = 0.35  # a head's box wins over a box at a peak wherever the head sees an object
RESPONSE_WEIGHT, RESPONSE_CENTRE = 6, 0.4  # in the lesson head's logits


class PrototypeDETR(GeneralDETR):
    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        self.prototypes = Prototypes(self.known, self.backbone.pretrained_shape[0])

    @property
    def in_closed_form(self) -> Tensor:
        """Tells for each known class whether its prototype finds it."""
        return ~self.is_trained[: self.known]

    def responses(self, inputs: Inputs) -> Tensor:
        """Returns each point's cosine with each class's prototype, as (B, K, 2h, 2w)."""
        return self.prototypes.responses(inputs.last_patches)

    def match_prototypes(
        self, inputs: Inputs, general: GeneralOutputs, dense: GeneralOutputs
    ) -> tuple[Tensor, Tensor]:
        """Returns the boxes that are most like the classes in closed form, and their raw scores."""
        unknown_logits = self.dense.classify(dense, self.known)[1][..., -1]
        general_score = general.objectness
        dense_score = dense._replace(object_logits=unknown_logits).objectness
        # At each point, the head that is surer has more say in the box.
        share = dense_score.square() / (dense_score.square() + general_score.square() + 1e-12)
        head = general._replace(boxes=general.boxes.lerp(dense.boxes, share[..., None]))
        objectness = (general_score + dense_score) / 2

        extent, prototypes = inputs.extent, self.prototypes
        responses = self.responses(inputs) * self.in_closed_form[:, None, None]
        likeness = responses.flatten(2).mT * prototypes.shape_fit(head.boxes, extent)
        proposals = best_proposals(head, likeness.amax(-1) * objectness.square(), extent)
        _, boxes = proposals.select(self.config.queries, 0.6)
        voters = proposals._replace(scores=objectness.gather(1, proposals.rows))
        objectness = F.pad(voters.score_of(boxes), (0, PEAKS), value=PEAK_OBJECTNESS)
        boxes = torch.cat(
            [boxes, prototypes.boxes_at_peaks(responses, head.points, extent, PEAKS)], 1
        )
        scores = prototypes.raw_scores(boxes, self.embed(inputs, boxes), objectness, extent)
        return boxes, scores * self.in_closed_form

    def find_taught(
        self, inputs: Inputs, general: GeneralOutputs, dense: GeneralOutputs
    ) -> tuple[Tensor, Tensor]:
        """Returns (B, N, 4) boxes, and their probabilities of the classes outside the decoder."""
        boxes, scores = self.match_prototypes(inputs, general, dense)
        return boxes, self.prototypes.probabilities(scores)

    def detect_taught(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Detects only the classes outside the decoder, which is faster, with one for each box."""
        inputs = self.inputs(batch)
        boxes, prob = self.find_taught(inputs, *self.run_heads(inputs))
        scores, labels = prob.max(-1)
        rows, scores = nms_topk(boxes, scores, NMS_IOU, self.config.queries)
        return gather_rows(boxes, rows) / inputs.extent, scores, labels.gather(1, rows)

    def outputs_from(
        self, batch: Batch, inputs: Inputs, general: GeneralOutputs, dense: GeneralOutputs
    ) -> Outputs:
        outputs = super().outputs_from(batch, inputs, general, dense)
        corners, taught_prob = self.find_taught(inputs, general, dense)

        # How surely each of the decoder's boxes is a taught object, or a part of one.
        decoded = (box_cxcywh_to_xyxy(outputs["boxes"]) * inputs.extent)[:, :, None]
        overlaps = iou(decoded, corners[:, None]).maximum(ioa(decoded, corners[:, None]) ** 2 / 2)
        outputs["taught"] = (overlaps * taught_prob.amax(-1)[:, None]).amax(-1)

        count, later_columns = corners.shape[1], outputs["class"].shape[-1] - self.known
        added = {name: x.new_zeros(len(x), count, *x.shape[2:]) for name, x in outputs.items()}
        added["boxes"] = to_anchors(corners, inputs.extent)
        added["class"] = inverse_sigmoid(F.pad(taught_prob, (0, later_columns)))
        return {name: torch.cat([x, added[name]], 1) for name, x in outputs.items()}

    def scores(self, outputs: Outputs, scoring: Scoring) -> Tensor:
        """Lowers a taught object's unknown score. It comes last, so that no class's score moves."""
        scores = super().scores(outputs, scoring)
        unknown = scores[..., -1] * (1 - outputs["taught"])
        return torch.cat([scores[..., :-1], unknown[..., None]], -1)


class LessonDETR(PrototypeDETR):
    in_lesson_head: Tensor  # (K,)

    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        channels = 2 * self.backbone.pretrained_shape[0]
        self.lesson_head = DenseHead(channels, config.width, classes.unknown + 1)
        self.lesson_head.requires_grad_(False)
        self.register_buffer("in_lesson_head", torch.zeros(self.known, dtype=torch.bool))

    @property
    def in_closed_form(self) -> Tensor:
        return super().in_closed_form & ~self.in_lesson_head

    def lesson_logits(self, inputs: Inputs) -> tuple[GeneralOutputs, Tensor]:
        """Returns the lesson head's outputs, and (B, S, K) logits that start from the responses."""
        head = self.lesson_head(inputs.patches, inputs.pixels)
        logits = self.lesson_head.classify(head, self.known)[1][..., :-1]
        responses = self.responses(inputs).flatten(2).mT
        return head, logits + RESPONSE_WEIGHT * (responses - RESPONSE_CENTRE)

    def find_taught(
        self, inputs: Inputs, general: GeneralOutputs, dense: GeneralOutputs
    ) -> tuple[Tensor, Tensor]:
        matched_boxes, matched_prob = super().find_taught(inputs, general, dense)
        head, logits = self.lesson_logits(inputs)
        prob = logits.sigmoid() * (self.in_lesson_head & ~self.is_trained[: self.known])
        proposals = best_proposals(head, prob.amax(-1), inputs.extent)
        rows, boxes = proposals.select(self.config.queries, 0.6)
        prob = gather_rows(prob, rows)
        return torch.cat([matched_boxes, boxes], 1), torch.cat([matched_prob, prob], 1)

    # Training

    def train_lesson_head_alone(self) -> None:
        """Freezes all else, and gives the lesson head every class that the decoder lacks."""
        head = self.lesson_head
        if not self.in_lesson_head.any():
            head.load_state_dict(self.dense.state_dict())
        with torch.no_grad():  # the new classes' objects were unknown until now
            for weights in head.class_embed.parameters():
                weights[: self.known][self.in_closed_form] = weights[-1].clone()
        self.in_lesson_head.copy_(~self.is_trained[: self.known])
        self.requires_grad_(False)
        head.requires_grad_(True).content.requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.lesson_head.output.weight.requires_grad:
            return super().forward(batch)
        inputs = self.inputs(batch)
        head, logits = self.lesson_logits(inputs)
        boxes, labels, valid = batch.targets
        boxes, is_taught = boxes / PATCH, F.pad(self.in_lesson_head, (0, 1))[labels]
        targets = Targets(boxes, labels, valid & is_taught)

        # A box labelled unknown may be of a taught class, so its points are not background.
        points, corners = head.points[:, None], boxes[:, None]
        is_inside = ((points > corners[..., :2]) & (points < corners[..., 2:])).all(-1)
        is_doubtful = (is_inside & (valid & (labels == self.classes.unknown))[:, None]).any(-1)
        is_background = (head.points < inputs.extent[..., :2]).all(-1) & ~is_doubtful
        weights = is_background[..., None] * self.in_lesson_head.float()
        box_loss, class_loss = point_losses(head, logits, targets, weights)
        num_boxes = count_boxes(batch.targets, batch.num_boxes)
        return {"dense_boxes": box_loss / num_boxes, "dense_class": class_loss / num_boxes}
