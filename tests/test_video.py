"""Detecting in videos, and drawing results."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import predict
from datasets.scenes.cache import read_scenes
from tests.conftest import error_of, read
from util.draw import draw_boxes
from util.images import read_image
from util.video import read_frames, video_writer


def write_clip(path, count):
    image = read_image(read_scenes("test", 1)[0].path).crop((0, 0, 95, 71))
    with video_writer(path) as write:
        for number in range(count):
            write(image, number / 10)
    return path


def run_predict(run, output, *flags):
    predict.main([str(flag) for flag in ("--checkpoint", run, "--output", output, *flags)])


def test_a_video_is_detected_and_drawn_at_its_own_pace(trained, tmp_path, capsys):
    write_clip(tmp_path / "in/clip.MP4", 7)
    (tmp_path / "in/cut.mp4").write_bytes(b"not a video")
    flags = ["--checkpoint", trained / "task1", "--output", tmp_path / "out", "--min-score=0"]
    line = error_of(capsys, predict.main, *flags, "--every=3", "--discover", tmp_path / "in")
    assert "cut.mp4 is not a readable video" in line
    records = read(tmp_path / "out/detections.json")
    assert {record["image_id"] for record in records} == {"clip#0", "clip#3", "clip#6"}
    times = [frame.seconds for frame in read_frames(tmp_path / "out/drawn/clip.mp4")]
    assert times == pytest.approx([0, 0.3, 0.6])
    for image in read(tmp_path / "out/discovered.json")["images"]:
        size = Image.open(tmp_path / "out" / image["file_name"]).size
        assert size == (image["width"], image["height"])


def test_a_longer_video_takes_no_more_memory(trained, tmp_path):
    def peak(frames):
        clip = write_clip(tmp_path / f"{frames}.mp4", frames)
        tracemalloc.start()
        run_predict(trained / "task1", tmp_path / "out", "--min-score=0.5", clip)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(30) < peak(4) + 200_000


def test_names_are_legible_in_other_scripts():
    blank, box = Image.new("RGB", (200, 200)), np.array([[20, 50, 150, 150]])
    names = ("кот", "дом", "γάτ", "äöü", "\U000e0fff" * 3)  # the last is in no font
    assert len({draw_boxes(blank, box, [name]).tobytes() for name in names}) == len(names)
