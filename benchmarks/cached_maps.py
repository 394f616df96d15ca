"""Trains and runs the layers of a Faster R-CNN above a frozen backbone, whose maps are cached.

Every image is resized to one size, and is not augmented.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from datasets.loader import collate
from datasets.transforms import Augmentation, for_training
from engine.config.common import Schedule
from engine.runtime import Runtime
from engine.train import derived_seed, lr_factor
from engine.trainer import Trainer
from evaluation.ood import DetectedSet
from models.faster_rcnn import FasterRCNN
from models.two_stage import energy_score
from util.batch import Batch, Step, Targets
from util.files import atomic_write, cache_folder, digest, file_stamp
from util.process import progress
from util.structures import ClassSplit, OodDetections, Sample

IMAGES_AT_ONCE = 16


class CachedMaps:
    """Stands in for a detector's backbone. Its batches hold row numbers in place of pixels."""

    def __init__(
        self, model: FasterRCNN, lists: list[list[Sample]], size: tuple[int, int], runtime: Runtime
    ) -> None:
        self.size, self.runtime = size, runtime
        self.row_of = {sample.path: row for row, sample in enumerate(chain(*lists))}
        self.maps: list[tuple[Tensor, ...]] = []  # of each image, as (h, w, C) for each level
        weights = [float(weight.double().sum()) for weight in model.backbone.state_dict().values()]
        self.digest = digest([weights, model.first_stage, size, runtime.precision])
        for samples in lists:
            key = digest([self.digest, *(file_stamp(sample.path) for sample in samples)])
            path = cache_folder() / "backbone-maps-v1" / f"{key}.pt"
            if not path.exists():
                with atomic_write(path) as file:
                    torch.save(_compute_maps(model, samples, size, runtime), file)
            self.maps += zip(*torch.load(path, mmap=True, weights_only=True), strict=True)

    def __call__(self, batch: Batch, intermediates: Any = None) -> list[Tensor]:
        levels = zip(*(self.maps[row] for row in batch.images.tolist()), strict=True)
        return [torch.stack(maps).to(batch.images.device).permute(0, 3, 1, 2) for maps in levels]

    def scale(self, sample: Sample) -> Tensor:
        """Returns the factors that take a sample's boxes to the resized image."""
        return (torch.tensor(self.size) / torch.tensor(sample.size)).repeat(2)

    def batch(self, samples: Sequence[Sample]) -> Batch:
        boxes = [torch.tensor(s.boxes).float() * self.scale(s) for s in samples]
        labels = [torch.tensor(sample.labels) for sample in samples]
        valid = [torch.ones(len(sample.labels), dtype=torch.bool) for sample in samples]
        return Batch(
            images=torch.tensor([self.row_of[sample.path] for sample in samples]),
            sizes=torch.tensor([self.size] * len(samples)),
            unpadded_sizes=None,
            targets=Targets(*(pad_sequence(x, batch_first=True) for x in (boxes, labels, valid))),
        )

    def attach(self, model: FasterRCNN) -> None:
        """Makes the model read these maps in place of its backbone's."""
        model.backbone.requires_grad_(False)
        model.backbone_maps, model.first_stage = self, 0  # type: ignore[method-assign]
        self.runtime.place(model)

    def fit(
        self, model: FasterRCNN, samples: list[Sample], schedule: Schedule, seed: int
    ) -> list[dict[str, Tensor]]:
        """Trains the model, and returns each step's losses. One seed gives one order of images."""
        steps, size = schedule.steps or 0, min(schedule.batch_size, len(samples))
        rng, trainer = np.random.default_rng(seed), Trainer(model.train(), schedule, self.runtime)
        epochs = math.ceil(steps * size / len(samples))
        order = np.concatenate([rng.permutation(len(samples)) for _ in range(epochs)])
        losses = []
        for step in range(steps):
            torch.manual_seed(derived_seed(seed, step))
            batch = self.batch([samples[row] for row in order[step * size : (step + 1) * size]])
            position = Step(step, step / steps, lr_factor(schedule, step, steps, steps))
            losses.append(trainer.step([batch], position))
        return losses

    @torch.no_grad()
    def detect(self, model: FasterRCNN, samples: list[Sample], classes: ClassSplit) -> DetectedSet:
        """Returns each image's detections, with their energy as the only score."""
        found = []
        for first in range(0, len(samples), IMAGES_AT_ONCE):
            group = samples[first : first + IMAGES_AT_ONCE]
            with self.runtime.autocast():
                batch = model.eval().detect(self.batch(group).to(self.runtime.device))
            columns = batch.scores, batch.labels, batch.confidence, energy_score(batch.logits)
            rois, *values = (column.cpu().numpy() for column in (batch.rois, *columns))
            for image, sample in enumerate(group):
                rows = rois[:, 0] == image
                scores, labels, confidence, energy = (column[rows] for column in values)
                boxes = rois[rows, 1:] / self.scale(sample).numpy()
                found.append(
                    OodDetections(boxes, scores, labels, classes, confidence, {"energy": energy})
                )
        return DetectedSet(samples, found)


@torch.no_grad()
def _compute_maps(
    model: FasterRCNN, samples: list[Sample], size: tuple[int, int], runtime: Runtime
) -> list[Tensor]:
    """Returns the backbone's maps that the pyramid reads, as (N, h, w, C) each."""
    levels: list[Tensor] = []
    runtime.place(model.eval())
    for first in progress(range(0, len(samples), 4), "maps"):
        group = samples[first : first + 4]
        batch = collate([for_training(sample, Augmentation(size)) for sample in group])
        with runtime.autocast():
            maps = model.backbone_maps(batch.to(runtime.device))[model.first_stage :]
        maps = [level.permute(0, 2, 3, 1).cpu() for level in maps]
        levels = levels or [level.new_empty(len(samples), *level.shape[1:]) for level in maps]
        for level, part in zip(levels, maps, strict=True):
            level[first : first + 4] = part
    return levels
