"""DN-DAB-Deformable-DETR, the detector that O1O and PROB extend. Alone, it is the plain baseline.

N layers, B images, Q queries, C channels, K known classes.
"""

from typing import Any, ClassVar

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
from models.denoising import NoisedQueries, denoising_assignment, denoising_targets, noised_queries
from models.layers import MLP, PRIOR_LOGIT, classifier
from models.predictions import DisplayThresholds, Predictions
from models.transformer import AnchorDecoder, Encoder, Levels, PointDecoder, clones
from util.batch import Batch, Targets
from util.box_ops import box_cxcywh_to_xyxy
from util.structures import ClassSplit

# "queries" (N, B, Q, C), "boxes" (N, B, Q, 4), "class" (N, B, Q, classes + 1), and further logits.
Outputs = dict[str, Tensor]

TOP_DETECTIONS = 100
MAX_UNKNOWNS = 5  # shown in an image, under objectness scoring
MAX_UNRANKED_UNKNOWNS = 3  # under other scorings, which cannot tell an object from background


def count_boxes(targets: Targets, num_boxes: Tensor | None) -> Tensor:
    """Returns the divisor of the losses: the trainer's `num_boxes`, or else this batch's count."""
    return targets.valid.sum().clamp(min=1) if num_boxes is None else num_boxes


