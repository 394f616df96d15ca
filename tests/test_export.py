"""`export.py`: ONNX Runtime against PyTorch, at sizes that the export did not see."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx.numpy_helper import from_array
from PIL import Image

import export
import oddspot
from datasets.scenes.cache import read_scenes
from datasets.transforms import ImageConfig, for_inference
from engine.deploy.onnx_compression import halve_weights, quantized
from engine.deploy.onnx_display import shown_mask
from engine.deploy.onnx_export import OPSET, require_replaceable, resizing
from evaluation.display import filter_detections
from tests.conftest import ROOT, command, error_of, read
from util.errors import UserError
from util.images import read_image
from util.structures import ClassSplit, Detections, DisplayThresholds, Sample

SIZES = [(96, 96), (131, 75)]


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


coordinates = st.lists(st.integers(0, 6), min_size=4, max_size=4)
detections = st.tuples(coordinates, st.sampled_from([0, 0.2, 0.4, 0.6, 0.8]), st.integers(0, 2))


@settings(max_examples=200)
@given(st.lists(detections, max_size=25), st.sampled_from([0, 0.3]), st.sampled_from([None, 2]))
def test_the_graphs_filter_is_that_of_predict(rows, threshold, max_unknowns):
    rows = sorted(rows, key=lambda row: -row[1])
    boxes = np.array([row[0] for row in rows], np.float32).reshape(-1, 4)
    boxes[:, 2:] = boxes[:, :2] + 1.37 * boxes[:, 2:] ** 2 + 1  # so that no IoU is a threshold
    scores = np.array([row[1] for row in rows], np.float32)
    labels = np.array([row[2] for row in rows], np.int64)
    found = Detections(boxes, scores, labels, ClassSplit.flat(["a", "b"]))
    thresholds = DisplayThresholds(0.5, threshold, max_unknowns)
    mask = shown_mask(*map(torch.from_numpy, (boxes, scores, labels)), 2, thresholds).numpy()
    expected = filter_detections(found, *thresholds)
    assert (
        np.array_equal(boxes[mask], expected.boxes) and found.select(mask).names == expected.names
    )


def share_matched(found, expected, pixels=0.05, score=1e-4):
    """Rounding may swap two detections of nearly one score, so the order is not compared."""
    same = np.abs(expected.boxes[:, None] - found.boxes).max(-1) < pixels
    same &= np.abs(expected.scores[:, None] - found.scores) < score
    return (same & (expected.labels[:, None] == found.labels)).any(1).mean()


def scene(size):
    return read_image(read_scenes("test", 1)[0].path).resize(size)


def write(run, path, *flags):
    export.main(["--checkpoint", str(run), "--output", str(path), *flags])
    onnx.checker.check_model(model := onnx.load(path))
    assert {node.domain for node in model.graph.node} == {""}
    assert str(ROOT).encode() not in path.read_bytes()
    return model


def assert_file_returns(path, detector, size):
    """Runs the file as another program would. Its resizing is within a grey level of Pillow's."""
    session = onnxruntime.InferenceSession(path)
    names = json.loads(session.get_modelmeta().custom_metadata_map["names"])
    image = np.asarray(scene(size))
    pixels = resized(image, detector.images)
    expected = detector(pixels)
    boxes, scores, labels, *_ = session.run(None, {"image": image})
    boxes *= np.tile(np.divide(pixels.shape[1::-1], size), 2)
    labels = np.array([detector.classes.label_or_unknown(names[label]) for label in labels])
    assert len(expected) and scores == pytest.approx(expected.scores, abs=1e-4)
    assert share_matched(Detections(boxes, scores, labels, detector.classes), expected) > 0.97
    assert session.run(None, {"image": np.zeros((40, 40, 3), np.uint8)})[0].shape[1] == 4


def assert_loads_as(path, run, size, share=0.97, **tolerances):
    from_file, from_run = oddspot.load(path), oddspot.load(run, precision="fp32")
    assert from_file.info._replace(images=from_run.images) == from_run.info
    found, expected = (d.predict([d.prepare(scene(size))])[0] for d in (from_file, from_run))
    assert type(found.unfiltered) is type(expected.unfiltered)
    assert share_matched(found.unfiltered, expected.unfiltered, **tolerances) > share
    boxes = expected.unfiltered.boxes[:5]
    descriptions = from_file.describe(found, boxes), from_run.describe(expected, boxes)
    for values, reference in zip(*descriptions, strict=True):
        assert values == pytest.approx(reference, abs=0.02)


