"""Users' datasets, as labelling programs write them and as people edit them."""

import base64
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask

import main_open_world
import oddspot
import score
from datasets.benchmark import benchmark_name
from datasets.custom.dataset import CustomDataset
from engine.build import build_model
from engine.checkpoint import load_checkpoint
from engine.config.open_world_presets import make_config
from evaluation.figures import plot_embeddings
from tests.conftest import (
    error_of,
    ood,
    open_world,
    read,
    same_weights,
    shared,
    voc_xml,
    write_noise,
)
from tests.custom_data import (
    BOXES,
    OBJECTS,
    counted,
    edit,
    objects_of,
    write,
    write_coco,
    write_cvat,
    write_labelme,
    write_voc,
    write_yolo,
)
from util.errors import UserError
from util.images import read_image
from util.structures import ClassSplit

TINY = ["--preset=tiny", "--short-side=48", "--max-steps=2", "--cue=none"]


def in_subfolders(root):
    """With other images of the same names in a folder that no annotation is for."""
    for old, new in (("Annotations", "annotations/train"), ("JPEGImages", "images/train")):
        (root / old).rename(root / "moving")
        (root / new).parent.mkdir()
        (root / "moving").rename(root / new)
    write_noise(root / "images/unused/000005.jpg", np.random.default_rng(0), (9, 9))
    return root


def without_sizes(path):
    """As Label Studio writes an image that it could not open."""
    return write(path, path.read_text().replace('"width": 64', '"width": null'))


def with_tracks(root):
    for file in root.glob("labels/*.txt"):
        file.write_text(file.read_text("utf-8-sig").strip().replace("\n\n", " 7\n") + " 8")
    return root


def edited(root, pattern, old, new):
    for file in root.glob(pattern):
        file.write_text(file.read_text().replace(old, new))
    return root


def unzipped(root):
    """With what lies beside an archive's one folder."""
    write(root.parent / "README.txt", "An export")
    write(root.parent / "__MACOSX/._export", "")
    return root.parent


def with_segmentations(path, segmentation):
    def change(content):
        for item in content["annotations"]:
            item["segmentation"] = segmentation(*item.pop("bbox"))

    return edit(path, change)


def run_lengths(x, y, width, height):
    counts = [x * 48 + y, *[height, 48 - height] * (width - 1), height]
    return {"size": [48, 64], "counts": [*counts, 64 * 48 - sum(counts)]}


