"""iOD's image store, and the step that trains its warp layer on the stores alone."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datasets.loader import BatchSpec, load_step
from datasets.transforms import sample_augmentation
from engine.config.ood import OodConfig
from engine.runtime import Runtime
from engine.trainer import make_optimizer
from models.iod import IOD
from util.batch import Batch, Step
from util.distributed import all_reduce, get_shard, world_size
from util.structures import Sample, from_records, to_records


class WarpStep:
    """Runs before each step. Every process keeps the same image store, of which
    `earlier` is the part that an earlier stage filled."""

    def __init__(
        self, model: IOD, earlier: list[Sample], config: OodConfig, runtime: Runtime
    ) -> None:
        self.model, self.earlier, self.config, self.runtime = model, earlier, config, runtime
        most = config.incremental.stored_images
        self.queues = [deque[Sample](maxlen=most) for _ in range(model.classes)]
        self.optimizer = make_optimizer([{"params": [model.warp_layer]}], config.train_second)

    @property
    def images(self) -> list[Sample]:
        return self.earlier + [sample for queue in self.queues for sample in queue]

    def state_dict(self) -> dict[str, Any]:
        return {"queues": [*map(to_records, self.queues)], "moments": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["moments"])
        for queue, records in zip(self.queues, state["queues"], strict=True):
            queue.clear()
            queue.extend(from_records(records))

    def __call__(self, batches: list[Batch], step: Step) -> tuple[list[Batch], dict[str, Tensor]]:
        rng, own = np.random.default_rng([self.config.run.seed, step.number]), self.model.own
        for sample in step.samples:
            self.queues[rng.choice(sample.labels)].append(sample)
        if self.model.stage == 2 and own.warp and (step.number + 1) % own.warp_every == 0:
            self._warp_step(self._stored_features(rng), step.lr_factor)
        return batches, {}

    @torch.no_grad()
    def _stored_features(self, rng: np.random.Generator) -> list[Tensor]:
        """This process's share of the feature store: pooled features, labels and box targets."""
        images = [
            (s, sample_augmentation(s, self.config.images, rng, self._view(rng)))
            for s in self.images
        ]
        images = sorted(get_shard(images), key=lambda image: image[1].size)
        at_once = min(32, self.runtime.images_at_once(self.config.images.short_side))
        most, store = -(-self.model.own.stored_features // world_size()), list[Tensor]()
        for start in range(0, len(images), at_once):
            (batch,) = load_step([BatchSpec(images[start : start + at_once], 1)])
            with self.runtime.autocast():
                regions = self.model.regions(batch.to(self.runtime.device))
            rows = newest(regions.labels, most)
            pooled = self.model.pool(regions.enhanced, regions.rois[rows])
            new = pooled, regions.labels[rows], regions.offsets[rows]
            store = (
                [torch.cat(parts) for parts in zip(store, new, strict=True)] if store else [*new]
            )
            kept = newest(store[1], most)
            store = [part[kept] for part in store]
        return store

    def _view(self, rng: np.random.Generator) -> int | None:
        return int(rng.integers(2)) if self.config.images.views else None  # those that are cached

    def _warp_step(self, store: list[Tensor], lr_factor: float) -> None:
        model, layer = self.model, self.model.warp_layer.requires_grad_()
        grad = torch.zeros_like(layer)
        scale = 1024 if self.runtime.precision == "fp16" else 1  # or much of it would round to 0
        for pooled, labels, offsets in zip(*(part.split(256) for part in store), strict=True):
            with self.runtime.autocast():
                _, features = model.box_head(pooled)
                losses = model.head_losses(features, model.classify(features), labels, offsets)
            share = scale * len(labels) / len(store[1]) / world_size()
            grad += torch.autograd.grad(share * (losses["class"] + losses["box"]), layer)[0]
        grad.copy_(all_reduce(grad.contiguous()) / scale)
        layer.grad = grad.nan_to_num_(0, 0, 0)  # 16 bits can overflow
        self.optimizer.param_groups[0]["lr"] = self.config.train_second.lr * lr_factor
        self.optimizer.step()
        layer.requires_grad_(False).grad = None


def newest(labels: Tensor, most: int) -> Tensor:
    """A mask of each label's last `most` entries."""
    same = torch.nn.functional.one_hot(labels, int(labels.max()) + 1 if len(labels) else 1)
    return (same.flip(0).cumsum(0).flip(0) * same).sum(1) <= most
