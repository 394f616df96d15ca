"""OCA's stages, and its inputs beside the base boxes: class vectors, tags and regions."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from datasets.loader import TaggedImages
from datasets.staged import StagedBenchmark
from datasets.vocabulary import (
    ClassVectors,
    RegionTargets,
    read_authors_guidance,
    read_class_vectors,
    read_tags,
    tags_of_captions,
)
from engine.build import build_host
from engine.checks import require_batches
from engine.config.ood import OodConfig
from engine.infer import infer
from engine.ood.encoders import Encoder, open_encoder
from engine.ood.stages import StageResult
from engine.preflight import preflight
from engine.run import Run, once
from engine.storage import load, save
from engine.train import fit
from models.c4 import C4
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


class OcaHost:
    """Learns the base classes' boxes in stage 1, adds RKD in stage 2, and adds PIS in stage 3."""

    def __init__(self, run: Run[OodConfig], benchmark: StagedBenchmark) -> None:
        self.config, self.benchmark = run.config, benchmark
        self.inputs = OcaInputs(run, benchmark)
        self.images, self.identity = self.inputs.images, self.inputs.identity()
        self.stages = [1]
        if run.config.vocabulary.rkd:
            self.stages.append(2)
        if run.config.vocabulary.pis:
            self.stages.append(3)
            require_batches({"caption-batch": run.config.vocabulary.caption_batch})
        encoder = self.inputs.class_vectors.encoder
        if run.start and run.start.provenance["encoder"] != encoder:
            raise UserError(
                f"{run.start.path} learnt vectors of {run.start.provenance['encoder']}, not of "
                f"{encoder}; pass the same --encoder or --class-vectors"
            )

    def build_model(self) -> C4:
        vectors = torch.from_numpy(self.inputs.class_vectors.vectors)
        return build_host(self.config, self.benchmark.classes, vectors)

    def train_stage(self, run: Run[OodConfig], model: OCA) -> StageResult:
        stage, config, vectors = model.stage, self.config, self.inputs.class_vectors
        once(run.folder / "class_vectors.npz", lambda: vectors, _save_vectors)
        samples = base_images = self.benchmark.train(1)
        tagged = None
        if stage == 1:
            preflight(run, model, samples, config.schedule(stage))
        else:
            samples, with_tags = self.inputs.with_regions(model, run.folder / "stages/regions.pt")
        if stage == 3:
            images = config.images.scaled(config.vocabulary.caption_scale)
            tagged = TaggedImages(with_tags, images, config.vocabulary.caption_batch)
        fit(model, samples, config.schedule(stage), run, f"stage{stage}", tagged=tagged)
        return StageResult(base_images, exemplars=[], provenance={"encoder": vectors.encoder})