def compressed_mask(x, y, width, height):
    pixels = np.zeros((48, 64), np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    return {"size": [48, 64], "counts": mask.encode(pixels)["counts"].decode()}


def with_embedded_images(root):
    for image in root.glob("*.png"):
        data = base64.b64encode(image.read_bytes()).decode()
        edit(image.with_suffix(".json"), lambda content, data=data: content.update(imageData=data))
        image.unlink()
    return root


def linked(root):
    """With the images in another place."""
    (root / "images").rename(root.with_name("store"))
    (root / "images").symlink_to(root.with_name("store"))
    return root


def in_other_formats(root):
    for image, suffix in zip(sorted(root.glob("images/*")), (".gif", ".ppm", ".tga"), strict=False):
        Image.open(image).save(image.with_suffix(suffix))
        image.unlink()
    return root


@pytest.mark.parametrize(
    "make",
    [
        lambda root: write_coco(root / "a.json"),
        lambda root: write_coco(
            root / "annotations/instances_x.json", images="../images/x"
        ).parents[1],
        write_voc,
        lambda root: write_voc(root) / "Annotations",
        lambda root: in_subfolders(write_voc(root)),
        lambda root: write(write_yolo(root / "inner").with_name("a.yaml"), "train: inner"),
        write_yolo,
        lambda root: with_tracks(write_yolo(root)),
        lambda root: without_sizes(write_coco(root / "a.json")),
        lambda root: write(
            write_yolo(root, "train/images", "train/labels") / "data.yaml",
            "train: pets-3/train/images\ntest: ../test/images\nnames: [dog, cat]\nroboflow: {a: b}",
        ),
        lambda root: write_yolo(root) / "images",
        lambda root: write_yolo(root, "all", "all"),
        lambda root: write(
            write_yolo(root, "images/train", "labels/train") / "data.yaml",
            "path: /elsewhere\ntrain: images\\train\nval: images/train\nnames:\n  0: dog\n  1: cat",
        ),
        lambda root: write_yolo(root, "images/train", "labels/train"),
        lambda root: write_yolo(root, "JPEGImages"),
        lambda root: unzipped(write_yolo(root / "export")),
        lambda root: unzipped(unzipped(write_coco(root / "a/b/train/x.json").parents[1])),
        lambda root: linked(write_yolo(root)),
        lambda root: in_other_formats(write_yolo(root)),
        lambda root: write(
            write_yolo(root) / "data.yaml",
            f"train: {[f'images/{stem}.png' for stem in BOXES]}\nnames: classes.txt",
        ),
        lambda root: write(write_yolo(root) / "a.yaml", "task: detect\nname: pets\ntrain: images"),
        lambda root: write(write_yolo(root) / "data.yaml", "names: [dog, cat]").parent,
        lambda root: edited(write_voc(root), "*/*.xml", "<difficult>0", "<difficult>Unspecified"),
        lambda root: edited(write_voc(root), "*/*.xml", "object>", "Object>"),
        lambda root: edited(write_voc(root), "*/*.xml", "<annotation>", '<annotation xmlns="a">'),
        lambda root: write(write_voc(root) / "Annotations/project.xml", "<project/>").parents[1],
        lambda root: write(write_coco(root / "a.json").with_name("meta.json"), {"a": 1}).parent,
        lambda root: with_segmentations(
            write_coco(root / "a.json"),
            lambda x, y, w, h: [[x, y, x + w, y, x, y + 1], [x, y + h, x + 1, y + h, x, y + 2]],
        ),
        lambda root: with_segmentations(write_coco(root / "a.json"), run_lengths),
        lambda root: with_segmentations(write_coco(root / "a.json"), compressed_mask),
        write_labelme,
        lambda root: write_labelme(root / "labels", images="../images").parent,
        lambda root: edited(write_labelme(root), "*.json", '"imagePath": ".', '"imagePath": "C:'),
        lambda root: with_embedded_images(write_labelme(root)),
        write_cvat,
        lambda root: write_cvat(root) / "annotations.xml",
        lambda root: edited(write_cvat(root, subset_of=lambda _: "default"), "*.xml", ".png", ""),
    ],
)
def test_every_format_gives_the_same_objects(tmp_path, make):
    assert objects_of(make(tmp_path / "set")) == OBJECTS


@pytest.mark.parametrize(
    ("path", "splits", "some_class"),
    [
        ("labelimg_voc", {"train", "test"}, "raccoon"),
        ("roboflow_coco/train/_annotations.coco.json", {"train", "val", "test"}, "white-pawn"),
        ("cvat_coco/annotations/instances_default.json", {"train", "test"}, "person"),
        ("labelstudio_coco/result.json", {"train", "test"}, None),
        ("ultralytics_yolo/data.yaml", {"train", "val", "test"}, "Box"),
    ],
)
def test_real_exports_train_unedited(tmp_path, path, splits, some_class):
    dataset = CustomDataset(path := shared(f"data/exports/{path}"))
    assert set(dataset.splits) == splits and "pieces" not in dataset.classes.names
    assert some_class in (*dataset.classes.names, None)
    whole = next(p for p in (path, *path.parents) if p.parent.name == "exports")
    assert (
        CustomDataset(whole).classes == dataset.classes and benchmark_name(str(path)) == whole.name
    )
    open_world("--benchmark", path, *TINY, "--output", tmp_path)
    assert read(tmp_path / "task1/metrics.json")["images"] == len(dataset.splits["test"])


def test_splits_are_honoured_and_never_overlap(tmp_path):
    root = write_voc(tmp_path / "voc")
    assert list(map(len, CustomDataset(root).splits.values())) == [3, 1]
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_bytes(b"\xef\xbb\xbf000005\r\n\r\n1234\r\n000005\r\n")
    (root / "ImageSets/Main/val.txt").write_text("cam0_0001\n000005")
    assert (list(objects_of(root)), list(objects_of(root, "test"))) == (
        ["000005", "1234"],
        ["cam0_0001"],
    )
    for seed, split in enumerate(("train", "valid")):
        write_coco(tmp_path / split / "a.json", seed=seed)
    assert "train/1234" in objects_of(tmp_path / "train/a.json")
    assert "valid/1234" in objects_of(tmp_path, "test")


def test_a_rare_class_is_never_held_out_and_a_wrong_image_never_taken(tmp_path):
    for rare in "abcde":
        boxes = {stem: [("cat" if stem == rare else "dog", (1, 1, 9, 9))] for stem in "abcde"}
        assert CustomDataset(write_coco(tmp_path / "a.json", boxes)).classes.task_sizes == (2, 0)
    content = read(tmp_path / "a.json")
    for image in content["images"]:
        image["file_name"] = f"/gone/{image['id']}/a.jpg"
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="only one image of that name"):
        CustomDataset(tmp_path / "a.json")
    samples = CustomDataset(in_subfolders(write_voc(tmp_path / "voc")), False, False).splits[
        "train"
    ]
    assert {sample.path.parent.name for sample in samples} == {"train"}


