"""`export.py`: ONNX Runtime against PyTorch, at sizes that the export did not see."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import export
import oddspot
from datasets.scenes import read_scenes
from tests.conftest import ROOT
from util.images import read_image


def compare(run, path, sizes, **options):
    export.main(["--checkpoint", str(run), "--output", str(path)])
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert str(ROOT).encode() not in path.read_bytes()
    names = json.loads({item.key: item.value for item in model.metadata_props}["names"])
    session = onnxruntime.InferenceSession(path)
    for size in sizes:
        image = np.asarray(read_image(read_scenes("test", 1)[0].path).resize(size))
        expected = oddspot.load(run, min_score=0, precision="fp32", short_side=min(size))(image)
        boxes, scores, labels, *_ = session.run(None, {"image": image})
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


@pytest.mark.parametrize("method", ["sr_vae", "plain"])
def test_an_ood_detector(ood_runs, tmp_path, method):
    compare(ood_runs / method, tmp_path / "model.onnx", [(96, 96), (131, 75)])
