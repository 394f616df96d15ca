"""Whatever reading a dataset ignores, merges or drops is counted, and a misreading stops it."""

import shutil
import zipfile

import pytest
from PIL import Image

from datasets.custom.dataset import CustomDataset
from datasets.custom.ood import open_ood_benchmark
from datasets.ood import OodDataConfig
from tests.conftest import voc_xml
from tests.custom_data import (
    BOXES,
    OBJECTS,
    counted,
    edit,
    objects_of,
    write,
    write_coco,
    write_cvat,
    write_image,
    write_labelme,
    write_voc,
    write_yolo,
)
from util.errors import UserError
from util.outputs import claim_outputs
from util.structures import ClassSplit, relabelled

BOX = (4, 6, 36, 30)
OTHERS = {"x": [("dog", BOX)], "y": [("cat", BOX)]}
NEAR_THE_EDGE = {f"p{n}": [("dog", (30 + n, 20, 58 + n, 46))] for n in range(6)}


def refusal(path):
    with pytest.raises(UserError) as error:
        CustomDataset(path)
    assert "\n" not in str(error.value)
    return str(error.value)


def each_annotation(path, change):
    return edit(
        path, lambda content: [item.update(change(item)) for item in content["annotations"]]
    )


@pytest.mark.parametrize("write_set", [write_yolo, write_labelme, write_cvat, write_voc])
def test_a_clean_dataset_has_nothing_to_report(tmp_path, write_set):
    assert CustomDataset(write_set(tmp_path, boxes=NEAR_THE_EDGE)).report.lines() == []


@pytest.mark.parametrize(
    ("key", "both"), [("images", "x.jpg and y.jpg"), ("categories", "dog and cat")]
)
def test_an_id_that_stands_for_two_things_is_refused(tmp_path, key, both):
    path = write_coco(tmp_path / "a.json", OTHERS)
    edit(path, lambda content: [item.update(id=7) for item in content[key]])
    assert f"id 7 to both {both}" in refusal(path)


def test_names_that_one_list_tells_apart_are_two_classes(tmp_path):
    boxes = {stem: [("k", BOX), ("K", (1, 1, 9, 9))] for stem in "ab"}
    write_coco(tmp_path / "coco/train/a.json", boxes, {"k": 1, "K": 2})
    write_coco(tmp_path / "coco/valid/a.json", {"c": [("K", BOX)]}, {"K": 1})
    dataset = CustomDataset(write(tmp_path / "a.yaml", "train: coco\ntasks: [[k], [K]]"))
    assert dataset.classes.names == ("k", "K") and dataset.splits["test"][0].labels == [1]
    (sample,) = relabelled(dataset.splits["test"], dataset.classes, ClassSplit.flat(["k"]))
    assert sample.labels == [1]  # unknown, to a model that knows k alone

    write(write_yolo(tmp_path / "yolo") / "classes.txt", "k\nK")
    assert CustomDataset(tmp_path / "yolo").classes.names == ("k", "K")
    assert "'K' into 'k'" in counted(write_voc(tmp_path / "voc", boxes), "spellings")[1]
    path = write(tmp_path / "b.yaml", "train: voc\nnames: [k, K]")
    assert set(CustomDataset(path).classes.names) == {"k", "K"}


@pytest.mark.parametrize("parent", ["dog", "Dog"])
def test_a_class_keeps_the_id_that_has_its_boxes(tmp_path, parent):
    path = write_coco(tmp_path / "a.json", OTHERS)
    edit(path, lambda content: content["categories"].insert(0, {"id": 0, "name": parent}))
    classes = CustomDataset(path, needs_test=False).classes
    assert (classes.names, classes.ids) == (("dog", "cat"), (1, 2))


