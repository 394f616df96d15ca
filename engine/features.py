"""What objects look like to a backbone, for telling which of them belong together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.infer import infer
from engine.run import Run
from engine.runtime import Runtime
from models.backbone import Backbone, Normalize, TinyNet
from models.novelty import ClassDistance, box_embedding
from util.batch import Batch
from util.structures import Array, Sample

SIDE, TINY_SIDE = 112, 32  # of a crop: about the size at which each backbone has seen objects
AT_ONCE = 32


def pretrained_feature_maps(backbone: Backbone, batch: Batch) -> torch.Tensor:
    """(B, h, w, C), of an unpadded batch."""
    pixels = Normalize().to(batch.images.device)(batch)
    return backbone.pretrained_features(pixels).float().permute(0, 2, 3, 1)


def crops_of(image: Image.Image, boxes: Array, side: int) -> list[Image.Image]:
    low = boxes[:, :2].clip(0, np.subtract(image.size, 1))
    windows = np.hstack([low, boxes[:, 2:].clip(low + 1, image.size)]).tolist()
    return [image.resize((side, side), Image.Resampling.BICUBIC, tuple(own)) for own in windows]


def embed_crops(backbone: Backbone, image: Image.Image, boxes: Array, runtime: Runtime) -> Array:
    """(N, D) at unit length, from each box's own crop."""
    side = TINY_SIDE if isinstance(backbone, TinyNet) else SIDE
    normalize, parts = (
        Normalize().to(runtime.device),
        [np.zeros((0, backbone.pretrained_shape[0]), np.float32)],
    )
    for start in range(0, len(boxes), AT_ONCE):
        crops = torch.from_numpy(np.array(crops_of(image, boxes[start : start + AT_ONCE], side)))
        with torch.no_grad(), runtime.autocast():
            parts.append(
                backbone.describe(normalize.pixels(crops.to(runtime.device))).cpu().numpy()
            )
    return np.concatenate(parts)


MOST_IMAGES = 3000


def fit_distance(
    run: Run[Any], distance: ClassDistance, backbone: Backbone, samples: list[Sample]
) -> None:
    def describe(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
        boxes = batch.targets.boxes / backbone.pretrained_shape[1]
        each = zip(pretrained_feature_maps(backbone, batch), boxes, group, strict=True)
        return [box_embedding(own, box[: len(s.labels)]).half().cpu() for own, box, s in each]

    samples = [
        s.only(range(len(distance.means))) for s in deterministic_subset(samples, MOST_IMAGES)
    ]
    features = torch.cat(infer(describe, samples, run, "distances"))
    distance.fit(features, torch.from_numpy(np.concatenate([s.labels for s in samples])))
