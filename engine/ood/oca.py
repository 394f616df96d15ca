"""OCA's inputs beside the base boxes: class vectors, regions with embeddings, and pseudo-boxes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from datasets.staged import StagedBenchmark
from datasets.vocabulary import (
    ClassVectors,
    RegionTargets,
    read_authors_guidance,
    read_class_vectors,
    read_tags,
    tags_of_captions,
)
from engine.config.ood import OodConfig
from engine.infer import infer
from engine.ood.encoders import Encoder, open_encoder
from engine.run import Run, once
from engine.storage import load, save
from models.oca import FIRST_REGION, FIRST_TAG, OCA
from util.arrays import unit
from util.batch import Batch
from util.distributed import broadcast, get_shard, join_shards
from util.errors import UserError
from util.files import digest
from util.process import progress
from util.structures import CLIP, Array, Sample

REGIONS, CANDIDATES = 5, 32  # of the best proposals: to distil, and to choose pseudo-boxes from
CAPTIONS = "coco/annotations/captions_train2017.json"


def _save_regions(path: Path, made: list[RegionTargets]) -> None:
    parts = (torch.from_numpy(np.concatenate(part)) for part in zip(*made, strict=True))
    counts = [(len(targets.regions), len(targets.tags)) for targets in made]
    save(path, dict(zip(RegionTargets._fields, parts, strict=True)) | {"counts": counts})


class OcaInputs:
    """Made before any training, so that what is wrong with its inputs shows at once."""

    def __init__(self, run: Run[OodConfig], benchmark: StagedBenchmark) -> None:
        self.run, self.own = run, run.config.vocabulary
        self.benchmark, self.runtime = benchmark, run.runtime
        # From here on, no novel box exists.
        self.images = [sample.only(benchmark.classes.introduced(1)) for sample in benchmark.pool]
        self.tags = self._tags() if self.own.pis and not self.own.regions else {}
        for part in ("class_specific", "classagnostic_distilfeats") if self.own.regions else ():
            if not any(Path(str(self.own.regions), part).glob("*.pkl")):
                raise UserError(f"{self.own.regions} holds no {part}/*.pkl; correct --regions")
        names, encoder = benchmark.classes.names, self.own.encoder
        if self.own.class_vectors:
            self.vectors = read_class_vectors(Path(self.own.class_vectors), names)
        else:
            self.vectors = broadcast(ClassVectors([*names], self.encoder.classes(names), encoder))
        of_regions = CLIP if self.own.regions else encoder
        self.embeds = self.vectors.encoder == of_regions
        if self.own.rkd and not self.embeds:
            raise UserError(
                f"the class vectors are {self.vectors.encoder}'s, but the regions' encoder is "
                f"{of_regions}; pass the same --encoder, or --no-rkd"
            )
        if self.embeds and not self.own.regions and (self.own.rkd or self.own.pis):
            self.encoder  # noqa: B018

    @cached_property
    def encoder(self) -> Encoder:
        return open_encoder(self.own.encoder, self.benchmark, self.runtime)

    @property
    def identity(self) -> dict[str, str]:
        tags = digest((key, sorted(own)) for key, own in sorted(self.tags.items()))
        given = self.vectors.vectors.tolist() if self.own.class_vectors else []
        return {"tags": tags, "class_vectors": digest(given)}

    def _tags(self) -> dict[str, set[int]]:
        classes, source = self.benchmark.classes, self.benchmark.root / CAPTIONS
        if self.own.tags:
            tags = read_tags(source := Path(self.own.tags), self.images, classes)
        elif self.benchmark.is_synthetic:  # a drawn caption names every object, and places none
            tags = {sample.id: set(sample.labels.tolist()) for sample in self.benchmark.pool}
        elif source.exists():
            tags = tags_of_captions(source, self.images, classes)
        else:
            raise UserError(f"{source} does not exist; restore it, or pass --tags or --no-pis")
        if not tags:
            raise UserError(f"{source} tags none of the training images; check its image ids")
        return tags

    def _from_proposals(self, sample: Sample, boxes: Array) -> RegionTargets:
        tags = np.array(sorted(self.tags.get(sample.id, ())) if len(boxes) else [], np.int64)
        boxes = boxes[: CANDIDATES if len(tags) else REGIONS * self.own.rkd]
        embedded = np.zeros((0, self.vectors.vectors.shape[1]))
        if not len(boxes):
            return RegionTargets(boxes, embedded, boxes, tags)
        if self.embeds:
            embedded = unit(self.encoder.regions(sample, boxes))
            chosen = (self.vectors.vectors[tags] @ embedded.T).argmax(1)
        else:  # nothing can tell which is which, so every tag takes the largest, as in Detic
            chosen = np.full(len(tags), (boxes[:, 2:] - boxes[:, :2]).prod(1).argmax())
        count = REGIONS * self.own.rkd
        return RegionTargets(
            boxes[:count], embedded[:count].astype(np.float16), boxes[chosen], tags
        )

    def _make(self, model: OCA) -> list[RegionTargets]:
        if self.own.regions:
            folder, mine = Path(self.own.regions), progress(get_shard(self.images), "regions")
            return join_shards(
                [read_authors_guidance(folder, s, self.benchmark.classes) for s in mine]
            )

        def propose(batch: Batch, samples: Sequence[Sample]) -> list[RegionTargets]:
            maps = model.enhanced_maps(batch)
            found = zip(samples, model.rpn.propose(model.rpn(maps), batch.sizes), strict=True)
            scale = np.tile(np.divide(samples[0].size, batch.sizes[0].tolist()), 2)
            return [self._from_proposals(s, boxes.cpu().numpy() * scale) for s, boxes in found]

        model.eval()
        return infer(propose, self.images, self.run, "regions")

    def prepare(self, model: OCA, path: Path) -> tuple[list[Sample], list[Sample]]:
        """The box images and the tagged ones, each with its regions. The first call's are kept in
        `path`, and the model gets their embeddings."""
        stored = load(once(path, lambda: self._make(model), _save_regions))
        model.region_embeddings = stored["embeddings"].to(self.runtime.device, torch.float16)
        regions, pseudo_boxes, tags = (
            stored[n].numpy() for n in ("regions", "pseudo_boxes", "tags")
        )
        ends, boxed, tagged = np.cumsum([(0, 0), *stored["counts"]], 0), [], []
        for sample, (first, low), (end, high) in zip(self.images, ends, ends[1:], strict=False):
            own = sample.with_objects(regions[first:end], FIRST_REGION + np.arange(first, end))
            if len(sample.labels):
                boxed.append(sample.joined(own))
            if high > low:
                tagged.append(
                    own.joined(own.with_objects(pseudo_boxes[low:high], FIRST_TAG + tags[low:high]))
                )
        if self.own.rkd and not len(regions):
            raise UserError("no training image has a region; check --regions, or pass --no-rkd")
        if self.own.pis and not tagged:
            raise UserError("no training image has a pseudo-box; check --regions, or pass --no-pis")
        return boxed, tagged
