"""The detector that `oddspot.load` returns and `predict.py` uses. This part needs no torch."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from PIL import Image

from datasets.transforms import ImageConfig, for_inference
from engine.config.common import DetectorOptions
from engine.deploy.known import Known, checked, require_in_image, to_detections
from engine.deploy.tiles import Tiling, TrainingSizes, best_windows, merge, too_large_for
from evaluation.display import filter_detections
from util.config import override
from util.draw import LARGEST_SIDE, draw_detections, load_font
from util.errors import UserError
from util.files import file_stamp
from util.images import from_array, read_image, to_upright_rgb
from util.structures import Array, ClassSplit, Detections, DisplayThresholds, Sample

ImageLike = str | PathLike[str] | Image.Image | Array
Images = list[ImageLike] | tuple[ImageLike, ...]


class ModelInfo(NamedTuple):
    """Holds all that a detector needs besides its network. An ONNX file stores it as metadata."""

    classes: ClassSplit
    known: int
    scoring: Any  # one of the model's `scorings`, or None if it has none
    images: ImageConfig
    thresholds: DisplayThresholds
    training_sizes: TrainingSizes | None
    max_distance: float | None = None  # of a box from its class; None without class statistics


class View(NamedTuple):
    """Holds the whole of an image, or one tile, at the model's size."""

    window: Array  # (4,), its corners in the image
    pixels: Array  # (H, W, 3) uint8


class Prepared(NamedTuple):
    """Holds an upright RGB image, with the views of the first pass."""

    image: Image.Image
    views: list[View]


class Output(NamedTuple):
    """Holds what the network gave for one view."""

    window: Array
    found: Detections  # in the pixels of the image
    features: Any  # what `describe_view` takes


class Found(NamedTuple):
    """Holds an image's unfiltered detections, and the outputs that they were joined from."""

    size: tuple[int, int]
    unfiltered: Detections
    outputs: list[Output]


class Description(NamedTuple):
    """Holds what the pretrained features say of N boxes."""

    embeddings: Array  # (N, D), L2-normalised
    distances: Array  # (N, K), from each known class, or (N, 0) without class statistics


