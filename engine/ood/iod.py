"""iOD's stages, its image store, and the step that trains its warp layer on that store alone."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datasets.loader import BatchSpec, load_step
from datasets.staged import StagedBenchmark
from datasets.transforms import Augmentation, sample_augmentation
from engine.build import build_host
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig
from engine.ood.stages import StageResult
from engine.preflight import preflight
from engine.run import Run
from engine.runtime import Runtime
from engine.train import fit
from engine.trainer import make_optimizer
from models.c4 import C4
from models.iod import IOD
from util.batch import Batch, Step
from util.distributed import all_reduce, get_shard, world_size
from util.structures import Sample, from_records, relocated, to_records

IMAGES_AT_ONCE, ROIS_AT_ONCE = 32, 256


class IodHost:
    """Learns the old classes in stage 1 and the new ones in stage 2, and rehearses in stage 3."""

    def __init__(self, run: Run[OodConfig], benchmark: StagedBenchmark) -> None:
        self.config, self.benchmark, self.images = run.config, benchmark, benchmark.pool
        self.stages = [1, 2] if run.config.incremental.rehearsal == "none" else [1, 2, 3]
        self.identity: dict[str, Any] = {}

    def build_model(self) -> C4:
        return build_host(self.config, self.benchmark.classes, vectors=None)

    def train_stage(self, run: Run[OodConfig], model: IOD) -> StageResult:
        stage, incremental = model.stage, self.config.incremental
        schedule = self.config.schedule(stage)
        store = self._stored_images(run.start) if run.start else []
        if stage == 3:
            fresh = incremental.rehearsal == "fresh"
            samples = self.benchmark.rehearsal(incremental.stored_images) if fresh else store
            fit(model, samples, schedule, run, "stage3")
            return StageResult(samples, exemplars=[], provenance={})

        samples = self.benchmark.train(stage)
        warp_step = WarpStep(model, samples, store, self.config, run.runtime)
        if stage == 2 and incremental.distil:
            model.keep_teacher()
        preflight(run, model, samples, schedule)
        fit(model, samples, schedule, run, f"stage{stage}", before_step=warp_step)
        return StageResult(samples, exemplars=warp_step.images, provenance={})

    def _stored_images(self, start: Checkpoint[OodConfig]) -> list[Sample]:
        """Returns the image store. Where its folder has no copy, the benchmark's image is used."""
        store = start.exemplars or []
        missing = {sample.id for sample in store if not sample.path.exists()}
        store = relocated(store, (sample for sample in self.images if sample.id in missing))
        check_images(store)
        return store


class StoredRoIs(NamedTuple):
    """Holds iOD's feature store: the RoIs of the stored images that a warp step trains on."""

    pooled: Tensor  # (R, C, p, p)
    labels: Tensor  # (R,)
    target_deltas: Tensor  # (R, 4)


