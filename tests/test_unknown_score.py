"""`DenseDETR`'s unknown score, which each run fits by leaving its known classes out in turn."""

import pytest
import torch

import main_open_world
from engine.build import build_model
from engine.config.open_world_presets import make_config
from engine.migration import migrate_weights
from engine.open_world.unknown_score import fit_to_evidence, leave_out
from engine.storage import load, save
from models.novelty import UnknownScore
from tests.conftest import error_of, open_world, weights_of
from util.structures import ClassSplit

pytestmark = pytest.mark.usefixtures("shallow_dinov2", "no_figures")
LAPTOP = ["--benchmark=scenes", "--preset=laptop", "--backbone-weights=none", "--short-side=98"]
BOXES = torch.tensor([[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.2, 0.8, 0.2, 0.2]])


def detector(names):
    config = make_config({"benchmark": "scenes", "preset": "laptop", "method": "plain"}, 1)
    return build_model(config, ClassSplit.flat(names), 1)


def outputs_of(distances, class_prob, fit):
    """Returns three queries on `BOXES`, whose heads both predict the IoU `fit`."""
    return {
        "boxes": BOXES,
        "distances": torch.as_tensor(distances),
        "class": torch.as_tensor(class_prob).logit(),
        "ring_similarity": torch.full((3,), 0.8),
        "iou_score": torch.as_tensor(fit),
        "objectness": torch.as_tensor(fit).logit()[:, None],
    }


def test_a_left_out_class_loses_its_mean_and_its_score_by_hand():
    distances, class_prob = [[0.1, 0.5], [0.6, 0.2], [0.9, 0.8]], [[0.7, 0.1], [0.2, 0.6], [0, 0]]
    outputs = outputs_of(distances, class_prob, [0.8, 0.8, 0.3])
    missed = torch.tensor([[0.8, 0.2, 0.1, 0.1]])
    boxes, labels = torch.cat([BOXES[:2], missed]), torch.tensor([0, 1, 1])
    cues, hits, known = leave_out(detector(["a", "b"]), outputs, boxes, labels)
    nearest = [[0.5, 0.2, 0.8], [0.1, 0.6, 0.9], [0.1, 0.2, 0.8]]
    best_known = [[0.1, 0.6, 0], [0.7, 0.2, 0], [0.7, 0.6, 0]]
    torch.testing.assert_close(cues[..., 0], torch.tensor(nearest))
    torch.testing.assert_close(cues[..., 4], torch.tensor(best_known))
    assert hits.nonzero().tolist() == [[0, 0, 0], [1, 1, 1]]
    assert known.tolist() == pytest.approx([0.1, 0.2])


def test_the_regression_recovers_the_odds_that_made_its_data():
    torch.manual_seed(0)
    cues, weights = torch.randn(200_000, 5), torch.tensor([2, -1, 0.5, 0, -1.5])
    capped = torch.cat([cues[:, :1].clamp(max=0.99), cues[:, 1:]], 1)
    probability = (capped @ weights - 1).sigmoid()
    (score := UnknownScore()).fit(cues, probability.bernoulli().bool(), torch.linspace(0, 1, 101))
    torch.testing.assert_close(score(cues) ** 2, probability, atol=0.04, rtol=0)


def test_with_one_class_a_novel_object_is_shown_but_not_a_known_one_or_far_background():
    torch.manual_seed(0)
    model, images = detector(["cell"]), []
    for _ in range(100):  # a known object, and two boxes on the background
        distances = torch.tensor([[0.0], [2], [2]]) + 0.1 * torch.randn(3, 1)
        fit = torch.tensor([0.7, 0.2, 0.1]) + 0.2 * torch.rand(3)
        outputs = outputs_of(distances, [[0.7], [0.05], [0.05]], fit)
        images.append(leave_out(model, outputs, BOXES[:1], torch.tensor([0])))
    model.unknown_score, threshold = fit_to_evidence(images)
    left_out = torch.stack([model.unknown_score(image.cues[0, 0]) for image in images])
    assert (left_out > threshold).sum() == 50

    outputs = outputs_of([[0.0], [0.5], [2.9]], [[0.7], [0.0], [0.0]], [0.9, 0.9, 0.3])
    known, novel, background = model.scores(outputs, "objectness")[:, -1]
    assert novel > threshold > 2 * max(known, background)


def test_without_a_box_on_any_object_the_predicted_iou_ranks():
    model, outputs = detector(["a"]), outputs_of([[0.0]] * 3, [[0.1]] * 3, [0.2, 0.9, 0.5])
    empty = leave_out(model, outputs, BOXES[:0], torch.zeros(0).long())
    model.unknown_score, _ = fit_to_evidence([empty])
    assert model.scores(outputs, "objectness")[:, -1].argsort().tolist() == [0, 2, 1]


def test_a_run_fits_its_score_even_if_it_resumes_a_stage_without_one(tmp_path, monkeypatch):
    def save_as_released_and_stop(path, content):
        weights = {k: v for k, v in content["model"].items() if "unknown_score" not in k}
        save(path, content | {"model": weights})
        raise KeyboardInterrupt

    flags = [*LAPTOP, "--max-images=4", "--max-steps=1", "--output", tmp_path]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("engine.train.save", save_as_released_and_stop)
        open_world(*flags)
    released = migrate_weights(load(tmp_path / "task1/stages/train.pt")["model"])
    open_world(*flags)
    weights, name = weights_of(tmp_path / "task1"), "unknown_score.weights"
    assert (weights[name] != released[name]).all()
    assert (weights[name] != UnknownScore().weights).all()
    assert migrate_weights(weights)[name] is weights[name]


def test_the_cue_of_the_first_release_names_its_replacement(tmp_path, capsys):
    flags = [*LAPTOP, "--max-images=2", "--cue=features", "--output", tmp_path]
    assert "pass --cue none" in error_of(capsys, main_open_world.main, *flags)