def test_yolo_images_and_labels_without_each_other_are_counted(tmp_path):
    count, line = counted(write_yolo(tmp_path), "taken for background")
    assert count == 1 and "1234.png" in line
    for stem in ("000005", "cam0_0001"):  # as Label Studio renames an upload
        (tmp_path / f"labels/{stem}.txt").rename(tmp_path / f"labels/8ab2-{stem}.txt")
    count, line = counted(tmp_path, "match no image")
    assert count == 2 and "8ab2-000005.txt" in line
    count, line = counted(tmp_path, "left out")
    assert count == 3 and "000005.png" in line
    assert list(objects_of(tmp_path)) == ["2008_000008"]


def test_the_unlabelled_images_of_a_coco_export_are_counted(tmp_path):
    count, line = counted(write_coco(tmp_path / "a.json"), "taken for background")
    assert count == 1 and "1234.jpg" in line


def test_each_yolo_export_in_a_folder_has_its_class_names(tmp_path):
    write_yolo(tmp_path / "a", boxes={"x": [("dog", BOX)]})
    write(write_yolo(tmp_path / "b", boxes={"y": [("dog", BOX)]}) / "classes.txt", "bolt")
    assert objects_of(tmp_path) == {"x": [("dog", BOX)], "y": [("bolt", BOX)]}


def test_what_may_give_yolo_boxes_the_wrong_class_or_image_is_counted(tmp_path):
    write(write_yolo(tmp_path) / "classes.txt", "dog\n\ncat\n\n\n")
    assert counted(tmp_path, "blank lines")[0] == 1
    write_image(tmp_path / "images/000005.jpg", seed=1)
    assert "000005.txt" in counted(tmp_path, "match several images")[1]
    path = write(tmp_path / "data.yaml", "train: images\nnc: 2\nnames: [background, dog, cat]")
    assert counted(path, "`nc`")[0] == 1


def test_repeated_boxes_and_the_parts_of_voc_objects_are_counted(tmp_path):
    boxes = {"x": [("dog", BOX), ("cat", BOX), ("dog", BOX)], "y": [("dog", BOX)]}
    file = write_voc(tmp_path, boxes) / "Annotations/y.xml"
    write(file, file.read_text().replace("</object>", "<part><name>head</name></part></object>"))
    assert counted(tmp_path, "repeat another")[0] == counted(tmp_path, "parts")[0] == 1


def test_crowds_are_counted_and_can_be_trained_on(tmp_path):
    path = write_coco(tmp_path / "a.json")
    each_annotation(path, lambda item: {"iscrowd": item["category_id"] == 1})
    count, line = counted(path, "iscrowd")
    assert count == 3 and "crowds: objects" in line
    assert objects_of(write(tmp_path / "a.yaml", "train: a.json\ncrowds: objects")) == OBJECTS
    assert "crowds: objects" in refusal(each_annotation(path, lambda item: {"iscrowd": 1}))


def test_a_class_called_unknown_is_counted(tmp_path):
    count, line = counted(write_voc(tmp_path, BOXES | {"a": [("Unknown", BOX)] * 2}), "'Unknown'")
    assert count == 2 and "a.JPG" in line and "rename" in line


@pytest.mark.parametrize(
    ("bbox", "cause"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "two corners"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "the centre"),
        (lambda x, y, w, h: [x / 64, y / 48, w / 64, h / 48], "fractions"),
        (lambda x, y, w, h: [4 * x, 4 * y, 4 * w, 4 * h], "resized"),
    ],
)
def test_boxes_in_another_convention_are_refused(tmp_path, bbox, cause):
    path = write_coco(tmp_path / "a.json", NEAR_THE_EDGE)
    assert cause in refusal(each_annotation(path, lambda item: {"bbox": bbox(*item["bbox"])}))


def test_yolo_corners_and_voc_fractions_are_refused(tmp_path):
    for n, file in enumerate(write_yolo(tmp_path / "a", boxes=NEAR_THE_EDGE).glob("labels/*")):
        write(file, f"0 0.0{n} 0.1 0.9 0.8")
    assert "two corners" in refusal(tmp_path / "a")
    for file in write_voc(tmp_path / "b").glob("Annotations/*"):
        write(file, voc_xml([("dog", (0.1, 0.2, 0.5, 0.6))]))
    assert "fractions" in refusal(tmp_path / "b")


