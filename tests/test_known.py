"""`predict.py --known` and `detector(image, known=...)`, mostly with a stand-in network."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import oddspot
import predict
from engine.deploy.detector import Description
from engine.deploy.inputs import Input
from engine.deploy.known_files import KnownResults
from models.novelty import ClassDistance
from tests.conftest import error_of, read
from tests.test_tiles import RectangleFinder, picture
from util.errors import UserError
from util.structures import ClassSplit

CLASSES = replace(ClassSplit.flat(["bolt", "nut"], ["washer"]), ids=(7, 3, 9))
BOXES = np.array([[5, 10, 25, 30], [35, 10, 55, 30], [65, 20, 95, 50]])
IMAGE = picture((100, 60), BOXES)
# They call the first two rectangles bolts, and miss the third.
KNOWN = BOXES[:2], [0.6, 0.95], ["bolt", "Bolt"]
EXPECTED = [("unknown", [35, 10, 20, 20]), ("unknown", [65, 20, 30, 30]), ("bolt", [5, 10, 20, 20])]


class Checker(RectangleFinder):
    """It calls each rectangle `label`. The nth lies at n from bolts, and at 0 from nuts."""

    def __init__(self, label=CLASSES.unknown, **options):
        super().__init__(**options)
        self.label = label
        self.info = self.info._replace(classes=CLASSES, known=2, max_distance=0.5)
        self.classes, self.names = CLASSES, CLASSES.names[:2]

    def run(self, pixels):
        ((found, view),) = super().run(pixels)
        return [(replace(found, labels=found.labels + self.label, classes=CLASSES), view)]

    def describe_view(self, features, boxes):
        red = super().describe_view(features, boxes).embeddings * (1.0, 0.0)
        return Description(red + 1, red)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs predict.py on a.png and b.png with these results: records, or a YOLO file's text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("engine.deploy.load.load_detector", lambda *_: Checker())
    for name in ("a.png", "b.png"):
        IMAGE.save(name)
    Path("yolo/labels").mkdir(parents=True)

    def run(results, *flags):
        is_yolo = isinstance(results, str)
        file = Path("yolo/labels/a.txt" if is_yolo else "theirs.json")
        file.write_text(results if is_yolo else json.dumps(results))
        predict.main(["--known", "yolo" if is_yolo else file.name, *flags, "a.png", "b.png"])
        return read("predictions/detections.json")

    return run


def records(**changes):
    boxes = [[5, 10, 20, 20], [35, 10, 20, 20]]
    rows = zip(boxes, KNOWN[1], strict=True)
    return [{"image_id": "a", "category_id": 7, "bbox": b, "score": s} | changes for b, s in rows]


def yolo_lines(number=1):  # by their ids, the classes are nut, bolt and washer
    return f"{number} 0.15 {1 / 3} 0.2 {1 / 3} 0.6\n{number} 0.45 {1 / 3} 0.2 {1 / 3} 0.95\n"


def test_their_boxes_stay_unlike_ones_become_unknown_and_missed_ones_are_added():
    found = Checker()(IMAGE, known=tuple(map(torch.tensor, KNOWN[:2])) + KNOWN[2:])
    assert found.names == ["unknown", "unknown", "bolt"]
    assert found.boxes == pytest.approx(BOXES[[1, 2, 0]], abs=1e-4)
    assert found.given_names.tolist() == ["bolt", None, "bolt"]
    assert found.scores == pytest.approx([0.95, 0.9, 0.6]) and found.draw().width

    assert Checker(label=1, max_distance=1.5)(IMAGE, known=KNOWN).names == ["bolt", "bolt"]
    assert Checker(min_score=0.7)(IMAGE, known=KNOWN).given_names.tolist() == ["bolt", None, None]
    given = [([], [], []), (BOXES[1:], [1, 1], ["nut", "unknown"])]
    assert [found.names for found in Checker()([IMAGE, IMAGE], known=given)] == [
        ["unknown", "unknown", "unknown"],
        ["nut", "unknown", "unknown"],
    ]


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ((BOXES, [1, 1, 1], [0, 1, 1]), "N class names"),
        ((BOXES, [1], ["nut"]), "N x 4 corners"),
        ((BOXES[:1], [np.nan], ["nut"]), "N scores"),
        (BOXES[0], "must be"),
        ((BOXES[:1], [1], ["nutt"]), "does not know .did you mean 'nut'"),
        ((BOXES[:1], [1], ["washer"]), "does not know"),
        ((BOXES[:1] / 100, [1], ["nut"]), "do not fit this image of 100 x 60"),
        ((BOXES[2:] * 4, [1], ["nut"]), "do not fit"),
        (([[65, 20, 30, 30]], [1], ["nut"]), "do not fit"),
    ],
)
def test_a_bad_argument_gets_one_line(known, message):
    with pytest.raises(UserError, match=message):
        Checker()(IMAGE, known=known)


@pytest.mark.parametrize("results", [records(), records(category="BOLT"), yolo_lines()])
def test_each_kind_of_file_gives_the_same(run, results):
    found = run(results, "--discover")
    of_a = [record for record in found if record["image_id"] == "a"]
    assert [(r["category"], np.round(r["bbox"]).tolist()) for r in of_a] == EXPECTED
    assert [(r.get("given_category"), r.get("distance")) for r in of_a] == [
        *(("bolt", 1), (None, None), ("bolt", 0))
    ]
    assert len(found) == 6  # they found nothing in b.png
    assert len(read("predictions/discovered.json")["annotations"]) >= 1


def test_a_class_list_names_yolos_numbers(run):
    Path("yolo/classes.txt").write_text("bolt\nnut\n")
    assert run(yolo_lines(0))[0]["given_category"] == "bolt"


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (records(category="screw"), "theirs.json names the class 'screw', which this run does not"),
        (records(category_id=9), "'washer', which this run does not know"),
        (records(category_id=1), "category_id 1"),
        (records(image_id=12), "results for other images, such as 12"),
        ({"annotations": []}, "not a results file"),
        ("1 0.5 0.5 0.2 0.2\n", "save_conf"),
        ("1 50 30 20 20 0.9\n", "as fractions"),
        (yolo_lines(5), "class number 5"),
    ],
)
def test_a_bad_file_gets_one_line_and_costs_no_earlier_result(run, capsys, results, message):
    before = run(records())
    assert message in error_of(capsys, lambda _: run(results))
    assert read("predictions/detections.json") == before


def test_results_for_some_other_images_are_counted(run, capsys):
    run(records() + records(image_id="c"))
    assert "other images, ignored: 1 (c)" in capsys.readouterr().out


def test_frames_are_found_under_each_formats_name(tmp_path):
    (tmp_path / "clip_3.txt").write_text(yolo_lines())
    (tmp_path / "theirs.json").write_text(json.dumps(records(image_id="clip#2")))
    inputs = [Input("clip", "clip.mp4", Path("clip.mp4"), is_video=True)]
    for path in (tmp_path, tmp_path / "theirs.json"):
        results = KnownResults(path, inputs, CLASSES, 2)
        assert results.of("clip#2", (100, 60)).boxes == pytest.approx(BOXES[:2])
        assert not len(results.of("clip#3", (100, 60)))


def test_a_run_without_class_statistics_is_refused(trained):
    with pytest.raises(UserError, match="--task 1 --epochs 0"):
        oddspot.load(trained / "task1")(Image.new("RGB", (100, 60)), known=KNOWN)


def test_the_fitted_limit_holds_for_new_objects():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(2400) % 3
    features = torch.randn(2400, 96, generator=generator) + labels[:, None]
    (distance := ClassDistance(4, 96)).fit(features[:200], labels[:200])
    distance.fit_limit(features[:200], labels[:200], torch.arange(200) // 2)
    fitted, new = distance(features).gather(1, labels[:, None]).split([200, 2200])
    assert 0.92 < (new < distance.limit).float().mean() < 0.995
    assert (new < fitted.quantile(0.95)).float().mean() < 0.7