def apply_heads(heads: nn.ModuleList, queries: Tensor) -> Tensor:
    """Runs the heads of the last len(queries) layers. A single head serves every layer."""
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
        self.denoises = anchored and loss.denoising_groups > 0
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
        # The display thresholds of known and of unknown objects, fitted after training.
        self.register_buffer("shown_scores", torch.tensor([0.5, 0.5]))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the optimiser's groups. `rate` names a group's learning rate, and groups that
        share `clip` are clipped together."""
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
        stages = self.backbone(self.normalize(batch), intermediates, batch.unpadded_sizes)
        return self.project(stages[self.first_stage :])

    def project(self, stages: list[Tensor]) -> list[Tensor]:
        """Returns the backbone's maps at the transformer's width, with coarser ones added."""
        maps: list[Tensor] = []
        for level, project in enumerate(self.input_proj):
            source = maps[-1] if level > len(stages) else stages[min(level, len(stages) - 1)]
            maps.append(project(source))
        return maps

    def encode(
        self, batch: Batch, intermediates: list[Tensor] | None = None
    ) -> tuple[Tensor, Levels]:
        padding = padding_mask(batch) if batch.padded else None
        tokens, levels = self.encoder(self.features(batch, intermediates), padding)
        return tokens, levels

    def decode(self, batch: Batch, noised: NoisedQueries | None = None) -> tuple[Tensor, Tensor]:
        """Returns every decoder layer's queries (N, B, Q, C) and boxes (N, B, Q, 4)."""
        queries, boxes = self.decoder(*self.encode(batch), noised)
        return queries, boxes

    def heads(self, queries: Tensor, boxes: Tensor) -> Outputs:
        outputs = {"queries": queries, "boxes": boxes}
        outputs["class"] = apply_heads(self.class_embed, queries)
        if self.config.objectness:
            read = queries.detach() if self.loss.detach_objectness else queries
            outputs["objectness"] = apply_heads(self.objectness_embed, read)
        return outputs

    # Training

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the weighted losses by name, each summed over the layers."""
        targets, noised = relative_targets(batch), None
        if self.denoises:
            copied = denoising_targets(targets)
            noised = noised_queries(copied, self.label_enc, self.config.queries, self.loss)
        return self.losses(self.heads(*self.decode(batch, noised)), targets, batch.num_boxes)

    def losses(
        self, outputs: Outputs, targets: Targets, num_boxes: Tensor | None
    ) -> dict[str, Tensor]:
        """Matches and scores `outputs`, which hold any denoising queries and then the others."""
        queries, unknown = self.config.queries, self.classes.unknown
        matching = {name: x[:, :, -queries:] for name, x in outputs.items()}
        assigned = match(matching["class"], matching["boxes"], targets, self.loss)
        goals = gather_targets(assigned, targets, unknown, count_boxes(targets, num_boxes))
        losses = self.ordinary_losses(matching, goals)
        if self.denoises:
            groups, targets = self.loss.denoising_groups, denoising_targets(targets)
            num_boxes = None if self.loss.local_denoising_divisor else num_boxes
            assigned = denoising_assignment(targets, groups)
            divisor = groups * count_boxes(targets, num_boxes)
            goals = gather_targets(assigned, targets, unknown, divisor)
            noised = {name: x[:, :, :-queries] for name, x in outputs.items()}
            losses |= {f"denoising_{k}": v for k, v in self.denoising_losses(noised, goals).items()}
        return losses

    def ordinary_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        """Returns the losses of the matching queries, that is, of all but the denoising ones."""
        loss = class_loss(outputs["class"], goals.labels, self.class_weights, goals)
        losses = {"class": self.loss.class_weight * loss}
        if self.config.objectness:  # ours: positive for a true box and a pseudo-box alike
            loss = objectness_loss(outputs["objectness"][..., 0], goals)
            losses["objectness"] = self.loss.objectness_weight * loss
        return losses | box_losses(outputs["boxes"], goals, self.loss)

    def denoising_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        """Returns the losses of the denoising queries. They span every column, and so they alone
        train O1O's unknown logit, which matching reads."""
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

    def last_heads(self, queries: Tensor, boxes: Tensor) -> Outputs:
        return {name: x[0] for name, x in self.heads(queries[-1:], boxes[-1:]).items()}

    def last_layer(self, batch: Batch) -> Outputs:
        return self.last_heads(*self.decode(batch))

    def confidence(self, outputs: Outputs) -> Tensor:
        """Returns the class probabilities as trained, as (B, Q, K + 1) with unknown last."""
        logits = outputs["class"]
        return torch.cat([logits[..., : self.known], logits[..., -1:]], -1).sigmoid()

    def unknown_objectness(self, outputs: Outputs, best_known: Tensor) -> Tensor:
        """Returns the part of each query's objectness that no known class accounts for (ours)."""
        return (outputs["objectness"][..., 0].sigmoid() - best_known).clamp(min=0)

    def scores(self, outputs: Outputs, scoring: Scoring) -> Tensor:
        """Returns the scores that rank the detections, as (B, Q, K + 1) with unknown last."""
        if scoring != "objectness":
            return self.confidence(outputs)
        known = outputs["class"][..., : self.known].sigmoid()
        unknown = self.unknown_objectness(outputs, known.amax(-1))
        return torch.cat([known, unknown[..., None]], -1)

    def top_pairs(
        self, outputs: Outputs, scoring: Scoring, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the boxes, scores and columns of the best (query, column) pairs, as DETR does."""
        scores = self.scores(outputs, scoring).flatten(1)
        scores, pairs = scores.topk(min(count, scores.shape[1]))
        queries, columns = pairs // (self.known + 1), pairs % (self.known + 1)
        boxes = box_cxcywh_to_xyxy(outputs["boxes"]).take_along_dim(queries[..., None], 1)
        return boxes, scores, columns

    def select(self, outputs: Outputs, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the best detections: corners as fractions of the image, scores and labels."""
        count = max(TOP_DETECTIONS, self.config.queries)
        boxes, scores, columns = self.top_pairs(outputs, scoring, count)
        return boxes, scores, torch.where(columns == self.known, self.classes.unknown, columns)

    def detect(self, batch: Batch, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        return self.select(self.last_layer(batch), scoring)

    def predict(self, batch: Batch, scoring: Scoring) -> Predictions:
        """Returns the batch's detections as one list, image by image."""
        boxes, scores, labels = self.detect(batch, scoring)
        images = torch.arange(len(scores), device=scores.device)[:, None].expand_as(scores)
        return Predictions(
            images.flatten(), boxes.flatten(0, 1), scores.flatten(), labels.flatten(), {}
        )

    def display_thresholds(self, scoring: Scoring) -> DisplayThresholds:
        """Returns the lowest scores that are shown. Only objectness scoring has fitted ones."""
        if scoring != "objectness":
            return DisplayThresholds(known=0.5, unknown=0, max_unknowns=MAX_UNRANKED_UNKNOWNS)
        known, unknown = self.shown_scores.tolist()
        return DisplayThresholds(known, unknown, MAX_UNKNOWNS)

    def assign(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Returns the index of the target that each query is matched to, or -1, as (B, Q)."""
        targets = relative_targets(batch)
        return match(outputs["class"][None], outputs["boxes"][None], targets, self.loss)[0]
