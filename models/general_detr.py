"""The detector of `--general-head` (ours), which `laptop` takes on a user's dataset.

It holds the general box head twice. One copy stays frozen, so the user's labels can never teach it
that an unknown object is background. The other is fine-tuned as the dense head, on the known
classes and on the frozen copy's pseudo-labels. Both propose queries to the decoder.

B images, S points, Q queries, K known classes. Boxes are corners in cells, until the decoder.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.backbone import Dinov2, pad_to_multiple, padding_mask
from models.config import LossConfig, ModelConfig, Scoring
from models.deformable_detr import Outputs, count_boxes
from models.dense_detr import OneToManyDETR
from models.dense_proposals import Proposals, best_proposals
from models.dinov2 import PATCH
from models.general_head import UPSAMPLING, WIDTH, GeneralHead, GeneralOutputs, point_losses
from models.layers import in_float32, inverse_sigmoid
from models.novelty import ClassDistance, box_embedding
from models.predictions import DisplayThresholds
from models.prototypes import Whitening
from models.unknown_cues import FARTHEST, known_overlap, lower_parts, recurrence, spread
from util.batch import Batch
from util.box_ops import box_xyxy_to_cxcywh, gather_rows, iou
from util.structures import ClassSplit

GENERAL_QUERIES, UNKNOWN_QUERIES = 150, 60  # of the frozen head and of the fine-tuned one
UNKNOWN_BACKGROUND_WEIGHT = 0.3  # the pseudo-labels miss many unknown objects
MEANS_TEMPERATURE, MEANS_WEIGHT = 0.1, 0.25
DOUBTFUL = 0.35  # a known detection below this hides no unknown object


class Inputs(NamedTuple):
    patches: Tensor  # (B, 2·D, h, w): DINOv2's middle and last layers
    pixels: Tensor  # (B, 3, 14·h, 14·w)
    extent: Tensor  # (B, 1, 4): each image's width and height in cells, twice

    @property
    def last_patches(self) -> Tensor:
        """Returns DINOv2's last layer, as (B, h, w, D)."""
        return self.patches.chunk(2, 1)[1].permute(0, 2, 3, 1)


class DenseHead(GeneralHead):
    """Adds to the general head a logit for each class and for unknown, and the queries' content."""

    def __init__(self, channels: int, width: int, columns: int) -> None:
        super().__init__(channels)
        self.class_embed = nn.Linear(width + WIDTH, columns)
        self.content = nn.Linear(width + WIDTH, width - 1)
        nn.init.zeros_(self.class_embed.weight)
        nn.init.constant_(self.class_embed.bias, -1)

    def classify(self, outputs: GeneralOutputs, known: int) -> tuple[Tensor, Tensor]:
        """Returns each point's features, and its (B, S, K + 1) logits with unknown last."""
        neck = F.interpolate(outputs.neck, scale_factor=UPSAMPLING).flatten(2).mT
        features = torch.cat([neck, outputs.features], -1)
        logits = self.class_embed(features).float() + outputs.object_logits[..., None]
        return features, torch.cat([logits[..., :known], logits[..., -1:]], -1)


