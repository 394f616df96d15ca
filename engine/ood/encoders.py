"""Class names and image regions to vectors in one space, for open-vocabulary detection."""

import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from datasets.benchmark import deterministic_subset
from datasets.staged import StagedBenchmark
from engine.features import crops_of, embed_crops
from engine.runtime import Runtime
from models.backbone import build_backbone
from models.pretrained import load_pretrained
from util.boxes import iou
from util.errors import UserError, first_line
from util.images import read_image
from util.structures import Array, Sample

EXAMPLES = 5  # crops of each class
SYNTHETIC_WIDTH, SYNTHETIC_NOISE = 32, 0.5


class Encoder(Protocol):
    def classes(self, names: Sequence[str]) -> Array:
        """Returns a vector for each class name, as (K, E)."""

    def regions(self, sample: Sample, boxes: Array) -> Array:
        """Returns an embedding for each box of an image, as (N, E)."""


class Clip:
    """Embeds "a photo of a {name}" and each box's crop with a CLIP model."""

    def __init__(self, source: str, runtime: Runtime) -> None:
        import transformers  # slow to import

        library: Any = transformers
        try:
            self.model = library.CLIPModel.from_pretrained(source).to(runtime.device).eval()
            self.processor = library.CLIPProcessor.from_pretrained(source)
        except Exception as error:  # the hub, the network and the formats each have their own
            raise UserError(
                f"cannot get the CLIP model {source} ({first_line(error)}); pass --encoder with a "
                "hub name, a folder, or examples"
            ) from error
        self.runtime = runtime

    @torch.no_grad()
    def classes(self, names: Sequence[str]) -> Array:
        texts = [f"a photo of a {name}" for name in names]
        tokens = self.processor(text=texts, padding=True, truncation=True, return_tensors="pt")
        pooled = self.model.text_model(**tokens.to(self.runtime.device)).pooler_output
        return np.asarray(self.model.text_projection(pooled).float().cpu())

    @torch.no_grad()
    def regions(self, sample: Sample, boxes: Array) -> Array:
        side = self.model.config.vision_config.image_size
        crops = crops_of(read_image(sample.path, sample.size), boxes, side)
        pixels = self.processor(images=crops, return_tensors="pt").to(self.runtime.device)
        with self.runtime.autocast():
            embedded = self.model.visual_projection(self.model.vision_model(**pixels).pooler_output)
        return np.asarray(embedded.float().cpu())


class Examples:
    """Embeds crops with DINOv2. A class's vector is the mean of a few of its training crops."""

    def __init__(self, benchmark: StagedBenchmark, runtime: Runtime) -> None:
        self.backbone, self.runtime = build_backbone("dinov2_small", 32), runtime
        load_pretrained(self.backbone, "dino", "--encoder")
        self.backbone.to(runtime.device).eval()
        self.pool, self.split = benchmark.pool, benchmark.classes

    def classes(self, names: Sequence[str]) -> Array:
        """Returns a vector for each class name, which is zero for a class with no example."""
        vectors = np.zeros((len(names), self.backbone.pretrained_shape[0]), np.float32)
        for row, label in enumerate(map(self.split.label_or_unknown, names)):
            showing = [sample for sample in self.pool if label in sample.labels]
            for sample in deterministic_subset(showing, EXAMPLES):
                boxes = sample.boxes[sample.labels == label]
                largest = (boxes[:, 2:] - boxes[:, :2]).prod(1).argmax()
                vectors[row] += self.regions(sample, boxes[largest, None])[0]
        return vectors

    def regions(self, sample: Sample, boxes: Array) -> Array:
        image = read_image(sample.path, sample.size)
        return embed_crops(self.backbone, image, boxes, self.runtime)


def _random_vectors(text: str, *shape: int) -> Array:
    """Returns Gaussian vectors that depend on the text alone."""
    rng = np.random.default_rng(zlib.crc32(text.encode()))
    return rng.standard_normal((*shape, SYNTHETIC_WIDTH))


class SyntheticEncoder:
    """Stands in for CLIP on `scenes`.

    A name's vector is the sum of its words' vectors. A region's is the sum of the vectors of the
    objects that it overlaps, weighted by IoU, with noise.
    """

    def __init__(self, pool: Sequence[Sample] = (), names: Sequence[str] = ()) -> None:
        self.objects, self.vectors = {s.id: s for s in pool}, self.classes(names)

    def classes(self, names: Sequence[str]) -> Array:
        return np.array([sum(map(_random_vectors, name.casefold().split())) for name in names])

    def regions(self, sample: Sample, boxes: Array) -> Array:
        truth = self.objects[sample.id]
        signal = iou(boxes[:, None], truth.boxes) @ self.vectors[truth.labels]
        return np.asarray(signal + SYNTHETIC_NOISE * _random_vectors(sample.id, len(boxes)))


def open_encoder(name: str, benchmark: StagedBenchmark, runtime: Runtime) -> Encoder:
    if name == "drawn":
        return SyntheticEncoder(benchmark.pool, benchmark.classes.names)
    return Examples(benchmark, runtime) if name == "examples" else Clip(name, runtime)


def text_vectors(encoder: str, names: Sequence[str], runtime: Runtime) -> Array:
    """Returns the vectors of class names that a detector was not trained with."""
    if encoder == "examples":
        raise UserError(
            f"this detector learnt its classes from example crops, and had none of {names[0]!r}; "
            "drop that name, or train with a CLIP --encoder"
        )
    return (SyntheticEncoder() if encoder == "drawn" else Clip(encoder, runtime)).classes(names)