def test_a_pose_gives_its_box_and_an_unlabelled_test_folder_is_left_out(tmp_path):
    (write_yolo(tmp_path) / "labels/1234.txt").write_text("0 .5 .5 .25 .5 .4 .4 2 .6 .6 2")
    write_noise(tmp_path / "more/a.png", np.random.default_rng(0))
    path = write(tmp_path / "data.yaml", "train: images\ntest: more\nkpt_shape: [2, 3]")
    assert objects_of(path)["1234"] == [("dog", (24, 12, 40, 36))]
    assert list(CustomDataset(path, needs_test=False).splits) == ["train"]


def test_faulty_boxes_are_mended_or_dropped_and_counted(tmp_path):
    boxes = [(5, 5, 5, 20), (70, 50, 90, 60), (30, 40, 10, 20), (-8, 10, 20, 99)]
    path = write_coco(tmp_path / "a.json", {"a": [("dog", box) for box in boxes]})
    assert objects_of(path) == {"a": [("dog", (10, 20, 30, 40)), ("dog", (0, 10, 20, 48))]}
    assert [counted(path, words)[0] for words in ("dropped", "clipped", "reordered")] == [2, 1, 1]
    summary = CustomDataset(path, needs_test=False).summary()
    assert f"dropped: 2 (such as {tmp_path / 'a.jpg'})" in summary


def test_a_phone_photo_is_read_the_way_that_its_boxes_were_drawn(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    for orientation, size, turns in ((6, (64, 48), 0), (6, (48, 64), -1), (3, (64, 48), 2)):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
        (tmp_path / "a.xml").write_text(voc_xml([("dog", (1, 1, 12.5, 20))], size))
        (sample,) = CustomDataset(tmp_path, needs_test=False).splits["train"]
        assert np.array_equal(read_image(sample.path, sample.size), np.rot90(pixels, turns))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: a.json\ntasks:\n  - [dgo]", "'dgo', which has no box (did you mean 'dog'?)"),
        ("train: a.json\ntask:\n  - [dog]", "did you mean 'tasks'"),
        ("train: a.json\ntasks: [dog, cat]", "for each task"),
        ("train: a.json\ntasks: [[dog], [Dog]]", "twice"),
        ("train: b.json", "b.json, which does not exist"),
        ("test: a.json", "has no `train:`"),
        ("train: [a.json", "not valid YAML"),
        ("train: a.json\ntrain: a.json", "'train' twice"),
        ("train: a.json\ntset: a.json", "did you mean 'test'"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, capsys, text, expected):
    write_coco(tmp_path / "a.json")
    flags = ["--benchmark", write(tmp_path / "set.yaml", text), "--output", tmp_path / "run"]
    assert expected in (line := error_of(capsys, main_open_world.main, *flags))
    assert "set.yaml" in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0 0,5 0,5 0,1 0,1", "point for decimals"),
        ("7 .5 .5 .1 .1", "number 7"),
        ("0 9 9 4 4", "pixels"),
    ],
)
def test_a_wrong_yolo_line_is_named(tmp_path, line, expected):
    (write_yolo(tmp_path) / "labels/1234.txt").write_text(line)
    with pytest.raises(UserError, match=f"1234.txt .*{expected}"):
        CustomDataset(tmp_path)


def test_names_and_ids_come_back_unchanged_and_the_empty_parent_is_no_class(tmp_path, capsys):
    categories = {"things": 7, "no": 90, "кот": 0, "007": 5}
    boxes = {stem: [(name, (4, 4, 40, 40)) for name in ("no", "кот", "007")] for stem in BOXES}
    path = write_coco(tmp_path / "a.json", boxes, categories)
    path = write(tmp_path / "set.yaml", "Train: a.json\nsuperclasses: {all: [no, кот, 007]}")
    open_world("--benchmark", path, *TINY, "--queries=20", "--output", tmp_path)
    assert "no unknown object" in capsys.readouterr().out
    records = read(tmp_path / "task1/detections.json")
    expected = {("no", 90), ("кот", 0), ("007", 5), ("unknown", 91)}
    assert {(record["category"], record["category_id"]) for record in records} == expected
    assert {record["image_id"] for record in records} <= set(BOXES)
    score.main(["--benchmark", str(path), "--json", str(tmp_path / "task1/detections.json")])
    metrics = read(tmp_path / "task1/metrics.json")
    assert json.loads(capsys.readouterr().out).items() <= metrics.items()
    assert metrics["unknown_recall"] is None


