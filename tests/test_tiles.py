"""Tiling, with a stand-in network that finds coloured rectangles if they are large enough."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from datasets.transforms import ImageConfig
from engine.config.common import DetectorOptions
from engine.deploy.detector import Description, Detector, ModelInfo
from engine.deploy.tiles import MAX_TILES, Tiling, TrainingSizes
from util.boxes import iou
from util.structures import ClassSplit, Detections, DisplayThresholds, Sample

IMAGES, CLASSES = ImageConfig(short_side=60, long_side=100), ClassSplit.flat(["box"])
TRAINING = TrainingSizes(span=60, object_side=0.2)
SMALLEST = 5  # pixels of the input


class RectangleFinder(Detector):
    """Each rectangle has its own level of red, and full green. A box's embedding is its red."""

    def __init__(self, training=TRAINING, **options):
        info = ModelInfo(CLASSES, 1, None, IMAGES, DisplayThresholds(0.5, 0.5), training)
        super().__init__(info, DetectorOptions(**options))
        self.views = 0

    def run(self, pixels):
        (view,) = pixels
        self.views += 1
        boxes = []
        for red in np.unique(view[view[..., 1] == 255, 0]):
            rows, columns = np.nonzero((view[..., 0] == red) & (view[..., 1] == 255))
            box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            boxes += [box] if min(box[2] - box[0], box[3] - box[1]) >= SMALLEST else []
        fractions = np.reshape(boxes, (-1, 4)) / (view.shape[1::-1] * 2)
        scores, labels = np.full(len(boxes), 0.9), np.zeros(len(boxes), int)
        return [(Detections(fractions, scores, labels, CLASSES), view)]

    def describe_view(self, features, boxes):
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 * features.shape[1::-1]).astype(int).T
        return Description(features[y, x, :1], features[y, x, :0])


def picture(size, boxes):
    image = Image.new("RGB", size)
    for number, box in enumerate(boxes):
        ImageDraw.Draw(image).rectangle((box - (0, 0, 1, 1)).tolist(), (number, 255, 0))
    return image


def row_of(widths, gap=3):
    ends = np.cumsum(np.add(widths, gap))
    return np.array([[end - width, 20, end, 40] for end, width in zip(ends, widths, strict=True)])


def assert_found_once(found, boxes, least_iou=0.99):
    assert len(found) == len(boxes)
    assert iou(boxes[:, None], found.boxes).max(1).min() > least_iou


@pytest.mark.parametrize("upright", [False, True])
def test_every_object_of_a_strip_is_found_once_and_whole(upright):
    boxes = row_of(np.random.default_rng(0).integers(6, 21, 71))
    boxes, size = (boxes[:, [1, 0, 3, 2]], (60, 1200)) if upright else (boxes, (1200, 60))
    image = picture(size, boxes)
    assert_found_once(RectangleFinder()(image), boxes, 0.75)  # a sliver in one tile is not seen
    assert_found_once(RectangleFinder(training=None)(image), boxes, 0.75)
    assert len(RectangleFinder(tiles="never")(image)) == 0


def test_an_object_across_many_tiles_is_joined():
    boxes = row_of([30, 500, 130, 40])
    assert_found_once(RectangleFinder()(picture((800, 60), boxes)), boxes)


def test_a_large_image_gives_its_small_objects_and_its_large_ones():
    small = [[x, y, x + 11, y + 11] for x in range(5, 380, 23) for y in range(3, 100, 19)]
    boxes = np.array([*small, [60, 130, 330, 290]])
    image = picture((400, 300), boxes)
    assert_found_once(RectangleFinder(tiles="always")(image), boxes, 0.9)
    assert_found_once(RectangleFinder()(picture((400, 300), boxes[:-1])), boxes[:-1], 0.9)


def test_a_photograph_that_only_has_more_pixels_is_not_tiled():
    boxes, detector = np.array([[40, 40, 140, 150], [200, 100, 320, 260]]), RectangleFinder()
    assert_found_once(detector(picture((400, 300), boxes)), boxes, 0.8)
    assert detector.views == 1


def test_a_few_large_objects_do_not_hide_the_small_ones():
    boxes = np.array([[20, 20, 60, 60], [100, 20, 140, 60], [200, 200, 210, 210]])
    assert_found_once(
        RectangleFinder(TrainingSizes(60, 0.8))(picture((400, 300), boxes)), boxes, 0.8
    )


def test_images_like_the_training_images_are_not_tiled():
    strip = Sample("", None, (1200, 60)).with_objects(row_of([10]), np.zeros(1, int))
    detector = RectangleFinder(TrainingSizes.of([strip], 1, IMAGES))
    detector([Image.new("RGB", size) for size in ((1200, 60), (1500, 1000))])
    assert detector.views == 2


def test_each_box_is_embedded_from_a_tile_that_holds_it():
    boxes, detector = row_of([10] * 50), RectangleFinder()
    (found,) = detector.predict([detector.prepare(picture((700, 60), boxes))])
    order = np.random.default_rng(0).permutation(50)
    assert detector.describe(found, boxes[order]).embeddings[:, 0].tolist() == order.tolist()
    assert detector.describe(found, boxes[:0]).embeddings.shape == (0, 1)


@pytest.mark.parametrize("size", [(70000, 1), (3, 9000), (11000, 10000), (401, 299)])
def test_tiles_cover_the_image_and_are_few(size):
    tiling = Tiling(IMAGES, TRAINING, "auto")
    windows = max(tiling.first_pass(size), tiling.second_pass(size, np.zeros((0, 4))), key=len)
    assert 1 < len(windows) <= MAX_TILES
    for axis in range(2):
        starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, size[axis]) and (starts[1:] < ends[:-1]).all()
