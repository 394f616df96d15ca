"""Embeds boxes with a pretrained backbone, and fits the statistics of those embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.infer import infer
from engine.run import Run
from engine.runtime import Runtime
from models.backbone import Backbone, Normalize, TinyNet
from models.general_detr import GeneralDETR
from models.novelty import ClassDistance, box_embedding
from util.batch import Batch
from util.structures import Array, Sample

SIDE, TINY_SIDE = 112, 32  # of a crop: about the size at which each backbone has seen objects
AT_ONCE = 32
DISTANCE_IMAGES, WHITENING_IMAGES = 3000, 100  # the most that each is fitted on
MARGIN_PRIOR, MAX_MARGIN = 10, 0.3  # boxes, and cells


def pretrained_feature_maps(backbone: Backbone, batch: Batch) -> torch.Tensor:
    """Returns the backbone's pretrained features of an unpadded batch, as (B, h, w, C)."""
    pixels = Normalize().to(batch.images.device)(batch)
    return backbone.pretrained_features(pixels).float().permute(0, 2, 3, 1)


def crops_of(image: Image.Image, boxes: Array, side: int) -> list[Image.Image]:
    low = boxes[:, :2].clip(0, np.subtract(image.size, 1))
    windows = np.hstack([low, boxes[:, 2:].clip(low + 1, image.size)]).tolist()
    return [image.resize((side, side), Image.Resampling.BICUBIC, tuple(box)) for box in windows]


def embed_crops(backbone: Backbone, image: Image.Image, boxes: Array, runtime: Runtime) -> Array:
    """Returns the L2-normalised embedding of each box's crop, as (N, D)."""
    side = TINY_SIDE if isinstance(backbone, TinyNet) else SIDE
    normalize = Normalize().to(runtime.device)
    parts = [np.zeros((0, backbone.pretrained_shape[0]), np.float32)]
    for start in range(0, len(boxes), AT_ONCE):
        crops = torch.from_numpy(np.array(crops_of(image, boxes[start : start + AT_ONCE], side)))
        with torch.no_grad(), runtime.autocast():
            parts.append(
                backbone.describe(normalize.pixels(crops.to(runtime.device))).cpu().numpy()
            )
    return np.concatenate(parts)


def fit_distance(
    run: Run[Any], distance: ClassDistance, backbone: Backbone, samples: list[Sample]
) -> None:
    """Fits the class means and their shared covariance to the embeddings of the true boxes."""

    def embed(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
        maps = pretrained_feature_maps(backbone, batch)
        boxes = batch.targets.boxes / backbone.pretrained_shape[1]
        return [
            box_embedding(maps[index], boxes[index, : len(sample.labels)]).half().cpu()
            for index, sample in enumerate(group)
        ]

    known = range(len(distance.means))
    samples = [sample.only(known) for sample in deterministic_subset(samples, DISTANCE_IMAGES)]
    features = torch.cat(infer(embed, samples, run, "distances"))
    labels = torch.from_numpy(np.concatenate([sample.labels for sample in samples]))
    images = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    distance.fit(features, labels)
    distance.fit_limit(features, labels, torch.from_numpy(images))


def fit_statistics(run: Run[Any], model: GeneralDETR, samples: list[Sample]) -> None:
    """Fits the class statistics, and for a first task those of all of the general head's boxes."""
    fit_distance(run, model.eval().distance, model.backbone, samples)
    model.store_trained_means()
    if model.known > model.classes.known(1):  # closed-form classes must keep their scores
        return

    def measure(batch: Batch, group: Sequence[Sample]) -> list[tuple[Tensor, Tensor, Tensor]]:
        return list(zip(*(x.cpu() for x in model.image_statistics(batch)), strict=True))

    known = range(model.known)
    samples = [sample.only(known) for sample in deterministic_subset(samples, WHITENING_IMAGES)]
    model.box_margin.zero_()
    embeddings, means, margins = zip(*infer(measure, samples, run, "whitening"), strict=True)
    model.whitening.fit(torch.cat(embeddings))
    model.mean_feature.copy_(F.normalize(torch.stack(means).mean(0), dim=0))
    # The zeros keep a few boxes from deciding it.
    margin = torch.cat([*margins, torch.zeros(MARGIN_PRIOR)]).nanmedian()
    model.box_margin.copy_(margin.clamp(0, MAX_MARGIN))