def two_training_files(root):
    for name, stems in (("train", "ab"), ("train2", "c"), ("holdout_val", "de")):
        boxes = dict.fromkeys(stems, [("dog", BOX)])
        write_coco(root / f"annotations/{name}.json", boxes, images="../images")


def two_training_folders(root):
    for name, stems in (("Train", "ab"), ("train_2", "c"), ("val2024", "de")):
        write_labelme(root / name, dict.fromkeys(stems, [("dog", BOX)]))


def listed(write_set, line):
    def make(root):
        write_set(root, boxes=dict.fromkeys("abcde", [("dog", BOX)]))
        for name, stems in (("train", "abc"), ("valid", "de")):
            write(root / f"{name}.txt", "\n".join(line.replace("*", stem) for stem in stems))

    return make


@pytest.mark.parametrize(
    "make",
    [
        two_training_files,
        two_training_folders,
        listed(write_voc, "./JPEGImages/*.JPG ./Annotations/*.xml"),
        listed(write_voc, "*"),
        listed(write_voc, "JPEGImages/*.jpg"),
        listed(write_yolo, "./images/*.png"),
        listed(write_labelme, "*.png"),
        lambda root: write_cvat(
            root,
            dict.fromkeys("abcde", [("dog", BOX)]),
            lambda stem: "Train" if stem < "d" else "Validation",
        ),
    ],
)
def test_every_way_of_giving_splits_is_read(tmp_path, make):
    make(tmp_path)
    assert ["".join(objects_of(tmp_path, split)) for split in ("train", "test")] == ["abc", "de"]


@pytest.mark.parametrize("write_set", [write_labelme, write_voc])
def test_a_linked_subfolder_is_read_with_the_images_above_it(tmp_path, write_set):
    for name, boxes in (("set", BOXES), ("store", OTHERS)):
        for file in list(write_set(tmp_path / name, boxes).glob("*/*")):
            file.rename(tmp_path / name / file.name)
    (tmp_path / "set/more").symlink_to(tmp_path / "store")
    assert objects_of(tmp_path / "set") == OBJECTS | OTHERS


def test_files_that_are_not_read_are_counted_but_our_outputs_are_not(tmp_path):
    write_coco(tmp_path / "train/a.json")
    write_image(tmp_path / "train/forgotten.jpg")
    write_coco(tmp_path / "more/a.json", OTHERS)
    claim_outputs(tmp_path / "train", "run", ["figures", "metrics.json"])
    write_image(tmp_path / "train/figures/losses.png")
    write(tmp_path / "train/metrics.json", {"images": 3})
    assert counted(tmp_path, "no annotation")[0] == 3
    assert counted(tmp_path, "not read") == (
        1,
        f"annotation files that were not read: 1 ({tmp_path / 'more/a.json'})",
    )


def test_further_pages_and_missing_images_are_counted(tmp_path):
    path = write_coco(tmp_path / "coco/a.json")
    path.with_name("1234.jpg").unlink()
    assert "1234.jpg" in counted(path, "--subset", subset=True)[1]
    page = Image.new("RGB", (64, 48))
    page.save(write_yolo(tmp_path / "yolo") / "images/a.tif", save_all=True, append_images=[page])
    assert "a.tif" in counted(tmp_path / "yolo", "several pages")[1]


