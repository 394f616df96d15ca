"""Choosing and clustering the crops of a discovery, and the folder that it writes."""

import base64
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from engine.discovery import collect, crops
from engine.discovery.assets import thumbnail
from engine.discovery.cluster import cluster, whiten
from engine.discovery.collect import Discovery
from engine.discovery.page import GROUPS, PAGE, teach_command
from tests.discovery import discover, kind_at, page_data, scene
from util.arrays import unit
from util.structures import ClassSplit, Detections


def embeddings_of(kinds, noise=0.04):
    rng = np.random.default_rng(0)
    return unit(np.eye(64)[kinds] + noise * rng.normal(size=(len(kinds), 64)))


def groups_of(kinds, scores):
    return cluster(whiten(embeddings_of(kinds)), scores)


@pytest.mark.parametrize("count", [2, 3, 12])
def test_each_kind_makes_one_group_and_the_best_comes_first(count):
    kinds = np.repeat(np.arange(count), 12)
    groups = groups_of(kinds, 0.1 + kinds / 20)
    assert [kinds[rows].tolist() for rows in groups] == [[k] * 12 for k in range(count)][::-1]


def test_a_large_group_with_low_scores_does_not_come_first():
    kinds = np.repeat([0, 1, 2], [166, 18, 4])
    groups = groups_of(kinds, np.array([0.56, 0.8, 0.6])[kinds])
    assert kinds[groups[0]].tolist() == [1] * 18


def test_classes_that_look_alike_among_other_boxes_get_groups_of_their_own():
    kinds = np.repeat(np.arange(6), 40)
    pieces = unit(embeddings_of(kinds) + 2 * np.eye(64)[-1])
    whitened = whiten(np.concatenate([pieces, embeddings_of(np.arange(600) % 50 + 10)]))
    groups = cluster(whitened[: len(kinds)], np.ones(len(kinds)))
    assert all(len(set(kinds[rows])) == 1 for rows in groups)
    assert {kinds[rows[0]] for rows in groups[:6]} == set(range(6))


def test_whitening_ranks_a_class_that_a_strong_nuisance_hides():
    rng, kinds = np.random.default_rng(0), np.arange(2000) % 10
    embeddings = np.pad(embeddings_of(kinds), ((0, 0), (0, 320)))
    embeddings[:, -4:] += rng.normal(size=(2000, 4))  # lighting, say

    def precision(vectors):
        return (kinds[np.argsort(-vectors @ vectors[0])[:200]] == kinds[0]).mean()

    assert precision(unit(embeddings)) < 0.6 and precision(whiten(embeddings)) > 0.95


def test_hidden_unknowns_are_offered_unless_they_repeat_a_better_box_or_lie_outside():
    boxes = [[0, 0, 20, 20], [1, 0, 21, 20], [40, 0, 70, 20], [41, 0, 60, 20], [80, 0, 90, 20]]
    classes = ClassSplit.flat(["fish"])
    found = Detections(np.array(boxes), np.arange(5, 0, -1), np.array([0, 1, 1, 1, 1]), classes)
    kept = crops.image_crops(0, (60, 20), found, found.select(slice(1)), np.eye(5))
    assert kept.boxes.tolist() == [[0, 0, 20, 20], [40, 0, 60, 20]]
    assert kept.displayed.tolist() == [True, False] and kept.embeddings.argmax(1).tolist() == [0, 2]


def test_a_thumbnail_shows_its_box_in_the_middle_with_a_margin():
    jpeg = thumbnail(scene(0)[0], np.array([80.0, 10, 130, 60]))
    square = Image.open(io.BytesIO(base64.b64decode(jpeg))).resize((10, 10), Image.Resampling.BOX)
    is_green = np.array(square)[..., 1] > 64
    assert is_green[1:9, 1:9].all() and is_green.sum() == 64


