"""The general box head, the detector that is built on it, and classes in closed form."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from scipy.spatial.distance import cdist

import main_ood
import main_open_world
import oddspot
from datasets.loader import collate
from datasets.open_world import open_benchmark
from datasets.pasted_shapes import with_pasted_shapes
from datasets.transforms import Example
from engine.build import build_model
from engine.config.open_world_presets import make_config
from engine.open_world.start import flags_of_earlier_release, with_enough_resolution
from models.general_head import PACKAGED_WEIGHTS, GeneralHead, local_affinities
from models.pretrained import load_pretrained
from models.prototypes import SHRINKAGE, Whitening
from models.unknown_cues import known_overlap, lower_parts, recurrence, spread
from scripts import train_general_head
from tests.conftest import error_of, open_world, read, weights_of, write_dataset
from tests.test_export import assert_loads_as, write
from util.boxes import iou
from util.errors import UserError
from util.structures import ClassSplit, Sample

pytestmark = pytest.mark.usefixtures("no_figures")
QUICK = ["--general-head=packaged", "--backbone-weights=none", "--short-side=56", "--max-steps=2"]


def test_affinities_are_the_cosines_with_each_neighbour():
    features = torch.randn(1, 5, 9, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.zeros(5, 9, 7, 7)
    for y, x, down, right in np.ndindex(expected.shape):
        if 0 <= y + down - 3 < 5 and 0 <= x + right - 3 < 9:
            neighbour = features[0, y + down - 3, x + right - 3]
            expected[y, x, down, right] = F.cosine_similarity(features[0, y, x], neighbour, dim=0)
    torch.testing.assert_close(local_affinities(features)[0], expected.flatten(2))


def test_whitening_gives_the_mahalanobis_cosine():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)) + 3
    (whitening := Whitening(6)).fit(torch.from_numpy(points))
    covariance = np.cov(points.T, bias=True)
    inverse = np.linalg.inv(covariance + SHRINKAGE * covariance.trace() / 6 * np.eye(6))
    lengths = cdist(points[:5], points.mean(0)[None], "mahalanobis", VI=inverse)
    between = cdist(points[:5], points[:5], "mahalanobis", VI=inverse)
    whitened = whitening(torch.from_numpy(points[:5]).float()).numpy()
    expected = (lengths**2 + lengths.T**2 - between**2) / (2 * lengths * lengths.T)
    assert whitened @ whitened.T == pytest.approx(expected, abs=1e-4)


def test_ground_is_widespread_and_a_flock_recurs():
    ground, bird, kite = torch.eye(3)
    patches = ground.repeat(1, 10, 20, 1)
    boxes = torch.tensor([[[1.0, 1, 3, 3], [10, 1, 12, 3], [15, 6, 17, 8], [4, 6, 6, 8]]])
    patches[0, 1:3, 1:3] = patches[0, 1:3, 10:12] = bird
    patches[0, 6:8, 15:17] = kite
    embeddings = torch.stack([bird, bird, kite, ground])[None]
    shares = [4 / 200, 4 / 200, 0, (200 - 12 - 16) / 200]  # a box's own cells and rim are left out
    assert spread(boxes, embeddings, patches)[0].tolist() == pytest.approx(shares, abs=0.004)
    objectness = torch.tensor([[0.9, 0.5, 0.8, 0.1]])
    assert recurrence(boxes, embeddings, objectness)[0].tolist() == pytest.approx([0.5, 0.9, 0, 0])


def test_a_part_loses_and_an_object_on_another_does_not():
    person, helmet = torch.eye(2)
    boxes = torch.tensor([[[0.0, 0, 4, 10], [1, 5, 3, 10], [1, 0, 3, 2], [0, 0, 20, 20]]])
    embeddings = torch.stack([person, person, helmet, helmet])[None]
    similarity = embeddings @ embeddings[:, :1].mT
    _, leg, worn, scene = known_overlap(boxes, boxes[:, :1], similarity, torch.ones(1, 1))[0]
    assert leg < 0.7 and worn > 0.99 and scene < 0.7
    scores = torch.tensor([[0.9, 0.8, 0.7, 0.1]])
    lowered = lower_parts(boxes, embeddings, scores)[0].tolist()
    assert lowered == pytest.approx([0.9, 0.6 * 0.8, 0.7, 0.1], abs=1e-4)


def test_pasted_shapes_lie_in_their_boxes(tmp_path):
    Image.new("RGB", (160, 120), "black").save(tmp_path / "night.png")
    rng, sample = np.random.default_rng(0), Sample("night", tmp_path / "night.png", (160, 120))
    count = 0
    for _ in range(12):
        pasted = with_pasted_shapes(sample, tmp_path / "pasted.jpg", 0, rng)
        pixels = np.array(Image.open(pasted.path).convert("L"))
        for left, top, right, bottom in pasted.boxes.astype(int):
            pixels[top:bottom, left:right] = 0
        assert pixels.max() < 20  # JPEG's ringing
        count += len(pasted.labels)
    assert count > 10


@pytest.mark.usefixtures("shallow_dinov2")
def test_the_script_trains_a_head_that_loads(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path / "data", ["bolt"], count=2)
    samples = open_benchmark(make_config({"benchmark": str(dataset)}, 1).data).train(1)
    monkeypatch.setattr(train_general_head, "read_training_images", lambda _: (samples, []))
    monkeypatch.setattr(train_general_head, "load_pretrained", lambda *_: None)
    epochs = [f"--{stage}-epochs=1" for stage in ("small", "large", "pasted")]
    train_general_head.main(["--data=unread", f"--output={tmp_path / 'head'}", *epochs])
    (head := GeneralHead(2 * 384)).load(str(tmp_path / "head/head.safetensors"))
    assert head.output.weight.any()  # it starts at zero


def test_only_a_users_dataset_on_the_heads_backbone_takes_it(tmp_path):
    def head(**flags):
        return make_config({"benchmark": str(tmp_path), "preset": "laptop"} | flags, 1).model

    assert head().general_head == "packaged" and PACKAGED_WEIGHTS.stat().st_size < 5e6
    others = [{"benchmark": name} for name in ("mowod", "sowod", "scenes")]
    others += [{"fine_tune": True}, {"backbone": "dinov2_base"}, {"backbone_weights": "none"}]
    others += [{"width": 128}, {"dense_queries": False}, {"preset": "paper"}]
    assert not any(head(**flags).has_general_head for flags in others)
    with pytest.raises(UserError, match="has seen mowod's unknown classes"):
        head(benchmark="mowod", general_head="packaged")
    with pytest.raises(UserError, match="not a general box head for this backbone"):
        GeneralHead(2 * 768).load("packaged")


def test_a_run_begun_without_the_setting_keeps_its_detector(tmp_path):
    assert flags_of_earlier_release(tmp_path) == {}
    (tmp_path / "checkpoint.pt").touch()
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "cue": "features"}))
    flags = {"benchmark": str(tmp_path)} | flags_of_earlier_release(tmp_path)
    config = make_config(flags, 1)
    assert (config.pseudo.cue, config.images.views, config.train.least_steps) == (
        "features",
        6,
        1000,
    )


@pytest.mark.parametrize(("side", "short_side"), [(18, 420), (2.1, 476), (1.2, 560)])
def test_small_objects_get_larger_images(tmp_path, side, short_side):
    content = read(path := write_dataset(tmp_path, ["bolt"]))
    for annotation in content["annotations"]:
        annotation["bbox"][2:] = side, side
    path.write_text(json.dumps(content))
    config = make_config({"benchmark": str(path)}, 1)
    images = with_enough_resolution(config, open_benchmark(config.data)).images
    assert images.short_side == images.train_sides[0] == short_side


def test_the_packaged_head_finds_objects_that_it_never_saw(tmp_path):
    config = make_config({"benchmark": str(tmp_path)}, 1)
    model = build_model(config, ClassSplit.flat(["bolt"]), 1).eval()
    try:
        load_pretrained(model.backbone, "dino", "--backbone-weights")
    except UserError:
        pytest.skip("needs DINOv2's weights from the model hub")
    model.load_general_head()
    image = Image.effect_noise((224, 168), 8).convert("RGB")
    boxes = np.array([[20, 30, 80, 90], [130, 80, 200, 140]])
    ImageDraw.Draw(image).ellipse(boxes[0].tolist(), "orange")
    ImageDraw.Draw(image).polygon([130, 140, 200, 140, 165, 80], "navy")
    batch = collate([Example(np.asarray(image), boxes[:0], np.zeros(0, int))])
    with torch.no_grad():
        found, _, labels = model.detect(batch, "objectness")
    best = found[0, labels[0] == 1][:5].numpy() * (image.size * 2)
    assert (iou(boxes[:, None], best).max(1) > 0.6).all()


@pytest.mark.usefixtures("shallow_dinov2")
def test_a_run_trains_is_taught_in_closed_form_and_by_training_and_exports(tmp_path):
    run, dataset = tmp_path / "run", write_dataset(tmp_path / "data", ["bolt", "nut"], count=5)
    open_world("--benchmark", dataset, "--output", run, *QUICK)
    first, packaged = weights_of(run / "task1"), load_file(PACKAGED_WEIGHTS)
    assert all(torch.equal(first[f"general.{k}"], v.float()) for k, v in packaged.items())
    assert not torch.equal(first["dense.output.weight"], first["general.output.weight"])
    assert read(run / "task1/metrics.json")["training"]["cue"] == "general"

    lesson = write_dataset(tmp_path / "washers", ["washer"], seed=1)
    open_world("--checkpoint", run / "task1", "--teach", lesson, "--epochs=0")
    second = weights_of(run / "task2")
    assert second["is_trained"].tolist() == [True, True, False, True]
    assert torch.equal(second["dense.output.weight"], first["dense.output.weight"])
    before, after = (oddspot.load(run / task, precision="fp32") for task in ("task1", "task2"))
    batch = before.to_batch([before.prepare(Image.open(lesson.with_name("1.png"))).views[0].pixels])
    with torch.no_grad():
        models = before.model, after.model
        old, new = (model.scores(model.last_layer(batch), "objectness") for model in models)
    torch.testing.assert_close(new[:, : old.shape[1], :2], old[..., :2])
    assert new[..., 2].max() > 0.1

    lesson = write_dataset(tmp_path / "screws", ["screw"], seed=2)
    open_world("--checkpoint", run / "task2", "--teach", lesson)  # 0 epochs is not inherited
    third = weights_of(run / "task3")
    assert third["in_lesson_head"].tolist() == [False, False, True, True]
    assert not torch.equal(third["lesson_head.output.weight"], first["dense.output.weight"])
    assert torch.equal(third["dense.output.weight"], first["dense.output.weight"])
    graph = write(run / "task3", exported := tmp_path / "model.onnx").graph
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 8  # 4 in each block
    for size in ((84, 56), (112, 154)):  # in 8 and 16 bits, NMS may keep some other boxes
        assert_loads_as(exported, run / "task3", size, share=0.8, pixels=1, score=0.02)

    lesson = write_dataset(tmp_path / "bolts", ["bolt"], seed=3)
    open_world("--checkpoint", run / "task3", "--teach", lesson)  # a class of the decoder's
    assert weights_of(run / "task4")["is_trained"].all()


def test_no_other_network_takes_0_epochs(tmp_path, capsys):
    flags = ["--benchmark=scenes", "--max-images=2", "--output", tmp_path]
    assert "--general-head" in error_of(capsys, main_open_world.main, *flags, "--epochs=0")
    assert "above 0" in error_of(capsys, main_open_world.main, *flags, "--proposal-epochs=0")
    assert "above 0" in error_of(capsys, main_ood.main, *flags, "--epochs=0")
