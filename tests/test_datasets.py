import gzip
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datasets import download, open_world
from datasets.coco_classes import coco_classes
from datasets.formats.voc import read_ids, read_voc
from datasets.open_world import DataConfig, Published, open_benchmark
from datasets.pseudo_labels import (
    Proposals,
    PseudoLabelConfig,
    read_proposals,
    with_pseudo_labels,
    write_proposals,
)
from datasets.scenes import cache as scenes
from datasets.scenes.render import render
from datasets.transforms import ImageConfig, fitted_size, for_training, sample_augmentation
from tests.conftest import golden, shared, voc_xml
from util.errors import UserError
from util.files import digest
from util.structures import Sample

CLASSES = coco_classes("mowod")


def ids(samples):
    return [sample.id for sample in samples]


def coco_ids(*numbers):
    return [f"{number:012d}" for number in numbers]


@pytest.fixture
def server(tmp_path):
    """Serves a new folder on this machine."""
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}", tmp_path / "served"
        httpd.shutdown()


@pytest.mark.parametrize("name", ["mowod", "sowod"])
def test_classes_are_in_the_official_order(name):
    official, classes = golden("o1o_checkpoint.json")["benchmarks"][name], coco_classes(name)
    assert list(classes.names) == official["classes"][:80]
    plurals = {"accessories": "accessory", "appliances": "appliance"}  # S-OWOD's spellings
    groups = [plurals.get(group, group) for group in official["superclasses"]]
    assert list(classes.superclass_names) == groups[:12]
    assert list(classes.superclass_of) == official["superclass_of_class"][:80]
    assert list(classes.task_sizes) == [task["current_classes"] for task in official["tasks"]]


@pytest.mark.parametrize(("name", "counts"), [("mowod", [2, 7, 10, 6]), ("sowod", [2, 5, 8, 3])])
def test_groupings_have_the_published_sizes(name, counts):
    splits = [coco_classes(name, grouping) for grouping in "ABCD"]
    assert [max(split.superclass_of[: split.known(1)]) + 1 for split in splits] == counts


def test_counts_and_digests_are_those_of_the_official_lists():
    def listed(benchmark, name):
        path = shared(f"data/splits/{benchmark}/{Path(name).name}.gz")
        return gzip.decompress(path.read_bytes()).decode().split()

    published = [(b, item) for b, items in open_world.TRAIN_LISTS.items() for item in items]
    for benchmark, item in published + [(b, i) for (b, _), i in open_world.TEST_LISTS.items()]:
        lines = listed(benchmark, item.name)
        assert (len(lines), digest(sorted(set(lines)))) == (item.lines, item.digest)
    for benchmark, (name, digests) in open_world.REPLAY_LISTS.items():
        assert (
            tuple(digest(sorted(listed(benchmark, name.format(t)))) for t in (1, 2, 3, 4))
            == digests
        )


def test_lists_follow_the_rules(downloads):
    benchmark = open_benchmark(DataConfig(benchmark="mowod", data=str(downloads), subset=True))
    assert ids(benchmark.train(1)) == ["000005", "000007", "000009", "2008_000008"]
    assert ids(benchmark.train(2)) == coco_ids(100, 102, 103, 104, 106, 107)
    assert ids(benchmark.test()) == ["000001", "000002", *coco_ids(2, 3, 4, 1)]
    assert ids(benchmark.test(repeats=True))[2:] == coco_ids(2, 3, 4, 1, 3, 4, 1, 2, 4)
    assert benchmark.train(1)[0].boxes[0].tolist() == [2, 3, 40, 44]
    assert benchmark.train(2)[0].boxes[0].tolist() == [10, 3, 41, 39]  # from 10.5, 3.2, 30.1, 35


def test_a_list_that_differs_gives_way_to_the_official_one(downloads, server, monkeypatch):
    url, folder = server
    official = coco_ids(4, 2, 1)
    (folder / "test.txt").write_text("\r\n".join(official))
    monkeypatch.setattr(download, "LISTS_URL", url)
    benchmark = open_benchmark(DataConfig(benchmark="sowod", data=str(downloads)))
    monkeypatch.setitem(open_world.TEST_LISTS, ("sowod", False), Published("test.txt", 3, "wrong"))
    with pytest.raises(UserError, match="does not hold the published ids"):
        benchmark.test()
    right = Published("test.txt", 3, digest(sorted(official)))
    monkeypatch.setitem(open_world.TEST_LISTS, ("sowod", False), right)
    assert ids(benchmark.test()) == official
    with pytest.raises(UserError, match="not the 89,490 published ones.*--subset"):
        benchmark.train(1)


def test_voc_as_people_write_it(tmp_path):
    text = voc_xml([(" Couch ", (30, 20, 12.5, 2))], (0, 0)).replace("<difficult>0</difficult>", "")
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    (tmp_path / "a.xml").write_text(text.replace("<bndbox>", part + "<bndbox>"), "utf-16")
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg")
    sample = read_voc(tmp_path / "a.xml", tmp_path / "a.jpg", CLASSES.label, "voc")
    assert (sample.size, sample.boxes.tolist()) == ((40, 30), [[11.5, 1, 30, 20]])
    assert CLASSES.name(sample.labels[0]) == "sofa"
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf000005\r\n\r\ncam0_1 \r\n000005")
    assert read_ids(tmp_path / "list.txt") == ["000005", "cam0_1"]