def test_labelme_shapes_give_their_boxes(tmp_path):
    shapes = [
        ("circle", [[20, 20], [23, 24]], None),
        ("polygon", [[1, 2], [9, 3], [4, 8]], 1),
        ("polygon", [[20, 2], [30, 3], [24, 12]], 1),
        ("rectangle", [[4, 6], [36, 6], [36, 30], [4, 30]], 1),
        ("point", [[5, 5]], None),
        ("linestrip", [[5, 5], [30, 30]], None),
    ]
    keys = ("shape_type", "points", "group_id")
    items = [dict(zip(keys, shape, strict=True), label="dog") for shape in shapes]
    write(write_labelme(tmp_path, {"a": []}) / "a.json", {"shapes": items})
    assert [box for _, box in objects_of(tmp_path)["a"]] == [(15, 15, 25, 25), (1, 2, 30, 12), BOX]
    assert [counted(tmp_path, words)[0] for words in ("points", "grouped")] == [2, 1]


def test_cvat_shapes_and_tracks_give_their_boxes(tmp_path):
    write_image(tmp_path / "images/frame_000003.PNG")
    shapes = {
        'box xtl="10" ytl="20" xbr="40" ybr="30" rotation="90"': (20, 10, 30, 40),
        'ellipse cx="30" cy="20" rx="12" ry="5" rotation="90"': (25, 8, 35, 32),
        'polygon points="1.0,2.0;9,3;4,8"': (1, 2, 9, 8),
        'mask rle="0, 12" left="5" top="6" width="3" height="4"': (5, 6, 8, 10),
    }
    body = "".join(f'<{shape} label="dog" frame="3"/>' for shape in [*shapes, "polyline"])
    left = '<box frame="4" outside="1" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    for text in (
        f'<image name="frame_000003">{body}</image>',
        f'<track label="dog">{body}{left}</track>',
    ):
        write(tmp_path / "annotations.xml", f"<annotations>{text}</annotations>")
        assert objects_of(tmp_path) == {"frame_000003": [("dog", box) for box in shapes.values()]}
        assert counted(tmp_path, "without a box")[0] == 1


def test_a_rotated_box_of_cvats_coco_export_is_turned(tmp_path):
    path = write_coco(tmp_path / "a.json", {"a": [("dog", (10, 20, 40, 30))]})
    each_annotation(path, lambda item: {"attributes": {"rotation": 90.0}})
    assert objects_of(path) == {"a": [("dog", (20, 10, 30, 40))]}


@pytest.mark.parametrize("folder", ["{root}/photos", "photos"])
def test_a_missing_image_is_never_replaced_by_a_namesake(tmp_path, folder):
    folder = folder.format(root=tmp_path)
    path = write_coco(tmp_path / "a.json", OTHERS, images="photos")
    edit(path, lambda c: [i.update(file_name=f"{folder}/{i['file_name']}") for i in c["images"]])
    (tmp_path / "photos/x.jpg").rename(tmp_path / "x.jpg")
    assert (
        CustomDataset(path, needs_test=False).splits["train"][0].path == tmp_path / "photos/x.jpg"
    )


def test_an_annotation_never_takes_the_image_of_another_split_or_file(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"a/annotations/{split}/x.xml", voc_xml([("dog", BOX)]))
        write(tmp_path / f"b/{split}_site/x.xml", voc_xml([("dog", BOX)]))
    write_image(tmp_path / "a/images/val/x.jpg")
    write_image(tmp_path / "b/val_site/x.jpg")
    assert "train/x.xml has no image" in refusal(tmp_path / "a")
    assert "both belong to" in refusal(tmp_path / "b")


def test_the_discovery_pages_file_finds_its_images_from_anywhere(tmp_path):
    path = write_coco(tmp_path / "found/named.json", OTHERS)
    edit(path, lambda content: content.update(discovery={"folder": str(tmp_path / "found")}))
    saved = write(tmp_path / "Downloads/named.json", path.read_text())
    write_image(tmp_path / "found/unnamed.jpg")
    assert objects_of(saved) == OTHERS
    assert CustomDataset(saved, needs_test=False).report.lines() == []
    (tmp_path / "found").rename(tmp_path / "moved")
    assert "into the folder that holds discover.html" in refusal(saved)
    assert objects_of(tmp_path / "moved/named.json") == OTHERS