def compare(run, path, sizes):
    """Holds a raw file in full precision to its run."""
    write(run, path, "--raw", "--precision=fp32")
    for size in sizes:
        assert_file_returns(path, oddspot.load(run, min_score=0, precision="fp32"), size)
    assert_loads_as(path, run, sizes[-1])


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """A run whose thresholds show some objects of both kinds, and its file."""
    folder = tmp_path_factory.mktemp("exported")
    detector = oddspot.load(trained / "task1", min_score=0, precision="fp32")
    threshold = min(found.scores[:2].mean() for found in detector([*map(scene, SIZES)]))
    content = torch.load(trained / "task1/checkpoint.pt", weights_only=True)
    content["model"]["shown_scores"] = torch.tensor([threshold, 0])
    content["model"]["objectness_embed.2.layers.1.bias"] += 3
    torch.save(content, folder / "checkpoint.pt")
    write(folder, folder / "model.onnx")
    return folder, folder / "model.onnx"


@pytest.mark.parametrize("size", SIZES)
def test_the_file_returns_what_is_shown_and_loads_as_its_run(exported, size):
    run, path = exported
    assert_file_returns(path, oddspot.load(run, precision="fp32"), size)
    assert_loads_as(path, run, size)
    require_replaceable(path)


def test_a_file_tiles_as_its_run_does(exported):
    assert_loads_as(exported[1], exported[0], (900, 96))


def test_predict_imports_no_torch_for_a_file(exported, tmp_path):
    scene((96, 96)).save(image := tmp_path / "a.png")
    script = "import sys, predict; predict.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    flags = "--checkpoint", exported[1], "--output", tmp_path / "out", "--discover", "--yolo"
    done = command(sys.executable, "-c", script, *flags, image)
    assert done.returncode == 0, done.stderr
    expected = oddspot.load(exported[0], precision="fp32")(image)
    records = read(tmp_path / "out/detections.json")
    assert [record["category"] for record in records] == expected.names
    ids = [expected.classes.category_ids[label] for label in expected.labels]
    assert [record["category_id"] for record in records] == ids and len(set(ids)) > 1


def test_what_a_file_cannot_do_gets_one_line(exported, tmp_path):
    for option in ({"scoring": "paper"}, {"device": "cuda"}, {"precision": "bf16"}, {"task": 1}):
        with pytest.raises(UserError, match=f"drop --{[*option][0]}, or pass the checkpoint"):
            oddspot.load(exported[1], **option)
    content, path = exported[1].read_bytes(), tmp_path / "other.onnx"
    other = onnx.helper.make_model(resizing(ImageConfig()))
    emptied = onnx.load(exported[1])
    emptied.graph.ClearField("initializer")
    for damaged in (
        b"",
        b"text",
        content[:9999],
        *map(onnx.ModelProto.SerializeToString, (other, emptied)),
    ):
        path.write_bytes(damaged)
        with pytest.raises(
            UserError, match="other.onnx is damaged, .* export the checkpoint again"
        ):
            oddspot.load(path)
    with pytest.raises(UserError, match="does not exist"):
        oddspot.load(tmp_path / "absent.onnx")


def test_a_compressed_graph_is_smaller_and_computes_nearly_the_same():
    rng = np.random.default_rng(0)
    x, first, second = rng.normal(size=(3, 128, 128)).astype(np.float32)
    x[0] *= 100  # such a token must not cost the others their precision
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 23]> g (float[128, 128] x) => (float[128, 128] y)
        { z = Gelu (x) [backbone] hidden = MatMul (z, first) [head] y = MatMul (hidden, second) }"""
    )
    model.graph.initializer.extend(map(from_array, (first, second), ("first", "second")))
    model = quantized(model, ["backbone"])
    halve_weights(model.graph)
    assert 3 * first.size < model.ByteSize() < 3.2 * first.size
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    expected = torch.nn.functional.gelu(torch.from_numpy(x)).numpy() @ first @ second
    assert (np.linalg.norm(y - expected, axis=1) < 0.03 * np.linalg.norm(expected, axis=1)).all()


def test_another_programs_file_is_not_overwritten(trained, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    other = onnx.helper.make_model(resizing(ImageConfig())).SerializeToString()
    for content in (other, b"not a model", b""):
        path.write_bytes(content)
        line = error_of(capsys, export.main, "--checkpoint", trained / "task1", "--output", path)
        assert "was not written by oddspot" in line and path.read_bytes() == content


def test_an_ood_detector(ood_runs, tmp_path):
    compare(ood_runs / "plain", path := tmp_path / "model.onnx", SIZES)
    write(run := ood_runs / "sr_vae", path)
    for size in SIZES:
        assert_file_returns(path, oddspot.load(run, precision="fp32"), size)
