"""The report on a user's dataset: its figures, its table and its plots."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from evaluation.class_figures import confusion_figure, plot_class_report, precision_recall_figure
from evaluation.class_report import ClassReport
from evaluation.open_world import evaluate
from evaluation.tables import result_tables, task_summary, task_table
from util.boxes import xyxy_to_xywh
from util.structures import ClassSplit, Detections, Sample

DATASET = ClassSplit.flat(["cat", "dog"], ["fox", "owl"])
MODEL = ClassSplit.flat(["cat", "dog"])
CAT, DOG, FOX, OWL = range(4)
UNKNOWN = MODEL.unknown


def random_images(seed, classes, count=12):
    """Objects of every label, some of them crowds, and noisy detections with tied scores."""
    rng, samples, found = np.random.default_rng(seed), [], []
    for index in range(count):
        objects = rng.integers(0, 9)
        corners = rng.uniform(0, 60, (objects, 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 40, (objects, 2))])
        labels = rng.integers(0, classes.unknown + 1, objects)
        crowds = rng.random(objects) < 0.2
        samples.append(Sample(str(index), Path(), (200, 200), boxes, labels, crowds))
        rows = rng.integers(0, max(objects, 1), 3 * objects)
        guesses = rng.integers(0, classes.unknown + 1, len(rows))
        guesses = np.where(rng.random(len(rows)) < 0.7, labels[rows], guesses)
        noisy = (boxes[rows] + rng.normal(0, 2, (len(rows), 4))).clip(0)
        found.append(Detections(noisy, rng.integers(1, 20, len(rows)) / 20, guesses, classes))
    return samples, found


def pycocotools_evaluation(samples, found):
    def records(items, extra):
        return [
            {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3]}
            | extra(item, row)
            for image, item in enumerate(items)
            for row, (label, box) in enumerate(
                zip(item.labels, xyxy_to_xywh(item.boxes).tolist(), strict=True)
            )
        ]

    objects = records(samples, lambda sample, row: {"iscrowd": int(sample.difficult[row])})
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(samples))],
        "annotations": [item | {"id": number} for number, item in enumerate(objects, 1)],
        "categories": [{"id": label} for label in range(found[0].classes.unknown + 1)],
    }
    truth.createIndex()
    results = truth.loadRes(records(found, lambda item, row: {"score": item.scores[row]}))
    evaluation = COCOeval(truth, results, "bbox")
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


@pytest.mark.parametrize("seed", range(5))
def test_every_figure_equals_pycocotools(seed):
    classes = ClassSplit.flat(["a", "b"], ["c"])
    samples, found = random_images(seed, classes)
    report = ClassReport(samples, classes, 2, found=found, shown=found).fields()["class_report"]
    official = pycocotools_evaluation(samples, found)
    precision = 100 * official.eval["precision"][..., 0, 0]  # (IoUs, recalls, labels)
    groups = {"known": [0, 1, 2], "previous": [0, 1], "current": [2], "unknown": [3]}
    rows = [(report[name], labels) for name, labels in groups.items()]
    rows += [(row, [label]) for label, row in enumerate(report["known_classes"].values())]
    for row, labels in rows:
        assert row["ap"] == pytest.approx(precision[..., labels].mean(), abs=1e-9)
        assert row["ap50"] == pytest.approx(precision[0][:, labels].mean(), abs=1e-9)
        images = [item for item in official.evalImgs if item and item["category_id"] in labels]
        counted = [item["dtMatches"][0][~item["dtIgnore"][0].astype(bool)] for item in images]
        is_right = np.concatenate(counted) > 0
        objects = sum((item["gtIgnore"] == 0).sum() for item in images)
        assert (row["shown"], row["objects"]) == (len(is_right), objects)
        assert row["precision"] == pytest.approx(100 * is_right.mean())
        assert row["recall"] == pytest.approx(100 * is_right.sum() / objects)


def in_a_row(places):
    return np.array([[20 * place, 0, 20 * place + 10, 10] for place in places], float).reshape(
        -1, 4
    )


def report_of(objects, shown, found=None):
    """One image from pairs of a label and a place. Boxes overlap only if they share a place."""

    def detections(pairs):
        labels = np.array([label for label, _ in pairs], np.int64)
        scores = np.linspace(0.9, 0.5, len(pairs))
        return [Detections(in_a_row(place for _, place in pairs), scores, labels, MODEL)]

    labels, places = zip(*objects, strict=True)
    sample = Sample("a", Path(), (999, 99)).with_objects(in_a_row(places), np.array(labels))
    return ClassReport(
        [sample], DATASET, 1, found=detections(found or shown), shown=detections(shown)
    )


def mixed_report():
    objects = [(CAT, 0), (CAT, 1), (DOG, 2), (FOX, 3), (FOX, 4), (OWL, 5)]
    shown = [(DOG, 0), (CAT, 0), (UNKNOWN, 1), (UNKNOWN, 3), (UNKNOWN, 3), (DOG, 5)]
    return report_of(objects, shown, found=[(UNKNOWN, 3), (UNKNOWN, 4), (UNKNOWN, 5)])


def test_the_confusion_matrix_counts_each_object_and_detection_once():
    assert mixed_report().confusion.tolist() == [
        [1, 0, 1, 0],  # the better-scored "dog" on the first cat does not take it from "cat"
        [0, 0, 0, 1],
        [0, 1, 1, 1],
        [0, 1, 1, 0],  # that "dog", and the second box on one fox
    ]


def record_of(report=None):
    samples, found = random_images(0, MODEL)
    metrics = evaluate(samples, found, MODEL, 1, False)
    record = {"task": 1, "benchmark": "pets", "images": 1, "subset": False, "method": "o1o"}
    record |= {"list": "test", "list_digest": "0", "evaluation": {"scoring": "paper"}}
    record |= metrics | {"by_scoring": {"paper": metrics}} | (report.fields() if report else {})
    return json.loads(json.dumps(record, allow_nan=False))


def test_ap_ranks_all_detections_and_precision_counts_the_shown_ones():
    assert task_table(record_of(mixed_report())) == [
        ["Task 1", "COCO mAP", "AP50", "Precision", "Recall", "Objects", "Shown"],
        ["all known classes", "0.0", "0.0", "33.3", "33.3", "3", "3"],
        ["unknown", "100.0", "100.0", "33.3", "33.3", "3", "3"],
        ["cat", "0.0", "0.0", "100.0", "50.0", "2", "1"],
        ["dog", "0.0", "0.0", "0.0", "0.0", "1", "2"],
        ["unknown: fox", "-", "-", "-", "50.0", "2", "-"],
        ["unknown: owl", "-", "-", "-", "0.0", "1", "-"],
    ]


def test_what_the_images_lack_is_undefined_and_not_zero():
    report = report_of([(CAT, 0)], [(CAT, 0), (UNKNOWN, 1)]).fields()["class_report"]
    assert report["known"]["ap"] == 100 and report["known_classes"]["dog"]["ap"] is None
    undefined = dict.fromkeys(["ap", "ap50", "precision", "recall"])
    assert report["unknown"] == undefined | {"objects": 0, "shown": 1}


def test_a_record_without_the_report_prints_the_papers_metrics():
    old, new = record_of(), record_of(mixed_report())
    assert "U-Recall" in task_summary(old) and "U-Recall" not in task_summary(new)
    assert list(result_tables("t", [old])) == ["t", "t-details"]
    tables = result_tables("t", [new])
    assert list(tables) == ["t-task1", "t", "t-details"]
    assert tables["t"] == result_tables("t", [old])["t"]


def test_the_plots_show_the_reports_figures():
    report = mixed_report()
    axes = confusion_figure(report).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["cat", "dog", "unknown", "background"]
    drawn = np.zeros((4, 4), int)
    for text in axes.texts:
        drawn[text.get_position()[::-1]] = int(text.get_text())
    assert drawn.tolist() == report.confusion.tolist()
    lines = {line.get_label(): line for line in precision_recall_figure(report).axes[0].lines}
    assert set(lines["unknown: 100.0"].get_ydata()) == {100}
    assert set(lines["cat: 0.0"].get_ydata()) == {0}


def test_the_plots_of_many_classes_stay_bounded():
    classes = ClassSplit.flat([f"class {label}" for label in range(150)])
    samples, found = random_images(0, classes)
    report = ClassReport(samples, classes, 1, found=found, shown=found)
    assert len(precision_recall_figure(report).legends[0].texts) < 15
    axes = confusion_figure(report).axes[0]
    assert len(axes.get_yticks()) == 102
    assert sum(int(text.get_text()) for text in axes.texts) >= 0.9 * report.confusion.sum()


def test_the_plots_are_written_when_nothing_is_detected(tmp_path):
    plot_class_report(tmp_path, report_of([(CAT, 0)], []))
    assert {path.name for path in tmp_path.iterdir()} == {
        "precision_recall.png",
        "confusion_matrix.png",
    }