def boxed(boxes, path=Path(), name="a", size=(500, 500)):
    count = len(boxes)
    return Sample(
        name, path, size, np.array(boxes, float), np.zeros(count, int), np.zeros(count, bool)
    )


def test_selection_rule():
    boxes = [
        (0, 0, 100, 90),
        (200, 200, 300, 300),
        (205, 200, 300, 300),
        (400, 0, 450, 50),
        (0, 200, 50, 250),
    ]
    proposals = Proposals(np.array(boxes[::-1], float), np.array([0.49, 0.5, 0.7, 0.8, 0.9]))
    rider = boxed([(0, 0, 100, 100), (0, 0, 100, 60)])

    def chosen(**options):
        merged = with_pseudo_labels(rider, proposals, 80, PseudoLabelConfig(**options))
        return list(zip(merged.labels.tolist(), merged.boxes[:, 0].tolist(), strict=True))

    assert chosen() == [(0, 0), (0, 0), (80, 200), (80, 400)]
    assert chosen(pseudo_count=1) == [(0, 0), (0, 0), (80, 200)]
    assert chosen(pseudo_count=1, suppress_true_boxes=True) == [(0, 0), (80, 200), (80, 400)]
    crowd = boxed([(i, 0, i + 1, 1) for i in range(150)])
    assert (
        with_pseudo_labels(crowd, proposals, 80, PseudoLabelConfig()).labels.tolist() == [0] * 150
    )


def test_pseudo_label_files(tmp_path):
    path, samples = tmp_path / "p.json", [boxed([], name=n) for n in ("000005", *coco_ids(5, 6))]
    found = Proposals(np.array([[1.0, 2, 4, 8], [0, 0, 1, 1]]), np.array([0.5, 0.4]))
    write_proposals(path, {"000005": found, "000006": found}, 0.5, {"classes": ["cat"]})
    with pytest.raises(UserError, match="'cat', which is still unknown"):
        read_proposals(path, samples, ["dog"])
    assert json.loads(path.read_text())["annotations"][0]["bbox"] == [1, 2, 3, 6]
    assert {k: v.boxes.tolist() for k, v in read_proposals(path, samples, ["cat"]).items()} == {
        "000005": [[1, 2, 4, 8]]
    }
    path.write_text('{"annotations": [{"image_id": 6, "bbox": [0, 0, 1, 1], "score": 1}]}')
    assert list(read_proposals(path, samples, ["cat"])) == coco_ids(6)
    path.write_text(path.read_text().replace("6", "5"))
    with pytest.raises(UserError, match="could be"):
        read_proposals(path, samples, ["cat"])


@pytest.mark.parametrize(
    ("size", "fitted"),
    [
        ((640, 480), (1066, 800)),
        ((200, 500), (533, 1332)),
        ((1, 1), (800, 800)),
        ((4000, 1), (2666, 1)),
    ],
)
def test_resizing_rule(size, fitted):
    assert fitted_size(size, 800, 1333) == fitted


@given(seed=st.integers(0, 10**6), zoom=st.sampled_from([0, 0.5]))
def test_boxes_follow_the_pixels(tmp_path_factory, seed, zoom):
    path, pixels = tmp_path_factory.getbasetemp() / "block.bmp", np.zeros((150, 260, 3), np.uint8)
    pixels[20:70, 30:90] = 255
    Image.fromarray(pixels).save(path)
    sample, config = (
        boxed([(30, 20, 90, 70)], path, size=(260, 150)),
        ImageConfig(train_sides=(96, 128), zoom=zoom),
    )
    example = for_training(sample, sample_augmentation(sample, config, np.random.default_rng(seed)))
    rows, columns = np.nonzero(example.pixels[..., 0] > 127)
    assert min(example.pixels.shape[:2]) in (96, 128)
    if len(rows):
        outline = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert example.boxes.tolist() == [pytest.approx(outline, abs=1.1)]
    else:
        assert ((example.boxes[:, 2:] - example.boxes[:, :2]).min(1) < 1.5).all()


def test_scenes_are_seeded_and_their_maps_agree():
    first, second = (render(np.random.default_rng(1), scenes.FREQUENCIES) for _ in range(2))
    assert np.array_equal(first.image, second.image) and first.boxes == second.boxes
    along_y, along_x = np.gradient(first.depth)
    normals = np.dstack([along_x, along_y, -np.ones_like(along_x)])
    cosines = (normals * first.normals).sum(-1) / np.linalg.norm(normals, axis=-1)
    assert np.mean(cosines > 0.98) > 0.8  # all but the outlines


def test_colour_does_not_give_a_class_away():
    colours, names = [], []
    for seed in range(250):
        scene = render(np.random.default_rng(seed), scenes.FREQUENCIES)
        for (x0, y0, x1, y1), name in zip(scene.boxes, scene.names, strict=True):
            middle = scene.image[(y0 + y1) // 2, (x0 + x1) // 2].astype(float)
            colours.append(middle / middle.sum())
            names.append(name)
    colours, names = np.array(colours), np.array(names)
    distances = np.linalg.norm(colours[:, None] - colours, axis=-1) + np.eye(len(names))
    assert len(set(names)) == 16
    assert np.mean(names[distances.argmin(1)] == names) < 0.1  # chance is 0.067