class OcaInputs:
    """Reads and checks OCA's inputs before any training, so that a wrong one shows at once."""

    def __init__(self, run: Run[OodConfig], benchmark: StagedBenchmark) -> None:
        self.run, self.benchmark = run, benchmark
        self.config = config = run.config.vocabulary
        # From here on, no novel box exists.
        self.images = [sample.only(benchmark.classes.introduced(1)) for sample in benchmark.pool]
        self.tags = self._read_tags() if config.pis and not config.regions else {}
        if config.regions:
            for part in ("class_specific", "classagnostic_distilfeats"):
                if not any(Path(config.regions, part).glob("*.pkl")):
                    raise UserError(f"{config.regions} holds no {part}/*.pkl; correct --regions")
        self.class_vectors = self._class_vectors()

        region_encoder = CLIP if config.regions else config.encoder
        self.same_encoder = self.class_vectors.encoder == region_encoder
        if config.rkd and not self.same_encoder:
            raise UserError(
                f"the class vectors are {self.class_vectors.encoder}'s, but the regions' encoder "
                f"is {region_encoder}; pass the same --encoder, or --no-rkd"
            )
        if self.same_encoder and not config.regions and (config.rkd or config.pis):
            _ = self.encoder  # if it cannot be loaded, that shows now and not after stage 1

    @cached_property
    def encoder(self) -> Encoder:
        return open_encoder(self.config.encoder, self.benchmark, self.run.runtime)

    def identity(self) -> dict[str, str]:
        """Returns the digests of the tags and of given class vectors, in place of their paths."""
        tags = digest((image, sorted(labels)) for image, labels in sorted(self.tags.items()))
        given = self.class_vectors.vectors.tolist() if self.config.class_vectors else []
        return {"tags": tags, "class_vectors": digest(given)}

    def with_regions(self, model: OCA, path: Path) -> tuple[list[Sample], list[Sample]]:
        """Returns the images with base boxes and those with tags, each with its regions.

        The regions are made once and kept in `path`. The model gets their embeddings.
        """
        stored = load(once(path, lambda: self._make_regions(model), _save_regions))
        model.region_embeddings = stored["embeddings"].to(model.device, torch.float16)
        regions, pseudo_boxes = stored["regions"].numpy(), stored["pseudo_boxes"].numpy()
        region_labels = FIRST_REGION + np.arange(len(regions))
        tag_labels = FIRST_TAG + stored["tags"].numpy()

        with_boxes, with_tags = [], []
        region_rows = tag_rows = slice(0, 0)
        for sample, (num_regions, num_tags) in zip(self.images, stored["counts"], strict=True):
            region_rows = slice(region_rows.stop, region_rows.stop + num_regions)
            tag_rows = slice(tag_rows.stop, tag_rows.stop + num_tags)
            regions_alone = sample.with_objects(regions[region_rows], region_labels[region_rows])
            if len(sample.labels):
                with_boxes.append(sample.joined(regions_alone))
            if num_tags:
                tags_alone = sample.with_objects(pseudo_boxes[tag_rows], tag_labels[tag_rows])
                with_tags.append(regions_alone.joined(tags_alone))
        if self.config.rkd and not len(regions):
            raise UserError("no training image has a region; check --regions, or pass --no-rkd")
        if self.config.pis and not with_tags:
            raise UserError("no training image has a pseudo-box; check --regions, or pass --no-pis")
        return with_boxes, with_tags

    def _class_vectors(self) -> ClassVectors:
        names = self.benchmark.classes.names
        if self.config.class_vectors:
            given = read_class_vectors(Path(self.config.class_vectors), names)
            is_same_encoder = given.encoder == _without_folder(self.config.encoder)
            return given._replace(encoder=self.config.encoder) if is_same_encoder else given
        vectors = broadcast(self.encoder.classes(names))
        return ClassVectors(list(names), vectors, self.config.encoder)

    def _read_tags(self) -> dict[str, set[int]]:
        """Returns the labels that each image is tagged with, by its id."""
        classes = self.benchmark.classes
        source = Path(self.config.tags or self.benchmark.root / CAPTIONS)
        if self.config.tags:
            tags = read_tags(source, self.images, classes)
        elif self.benchmark.is_synthetic:  # a scene's caption names every object, and places none
            tags = {sample.id: set(sample.labels.tolist()) for sample in self.benchmark.pool}
        elif source.exists():
            tags = tags_of_captions(source, self.images, classes)
        else:
            raise UserError(f"{source} does not exist; restore it, or pass --tags or --no-pis")
        if not tags:
            raise UserError(f"{source} tags none of the training images; check its image ids")
        return tags

    def _make_regions(self, model: OCA) -> list[RegionTargets]:
        """Returns each image's regions and pseudo-boxes: the authors', or from the model's RPN."""
        if self.config.regions:
            folder, classes = Path(self.config.regions), self.benchmark.classes
            local = progress(get_shard(self.images), "regions")
            return join_shards([read_authors_guidance(folder, sample, classes) for sample in local])

        def propose(batch: Batch, samples: Sequence[Sample]) -> list[RegionTargets]:
            proposals = model.rpn.propose(model.rpn(model.enhanced_maps(batch)), batch.sizes)
            scale = np.tile(np.divide(samples[0].size, batch.sizes[0].tolist()), 2)
            return [
                self._from_proposals(sample, boxes.cpu().numpy() * scale)
                for sample, boxes in zip(samples, proposals, strict=True)
            ]

        model.eval()
        return infer(propose, self.images, self.run, "regions")

    def _from_proposals(self, sample: Sample, boxes: Array) -> RegionTargets:
        """Takes an image's best proposals as regions, and gives each tag the one most like it."""
        vectors = self.class_vectors.vectors
        tags = np.array(sorted(self.tags.get(sample.id, ())) if len(boxes) else [], np.int64)
        num_regions = REGIONS if self.config.rkd else 0
        boxes = boxes[: CANDIDATES if len(tags) else num_regions]
        embeddings = np.zeros((0, vectors.shape[1]))
        if not len(boxes):
            return RegionTargets(boxes, embeddings, boxes, tags)
        if self.same_encoder:
            embeddings = unit(self.encoder.regions(sample, boxes))
            chosen = (vectors[tags] @ embeddings.T).argmax(1)
        else:  # nothing can tell which is which, so every tag takes the largest, as in Detic
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
            chosen = np.full(len(tags), areas.argmax())
        embeddings = embeddings[:num_regions].astype(np.float16)
        return RegionTargets(boxes[:num_regions], embeddings, boxes[chosen], tags)


def _without_folder(encoder: str) -> str:
    """Returns an encoder's name, with a digest in place of an absolute path's folder."""
    path = Path(encoder)
    return f"{path.name}-{digest([encoder])[:8]}" if path.is_absolute() else encoder


def _save_vectors(path: Path, vectors: ClassVectors) -> None:
    vectors._replace(encoder=_without_folder(vectors.encoder)).save(path)


def _save_regions(path: Path, by_image: list[RegionTargets]) -> None:
    """Saves all images' arrays joined, with each image's numbers of regions and tags."""
    fields = zip(RegionTargets._fields, zip(*by_image, strict=True), strict=True)
    joined = {name: torch.from_numpy(np.concatenate(arrays)) for name, arrays in fields}
    counts = [(len(targets.regions), len(targets.tags)) for targets in by_image]
    save(path, joined | {"counts": counts})
