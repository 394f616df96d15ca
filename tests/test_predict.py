"""`predict.py`, `oddspot.load` and `score.py`."""

import json

import numpy as np
import pytest
from PIL import Image

import oddspot
import predict
import score
from datasets.scenes.cache import CLASSES, read_scenes
from datasets.transforms import fitted_size
from engine.run import locked
from tests.conftest import error_of, read
from util import images
from util.errors import UserError


@pytest.fixture(scope="module")
def detector(trained):
    return oddspot.load(trained / "task1", min_score=0)


@pytest.fixture(scope="module")
def picture(trained):
    return images.read_image(read_scenes("test", 1)[0].path).crop((0, 0, 96, 70))


def test_every_kind_of_input_gives_the_same(detector, picture, tmp_path):
    grey = picture.convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.convert("CMYK").save(tmp_path / "print.tif")
    for mode in ("L", "P", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    inputs = [*tmp_path.iterdir(), str(tmp_path / "L.png"), Image.open(tmp_path / "phone.png")]
    expected = detector(np.asarray(grey.convert("RGB")))
    assert expected.boxes.shape == (100, 4) and len(expected.names) == 100
    for found in detector(inputs):
        assert np.array_equal(found.boxes, expected.boxes)
    with pytest.raises(UserError, match="uint8"):
        detector(np.zeros((3, 8, 8)))


@pytest.mark.parametrize("size", [(1, 1), (4000, 1), (6000, 4000)])
def test_extreme_sizes(detector, size):
    assert np.isfinite(detector(Image.new("RGB", size)).boxes).all()


def test_too_many_pixels_are_refused_from_the_header(detector, picture, tmp_path, monkeypatch):
    picture.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match="more than 1,000 pixels"):
        detector(tmp_path / "a.png")


def test_a_folder_with_a_bad_file_and_repeated_stems(trained, detector, picture, tmp_path, capsys):
    for name in ("a/1.png", "b/1.png", "b/1.JPG", "b/000005.jpg", "cut.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:800])
    flags = ["--checkpoint", trained / "task1", "--output", tmp_path, "--min-score", 0, tmp_path]
    for _ in range(2):  # its own pictures are not inputs the second time
        assert "cut.jpg is not a readable image" in error_of(capsys, predict.main, *flags)
    records = read(tmp_path / "detections.json")
    assert {r["image_id"] for r in records} == {"a/1", "b/1.png", "b/1.JPG", "000005"}
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == 4
    x, y, width, height = records[0]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(detector(picture).boxes[0], abs=1e-3)
    flags[3] = trained / "task1"
    assert "holds a run's own detections" in error_of(capsys, predict.main, *flags)


def test_score_takes_any_detectors_file(trained, tmp_path, capsys):
    records = [
        {"image_id": sample.id, "category": name, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 1}
        for sample in read_scenes("test", 12)
        for label, (x0, y0, x1, y1) in zip(sample.labels, sample.boxes.tolist(), strict=True)
        for name in [CLASSES.name(label).upper() if label < 6 else "Unknown"]
    ]
    path = tmp_path / "found.json"
    flags = ["--benchmark=scenes", "--max-images=12", "--json", str(path)]

    def scored(content):
        path.write_text(json.dumps(content), "utf-8-sig")
        capsys.readouterr()
        score.main(flags)
        return json.loads(capsys.readouterr().out)

    perfect = scored(records)
    assert (
        perfect["unknown_ap"] == perfect["unknown_recall"] == perfect["ap_per_class"]["cone"] == 100
    )
    assert scored([])["map_both"] == 0
    for change, expected in (
        ({"category": "spehre"}, "did you mean 'sphere'"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"image_id": "other"}, "such as 'other'"),
    ):
        path.write_text(json.dumps([records[0] | change]))
        assert expected in error_of(capsys, score.main, *flags)


def test_a_larger_short_side_is_not_held_back_by_the_long_one(trained):
    images = oddspot.load(trained / "task1", short_side=480).images
    assert fitted_size((640, 480), images.short_side, images.long_side) == (640, 480)


def test_two_calls_cannot_mix_their_results(trained, tmp_path, capsys):
    flags = "--checkpoint", trained / "task1", "--output", tmp_path, read_scenes("test", 1)[0].path
    with locked(tmp_path):
        assert "another run is using" in error_of(capsys, predict.main, *flags)
