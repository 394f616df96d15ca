"""Images to each decoder layer's queries, logits and boxes. Alone, this is the plain baseline.

N layers, B images, Q queries, C channels, K known classes.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from models.backbone import Normalize, build_backbone, padding_mask
from models.config import LossConfig, ModelConfig, Scoring
from models.criterion import (
    Goals,
    box_losses,
    class_loss,
    column_weights,
    gather_targets,
    match,
    objectness_loss,
    relative_targets,
)
from models.denoising import denoising_assignment, denoising_targets, noised_queries
from models.dense import (
    QUERIES_PER_TARGET,
    DenseOutputs,
    DenseQueries,
    QueryInit,
    assign,
    cluster_nms,
)
from models.layers import MLP, PRIOR_LOGIT, classifier, inverse_sigmoid
from models.novelty import ClassDistance, novelty_features, unknown_score
from models.transformer import AnchorDecoder, Encoder, PointDecoder, clones
from util.batch import Batch, Targets
from util.box_ops import box_cxcywh_to_xyxy, iou
from util.structures import ClassSplit

# "queries" (N, B, Q, C), "boxes" (N, B, Q, 4), "class" (N, B, Q, classes + 1), and further logits.
Outputs = dict[str, Tensor]

TOP_DETECTIONS, DUPLICATE_IOU = 100, 0.5


class Decoded(NamedTuple):
    queries: Tensor
    boxes: Tensor
    dense: tuple[DenseOutputs, QueryInit, Tensor] | None = None  # the last is DINOv2's last map


def count_boxes(targets: Targets, share: Tensor | None) -> Tensor:
    """This batch's share of the step's targets, or without one its own count."""
    return targets.valid.sum().clamp(min=1) if share is None else share


def apply_heads(heads: nn.ModuleList, queries: Tensor) -> Tensor:
    """Run the last len(queries) layers' heads. A single head serves every layer."""
    layers = enumerate(queries.unbind(), -len(queries))
    logits = torch.stack([heads[layer % len(heads)](h) for layer, h in layers])
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class DeformableDETR(nn.Module):
    unknown_weight: ClassVar[float] = 0.1  # unmatched queries learn "background or unknown"
    method_scorings: ClassVar[tuple[Scoring, ...]] = ("paper",)
    class_weights: Tensor
    shown_scores: Tensor

    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__()
        self.config, self.loss, self.classes = config, loss, classes
        self.known, columns, width = classes.known(task), classes.unknown + 1, config.width
        self.normalize = Normalize()
        self.backbone = build_backbone(config.backbone, width, config.fine_tune)
        self.first_stage = sum(stride < 8 for stride in self.backbone.strides)
        channels = self.backbone.channels[self.first_stage :]
        convs = [nn.Conv2d(inputs, width, 1) for inputs in channels[: config.levels]]
        while len(convs) < config.levels:
            inputs = channels[-1] if len(convs) == len(channels) else width
            convs.append(nn.Conv2d(inputs, width, 3, 2, 1))
        for conv in convs:
            nn.init.xavier_uniform_(conv.weight)
            nn.init.zeros_(conv.get_parameter("bias"))
        self.input_proj = nn.ModuleList(
            nn.Sequential(conv, nn.GroupNorm(width // 8, width)) for conv in convs
        )
        for unused in getattr(self.backbone, "stages", [])[config.levels + 1 :]:
            unused.requires_grad_(False)
        self.encoder = Encoder(config, loss.dropout)
        anchored = config.architecture == "dn_dab"
        self.decoder = (AnchorDecoder if anchored else PointDecoder)(config, loss.dropout)
        self.denoises = anchored and loss.denoising_groups > 0 and not config.dense_queries
        if anchored:
            self.label_enc = nn.Embedding(columns, width - 1).requires_grad_(self.denoises)
        self.head_count = config.decoder_layers if anchored else 1
        self.class_embed = clones(classifier(width, columns), self.head_count)
        if config.objectness:
            head = MLP(width, width, 1)
            nn.init.constant_(head.last.bias, PRIOR_LOGIT)
            self.objectness_embed = clones(head, self.head_count)
        weights = column_weights(columns, self.known, self.unknown_weight)
        self.register_buffer("class_weights", weights, persistent=False)
        self.dense = None
        if config.dense_queries:
            patch_width = self.backbone.pretrained_shape[0]
            self.dense = DenseQueries(width, patch_width, self.known, columns)
            self.distance = ClassDistance(columns - 1, patch_width)
        # The lowest known and unknown scores worth showing under objectness scoring; fitted.
        self.register_buffer("shown_scores", torch.tensor([0.5, 0.5]))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """`rate` names a group's learning rate. Groups that share `clip` are clipped together."""
        groups: dict[str, list[nn.Parameter]] = {}
        parts = ("neck", "backbone", "sampling_offsets", "reference_points", "objectness_embed")
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                part = next((part for part in parts if part in name), "")
                groups.setdefault(part, []).append(parameter)
        rates = {"backbone": "backbone", "sampling_offsets": "slow", "reference_points": "slow"}
        return [
            {"params": params, "rate": rates.get(part, "main"), "clip": part == "objectness_embed"}
            for part, params in groups.items()
        ]

    def features(self, batch: Batch, intermediates: list[Tensor] | None = None) -> list[Tensor]:
        stages = self.backbone(self.normalize(batch), intermediates, batch.unpadded_sizes)[
            self.first_stage :
        ]
        maps: list[Tensor] = []
        for level, project in enumerate(self.input_proj):
            source = maps[-1] if level > len(stages) else stages[min(level, len(stages) - 1)]
            maps.append(project(source))
        return maps

    def decode(self, batch: Batch, noised: tuple[Tensor, Tensor, Tensor] | None = None) -> Decoded:
        padding = padding_mask(batch) if batch.padded else None
        patches: list[Tensor] = []
        tokens, levels = self.encoder(
            self.features(batch, patches if self.dense else None), padding
        )
        if not self.dense:
            return Decoded(*self.decoder(tokens, levels, noised))
        cells = self.dense(tokens, levels, patches)
        starts = self.dense.queries(cells, self.config.queries)
        queries, boxes = self.decoder(tokens, levels, None, starts[:2])
        return Decoded(queries, boxes, (cells, starts, patches[-1]))

    def heads(self, queries: Tensor, boxes: Tensor) -> Outputs:
        outputs = {"queries": queries, "boxes": boxes}
        outputs["class"] = apply_heads(self.class_embed, queries)
        if self.config.objectness:
            read = queries.detach() if self.loss.detach_objectness else queries
            outputs["objectness"] = apply_heads(self.objectness_embed, read)
        return outputs

    # Training

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Weighted losses by name, each summed over the layers."""
        targets, queries = relative_targets(batch), self.config.queries
        noised = None
        if self.denoises:
            noised = noised_queries(denoising_targets(targets), self.label_enc, queries, self.loss)
        decoded, boxes, dense = self.decode(batch, noised)
        if not (self.dense and dense):
            return self.losses(self.heads(decoded, boxes), targets, batch.num_boxes)
        (cells, starts, _), divisor = dense, count_boxes(targets, batch.num_boxes)
        assigned = assign(starts.anchors, targets)
        goals = gather_targets(
            assigned, targets, self.classes.unknown, QUERIES_PER_TARGET * divisor
        )
        quality = (
            iou(box_cxcywh_to_xyxy(boxes.detach()), box_cxcywh_to_xyxy(goals.boxes)) * goals.matched
        )
        losses = self.ordinary_losses(self.heads(decoded, boxes), goals._replace(quality=quality))
        return losses | self.dense.losses(cells, targets, divisor)

    def losses(self, outputs: Outputs, targets: Targets, share: Tensor | None) -> dict[str, Tensor]:
        """`outputs` holds the noised queries, if there are any, and then the ordinary ones."""
        divisor, unknown = count_boxes(targets, share), self.classes.unknown
        ordinary = {name: x[:, :, -self.config.queries :] for name, x in outputs.items()}
        assigned = match(ordinary["class"], ordinary["boxes"], targets, self.loss)
        losses = self.ordinary_losses(ordinary, gather_targets(assigned, targets, unknown, divisor))
        if self.denoises:
            groups, targets = self.loss.denoising_groups, denoising_targets(targets)
            local = self.loss.local_denoising_divisor
            divisor = groups * count_boxes(targets, None if local else share)
            goals = gather_targets(denoising_assignment(targets, groups), targets, unknown, divisor)
            noised = {name: x[:, :, : -self.config.queries] for name, x in outputs.items()}
            losses |= {f"denoising_{k}": v for k, v in self.denoising_losses(noised, goals).items()}
        return losses

    def ordinary_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        loss = class_loss(outputs["class"], goals.labels, self.class_weights, goals)
        losses = {"class": self.loss.class_weight * loss}
        if self.config.objectness:  # ours: positive for a true box and a pseudo-box alike
            loss = objectness_loss(outputs["objectness"][..., 0], goals)
            losses["objectness"] = self.loss.objectness_weight * loss
        return losses | box_losses(outputs["boxes"], goals, self.loss)

    def denoising_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        """These span every column: they alone train O1O's unknown logit, which matching reads."""
        loss = class_loss(outputs["class"], goals.labels, goals.matched[..., None], goals)
        losses = {"class": self.loss.class_weight * loss}
        return losses | box_losses(outputs["boxes"], goals, self.loss)

    # Inference. From here on, outputs are the last layer's, without the layer axis.

    @property
    def scorings(self) -> tuple[Scoring, ...]:
        return (
            ("objectness", *self.method_scorings)
            if self.config.objectness
            else self.method_scorings
        )

    def last_layer(self, batch: Batch) -> Outputs:
        queries, boxes, dense = self.decode(batch)
        outputs = {name: x[0] for name, x in self.heads(queries[-1:], boxes[-1:]).items()}
        return self.with_dense_evidence(outputs, *dense) if dense else outputs

    def with_dense_evidence(
        self, outputs: Outputs, cells: DenseOutputs, starts: QueryInit, patches: Tensor
    ) -> Outputs:
        """A class's probability becomes the geometric mean of both heads'. Queries for unknown
        objects keep their anchors, since the decoder would pull them to known ones."""
        count, logits = self.config.queries, outputs["class"]
        boxes = torch.cat([outputs["boxes"][:, :count], starts.anchors[:, count:]], 1)
        known = (starts.prior[..., :-1] * logits[..., : self.known].sigmoid()).sqrt()
        each = zip(
            patches.permute(0, 2, 3, 1), box_cxcywh_to_xyxy(boxes) * cells.extent, strict=True
        )
        strange = torch.stack([novelty_features(self.distance, *own) for own in each])
        logits = torch.cat([inverse_sigmoid(known), logits[..., self.known :]], -1)
        fit = starts.prior[..., -1]
        return outputs | {"boxes": boxes, "class": logits, "strange": strange, "fit": fit}

    def confidence(self, outputs: Outputs) -> Tensor:
        """(B, Q, K + 1): the probabilities as they were trained, with unknown last."""
        logits = outputs["class"]
        return torch.cat([logits[..., : self.known], logits[..., -1:]], -1).sigmoid()

    def scores(self, outputs: Outputs, scoring: Scoring) -> Tensor:
        """(B, Q, K + 1), with unknown last."""
        if scoring != "objectness":
            return self.confidence(outputs)
        # Ours: unknown is the part of a query's objectness that no known class accounts for.
        known = outputs["class"][..., : self.known].sigmoid()
        objectness, best = outputs["objectness"][..., 0].sigmoid(), known.amax(-1)
        unknown = (objectness - best).clamp(min=0)
        if self.dense:
            unknown = unknown_score(outputs["strange"], outputs["fit"], objectness, best)
        return torch.cat([known, unknown[..., None]], -1)

    def select(self, outputs: Outputs, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        """The best (query, label) pairs: corners as fractions of the image, scores, labels."""
        if scoring != "objectness":  # the further dense queries serve our scoring alone
            outputs = {name: x[:, : self.config.queries] for name, x in outputs.items()}
        scores = self.scores(outputs, scoring).flatten(1)
        count = max(TOP_DETECTIONS, self.config.queries)
        scores, pairs = scores.topk(min(count * (4 if self.dense else 1), scores.shape[1]))
        queries, labels = pairs // (self.known + 1), pairs % (self.known + 1)
        boxes = box_cxcywh_to_xyxy(outputs["boxes"]).take_along_dim(queries[..., None], 1)
        if self.dense:  # several queries have learnt each object
            rows, scores = cluster_nms(boxes, scores, DUPLICATE_IOU, count, labels)
            boxes, labels = (
                boxes.gather(1, rows[..., None].expand(-1, -1, 4)),
                labels.gather(1, rows),
            )
        return boxes, scores, torch.where(labels == self.known, self.classes.unknown, labels)

    def detect(self, batch: Batch, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        return self.select(self.last_layer(batch), scoring)

    def assign(self, outputs: Outputs, batch: Batch) -> Tensor:
        """(B, Q): the index of each query's target, or -1."""
        targets = relative_targets(batch)
        return match(outputs["class"][None], outputs["boxes"][None], targets, self.loss)[0]