class Detector(ABC):
    """Finds known and unknown objects. Call it on an image, or on a list of images."""

    batch_size = 1  # the most views that go through the network at once
    is_teachable = False

    def __init__(self, info: ModelInfo, options: DetectorOptions) -> None:
        self.font, self.min_score = options.font, options.min_score
        self.max_distance = options.max_distance
        if self.font:
            load_font(13, self.font)  # so that a wrong file is refused now
        sizes = {"short_side": options.short_side or info.images.short_side}
        self.info = info._replace(images=override(info.images, sizes | info.images.implied(sizes)))
        self.classes, self.scoring, self.images = info.classes, info.scoring, self.info.images
        self.names = self.classes.names[: info.known]
        self.tiling = Tiling(self.images, info.training_sizes, options.tiles)

    @abstractmethod
    def run(self, pixels: Sequence[Array]) -> list[tuple[Detections, Any]]:
        """Returns the detections, as fractions, and the features of some views of one size."""

    @abstractmethod
    def describe_view(self, features: Any, boxes: Array) -> Description:
        """Describes boxes, given as fractions of the view that has these features."""

    def cache_features(self) -> None:  # noqa: B027 - an ONNX file has none to cache
        """Keeps a frozen backbone's features of later images in the cache folder, on a CPU."""

    @overload
    def __call__(self, image: ImageLike, known: Known | None = None) -> Detections: ...
    @overload
    def __call__(self, image: Images, known: Sequence[Known] | None = None) -> list[Detections]: ...
    def __call__(
        self, image: ImageLike | Images, known: Any = None
    ) -> Detections | list[Detections]:
        """Detects objects in a path, a PIL image or an array. A list gives a list.

        `known` is another detector's (boxes, scores, names), or a list with those of each image.
        """
        if not isinstance(image, list | tuple):
            return self([image], None if known is None else [known])[0]
        theirs: list[Detections | None] = [None] * len(image)
        if known is not None:
            self.require_class_statistics()
            if len(known) != len(image):
                raise UserError("known must hold one (boxes, scores, names) for each image")
            theirs = [to_detections(given, self.classes, len(self.names)) for given in known]
        results: list[Detections] = []
        for start in range(0, len(image), self.batch_size):
            opened = [_open(item) for item in image[start : start + self.batch_size]]
            founds = self.predict([self.prepare(rgb) for rgb, _ in opened])
            for found, (_, reread) in zip(founds, opened, strict=True):
                shown = self.postprocess(found, theirs[len(results)])
                results.append(replace(shown, drawer=partial(_draw, reread, self.font)))
        return results

    def require_class_statistics(self) -> None:
        """Raises unless the detector can tell whether another's boxes are like their classes."""
        if self.info.max_distance is None:
            raise UserError(
                "--known needs an open-world `laptop` run of that detector's classes; fit one with "
                "--benchmark DATASET --task 1 --epochs 0, and pass it as --checkpoint"
            )

    def prepare(self, image: Image.Image) -> Prepared:
        """Resizes an upright RGB image for the model, or cuts a panorama into tiles."""
        return Prepared(image, self._views(image, self.tiling.first_pass(image.size)))

    def predict(self, images: Sequence[Prepared]) -> list[Found]:
        """Returns each image's unfiltered detections. Views of one size share a batch."""
        outputs = iter(self._outputs([view for image in images for view in image.views]))
        return [self._refined(image, list(islice(outputs, len(views)))) for image, views in images]

    def postprocess(self, found: Found, theirs: Detections | None = None) -> Detections:
        """Returns the detections to show, or with another detector's, those and what it missed."""
        if theirs is None:
            return self._shown(found)
        require_in_image(theirs, found.size)
        theirs = theirs.select(theirs.scores >= (self.min_score or -np.inf))
        # A box that they call unknown is at no distance from that.
        distances = np.pad(self.describe(found, theirs.boxes).distances, [(0, 0), (0, 1)])
        distances = distances[np.arange(len(theirs)), theirs.labels.clip(max=len(self.names))]
        limit = self.info.max_distance if self.max_distance is None else self.max_distance
        assert limit is not None
        return checked(theirs, distances, limit, self._shown(found))

    def describe(self, found: Found, boxes: Array) -> Description:
        """Describes each of an image's boxes, from the view that shows it best."""
        chosen = best_windows(boxes, np.array([output.window for output in found.outputs]))
        parts = []
        for index in np.unique(chosen) if len(boxes) else [0]:
            origin, extent = _origin_and_extent(found.outputs[index].window)
            fractions = ((boxes[chosen == index] - origin) / extent).astype(np.float32)
            parts.append(self.describe_view(found.outputs[index].features, fractions))
        rows = np.argsort(chosen, kind="stable").argsort()
        return Description(*(np.concatenate(values)[rows] for values in zip(*parts, strict=True)))

    def _shown(self, found: Found) -> Detections:
        """Returns the confident detections, clipped to the image. `min_score=0` changes nothing."""
        if self.min_score == 0:
            return found.unfiltered
        thresholds = self.info.thresholds
        if self.min_score is not None:
            thresholds = DisplayThresholds(known=self.min_score, unknown=self.min_score)
        elif thresholds.max_unknowns is not None:
            limit = thresholds.max_unknowns * len(found.outputs)
            thresholds = thresholds._replace(max_unknowns=limit)
        shown = filter_detections(found.unfiltered, *thresholds)
        return replace(shown, boxes=shown.boxes.clip(0, np.array(found.size * 2, np.float32)))

    def _views(self, image: Image.Image, windows: Array) -> list[View]:
        views = []
        for window in windows:
            part = image if len(windows) == 1 else image.crop(window.tolist())
            pixels = for_inference(part, Sample("", Path(), part.size), self.images).pixels
            views.append(View(window, pixels))
        return views

    def _outputs(self, views: Sequence[View]) -> list[Output]:
        def shape(index: int) -> tuple[int, ...]:
            return views[index].pixels.shape

        outputs = {}
        for _, alike in groupby(sorted(range(len(views)), key=shape), shape):
            while batch := list(islice(alike, self.batch_size)):  # noqa: B031 - it is used up
                results = self.run([views[index].pixels for index in batch])
                for index, (found, features) in zip(batch, results, strict=True):
                    origin, extent = _origin_and_extent(views[index].window)
                    found = replace(found, boxes=origin + extent * found.boxes)
                    outputs[index] = Output(views[index].window, found, features)
        return [outputs[index] for index in range(len(views))]

    def _refined(self, image: Image.Image, outputs: list[Output]) -> Found:
        """Joins the first pass's outputs, with those of a second pass if the image needs one."""
        found = _joined(image, outputs)
        is_known = found.unfiltered.labels != self.classes.unknown
        known = found.unfiltered.select(
            is_known & (found.unfiltered.scores >= self.info.thresholds.known)
        )
        tiles = self.tiling.second_pass(image.size, known.boxes)
        if len(tiles) <= len(outputs):
            return found
        large = [output._replace(found=too_large_for(tiles[0], output.found)) for output in outputs]
        return _joined(image, large + self._outputs(self._views(image, tiles)))


def _joined(image: Image.Image, outputs: list[Output]) -> Found:
    windows = np.array([output.window for output in outputs])
    return Found(image.size, merge(windows, [output.found for output in outputs]), outputs)


def _origin_and_extent(window: Array) -> tuple[Array, Array]:
    """Returns what turns corners, as fractions of a window, into pixels of the image."""
    origin, end = np.tile(window.astype(np.float32).reshape(2, 2), 2)
    return origin, end - origin


# A result must be able to draw itself without holding the caller's pixels, which are large and may
# be overwritten. So it keeps a file's path, and of any other image a compressed copy.


def _open(image: ImageLike) -> tuple[Image.Image, Callable[[], Image.Image]]:
    """Returns the upright RGB image, and a function that gives it again."""
    if isinstance(image, str | PathLike):
        path = Path(image)
        return read_image(path), partial(_read_unchanged, path.absolute(), file_stamp(path))
    rgb = to_upright_rgb(image) if isinstance(image, Image.Image) else from_array(image)
    return rgb, partial(_decompressed, _compressed(rgb))


def _compressed(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if max(image.size) <= LARGEST_SIDE else "PNG", quality=90)
    return buffer.getvalue()


def _decompressed(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content))


def _read_unchanged(path: Path, stamp: str) -> Image.Image:
    if not path.exists() or file_stamp(path) != stamp:
        raise UserError(f"{path} has changed since it was detected; call draw() before that")
    return read_image(path)


def _draw(reread: Callable[[], Image.Image], font: str | None, found: Detections) -> Image.Image:
    return draw_detections(reread(), found, font=font)
