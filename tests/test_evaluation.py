import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasets.coco_classes import coco_classes
from evaluation.display import filter_detections
from evaluation.open_world import evaluate, intervals, match_detections, printf_round
from evaluation.published import TABLE_1
from evaluation.tables import PAPER_COLUMNS, TITLES, paper_table, write_table
from tests.conftest import golden
from util.structures import ClassSplit, Detections, Sample

CLASSES = ClassSplit(("a", "b", "c"), ("x", "x", "y"), (2, 1))


def sample(name, boxes, labels, difficult=None):
    boxes, difficult = np.array(boxes, float).reshape(-1, 4), difficult or [False] * len(labels)
    return Sample(name, Path(), (99, 99), boxes, np.array(labels, int), np.array(difficult, bool))


def detections(rows, classes=CLASSES):
    """From rows of label, score and corners."""
    rows = np.array(rows, float).reshape(-1, 6)
    return Detections(rows[:, 2:], rows[:, 1], rows[:, 0].astype(int), classes)


@pytest.mark.parametrize("task", [1, 2, 4])
def test_golden_metrics(task):
    content, classes = golden("evaluator.json"), coco_classes("mowod")
    rows, expected = (content["tasks"][str(task)][key] for key in ("detections", "expected"))
    samples = [
        sample(
            image["id"],
            [np.subtract(item["box"], (1, 1, 0, 0)) for item in image["objects"]],
            [classes.label(item["name"], "") for item in image["objects"]],
            [item["difficult"] for item in image["objects"]],
        )
        for image in content["images"]
    ]
    found = [detections([r[1:] for r in rows if r[0] == i], classes) for i in range(len(samples))]
    metrics, known = evaluate(samples, found, classes, task), classes.known(task)
    assert list(metrics["ap_per_class"].values()) == pytest.approx(expected["ap"][:known], abs=1e-4)
    for name in ("map_previous", "map_current", "map_both"):
        assert metrics[name] == pytest.approx(expected[name], abs=1e-4)
    for name in ("unknown_recall", "wilderness_impact"):
        assert metrics[name] == pytest.approx(expected[name], abs=1e-9)
    assert metrics["unknown_ap"] == (
        None if task == 4 else pytest.approx(expected["unknown_ap"], abs=1e-4)
    )
    assert metrics["open_set_errors"] == expected["absolute_open_set_error"]