@pytest.mark.parametrize("names", [("a",), ("a", "b")])
def test_with_one_superclass_unknown_objects_are_still_found(names):
    config = make_config({"benchmark": "/set", "preset": "tiny"}, 1)
    model = build_model(config, ClassSplit(names, ("all",) * len(names), (len(names),)), 1)
    logits = {"class": [-4.0] * (len(names) + 1), "superclass": [-4.0] * 2, "objectness": [3.0]}
    outputs = {name: torch.tensor([[row]]) for name, row in logits.items()}
    assert model.scores(outputs, "paper")[0, 0, -1] == 0
    assert model.scores(outputs, config.evaluation.scoring)[0, 0, -1] > 0.9


def test_crowded_images_get_more_queries_and_keep_their_overlapping_boxes(tmp_path):
    crowd = [
        ("dog", (n % 15 * 3, n // 15 * 3, n % 15 * 3 + 16, n // 15 * 3 + 16)) for n in range(150)
    ]
    path = write_coco(tmp_path / "a.json", dict.fromkeys("abc", crowd))
    open_world("--benchmark", path, *TINY, "--output", tmp_path)
    detector = oddspot.load(tmp_path / "task1", min_score=0)
    assert len(detector(tmp_path / "a.jpg")) == detector.model.config.queries >= 150
    assert len(load_checkpoint(tmp_path / "task1").exemplars[0].labels) == 150


def test_planned_tasks_grow_the_model_and_later_classes_do_not_leak(tmp_path, capsys):
    def train(name, boxes, task=1):
        write_coco(tmp_path / name / "a.json", boxes)
        path = write(tmp_path / name / "set.yaml", "train: a.json\ntasks: [[dog], [cat]]")
        open_world("--benchmark", path, *TINY, "--task", task, "--output", tmp_path / name)
        return tmp_path / name / f"task{task}"

    moved = {
        stem: [(name, (2, 2, 9, 9) if name == "cat" else box) for name, box in objects]
        for stem, objects in BOXES.items()
    }
    assert same_weights(train("first", BOXES), train("second", moved))
    assert oddspot.load(tmp_path / "first/task1").names == ("dog",)
    assert load_checkpoint(tmp_path / "first/task1").classes.category_ids == (1, 3)  # cat is 2
    assert oddspot.load(train("first", BOXES, 2)).names == ("dog", "cat")
    flags = ["--task=3", "--output", tmp_path / "first"]
    assert "last task" in error_of(capsys, main_open_world.main, *flags)


def test_the_ood_program_takes_the_same_files(tmp_path, capsys):
    flags = ["--preset=tiny", "--short-side=48", "--steps=2"]
    ood("--benchmark", write_yolo(tmp_path / "set"), *flags, "--output", tmp_path / "all")
    assert "FPR95 needs test images with unknown objects" in capsys.readouterr().out
    write_coco(tmp_path / "train/a.json")
    write_coco(
        tmp_path / "test/a.json", {"a": [("dog", (1, 1, 30, 30))], "b": [("cat", (1, 1, 30, 30))]}
    )
    path = write(tmp_path / "pets.yaml", "train: train\ntest: test\ntasks: [[dog]]")
    ood("--benchmark", path, *flags, "--output", tmp_path / "dogs")
    metrics = read(tmp_path / "dogs/metrics.json")
    assert (metrics["benchmark"], metrics["images"], metrics["ood_sets"]["others"]["images"]) == (
        "pets",
        1,
        1,
    )
    assert oddspot.load(tmp_path / "dogs").names == ("dog",)


def test_cvats_yolo_lists_are_the_splits(tmp_path):
    write_yolo(tmp_path, "obj_data", "obj_data")
    (tmp_path / "classes.txt").rename(tmp_path / "obj.names")
    (tmp_path / "train.txt").write_text(
        "data/obj_data/000005.png\n/content/darknet/obj_data/1234.png"
    )
    (tmp_path / "valid.txt").write_text("data/obj_data/cam0_0001.png")
    assert [*objects_of(tmp_path)] == ["000005", "1234"]
    assert [*objects_of(tmp_path, "test")] == ["cam0_0001"]


@pytest.mark.parametrize("make", [write_yolo, write_voc, lambda root: write_coco(root / "a.json")])
def test_names_match_across_letter_case_and_forms_of_accent(tmp_path, make):
    """The annotations come from Windows, and the images from a Mac."""
    path = make(tmp_path)
    expected = sorted(objects_of(path).values())
    for file in list(tmp_path.rglob("cam0_0001.*")):
        is_image = file.suffix not in (".txt", ".xml")
        file.rename(
            file.with_stem("cafe\u0301")
            if is_image
            else file.with_name(f"CAFÉ{file.suffix.upper()}")
        )
    if path.is_file():
        write(path, path.read_text().replace("cam0_0001.jpg", "Café.JPG"))
    assert sorted(objects_of(path).values()) == expected
    assert ClassSplit.flat(["café"]).label_or_unknown("Cafe\u0301") == 0


def test_an_image_does_not_take_the_labels_of_its_namesake(tmp_path):
    write_noise(write_yolo(tmp_path) / "images/CAM0_0001.jpg", np.random.default_rng(0))
    assert sorted(map(len, objects_of(tmp_path).values())) == [0, 0, 1, 2, 2]
    path = write_coco(tmp_path / "coco/a.json", {"a": BOXES["000005"], "A": BOXES["cam0_0001"]})
    path.with_name("A.jpg").unlink()
    with pytest.raises(UserError, match="only one image of that name"):
        objects_of(path)


BOX = st.tuples(st.integers(0, 30), st.integers(0, 20), st.integers(33, 64), st.integers(23, 48))


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from(["dog", "cat"]), BOX), min_size=1, max_size=4))
def test_any_boxes_survive_each_format(tmp_path_factory, objects):
    root, boxes = tmp_path_factory.mktemp("formats"), {"a": objects}
    assert objects_of(write_coco(root / "coco/a.json", boxes)) == boxes
    assert objects_of(write_voc(root / "voc", boxes)) == boxes
    assert objects_of(write_yolo(root / "yolo", boxes=boxes)) == boxes
    assert objects_of(write_labelme(root / "labelme", boxes)) == boxes
    assert objects_of(write_cvat(root / "cvat", boxes)) == boxes


