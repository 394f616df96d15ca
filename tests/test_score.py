"""`score.py` on the results files that other detectors and our runs write."""

import json
import shutil

import pytest

import score
from tests.conftest import error_of, read
from tests.custom_data import edit, write, write_coco, write_yolo

NAMES = {1: "dog", 2: "cat"}


def boxes_of(stems):
    return {
        stem: [("dog", (2 + 9 * n, 4, 12 + 9 * n, 14)), ("cat", (4, 20 + 5 * n, 20, 26 + 5 * n))]
        for n, stem in enumerate(stems)
    }


def numbered(path):
    """Gives the images the ids 1, 2, 3 in their order, and returns a perfect detector's results."""

    def change(content):
        ids = {image["id"]: number for number, image in enumerate(content["images"], 1)}
        for image in content["images"]:
            image["id"] = ids[image["id"]]
        for item in content["annotations"]:
            item["image_id"] = ids[item["image_id"]]

    return [item | {"score": 0.9} for item in read(edit(path, change))["annotations"]]


def scored(capsys, benchmark, file, *flags):
    capsys.readouterr()
    score.main(["--benchmark", str(benchmark), "--json", str(file), *map(str, flags)])
    printed = capsys.readouterr()
    return json.loads(printed.out) | {"report": printed.err}


@pytest.fixture
def results(tmp_path):
    """For a dataset in `tmp_path / "set"` whose ids 1 to 4 belong to 0004.jpg down to 0001.jpg."""
    write_coco(tmp_path / "set/train/a.json", boxes_of("abc"), {"cat": 1, "dog": 2})
    stems = ["0004", "0003", "0002", "0001"]
    return numbered(write_coco(tmp_path / "set/valid/a.json", boxes_of(stems)))


@pytest.mark.parametrize(
    "change",
    [
        lambda item: {},
        lambda item: {"category": NAMES[item["category_id"]]},
        lambda item: {"image_id": str(item["image_id"]), "category_id": str(item["category_id"])},
        lambda item: {"image_id": f"{5 - item['image_id']:04}"},
    ],
)
def test_a_perfect_detector_scores_100(tmp_path, capsys, results, change):
    file = write(tmp_path / "results.json", [item | change(item) for item in results])
    assert scored(capsys, tmp_path / "set", file)["map_both"] == 100


def test_what_is_not_scored_is_counted_or_refused(tmp_path, capsys, results):
    edit(tmp_path / "set/valid/a.json", lambda c: c["categories"].append({"id": 9, "name": "cow"}))
    shutil.copy(tmp_path / "set/train/a.jpg", tmp_path / "set/valid/0001.jpg")
    file = write(tmp_path / "results.json", [*results, results[0] | {"category_id": 9}])
    metrics = scored(capsys, tmp_path / "set", file)
    assert (metrics["map_both"], metrics["images"]) == (100, 3)
    assert "skipped: 1 ('cow')" in metrics["report"] and "copies" in metrics["report"]
    for wrong, expected in (({"category_id": 7}, "category_id 7"), ({"image_id": 8}, "such as 8")):
        write(file, [*results, results[0] | wrong])
        assert expected in error_of(capsys, score.main, "--benchmark", tmp_path / "set", file)


def test_ids_from_1_are_not_taken_for_yolos_numbers(tmp_path, capsys):
    write_yolo(tmp_path / "set", boxes=boxes_of("ab"))
    item = {"image_id": "a", "bbox": [1, 1, 9, 9], "score": 1}
    file = write(tmp_path / "results.json", [item | {"category_id": number} for number in (1, 2)])
    assert "from 1" in error_of(capsys, score.main, "--benchmark", tmp_path / "set", file)


def test_published_ids_are_cocos_or_indices_and_never_a_guess(tmp_path, capsys, downloads):
    def write_ids(*ids):
        item = {"image_id": "000001", "bbox": [2, 3, 38, 41], "score": 0.9}
        return write(tmp_path / "results.json", [item | {"category_id": number} for number in ids])

    flags = ["--data", downloads, "--subset"]
    for dog, telling in ((18, 90), (11, 0)):
        assert scored(capsys, "mowod", write_ids(dog, telling), *flags)["ap_per_class"]["dog"] > 0
    assert "COCO's ids or" in error_of(capsys, score.main, *flags, write_ids(18))


def test_a_set_without_splits_is_scored_on_its_fifth_or_as_a_whole(tmp_path, capsys):
    results = numbered(path := write_coco(tmp_path / "set/a.json", boxes_of("abcde")))
    test_alone = write(tmp_path / "a.yaml", "test: set")
    for benchmark in (path, test_alone, write(tmp_path / "b.yaml", "train: set\nval: set")):
        metrics = scored(capsys, benchmark, write(tmp_path / "results.json", results))
        assert (metrics["images"], metrics["map_both"]) == (5, 100)
    counts = [
        scored(capsys, path, write(tmp_path / "results.json", results[row : row + 2]))["images"]
        for row in range(0, 10, 2)
    ]
    assert sorted(counts) == [1, 5, 5, 5, 5]


def test_a_taught_task_is_scored(tmp_path, capsys, results):
    path = write(tmp_path / "a.yaml", "train: set\ntasks: [[dog]]")
    cats = [item | {"category": "cat"} for item in results if item["category_id"] == 2]
    metrics = scored(capsys, path, write(tmp_path / "run/task2/detections.json", cats), "--task=2")
    assert (metrics["map_previous"], metrics["map_current"]) == (0, 100)

    file = write(tmp_path / "run/task3/detections.json", cats)
    assert "from 1 to 1" in error_of(capsys, score.main, "--benchmark", path, "--task=3", file)
    for task, names in ((2, ["dog", "bolt"]), (3, ["dog", "bolt", "cat"])):
        record = {"task": task, "ap_per_class": dict.fromkeys(names)}
        write(tmp_path / f"run/task{task}/metrics.json", record)
    metrics = scored(capsys, path, file, "--task=3")
    assert metrics["ap_per_class"] == {"dog": 0, "bolt": None, "cat": 100}
    assert metrics["map_current"] == 100