class GeneralDETR(OneToManyDETR):
    backbone: Dinov2
    is_trained: Tensor
    trained_means: Tensor
    mean_feature: Tensor
    box_margin: Tensor

    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        del self.backbone.neck  # each head has one
        width, columns = self.backbone.pretrained_shape[0], classes.unknown + 1
        self.general = GeneralHead(2 * width).requires_grad_(False)
        self.dense = DenseHead(2 * width, config.width, columns)
        self.distance, self.whitening = ClassDistance(classes.unknown, width), Whitening(width)
        # For each class, and unknown last. `models/taught_detr.py` finds the untrained classes.
        self.register_buffer("is_trained", torch.zeros(columns, dtype=torch.bool))
        # Each class's mean embedding when it was first trained, so that lessons leave its score.
        self.register_buffer("trained_means", torch.zeros(columns, width))
        self.register_buffer("mean_feature", torch.zeros(width))  # of the user's images
        # People draw boxes more or less loosely. The general head's grow by this many cells.
        self.register_buffer("box_margin", torch.zeros(()))

    def load_general_head(self) -> None:
        """Fills both heads from the file that the config names."""
        self.general.load(self.config.general_head)
        self.dense.load_state_dict(self.dense.state_dict() | self.general.state_dict())

    def inputs(self, batch: Batch) -> Inputs:
        pixels = pad_to_multiple(self.normalize(batch), PATCH)
        extent = batch.sizes.repeat(1, 2)[:, None] / PATCH
        return Inputs(self.backbone.body(pixels, batch.unpadded_sizes), pixels, extent)

    def embed(self, inputs: Inputs, boxes: Tensor) -> Tensor:
        """Returns the L2-normalised embeddings of (B, Q, 4) boxes, from DINOv2's last layer."""
        images = zip(inputs.last_patches, boxes, strict=True)
        return torch.stack([box_embedding(*image) for image in images])

    def with_margin(self, head: GeneralOutputs) -> GeneralOutputs:
        growth = torch.stack([-self.box_margin, self.box_margin]).repeat_interleave(2)
        return head._replace(boxes=head.boxes + growth)

    def run_heads(self, inputs: Inputs) -> tuple[GeneralOutputs, GeneralOutputs]:
        """Returns the outputs of the frozen head and of the fine-tuned one, at test time."""
        shared = self.general.neck_inputs(inputs.patches)
        general = self.general.from_neck_inputs(shared, inputs.pixels)
        return self.with_margin(general), self.dense.from_neck_inputs(shared, inputs.pixels)

    def general_proposals(self, inputs: Inputs) -> Proposals:
        head = self.with_margin(self.general(inputs.patches, inputs.pixels))
        return best_proposals(head, head.objectness, inputs.extent)

    def decode_from(
        self, batch: Batch, neck: Tensor, features: Tensor, anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs the decoder on queries with these points' features and these anchors."""
        padding = padding_mask(batch) if batch.padded else None
        tokens, levels = self.encoder(self.project([neck]), padding)
        content = self.dense.content(features).float()
        queries, boxes = self.decoder(tokens, levels, None, (content, anchors))
        return queries, boxes

    # Training

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        self.is_trained.fill_(True)
        inputs = self.inputs(batch)
        head = self.dense(inputs.patches, inputs.pixels)
        features, logits = self.dense.classify(head, self.known)
        proposals = best_proposals(head, logits.amax(-1).sigmoid(), inputs.extent)
        rows, corners = proposals.select(self.config.queries // 2 + 8, 0.7, exact=False)
        anchors = to_anchors(corners, inputs.extent)
        queries, boxes = self.decode_from(batch, head.neck, gather_rows(features, rows), anchors)
        losses = self.decoder_losses(queries, boxes, anchors, batch)

        unpadded = (head.points < inputs.extent[..., :2]).all(-1, keepdim=True)
        weights = F.pad(torch.ones_like(logits[0, 0, 1:]), (0, 1), value=UNKNOWN_BACKGROUND_WEIGHT)
        targets = batch.targets._replace(boxes=batch.targets.boxes / PATCH)
        box_loss, class_loss = point_losses(head, logits, targets, unpadded * weights)
        num_boxes = count_boxes(targets, batch.num_boxes)
        return losses | {"dense_boxes": box_loss / num_boxes, "dense_class": class_loss / num_boxes}

    # Inference

    def novelty(
        self, inputs: Inputs, boxes: Tensor, embeddings: Tensor, objectness: Tensor
    ) -> Tensor:
        """Returns the factor that turns the general head's objectness into an unknown score.

        An unknown object is far from every class, yet more like the known objects than like the
        images as a whole. It differs from most of its image, and it often comes in numbers.
        """
        distance = self.distance(embeddings.flatten(0, 1)).amin(1).view(boxes.shape[:2])
        whitened = self.whitening(embeddings)
        patches = self.whitening(F.normalize(inputs.last_patches.float(), dim=-1))
        with in_float32(embeddings):
            return torch.exp(
                0.8 * (distance.clamp(max=FARTHEST) - FARTHEST)
                + 0.5 * (embeddings @ self.distance.means.T).amax(-1)
                - 0.6 * embeddings @ self.mean_feature
                - 0.06 * spread(boxes, whitened, patches).log()
                + 0.07 * recurrence(boxes, whitened, objectness).log1p()
            )

    def embed_proposals(self, batch: Batch) -> Tensor:
        """Returns the embeddings of the general head's boxes, as (B, Q, D)."""
        inputs = self.inputs(batch)
        _, boxes = self.general_proposals(inputs).select(GENERAL_QUERIES, 0.6)
        return self.embed(inputs, boxes)

    def store_trained_means(self) -> None:
        """Copies the fitted mean of each class that has just been trained for the first time."""
        stored = self.trained_means[: self.known]
        is_new = self.is_trained[: self.known] & ~stored.any(1)
        stored.copy_(self.distance.means[: self.known].where(is_new[:, None], stored))

    def image_statistics(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what the whitening, `mean_feature` and `box_margin` are fitted to.

        These are the (B, Q, D) embeddings of the general head's boxes, each image's mean feature,
        and how far each true box reaches beyond the head's, which is NaN if the head misses it.
        """
        inputs = self.inputs(batch)
        general = self.general_proposals(inputs)
        embeddings = self.embed(inputs, general.select(GENERAL_QUERIES, 0.6)[1])
        means = F.normalize(inputs.last_patches.float(), dim=-1).mean((1, 2))
        true_boxes = batch.targets.boxes / PATCH
        is_close = iou(true_boxes[:, :, None], general.boxes[:, None]) > 0.3
        scores, best = (is_close * general.scores[:, None]).max(-1)
        excess = box_xyxy_to_cxcywh(true_boxes - gather_rows(general.boxes, best))[..., 2:]
        margins = (excess.mean(-1) / 2).where(batch.targets.valid & (scores > 0), torch.nan)
        return embeddings, means, margins

    def propose_unknowns(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the general head's boxes as fractions, and their scores as pseudo-labels."""
        inputs = self.inputs(batch)
        general = self.general_proposals(inputs)
        _, boxes = general.select(GENERAL_QUERIES, 0.6)
        known = F.pad(batch.targets.boxes / PATCH, (0, 0, 0, 1))  # never empty
        valid = F.pad(batch.targets.valid, (0, 1))
        embeddings, known_embeddings = self.embed(inputs, boxes), self.embed(inputs, known)
        whitened = self.whitening(embeddings)
        similarity = whitened @ self.whitening(known_embeddings).mT
        objectness = general.score_of(boxes)
        scores = objectness * self.novelty(inputs, boxes, embeddings, objectness)
        scores = scores * known_overlap(boxes, known, similarity, valid)
        return boxes / inputs.extent, lower_parts(boxes, whitened, scores).clamp(max=1)

    def last_layer(self, batch: Batch) -> Outputs:
        inputs = self.inputs(batch)
        return self.outputs_from(batch, inputs, *self.run_heads(inputs))

    def outputs_from(
        self, batch: Batch, inputs: Inputs, general: GeneralOutputs, dense: GeneralOutputs
    ) -> Outputs:
        """Returns the outputs of the known classes' queries, and then of those for any object."""
        count = self.config.queries
        features, logits = self.dense.classify(dense, self.known)
        is_trained = torch.cat([self.is_trained[: self.known], self.is_trained[-1:]])
        dense_prob = logits.sigmoid() * is_trained
        known = best_proposals(dense, dense_prob[..., :-1].amax(-1), inputs.extent)
        unknown = best_proposals(dense, dense_prob[..., -1], inputs.extent)
        agnostic = best_proposals(general, general.objectness, inputs.extent)
        selected = [
            known.select(count, 0.7),
            unknown.select(UNKNOWN_QUERIES, 0.6),
            agnostic.select(GENERAL_QUERIES, 0.6),
        ]
        rows, corners = (torch.cat(parts, 1) for parts in zip(*selected, strict=True))
        anchors = to_anchors(corners, inputs.extent)
        decoded = self.decode_from(batch, dense.neck, gather_rows(features, rows), anchors)
        outputs = self.last_heads(*decoded)

        # A trained class's probability is the geometric mean of the dense head's and the decoder's.
        decoder_prob = outputs["class"][..., : self.known].sigmoid()
        trained_prob = (gather_rows(dense_prob, rows)[..., :-1] * decoder_prob).sqrt()
        trained_prob = F.pad(trained_prob[:, :count], (0, 0, 0, rows.shape[1] - count))
        embeddings = self.embed(inputs, corners)
        whitened = self.whitening(embeddings)
        general_score, unknown_score = agnostic.score_of(corners), unknown.score_of(corners)
        # The class means have a say too: they confuse other classes than the heads do.
        likeness = whitened @ self.whitening(self.trained_means[: self.known]).T
        posterior = (likeness / MEANS_TEMPERATURE).masked_fill(~is_trained[:-1], -1e4).softmax(-1)
        class_prob = trained_prob * posterior**MEANS_WEIGHT

        objectness = (general_score + unknown_score) / (1 + is_trained[-1])
        confidence = (class_prob.amax(-1) - DOUBTFUL).relu() / (1 - DOUBTFUL)
        score = objectness * self.novelty(inputs, corners, embeddings, general_score)
        score = score * known_overlap(corners, corners, whitened @ whitened.mT, confidence)
        score = lower_parts(corners, whitened, score).clamp(max=1)
        logits = torch.cat([inverse_sigmoid(class_prob), outputs["class"][..., self.known :]], -1)
        return outputs | {"boxes": anchors, "class": logits, "unknown": score}

    def scores(self, outputs: Outputs, scoring: Scoring) -> Tensor:
        """Lowers the classes of a box that is more likely unknown, such as a queen among kings."""
        scores = super().scores(outputs, scoring)
        if scoring != "objectness":
            return scores
        known, unknown = scores[..., :-1], scores[..., -1:]
        lead = (unknown - known.amax(-1, keepdim=True)).relu()
        return torch.cat([known * (1 - lead), unknown], -1)

    def unknown_objectness(self, outputs: Outputs, best_known: Tensor) -> Tensor:
        return outputs["unknown"]

    def display_thresholds(self, scoring: Scoring) -> DisplayThresholds:
        thresholds = super().display_thresholds(scoring)
        return thresholds._replace(max_unknowns=None) if scoring == "objectness" else thresholds


def to_anchors(corners: Tensor, extent: Tensor) -> Tensor:
    """Converts corners in cells to (cx, cy, w, h) as fractions of the image."""
    return box_xyxy_to_cxcywh(corners / extent).clamp(1e-3, 0.999)