def zipped(root):
    zipfile.ZipFile(root / "export.zip", "w").close()
    return root / "export.zip"


def misnamed_labels(root):
    return write_yolo(root, "images/train", "labels/train_labels")


def with_file(name, content, encoding="utf-8"):
    def make(root):
        write_image(root / "a.png")
        return write(root / name, content, encoding).parent

    return make


GBK_XML = voc_xml([("螺栓", BOX)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (zipped, "export.zip is an archive; unpack it"),
        (lambda root: zipped(root).parent, "export.zip is an archive; unpack it"),
        (with_file("boxes.csv", "filename,class"), "boxes.csv is a table"),
        (lambda root: write(root / "boxes.csv", "filename,class"), "boxes.csv is a table"),
        (with_file("tasks.json", [{"data": {}, "annotations": []}]), "export the labels as COCO"),
        (with_file("a.xml", '<?xml version="1.0" encoding="GBK"?>' + GBK_XML, "gbk"), "as UTF-8"),
        (with_file("a.xml", GBK_XML, "gbk"), "save it as UTF-8"),
        (with_file("data.yaml", "train: .\nnames: [螺栓]", "gbk"), "save it as UTF-8"),
        (with_file("b.txt", "0 .5 .5 .1 .1"), "no label file matches an image"),
        (with_file("a.json", {"shapes": [{"label": "a", "shape_type": "blob"}]}), "type 'blob'"),
        (with_file("train.txt", ""), "train.txt lists no images"),
        (lambda root: write(root / "a.HEIC", "").parent, "convert it to JPEG or PNG"),
        (misnamed_labels, "train_labels to that folder"),
        (lambda root: write_yolo(root, labels="label"), "label to that folder"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, make, cause):
    assert cause in refusal(make(tmp_path))


def test_a_dataset_can_be_opened_for_testing_alone(tmp_path):
    write_coco(tmp_path / "unseen/a.json")
    assert objects_of(tmp_path / "unseen", "test", test_only=True) == OBJECTS
    path = write(tmp_path / "a.yaml", "test: unseen\ntasks: [[cat]]")
    assert objects_of(path, "test", test_only=True) == OBJECTS
    assert "pass --eval" in refusal(path)
    write_coco(tmp_path / "train/a.json", OTHERS)
    shutil.move(tmp_path / "unseen", tmp_path / "valid")
    path.unlink()
    assert objects_of(tmp_path, "test", test_only=True) == OBJECTS


def test_an_ood_set_takes_missing_sizes_from_its_images(tmp_path):
    path = write_coco(tmp_path / "other.json", OTHERS)
    edit(path, lambda content: [image.pop("width") for image in content["images"]])
    benchmark = open_ood_benchmark(OodDataConfig(benchmark="scenes", ood_sets=(str(path),)))
    assert [sample.size for sample in benchmark.ood_sets()["other"].samples] == [(64, 48)] * 2


def test_an_ood_set_may_be_a_folder_of_images(tmp_path):
    def ood_sets(path):
        config = OodDataConfig(benchmark="scenes", ood_sets=(str(path),))
        return open_ood_benchmark(config).ood_sets()

    with pytest.raises(UserError, match="has no images"):
        ood_sets(tmp_path)
    images = [write_image(tmp_path / f"junk/{name}.png") for name in ("a", "more/a")]
    found = [(sample.path, sample.size) for sample in ood_sets(tmp_path / "junk")["junk"].samples]
    assert found == [(path, (64, 48)) for path in images]
    with pytest.raises(UserError, match="is one image; pass its folder"):
        ood_sets(images[0])


def test_percentages_are_refused(tmp_path):
    boxes = {"a": [("dog", (n, n, n + 70, n + 70)) for n in range(20)]}
    path = write_coco(tmp_path / "a.json", boxes)
    edit(path, lambda content: content["images"][0].update(width=640, height=480))
    assert "percentages" in refusal(path)