class WarpStep:
    """Adds each step's images to the image store, and in stage 2 trains the warp layer on it.

    Every process keeps the same store. `samples` are the stage's training images, and `earlier`
    is the part of the store that an earlier stage filled.
    """

    def __init__(
        self,
        model: IOD,
        samples: list[Sample],
        earlier: list[Sample],
        config: OodConfig,
        runtime: Runtime,
    ) -> None:
        self.model, self.config, self.runtime = model, config, runtime
        self.samples, self.earlier = samples, earlier
        length = config.incremental.stored_images
        self.queues = [deque[Sample](maxlen=length) for _ in range(model.classes)]
        self.optimizer = make_optimizer([{"params": [model.warp_layer]}], config.train_second)

    @property
    def images(self) -> list[Sample]:
        return self.earlier + [sample for queue in self.queues for sample in queue]

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimiser's state and the queues, without paths: the data may move."""
        queues = [[record | {"path": ""} for record in to_records(queue)] for queue in self.queues]
        return {"queues": queues, "moments": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["moments"])
        for queue, records in zip(self.queues, state["queues"], strict=True):
            queue.clear()
            queue.extend(relocated(from_records(records), self.samples))

    def __call__(self, batches: list[Batch], step: Step) -> tuple[list[Batch], dict[str, Tensor]]:
        incremental = self.config.incremental
        rng = np.random.default_rng([self.config.run.seed, step.number])
        for sample in step.samples:
            self.queues[rng.choice(sample.labels)].append(sample)
        is_due = (step.number + 1) % incremental.warp_every == 0
        if self.model.stage == 2 and incremental.warp and is_due:
            self._train_warp_layer(self._stored_rois(rng), step.lr_factor)
        return batches, {}

    def _augmentation(self, sample: Sample, rng: np.random.Generator) -> Augmentation:
        images = self.config.images
        view = int(rng.integers(2)) if images.views else None  # the first two views are cached
        return sample_augmentation(sample, images, rng, view)

    @torch.no_grad()
    def _stored_rois(self, rng: np.random.Generator) -> StoredRoIs | None:
        """Returns this process's share of the feature store, or None if it has no image."""
        images = [(sample, self._augmentation(sample, rng)) for sample in self.images]
        images = sorted(get_shard(images), key=lambda image: image[1].size)
        at_once = min(IMAGES_AT_ONCE, self.runtime.images_at_once(self.config.images.short_side))
        per_class = math.ceil(self.config.incremental.stored_features / world_size())
        store = None
        for start in range(0, len(images), at_once):
            (batch,) = load_step([BatchSpec(images[start : start + at_once], 1)])
            with self.runtime.autocast():
                sampled = self.model.sampled_rois(batch.to(self.runtime.device))
            keep = newest(sampled.labels, per_class)
            pooled = self.model.pool(sampled.enhanced, sampled.rois[keep])
            rois = StoredRoIs(pooled, sampled.labels[keep], sampled.target_deltas[keep])
            if store is not None:
                rois = StoredRoIs(*map(torch.cat, zip(store, rois, strict=True)))
            keep = newest(rois.labels, per_class)
            store = StoredRoIs(*(tensor[keep] for tensor in rois))
        return store

    def _train_warp_layer(self, store: StoredRoIs | None, lr_factor: float) -> None:
        layer = self.model.warp_layer.requires_grad_()
        loss_scale = 1024 if self.runtime.precision == "fp16" else 1  # or gradients would underflow
        grad = self._gradient(store, loss_scale) if store else torch.zeros_like(layer)
        grad.copy_(all_reduce(grad.contiguous()) / loss_scale)
        layer.grad = grad.nan_to_num_(0, 0, 0)  # 16 bits can overflow
        self.optimizer.param_groups[0]["lr"] = self.config.train_second.lr * lr_factor
        self.optimizer.step()
        layer.requires_grad_(False).grad = None

    def _gradient(self, store: StoredRoIs, loss_scale: float) -> Tensor:
        """Returns this process's share of the gradient of the box head's losses on the store."""
        model = self.model
        grad = torch.zeros_like(model.warp_layer)
        chunks = (tensor.split(ROIS_AT_ONCE) for tensor in store)
        for pooled, labels, target_deltas in zip(*chunks, strict=True):
            with self.runtime.autocast():
                _, features = model.box_head(pooled)
                losses = model.head_losses(
                    features, model.classify(features), labels, target_deltas
                )
            weight = loss_scale * len(labels) / len(store.labels) / world_size()
            loss = weight * (losses["class"] + losses["box"])
            grad += torch.autograd.grad(loss, model.warp_layer)[0]
        return grad


def newest(labels: Tensor, count: int) -> Tensor:
    """Returns a mask of each label's last `count` entries."""
    one_hot = F.one_hot(labels, int(labels.max()) + 1 if len(labels) else 1)
    position_from_end = (one_hot.flip(0).cumsum(0).flip(0) * one_hot).sum(1)
    return position_from_end <= count
