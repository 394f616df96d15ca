"""Fitting a detector's `ClassDistance`, on the true boxes of its training images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from datasets.benchmark import fixed_sample
from datasets.transforms import ImageConfig
from engine.features import general_maps
from engine.infer import infer
from engine.runtime import Hardware
from models.backbone import Backbone
from models.novelty import ClassDistance, looks
from util.batch import Batch
from util.structures import Sample

MOST_IMAGES = 3000


def fit_distance(
    distance: ClassDistance,
    backbone: Backbone,
    samples: list[Sample],
    images: ImageConfig,
    hardware: Hardware,
) -> None:
    def describe(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
        boxes = batch.targets.boxes / backbone.general_layout[1]
        each = zip(general_maps(backbone, batch), boxes, group, strict=True)
        return [looks(own, box[: len(s.labels)]).half().cpu() for own, box, s in each]

    samples = [s.only(range(len(distance.means))) for s in fixed_sample(samples, MOST_IMAGES)]
    features = torch.cat(infer(describe, samples, images, hardware, "distances"))
    distance.fit(features, torch.from_numpy(np.concatenate([s.labels for s in samples])))
