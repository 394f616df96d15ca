"""The OOD evaluator against VOS's golden cases, pycocotools and brute force."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.bootstrap import with_intervals
from evaluation.ood import DetectedSet, evaluate_ood
from evaluation.roc import RocMetrics, Scores, threshold_at_95_tpr
from evaluation.score_choice import choose_score
from tests.conftest import golden
from util.structures import ClassSplit, OodDetections, Sample

CLASSES = ClassSplit(("a", "b", "c", "never"), ("a", "b", "c", "never"), (4,))


def separation(inliers, outliers):
    images = np.arange(len(inliers) + len(outliers))
    first, second = np.array(inliers, float), np.array(outliers, float)
    return RocMetrics(Scores(first, images[: len(first)]), Scores(second, images[len(first) :]))


def test_the_golden_cases():
    cases = golden("ood_metrics.json")["cases"]
    assert len(cases) > 10
    for case in cases:
        found = separation(case["id_scores"], case["ood_scores"]).metrics()
        gamma = threshold_at_95_tpr(np.array(case["id_scores"]))
        found["fpr95_strict"] = 100 * np.mean(np.array(case["ood_scores"]) >= gamma)
        assert found == pytest.approx({k: 100 * case[k] for k in found}, abs=1e-7), case["name"]


@given(*[st.lists(st.integers(0, 12), min_size=1, max_size=45)] * 2, st.integers(0, 99))
def test_metrics_equal_their_definitions_also_on_a_resample(inliers, outliers, seed):
    weights = np.random.default_rng(seed).integers(0, 3, len(inliers) + len(outliers))
    weights[[0, -1]] += 1
    found = separation(inliers, outliers).metrics(weights)
    ins, outs = (
        np.repeat(inliers, weights[: len(inliers)]),
        np.repeat(outliers, weights[len(inliers) :]),
    )
    cuts = sorted(t for t in {*ins, *outs} if t >= min(ins))
    cut = min(cuts, key=lambda t: abs((ins >= t).sum() / len(ins) - 0.95))
    assert found == pytest.approx(
        {
            "fpr95": 100 * np.mean(outs >= cut),
            "auroc": 100 * np.mean([(a > b) + (a == b) / 2 for a in ins for b in outs]),
            "aupr": 100 * np.mean([sum(ins >= s) / (sum(ins >= s) + sum(outs >= s)) for s in ins]),
        }
    )


def test_empty_sides_are_undefined_and_a_nan_is_an_error():
    assert set(separation([1], []).metrics().values()) == {None}
    assert set(separation([], []).metrics().values()) == {None}
    with pytest.raises(ValueError, match="not finite"):
        separation([1, np.nan], [0])


def test_an_interval_has_the_width_of_the_standard_error():
    values = np.random.default_rng(1).normal(size=400)
    found = with_intervals(lambda weights: {"mean": np.average(values, weights=weights)}, (400,))
    low, high = found["intervals"]["mean"]
    assert low < found["mean"] < high
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.2)


def image(objects, detections):
    """Objects are (box, label); detections (box, label, score, RoI confidence, OOD score)."""
    boxes, labels = (np.array([item[i] for item in objects]) for i in range(2))
    crowds = np.zeros(len(objects), bool)
    sample = Sample("", None, (0, 0), boxes.reshape(-1, 4), labels.astype(int), crowds)
    boxes, labels, scores, sure, values = (np.array([d[i] for d in detections]) for i in range(5))
    found = OodDetections(
        boxes.reshape(-1, 4), scores, labels.astype(int), CLASSES, sure, {"s": values}
    )
    return sample, found


def detected(*images):
    return DetectedSet(*zip(*images, strict=True))


def crowded(seed):
    """Whole-pixel boxes and coarse scores, so that overlaps and scores tie."""
    rng, images = np.random.default_rng(seed), []
    for _ in range(25):
        corners = rng.integers(0, 5, (rng.integers(0, 7), 2))
        objects = [([*c, *(c + rng.integers(8, 12, 2))], rng.integers(3)) for c in corners]
        guesses = [objects[i] for i in rng.integers(len(objects) or 1, size=2 * len(objects))]
        guesses += [([0, 0, 9, 9], 3), ([30, 30, 40, 40], 0)]
        scores = np.sort(rng.integers(1, 40, len(guesses)) / 40)[::-1]
        rows = zip(guesses, scores, strict=True)
        images.append(
            image(objects, [(b + rng.integers(-1, 2, 4), k, s, s, s) for (b, k), s in rows])
        )
    return images


@pytest.mark.parametrize("seed", range(4))
def test_map_and_theta_equal_pycocotools(seed):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    images = crowded(seed)

    def records(side):
        return [
            {"image_id": index, "category_id": int(label), "bbox": [*box[:2], *(box[2:] - box[:2])]}
            | ({"score": pair[1].scores[row]} if side else {"iscrowd": 0, "area": 1})
            for index, pair in enumerate(images)
            for row, (box, label) in enumerate(
                zip(pair[side].boxes, pair[side].labels, strict=True)
            )
        ]

    truth = coco.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [record | {"id": n} for n, record in enumerate(records(0), 1)],
    }
    truth.createIndex()
    official = cocoeval.COCOeval(truth, truth.loadRes(records(1)), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()
    precision, scores = (official.eval[name][:, :, :3, 0, 2] for name in ("precision", "scores"))

    curves = detected(*images).curves()
    ours = curves.at(np.ones(len(images)))
    np.testing.assert_allclose(
        ours, [x.transpose(2, 0, 1) for x in (precision, scores)], atol=1e-12
    )
    assert curves.mean_ap(np.ones(len(images))) == pytest.approx(100 * official.stats[0])
    precision, recall = precision.mean(0), official.params.recThrs[:, None]
    best = np.nan_to_num(2 * precision * recall / (precision + recall + 1e-300)).argmax(0)
    theta = scores.mean(0)[best, range(3)]
    assert curves.confidence_threshold(len(images)) == round(theta[theta != 0].mean(), 4)


def test_a_resampled_map_equals_that_of_the_repeated_images():
    rng = np.random.default_rng(0)
    images = crowded(0)
    for _, found in images:
        found.scores[:] = np.sort(rng.random(len(found)))[::-1]
    weights = rng.integers(0, 3, len(images))
    repeated = [pair for pair, count in zip(images, weights, strict=True) for _ in range(count)]
    expected = detected(*repeated).curves().mean_ap(np.ones(len(repeated)))
    assert detected(*images).curves().mean_ap(weights) == pytest.approx(expected)


A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]
TEST = detected(
    # The second is the first's RoI under another class: it is kept, and is not correct.
    image([(A, 0)], [(A, 0, 0.9, 0.9, 5), (A, 2, 0.06, 0.9, 5), (B, 0, 0.2, 0.2, -9)]),
    image([(A, 1)], [(A, 1, 0.7, 0.9, 3)]),
)


def test_the_protocol_and_its_additions_on_a_worked_example():
    unknown = CLASSES.unknown
    ood = detected(
        image([(A, unknown), (B, unknown)], [(A, 0, 0.9, 0.9, 4), (B, 0, 0.85, 0.85, 1)]),
        image([(A, unknown)], [(C, 1, 0.9, 0.9, 2), (A, 1, 0.5, 0.5, 9)]),
        image([(A, unknown)], []),
    )
    mixed = detected(
        image(
            [(A, 0), (B, unknown)], [(A, 0, 0.9, 0.9, 1), (B, 1, 0.9, 0.9, 2), (C, 0, 0.9, 0.9, 0)]
        )
    )
    metrics = evaluate_ood(TEST, {"set": ood}, mixed, {"s": 4.5})
    assert (metrics["map"], metrics["theta"], metrics["gamma"]) == (100, 0.8, {"s": 3})
    figures = metrics["ood"]["s"]["set"]
    assert set(figures.pop("intervals")) > {"fpr95", "auroc", "aupr", "unknown_flagged"}
    third = 100 / 3
    assert figures == pytest.approx(
        {"id_detections": 3, "ood_detections": 3, "fpr95": third, "fpr95_strict": third}
        | {"auroc": 800 / 9, "aupr": 275 / 3, "accepted_per_100_images": third}
        | {"unknown_flagged": 25, "unknown_taken_for_id": 25, "unknown_missed": 50}
        | {"flag_precision": 50, "fpr95_on_unknown_objects": 50}
        | {"fpr95_correct_id": third, "auroc_correct_id": 500 / 6}
        | {"id_accepted_at_stored_gamma": 2 * third, "ood_accepted_at_stored_gamma": 0}
    )
    assert metrics["images_without_detection"] == pytest.approx({"set": third})
    assert [metrics["mixed"]["s"][k] for k in ("auroc", "id_detections", "ood_detections")] == [
        0,
        1,
        1,
    ]


def test_rejection_costs_map():
    images = [image([(A, 0)], [(A, 0, 0.9, 0.9, score)]) for score in range(20)]
    metrics = evaluate_ood(detected(*images), {}, None, {"s": None})
    assert (metrics["map"], metrics["gamma"]["s"]) == (100, 1)
    assert metrics["map_after_rejection"]["s"] == pytest.approx(100 * 95 / 101, abs=1)


def test_without_a_kept_detection_the_metrics_are_undefined():
    ood = {"set": detected(image([], [(A, 0, 0.1, 0.1, 1)]))}
    figures = evaluate_ood(TEST, ood, None, {"s": None})["ood"]["s"]["set"]
    assert (figures["fpr95"], figures["id_detections"], figures["ood_detections"]) == (None, 3, 0)
    blind = evaluate_ood(detected(image([(A, 0)], [])), ood, None, {"s": None})
    assert (blind["map"], blind["theta"], blind["ood"]["s"]["set"]["auroc"]) == (0, None, None)


# The default score


def held_out(rng, shifts, stand_ins, box=C):
    """60 images with one correct detection. The first few have a second one, at `box`, where each
    score is lower by its shift, in standard deviations."""
    images = []
    for index in range(60):
        rows = [(A, 0, 0.9, 0.9, 0), (box, 0, 0.8, 0.8, 0)][: 1 + (index < stand_ins)]
        sample, found = image([(A, 0)], rows)
        scores = {name: rng.normal([0, -shift])[: len(rows)] for name, shift in shifts.items()}
        images.append((sample, replace(found, ood_scores=scores)))
    return detected(*images)


def test_the_best_score_on_background_detections_replaces_the_usual_one():
    rng, shifts = np.random.default_rng(0), {"usual": 0.5, "good": 2.5, "best": 6}
    assert choose_score(held_out(rng, shifts, 40), 0.5, list(shifts)) == "best"
    assert choose_score(held_out(rng, shifts, 40), 0.85, list(shifts)) == "usual"  # under θ
    assert choose_score(held_out(rng, shifts, 40), 0.95, list(shifts)) == "usual"  # so are all
    part = [1, 1, 4, 4]
    assert choose_score(held_out(rng, shifts, 40, part), 0.5, list(shifts)) == "usual"


@pytest.mark.parametrize("stand_ins", [0, 4, 12, 40])
def test_luck_does_not_replace_the_usual_score(stand_ins):
    """Of seven equal scores, the best-looking one would be another in six trials of seven."""
    rng, shifts = np.random.default_rng(0), dict.fromkeys("abcdefg", 1.5)
    chosen = [choose_score(held_out(rng, shifts, stand_ins), 0.5, "abcdefg") for _ in range(30)]
    assert chosen.count("a") >= 29


def test_many_false_detections_in_one_image_count_as_one_image():
    sample, found = image([(A, 0)], [(A, 0, 0.9, 0.9, 0), *[(C, 0, 0.8, 0.8, 0)] * 50])
    scores = {"usual": np.zeros(51), "other": -np.arange(51.0)}
    one = detected((sample, replace(found, ood_scores=scores)))
    assert choose_score(one, 0.5, list(scores)) == "usual"
    assert choose_score(DetectedSet(one.samples * 7, one.detections * 7), 0.5, [*scores]) == "other"


def test_a_small_steady_lead_does_not_replace_the_usual_score():
    images = []
    for index in range(60):  # the other score rejects a third, which the sign test finds certain
        sample, found = image([(A, 0)], [(A, 0, 0.9, 0.9, 0), (C, 0, 0.8, 0.8, 0)])
        scores = {"usual": np.zeros(2), "other": np.array([0.0, -(index < 20)])}
        images.append((sample, replace(found, ood_scores=scores)))
    assert choose_score(detected(*images), 0.5, ["usual", "other"]) == "usual"
