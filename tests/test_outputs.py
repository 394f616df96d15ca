"""Commands replace only what they wrote, and never find it among their inputs."""

import json
import os
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from engine.feature_cache import FeatureCache
from util.errors import UserError
from util.image_files import files_under, find_images
from util.outputs import RUN_NAMES, claim_outputs, is_output, outputs_in
from util.video import is_video, video_writer


def write(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def found(folder, find=find_images):
    return [path.relative_to(folder).as_posix() for path in find(folder)]


@pytest.mark.parametrize("name", ["config.json", "detections-coco.json", "figures/mine.png"])
def test_a_users_file_is_never_claimed(tmp_path, name):
    write(tmp_path, name, text='{"format": 1}')
    with pytest.raises(UserError, match="was not written by oddspot"):
        claim_outputs(tmp_path, "run", RUN_NAMES)
    assert not outputs_in(tmp_path)


def test_outputs_are_not_inputs_even_after_a_move_or_through_a_link(tmp_path):
    write(tmp_path, "a/photo.jpg", "a/sub/figures/photo.jpg")
    claim_outputs(tmp_path / "a", "run", RUN_NAMES)
    write(tmp_path, "a/figures/loss.png", "a/config.json")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    (moved / "shortcut").symlink_to("figures")
    claim_outputs(moved, "run", RUN_NAMES)
    assert found(moved, files_under) == ["photo.jpg", "sub/figures/photo.jpg"]
    assert is_output(moved / "shortcut/loss.png") and not is_output(moved / "photo.jpg")
    with pytest.raises(UserError, match="belongs to a run"):
        claim_outputs(moved, "predictions", ["figures"])


def test_outputs_without_a_marker_are_recognised(tmp_path):
    write(tmp_path, "run/config.json", text=json.dumps({"format": 1, "method": "o1o"}))
    record = {"image_id": "a", "file_name": "a.jpg", "category_id": 0, "category": "cat"}
    write(tmp_path, "found/detections.json", text=json.dumps([record]))
    write(tmp_path, "run/figures/a.png", "found/drawn/a.jpg", "found/a.jpg", "art/drawn/a.jpg")
    write(tmp_path, "results-voc.md", "results-voc.csv", "results-voc.tex", "results-mine.csv")
    assert found(tmp_path, files_under) == ["art/drawn/a.jpg", "found/a.jpg", "results-mine.csv"]
    claim_outputs(tmp_path / "run", "run", [*RUN_NAMES, "new.json"])
    claim_outputs(tmp_path / "found", "predictions", ["drawn", "detections.json"])


def test_linked_folders_are_followed_once_and_never_upwards(tmp_path):
    write(tmp_path, "in/z/1.jpg", "elsewhere/2.jpg", "beside.jpg", "in/.hidden/3.jpg")
    links = {"in/a": "z", "in/b": "../elsewhere", "in/up": "..", "elsewhere/back": "../in"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert found(tmp_path / "in") == ["b/2.jpg", "z/1.jpg"]


def test_content_decides_what_is_an_image_or_a_video(tmp_path):
    image = Image.new("RGB", (32, 32), "red")
    for name, kind in {"a": "JPEG", "b.dat": "PNG", "c.PGM": "PPM", "d.eps": "EPS"}.items():
        image.save(tmp_path / name, kind)
    with video_writer(tmp_path / "clip.bin") as write_frame:
        write_frame(image, 0)
    write(tmp_path, "damaged.jpg", "a.txt", "a.json", "a.xml", "a.nfo", "README", text="hi\n" * 999)
    np.save(tmp_path / "a.npy", np.random.default_rng(0).random(5000))
    (tmp_path / "weights.bin").write_bytes(np.random.default_rng(0).bytes(64000))
    image.save(tmp_path / "report.pdf")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for number in range(9):
            archive.write(tmp_path / "a", f"{number}.jpg")
    images = found(tmp_path)
    assert images == ["a", "b.dat", "c.PGM", "damaged.jpg"]
    others = [path for path in files_under(tmp_path) if path.name not in images]
    assert [path.name for path in others if is_video(path)] == ["clip.bin"]


def test_a_small_cache_budget_evicts_only_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path))
    network = torch.nn.Linear(2, 2)

    def stored_after(gigabytes, keys):
        for path in tmp_path.rglob("*.npy"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache = FeatureCache(network, "fp32", gigabytes)
        assert all(cache(key, lambda: torch.ones(1000)).sum() == 1000 for key in keys)
        return {path.stem[-1] for path in tmp_path.rglob("*.npy")}

    assert stored_after(1, "abcdefgh") == stored_after(0, "xy") == set("abcdefgh")
    after = stored_after(5e-6, "xyz")  # room for two
    assert len(after) == 8 and after - set("abcdefgh") == set("xy")
