"""The general box head (ours): boxes around objects of any class, from frozen DINOv2 features.

It predicts at twice the resolution of the patches, and also reads the pixels, so that it finds
objects about as small as one patch. `scripts/train_general_head.py` made the packaged weights.

B images, S points, T targets. Boxes are corners, in cells of DINOv2's map.
"""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.assignment import (
    centre_prior,
    dense_box_losses,
    normalize_per_target,
    point_grid,
    task_aligned_assignment,
)
from models.backbone import Neck, conv_unit
from models.criterion import quality_focal_loss
from models.dinov2 import PATCH
from models.layers import PRIOR_LOGIT, Linear, product_dtype
from util.batch import Targets
from util.box_ops import gather_rows, iou
from util.errors import UserError, first_line

PACKAGED_WEIGHTS = Path(__file__).with_suffix(".safetensors")
NECK_WIDTH, WIDTH = 96, 48
UPSAMPLING = 2
RADIUS = 3  # of the neighbourhood that each patch is compared with, in cells
AFFINITY_SCALE = 6  # brings the cosines to about the size of the features
CHANNEL_DROPOUT = 0.2
TEST_CENTRING = 0.3  # the share of the image's mean feature that is taken away at test time


class GeneralOutputs(NamedTuple):
    points: Tensor  # (S, 2)
    boxes: Tensor  # (B, S, 4)
    iou_logits: Tensor  # (B, S): the box's IoU, if the point lies on an object
    object_logits: Tensor  # (B, S): the same, but 0 on background and on all but the best points
    neck: Tensor  # (B, 96, h, w)
    features: Tensor  # (B, S, 48)

    @property
    def objectness(self) -> Tensor:
        """Returns each box's class-agnostic score, as (B, S).

        It rests more on the predicted IoU, which never learns that anything is background.
        """
        return self.iou_logits.sigmoid() * self.object_logits.sigmoid() ** (1 / 3)


def local_affinities(features: Tensor) -> Tensor:
    """Returns each cell's cosine similarity to its 7 x 7 neighbours, as (B, h, w, 49).

    They outline an object of any kind, even one whose features the head has never met.
    """
    features = F.normalize(features, dim=-1, eps=1e-4).to(product_dtype(features))
    height, width = features.shape[1:3]
    padded = F.pad(features, (0, 0, RADIUS, RADIUS, RADIUS, RADIUS))
    offsets = torch.arange(2 * RADIUS + 1, device=features.device)
    neighbours = torch.arange(width, device=features.device)[:, None] + offsets
    affinities = []
    for row in range(2 * RADIUS + 1):
        products = features @ padded[:, row : row + height].mT  # (B, h, w, w + 6)
        affinities.append(products.gather(-1, neighbours.expand(*products.shape[:2], -1, -1)))
    return torch.cat(affinities, -1)


class GeneralHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.neck = Neck(channels + 2 * (2 * RADIUS + 1) ** 2, NECK_WIDTH)
        self.upsample = Linear(NECK_WIDTH, UPSAMPLING**2 * WIDTH)
        stem = nn.Conv2d(3, WIDTH, 11, PATCH // UPSAMPLING, 2, bias=False)
        self.stem = nn.Sequential(stem, nn.GroupNorm(4, WIDTH), nn.ReLU(inplace=True))
        self.norm = nn.GroupNorm(4, WIDTH)
        self.fuse = conv_unit(WIDTH, WIDTH)
        self.hidden, self.output = Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 6)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.output.bias[-1], PRIOR_LOGIT)

    def neck_inputs(self, patches: Tensor) -> Tensor:
        """Joins the (B, C, h, w) features to their affinities.

        The image's mean feature mostly tells its domain. Training takes a random share of it away,
        so that the head does not rely on it.
        """
        patches = patches.permute(0, 2, 3, 1)
        unpadded = patches[..., :1] != 0
        mean = patches.sum((1, 2), keepdim=True) / unpadded.sum((1, 2), keepdim=True).clamp(min=1)
        centred = patches - mean * unpadded
        affinities = [AFFINITY_SCALE * local_affinities(layer) for layer in centred.chunk(2, -1)]
        if self.training:
            patches = patches.lerp(centred, torch.rand_like(mean[..., :1]))
            patches = patches * F.dropout(torch.ones_like(mean), CHANNEL_DROPOUT)
        else:
            patches = patches.lerp(centred, TEST_CENTRING)
        return torch.cat([patches, *affinities], -1).permute(0, 3, 1, 2)

    def forward(self, patches: Tensor, pixels: Tensor) -> GeneralOutputs:
        """Takes `PatchFeatures`' map, and the normalised pixels that it was computed from."""
        return self.from_neck_inputs(self.neck_inputs(patches), pixels)

    def from_neck_inputs(self, inputs: Tensor, pixels: Tensor) -> GeneralOutputs:
        neck = self.neck(inputs)
        coarse = self.upsample(neck.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = self.norm(F.pixel_shuffle(coarse, UPSAMPLING)) + self.stem(pixels)
        x = x + self.fuse(x)
        features = x.flatten(2).mT
        outputs = self.output(self.hidden(features).relu()).float()
        points = point_grid(x.shape[2], x.shape[3], x.device) / UPSAMPLING
        before, after = (1.5 * outputs[..., :4].clamp(-4, 4).exp()).chunk(2, -1)
        boxes = torch.cat([points - before, points + after], -1)
        return GeneralOutputs(points, boxes, outputs[..., 4], outputs[..., 5], neck, features)

    def load(self, source: str) -> None:
        """Loads a file of the training script's, or with "packaged" the weights that we ship."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        path = PACKAGED_WEIGHTS if source == "packaged" else Path(source)
        try:
            self.load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"{path} is not a general box head for this backbone ({first_line(error)}); pass "
                "--general-head with a file of scripts/train_general_head.py, packaged, or none"
            ) from error


def point_losses(
    outputs: GeneralOutputs, logits: Tensor, targets: Targets, background_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the summed box loss, and the summed loss of the (B, S, K) class logits.

    `targets` are in cells. Where a point lies on no target, its logits count with
    `background_weights`, which broadcast to them.
    """
    valid = F.pad(targets.valid, (0, 1))[..., None]  # one slot more, so that T is never 0
    labels = F.pad(targets.labels, (0, 1)).clamp(max=logits.shape[-1] - 1)
    boxes = F.pad(targets.boxes, (0, 0, 0, 1))
    with torch.no_grad():  # (B, T, S) each
        prior = centre_prior(UPSAMPLING * outputs.points, UPSAMPLING * boxes) * valid
        overlaps = iou(outputs.boxes[:, None], boxes[:, :, None]) * valid
        scores = gather_rows(logits.mT, labels).sigmoid()
        assigned = task_aligned_assignment(prior, overlaps, scores)
    weights = normalize_per_target(prior) + normalize_per_target(assigned.alignment)
    box_loss, _ = dense_box_losses(outputs.boxes, outputs.iou_logits, boxes, overlaps, weights)

    classes = torch.arange(logits.shape[-1], device=labels.device)
    quality = assigned.quality[..., None]
    wanted = (labels.gather(1, assigned.target)[..., None] == classes) * quality
    class_loss = quality_focal_loss(logits, wanted) * background_weights.where(quality == 0, 1)
    return box_loss.sum(), 0.6 * class_loss.sum()