def test_the_groups_file_is_coco_and_its_boxes_lie_on_their_objects(tmp_path):
    output = discover(tmp_path / "found", tmp_path / "photos")
    coco = COCO(output / GROUPS)
    kinds = {}
    for item in coco.anns.values():
        kind = kind_at(output, coco.imgs[item["image_id"]]["file_name"], item["bbox"])
        kinds.setdefault(coco.cats[item["category_id"]]["name"], []).append(kind)
    expected = enumerate(["red", "green", "blue", "yellow"], 1)
    assert kinds == {f"group {number}": [kind] * 8 for number, kind in expected}
    copies = {path.read_bytes() for path in (output / "discovery/images").iterdir()}
    assert copies == {path.read_bytes() for path in (tmp_path / "photos").iterdir()}


def test_a_long_video_keeps_only_its_best_frames_and_crops(tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "MAX_IMAGES", 3)
    monkeypatch.setattr(crops, "MAX_UNKNOWNS", 13)
    discovery = Discovery(tmp_path, ["fish"])
    for number in (5, 0, 4, 2, 3, 1, 6):  # scores fall with the number
        image, *detections = scene(number)
        discovery.add(str(number), image, None, *detections)
    assert len(list(Path(discovery.frames.name).iterdir())) == 3
    discovery.write()
    data = page_data(tmp_path)
    assert [image["name"] for image in data["images"]] == ["0", "2", "1"]
    assert sum(map(len, data["groups"])) == 12 and len(data["hidden"]) == 1
    assert not Path(discovery.frames.name).exists()


def test_a_second_discovery_keeps_the_first_ones_frames_and_page(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    discover(tmp_path, count=3)
    first = files()
    discover(tmp_path, count=3)
    assert files() == first
    discover(tmp_path, count=3, seed=1)  # another video of the same name
    (retired,) = tmp_path.glob("discover-*.html")
    assert retired.read_bytes() == first.pop(tmp_path / PAGE) != (tmp_path / PAGE).read_bytes()
    del first[tmp_path / GROUPS]
    assert first.items() < files().items()


@pytest.mark.parametrize("working", ["home/work", "elsewhere"])
def test_no_file_names_the_home_folder_and_a_shell_finds_the_checkpoint(
    tmp_path, monkeypatch, working
):
    checkpoint = tmp_path / "home/my runs/it's $1"
    for folder in (checkpoint, tmp_path / working):
        folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / working)
    output = discover(tmp_path / "home/found", tmp_path / "photos", 3, checkpoint=checkpoint)
    for name in (PAGE, GROUPS):
        assert tmp_path.name not in (output / name).read_text("utf-8")
    after = page_data(output)["command"]["after"]
    printed = subprocess.check_output(f"printf '%s\\n' {after}", shell=True, text=True)
    flag, path = printed.splitlines()
    assert "home" not in after and flag == "--checkpoint" and checkpoint.samefile(path)
    assert teach_command(None, [])["after"] == ""


def test_an_image_that_changes_before_the_page_is_written_is_left_off_it(tmp_path, capsys):
    discovery = Discovery(tmp_path / "found", ["fish"])
    for number in range(3):
        image, *detections = scene(number)
        image.save(path := tmp_path / f"{number}.png")
        discovery.add(path.name, image, path, *detections)
    (tmp_path / "0.png").unlink()
    Image.new("RGB", (9, 9)).save(tmp_path / "1.png")
    discovery.write()
    assert [image["name"] for image in page_data(tmp_path / "found")["images"]] == ["2.png"]
    assert "2 images changed" in capsys.readouterr().out


def test_a_file_name_that_is_not_utf8(tmp_path):
    image, *detections = scene(0)
    image.save(path := tmp_path / os.fsdecode(b"caf\xe9.png"))
    discovery = Discovery(tmp_path / "found", ["fish"])
    discovery.add(path.name, image, path, *detections)
    discovery.write()
    (record,) = json.loads((tmp_path / "found" / GROUPS).read_text("utf-8"))["images"]
    assert (tmp_path / "found" / record["file_name"]).read_bytes() == path.read_bytes()
