"""`predict.py`, `oddspot.load` and `score.py`."""

import json
import os
import pickle
import shutil
import signal
import weakref

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO

import oddspot
import predict
import score
from datasets.custom.dataset import CustomDataset
from datasets.scenes.cache import CLASSES, read_scenes
from datasets.transforms import fitted_size
from engine.deploy.detector import Detector
from engine.features import pretrained_feature_maps
from models.novelty import box_embedding
from tests.conftest import error_of, read, stamps, write_noise
from util import images
from util.errors import UserError
from util.outputs import lock_outputs
from util.video import video_writer


@pytest.fixture(scope="module")
def detector(trained):
    return oddspot.load(trained / "task1", min_score=0)


@pytest.fixture(scope="module")
def scene(private_cache):
    return images.read_image(read_scenes("test", 1)[0].path).crop((0, 0, 96, 70))


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """Runs predict.py in `tmp_path`, which holds in/a.jpg to in/c.jpg, with every detection."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for stem in "abc":
        write_noise(tmp_path / f"in/{stem}.jpg", rng)
    common = [f"--checkpoint={trained / 'task1'}", "--output=out", "--min-score=0"]
    return lambda flags: predict.main([*common, *map(str, flags)])


def ids_in(folder):
    return list(dict.fromkeys(record["image_id"] for record in read(folder / "detections.json")))


def files_in(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def write_clip(path, image, count):
    with video_writer(path) as write:
        for number in range(count):
            write(image.rotate(20 * number), number / 10)


# oddspot.load


def test_every_kind_of_input_gives_the_same(detector, scene, tmp_path):
    grey = scene.convert("L")
    pixels, exif = np.asarray(grey), Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.convert("CMYK").save(tmp_path / "print.tif")
    for mode in ("L", "P", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    inputs = [*tmp_path.iterdir(), str(tmp_path / "L.png")]
    inputs += [Image.open(tmp_path / name) for name in ("phone.png", "deep.png")]
    inputs += [pixels, pixels[..., None] / 255, np.asarray(grey.convert("RGBA"))]
    expected = detector(np.asarray(grey.convert("RGB")))
    assert expected.boxes.shape == (100, 4) and len(expected.names) == 100
    for found in detector(inputs):
        assert np.array_equal(found.boxes, expected.boxes)
    with pytest.raises(UserError, match="H x W x 3"):
        detector(np.zeros((3, 8, 8)))


@pytest.mark.parametrize("size", [(1, 1), (70000, 1), (6000, 4000)])
def test_extreme_sizes(detector, size):
    assert np.isfinite(detector(Image.new("RGB", size)).boxes).all()


def test_too_many_pixels_are_refused_from_the_header(detector, scene, tmp_path, monkeypatch):
    scene.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match="more than 1,000 pixels"):
        detector(tmp_path / "a.png")


def test_a_result_is_small_and_draws_the_image_that_it_was_found_in(detector, scene, tmp_path):
    buffer = np.array(scene.resize((960, 700)))
    original, reference = buffer.astype(int), weakref.ref(buffer)
    found = detector(buffer)
    buffer[:] = 0
    del buffer
    assert reference() is None and len(pickle.dumps(found)) < original.size / 10
    assert np.abs(np.asarray(found.select(slice(0)).draw()) - original).mean() < 2
    assert found.select(slice(2)).draw().tobytes() != found.select(slice(0)).draw().tobytes()

    scene.save(tmp_path / "camera.png")
    found = detector(tmp_path / "camera.png")
    assert found.draw().width == 384
    scene.rotate(90).save(tmp_path / "camera.png")
    with pytest.raises(UserError, match="has changed"):
        found.draw()


def test_a_larger_short_side_is_not_held_back_by_the_long_one(trained):
    config = oddspot.load(trained / "task1", short_side=480).images
    assert fitted_size((640, 480), config.short_side, config.long_side) == (640, 480)


def test_loading_draws_no_random_weights(trained):
    before = torch.get_rng_state()
    oddspot.load(trained / "task1")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_batch_gives_each_image_what_it_gets_alone(trained, scene, monkeypatch):
    detector = oddspot.load(trained / "task1", min_score=0, precision="fp32")
    photos = [scene, scene.resize((50, 90)), scene.rotate(30), scene.rotate(60), scene.rotate(90)]
    alone, sizes = detector(photos), []
    detector.model.backbone.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    detector.batch_size = 4
    for found, expected in zip(detector(photos), alone, strict=True):
        assert found.scores == pytest.approx(expected.scores, abs=1e-5)
        assert found.boxes[0] == pytest.approx(expected.boxes[0], abs=1e-2)
    assert sorted(sizes) == [1, 1, 3]


def test_embedding_takes_no_second_pass(trained, scene):
    detector, passes = oddspot.load(trained / "task1", precision="fp32"), []
    scene = scene.crop((0, 0, 96, 64))  # in whole cells
    prepared, backbone = detector.prepare(scene), detector.model.backbone
    with torch.no_grad():
        (maps,) = pretrained_feature_maps(backbone, detector.to_batch([prepared.views[0].pixels]))
    backbone.register_forward_hook(lambda *_: passes.append(1))
    (found,) = detector.predict([prepared])
    boxes = np.array([[10, 20, 50, 60], [60, 5, 90, 30]])
    cells = boxes * np.tile(np.divide(prepared.views[0].pixels.shape[1::-1], scene.size), 2) / 8
    expected = box_embedding(maps, torch.from_numpy(cells).float()).numpy()
    assert detector.describe(found, boxes).embeddings == pytest.approx(
        expected, abs=1e-5
    ) and passes == [1]


# The inputs


def test_ids_and_order_follow_the_files(run, detector, scene, tmp_path, capsys):
    for name in ("x/1.png", "y/1.png", "y/1.JPG", "y/000005.jpg", "clip#0.jpg"):
        (tmp_path / "more" / name).parent.mkdir(parents=True, exist_ok=True)
        scene.save(tmp_path / "more" / name)
    for name in ("moving.gif", "pages.tif"):
        scene.save(tmp_path / "more" / name, save_all=True, append_images=[scene.rotate(9)])
    write_clip(tmp_path / "more/clip.unlisted", scene, 2)
    (tmp_path / "more/linked").symlink_to("../in")
    (tmp_path / "more/notes.txt").write_text("not a video")
    run(["more"])
    assert ids_in(tmp_path / "out") == [
        *("clip#0", "clip.unlisted#0", "clip.unlisted#1", "a", "b", "c", "moving#0", "moving#1"),
        *("pages#0", "pages#1", "x/1", "000005", "y/1.JPG", "y/1.png"),
    ]
    drawn = files_in(tmp_path / "out/drawn")
    assert len(drawn) == 12 and {"moving.mp4", "pages#1.jpg", "y/1.png.jpg"} < set(drawn)
    assert "neither images nor videos: 1 (" in capsys.readouterr().out
    x, y, width, height = read(tmp_path / "out/detections.json")[-100]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(detector(scene).boxes[0], abs=1e-3)


def test_odd_names_and_shapes_are_done_like_any_other(run, scene, tmp_path):
    stems = ["n" * 251, "é" * 125, os.fsdecode(b"caf\xe9"), "a b'\n[*]%s"]
    for stem in stems:
        scene.save(tmp_path / "in" / f"{stem}.png")
    scene.save(tmp_path / "in" / ("m" * 255), "PNG")
    Image.new("RGB", (70000, 30)).save(tmp_path / "in/strip.png")
    for _ in range(2):
        run(["--discover", "in"])
    assert set(ids_in(tmp_path / "out")) == {*"abc", *stems, "m" * 255, "strip"}
    assert len(list((tmp_path / "out/drawn").iterdir())) == 9


@pytest.mark.parametrize("name", ["b.jpg", "b.mkv", "b.heic", "link", "model"])
def test_one_bad_input_costs_no_other(run, tmp_path, capsys, monkeypatch, name):
    bad = tmp_path / "in" / name
    content = (tmp_path / "in/b.jpg").read_bytes()
    (tmp_path / "in/b.jpg").unlink()
    if name == "link":
        bad.symlink_to("nowhere")
    elif name == "model":
        Image.new("RGB", (5, 5)).save(bad, "PNG")
        real = Detector.predict

        def out_of_memory(self, batch):
            sizes = [image.size for image, _ in batch]
            return np.empty(2**50) if (5, 5) in sizes else real(self, batch)

        monkeypatch.setattr(Detector, "predict", out_of_memory)
        monkeypatch.setattr(Detector, "batch_size", 3)  # as on a GPU
    else:
        bad.write_bytes(content[:800] if name == "b.jpg" else content[2:])
    assert str(bad) in error_of(capsys, run, "in")
    assert ids_in(tmp_path / "out") == ["a", "c"]
    assert (tmp_path / "out/not_done.txt").read_text() == f"{bad}\n"
    before = stamps(tmp_path / "out")
    error_of(capsys, run, bad)  # and a call that does nothing deletes nothing
    assert stamps(tmp_path / "out") == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_done(run, scene, tmp_path, capsys, monkeypatch, number):
    write_clip(tmp_path / "in/b.mp4", scene, 5)
    calls, real, handler = [], Detector.predict, signal.getsignal(number)

    def interrupted(*arguments):
        calls.append(1)
        for _ in range(2 if len(calls) == 4 else 0):
            signal.raise_signal(number)
        return real(*arguments)

    monkeypatch.setattr(Detector, "predict", interrupted)
    with pytest.raises(SystemExit, match="130"):
        run(["--discover", "in"])
    assert ids_in(tmp_path / "out") == ["a", "b.jpg", "b.mp4#0", "b.mp4#1"]
    assert files_in(tmp_path / "out/drawn") == ["a.jpg", "b.jpg.jpg", "b.mp4.mp4"]
    assert (tmp_path / "out/discover.html").exists()
    assert "2 of 4 files were not done" in capsys.readouterr().err
    rest = (tmp_path / "out/not_done.txt").read_text().splitlines()
    assert rest == [str(tmp_path / "in/b.mp4"), str(tmp_path / "in/c.jpg")]
    assert signal.getsignal(number) is handler


# The output folder


@pytest.mark.parametrize("name", ["drawn/a.jpg", "detections.json", "discover.html", "yolo/a.txt"])
def test_a_users_file_is_never_overwritten(run, tmp_path, capsys, name):
    (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
    shutil.copy(tmp_path / "in/a.jpg", tmp_path / "in" / name)
    before = stamps(tmp_path)
    line = error_of(capsys, run, "--output=in", "--discover", "--yolo", "in")
    assert "was not written by oddspot" in line and stamps(tmp_path) == before


def test_a_run_and_a_busy_folder_are_refused(run, run_copy, tmp_path, capsys):
    assert "belongs to a run" in error_of(capsys, run, "--output", run_copy / "task1", "in")
    with lock_outputs(tmp_path / "out"):
        assert "another run is using" in error_of(capsys, run, "in")


def test_outputs_are_never_inputs(run, tmp_path, capsys):
    write_noise(tmp_path / "in/frames/d.jpg", np.random.default_rng(1))
    run(["--output=in", "--discover", "--coco", "in"])
    run(["--output=in/again", *sorted((tmp_path / "in").glob("[!.]*"))])
    run(["in"])
    assert ids_in(tmp_path / "in/again") == ids_in(tmp_path / "out") == [*"abcd"]
    assert "never taken as input" in error_of(capsys, run, "in/drawn")


def test_a_second_call_leaves_one_set_and_all_naming_work(run, scene, tmp_path):
    write_clip(tmp_path / "clip.mp4", scene, 2)
    run(["--discover", "--yolo", "clip.mp4", "in"])
    out = (tmp_path / "out").rename(tmp_path / "moved")
    shutil.copy(out / "discovered.json", out / "named.json")
    named = [out / image["file_name"] for image in read(out / "named.json")["images"]]
    (out / "drawn/notes.txt").write_text("the user's")
    kept = {path: path.read_bytes() for path in (*named, out / "named.json")}
    write_clip(tmp_path / "clip.mp4", scene.rotate(180), 2)
    run(["--output=moved", "--discover", "clip.mp4"])
    run(["--output=moved", "in/b.jpg"])
    assert len(named) == 5 and all(path.read_bytes() == kept[path] for path in kept)
    results = [name for name in files_in(out) if not name.startswith(("discovery/", "discover-"))]
    assert results == ["detections.json", "drawn/b.jpg", "drawn/notes.txt", "named.json"]


@pytest.mark.parametrize("name", ["discovered.json", "detections.json", "yolo/data.yaml"])
def test_an_edited_result_is_not_deleted(run, tmp_path, capsys, name):
    run(["--discover", "--yolo", "in/a.jpg"])
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    with (tmp_path / "out" / name).open("a") as file:
        file.write("\n")
    assert f"{name} has been edited" in error_of(capsys, run, "in")
    run(["--output", copy, "in"])  # other times alone are no edit


def test_the_first_versions_folder_is_replaced_but_for_its_frames(run, scene, tmp_path, capsys):
    out = tmp_path / "out"
    write_clip(out / "drawn/clip.mp4", scene, 1)
    (out / "frames").mkdir()
    for name, quality in (("drawn/old.jpg", 92), ("frames/clip#0.jpg", 92), ("drawn/user.jpg", 80)):
        scene.save(out / name, quality=quality)
    files = {"detections.json": "[]\n", ".lock": "", "discover.html": "<html>"}
    for name, text in (files | {"discovered.json": '{"categories": [{"name": "cat"}]}'}).items():
        (out / name).write_text(text)
    assert "discovered.json has been edited" in error_of(capsys, run, "in")
    (out / "discovered.json").rename(out / "named.json")
    run(["in/a.jpg"])
    assert [name for name in files_in(out) if not name.startswith("discover-")] == [
        *("detections.json", "drawn/a.jpg", "drawn/user.jpg", "frames/clip#0.jpg", "named.json")
    ]


# Datasets for another model


def test_the_datasets_hold_the_detections(run, scene, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene.save(tmp_path / "in/phone.jpg", exif=exif)
    (tmp_path / "in/images").mkdir()
    Image.fromarray(7700 + np.asarray(scene, np.uint16)[..., 0]).save(tmp_path / "in/images/a.png")
    write_clip(tmp_path / "in/clip.mp4", scene, 2)
    run(["--yolo", "--coco", "--min-score=0.001", "in"])
    out = (tmp_path / "out").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "in")
    records = read(out / "detections.json")
    expected = sorted((r["category"], *r["bbox"]) for r in records if min(r["bbox"][2:]) > 0)

    def assert_same(rows):
        assert len(rows) == len(expected) > 20
        boxes, names = np.array([row[1:] for row in rows]), np.array([row[0] for row in rows])
        assert all(np.abs(boxes[names == n] - box).max(1).min() < 0.02 for n, *box in expected)

    # As Ultralytics documents its layout, without our readers.
    config, rows = yaml.safe_load((out / "yolo/data.yaml").read_text()), []
    assert list(config["names"]) == list(range(len(config["names"])))
    splits = [sorted((out / "yolo" / config[split]).iterdir()) for split in ("train", "val")]
    assert all(splits) and sum(map(len, splits)) == 7
    for path in splits[0] + splits[1]:
        image, label_file = Image.open(path), out / "yolo/labels" / path.parent.name / path.name
        assert image.mode == "RGB" and not image.getexif()
        for line in label_file.with_suffix(".txt").read_text().splitlines():
            x, y, width, height = np.array(line.split()[1:], float) * (image.size * 2)
            name = config["names"][int(line.split()[0])]
            rows.append((name, x - width / 2, y - height / 2, width, height))
    assert_same(rows)

    rows = []
    for file in out.glob("coco/*/_annotations.coco.json"):
        coco = COCO(file)
        for image in coco.imgs.values():
            size = Image.open(file.parent / image["file_name"]).size
            assert size == (image["width"], image["height"])
        rows += [(coco.cats[a["category_id"]]["name"], *a["bbox"]) for a in coco.anns.values()]
    assert_same(rows)

    datasets = [CustomDataset(out / name, subset=False) for name in ("yolo", "coco")]
    assert datasets[0].classes.names == datasets[1].classes.names
    for split, paths in zip(("train", "test"), splits, strict=True):
        for dataset in datasets:
            assert [sample.path.name for sample in dataset.split(split)] == [p.name for p in paths]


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
