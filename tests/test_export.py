"""`export.py`: ONNX Runtime against PyTorch, at sizes that the export did not see."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import export
import oddspot
from datasets.scenes.cache import read_scenes
from datasets.transforms import ImageConfig, for_inference
from engine.deploy.onnx_export import OPSET, require_replaceable, resizing
from tests.conftest import ROOT, error_of
from util.images import read_image
from util.structures import Sample


def resized(image, config):
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(resizing(config), opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": image})[0]


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([1, 14]))
@example(4000, 1, 14)
@example(1, 1, 1)
def test_the_graph_resizes_as_pillow_does(width, height, multiple):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    config, sample = (
        ImageConfig(short_side=56, long_side=100, multiple=multiple),
        Sample("", Path(), (width, height)),
    )
    expected = for_inference(Image.fromarray(image), sample, config).pixels
    np.testing.assert_allclose(resized(image, config).astype(int), expected, atol=1)


def compare(run, path, sizes):
    export.main(["--checkpoint", str(run), "--output", str(path)])
    onnx.checker.check_model(model := onnx.load(path))
    assert {node.domain for node in model.graph.node} == {""}
    assert str(ROOT).encode() not in path.read_bytes()
    names = json.loads({item.key: item.value for item in model.metadata_props}["names"])
    session = onnxruntime.InferenceSession(path)
    detector = oddspot.load(run, min_score=0, precision="fp32")
    for size in sizes:
        image = np.asarray(read_image(read_scenes("test", 1)[0].path).resize(size))
        pixels = resized(image, detector.images)
        expected = detector(pixels)
        boxes, scores, labels, *_ = session.run(None, {"image": image})
        boxes *= np.tile(np.divide(pixels.shape[1::-1], size), 2)
        assert len(expected) and scores == pytest.approx(expected.scores, abs=1e-4)
        # Rounding may swap two detections of nearly one score.
        for box, name, score in zip(expected.boxes, expected.names, expected.scores, strict=True):
            same = (np.abs(boxes - box).max(1) < 0.05) & (np.abs(scores - score) < 1e-4)
            assert name in {names[label] for label in labels[same]} or score == pytest.approx(
                scores[-1], abs=1e-4
            )
    assert session.run(None, {"image": np.zeros((40, 40, 3), np.uint8)})[0].shape[1] == 4


def test_an_open_world_detector(trained, tmp_path):
    compare(trained / "task1", tmp_path / "model.onnx", [(96, 96), (131, 75)])
    require_replaceable(tmp_path / "model.onnx")


def test_another_programs_file_is_not_overwritten(trained, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    other = onnx.helper.make_model(resizing(ImageConfig())).SerializeToString()
    for content in (other, b"not a model", b""):
        path.write_bytes(content)
        line = error_of(capsys, export.main, "--checkpoint", trained / "task1", "--output", path)
        assert "was not written by oddspot" in line and path.read_bytes() == content


@pytest.mark.parametrize("method", ["sr_vae", "plain"])
def test_an_ood_detector(ood_runs, tmp_path, method):
    compare(ood_runs / method, tmp_path / "model.onnx", [(96, 96), (131, 75)])