def test_a_name_stays_text_in_a_plot(tmp_path, monkeypatch):
    names, figures = ["$5 or $\\6", "_private"], []
    plot_embeddings(tmp_path / "a.png", np.eye(2), names)  # as mathematics, the first would raise
    monkeypatch.setattr("evaluation.figures.save_figure", lambda _, figure: figures.append(figure))
    plot_embeddings(tmp_path / "a.png", np.eye(2), names)
    assert figures[0].legends[0].texts[1].get_text().strip() == "_private"


def test_a_roboflow_file_reads_an_added_folder_and_names_a_mistyped_one(tmp_path):
    write_yolo(tmp_path / "train")
    write_yolo(tmp_path / "v2/train", boxes={"other": BOXES["cam0_0001"]})
    text = "train: v2/train/images\nnames: [dog, cat]\nroboflow: {a: b}\n"
    assert [*objects_of(write(tmp_path / "data.yaml", text))] == ["other"]
    with pytest.raises(UserError, match="vaild/images, which does not exist"):
        objects_of(write(tmp_path / "data.yaml", text + "val: vaild/images"))


@pytest.mark.usefixtures("shallow_dinov2")
def test_the_queries_grow_for_a_later_crowded_task(tmp_path, capsys):
    crowd = [("cat", (n % 50, n // 50, n % 50 + 9, 40)) for n in range(70)]
    write_coco(tmp_path / "a.json", dict.fromkeys("abc", [("dog", (4, 6, 36, 30)), *crowd]))
    path = write(tmp_path / "a.yaml", "train: a.json\ntasks: [[dog], [cat]]")
    flags = ["--backbone-weights=none", "--short-side=42", "--max-steps=1", "--cue=none"]
    for task in (1, 2):
        open_world("--benchmark", path, *flags, "--task", task, "--output", tmp_path)
    assert [read(tmp_path / f"task{task}/config.json")["queries"] for task in (1, 2)] == [60, 107]