def overlap(a, b):
    width, height = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
    shared = max(width, 0) * max(height, 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@given(st.integers(0, 10**6))
def test_matches_equal_a_plain_loop_despite_ties_and_repeats(seed):
    rng = np.random.default_rng(seed)

    def boxes(count):
        corner = rng.integers(0, 3, (count, 2))
        return np.hstack([corner, corner + rng.integers(3, 6, (count, 2))])

    samples = [
        sample(str(i), boxes(n), rng.integers(0, 3, n), list(rng.random(n) < 0.2))
        for i, n in enumerate(rng.integers(0, 5, 4))
    ]
    found = [
        detections(np.c_[rng.choice([0, 1, 3], n), rng.integers(1, 4, n) / 4, boxes(n)])
        for n in rng.integers(0, 9, 4)
    ]
    samples, found = [*samples, samples[0]], [*found, found[0]]
    rows = [
        (label, score, image, box)
        for image, item in zip(samples, found, strict=True)
        for label, score, box in zip(item.labels, item.scores, item.boxes, strict=True)
    ]
    taken, expected = set(), []
    for label, _, image, box in sorted(rows, key=lambda row: (row[0], -row[1])):
        same = np.where(image.labels < 2, image.labels, 3) == label
        overlaps = [overlap(box, other) * ok for other, ok in zip(image.boxes, same, strict=True)]
        best = int(np.argmax([*overlaps, 0]))
        if max(overlaps, default=0) <= 0.5:
            expected.append((False, True))
        elif image.difficult[best]:
            expected.append((False, False))
        else:
            expected.append(((image.id, best) not in taken, (image.id, best) in taken))
            taken.add((image.id, best))
    matches = match_detections(samples, found, 2, 3)
    assert list(zip(matches.true, matches.false, strict=True)) == expected


def test_rounding_is_printfs():
    values = np.r_[np.arange(2000) / 2000, np.arange(2000) / 20]
    for decimals in (1, 3):
        assert printf_round(values, decimals).tolist() == [
            float(f"{v:.{decimals}f}") for v in values
        ]


def test_a_repeated_image_halves_its_recall():
    image, found = sample("a", [0, 0, 9, 9], [2]), detections([3, 0.9, 0, 0, 9, 9])
    assert evaluate([image], [found], CLASSES, 1)["unknown_recall"] == 100
    assert evaluate([image] * 2, [found] * 2, CLASSES, 1)["unknown_recall"] == 50


@pytest.mark.parametrize(("clutter", "recall"), [(9, 100), (10, 0)])
def test_recall_at_10(clutter, recall):
    rows = [[3, 0.1, 0, 0, 9, 9], [0, 1, 0, 0, 9, 9], *[[3, 0.5, 50, 50, 60, 60]] * clutter]
    metrics = evaluate([sample("a", [0, 0, 9, 9], [2])], [detections(rows)], CLASSES, 1)
    assert (metrics["unknown_recall"], metrics["unknown_recall_at_10"]) == (100, recall)


def test_an_unknown_on_a_known_object_is_shown_once_as_known():
    rows = [
        [3, 0.95, 0, 0, 10, 11],
        [0, 0.9, 0, 0, 10, 10],
        [1, 0.8, 0, 0, 10, 16],  # another class, at IoU 0.6: a rider on a bicycle
        [0, 0.7, 0, 0, 10, 12],
        [3, 0.6, 30, 30, 40, 40],
        [3, 0.5, 30, 30, 40, 42],
        [3, 0.1, 60, 60, 70, 70],
    ]
    assert filter_detections(detections(rows), 0.5, 0.3, 5).scores.tolist() == [0.9, 0.8, 0.6]


@pytest.mark.parametrize(
    ("listed", "subset", "rows"),
    [
        ("owod_all_task_test_nodup", False, 2),
        ("owod_all_task_test", False, 12),
        ("owdetr_test", True, 0),
    ],
)
def test_published_rows_stand_only_beside_the_same_full_list(listed, subset, rows):
    record = {"task": 2, "list": listed, "subset": subset, "method": "o1o"}
    record |= {
        "evaluation": {"scoring": "paper"},
        "by_scoring": {"paper": dict.fromkeys(TITLES, 1)},
    }
    table = paper_table([record])
    assert len(table) == rows + 2
    assert (["O1O (published)", "50.3", "61.0", "45.0", "53.0"] in table) == (rows == 2)
    assert {len(row.split()) for row in TABLE_1[listed].values()} == {len(PAPER_COLUMNS)}


def test_row_names_stay_text(tmp_path):
    write_table(tmp_path / "t", [["", "mAP"], ["=a_b & 5%", "1.0"]], "note")
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1] == [
        "'=a_b & 5%",
        "1.0",
    ]
    assert r"=a\_b \& 5\% & 1.0 \\" in (tmp_path / "t.tex").read_text()


def test_the_interval_of_a_recall_is_a_binomials():
    classes, box = ClassSplit(("a",), ("a",), (1,)), np.array([[0.0, 0, 9, 9]])
    samples = [
        Sample(str(n), Path(), (99, 99)).with_objects(box, np.array([1])) for n in range(100)
    ]
    found = [Detections(box + 50 * (n % 2), np.ones(1), np.array([1]), classes) for n in range(100)]
    assert intervals(samples, found, classes, 1)[""]["unknown_recall"] == pytest.approx(
        [40, 60], abs=3
    )
