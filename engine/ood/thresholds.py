"""What an OOD detector fits after training: θ, the post-hoc scores' statistics, and each γ."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.config.ood import OodConfig
from engine.features import fit_distance
from engine.infer import detect_all, infer
from engine.run import Run
from engine.train import derived_seed
from evaluation.ood import ConfidentDetections, Detected
from evaluation.roc import threshold_at_95_tpr
from models.ood_scores import PlainDetector
from models.two_stage import RoIDetections, TwoStage
from util.batch import Batch
from util.process import log
from util.structures import ClassSplit, Sample


def fit_confidence(
    run: Run[OodConfig],
    model: TwoStage,
    samples: list[Sample],
    classes: ClassSplit,
) -> Detected:
    """θ. Returns the detections that it was fitted on."""
    detected = detect_all(model.eval(), samples, classes, run, "thresholds")
    theta = detected.curves().confidence_threshold(len(samples))
    if theta is None:
        log(f"no object is found to fit θ on, so it stays at {float(model.confidence_cut)}")
    else:
        model.confidence_cut.fill_(theta)
    return detected


def fit_thresholds(
    run: Run[OodConfig],
    model: TwoStage,
    trained: list[Sample],
    held_out: list[Sample],
    classes: ClassSplit,
) -> None:
    """The protocol's rules for θ and γ, on held-out training images in place of the test set."""
    detected = fit_confidence(run, model, held_out, classes)
    if isinstance(model, PlainDetector):
        fit_scores(run, model, trained)
        detected = detect_all(model, held_out, classes, run, "thresholds")
    kept = ConfidentDetections(detected, float(model.confidence_cut))
    for name in model.usable_scores:
        if (gamma := threshold_at_95_tpr(kept.scores(name).values)) is not None:
            model.score_cuts[model.score_names.index(name)] = gamma
        else:
            log(
                f"no held-out detection reaches θ, so {name} has no γ and will call nothing unknown"
            )


def fit_scores(run: Run[OodConfig], model: PlainDetector, samples: list[Sample]) -> None:
    """On the training images' detections that reach θ, by the class that they predict."""
    config = run.config

    def over(
        images: list[Sample], title: str, work: Callable[[Batch, RoIDetections], Tensor]
    ) -> list[Tensor]:
        def visit(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
            torch.manual_seed(derived_seed(config.run.seed, group[0].id))  # the attack draws RoIs
            found = model.detect(batch)
            result = work(batch, found.select(found.confidence >= model.confidence_cut)).cpu()
            return [result, *[result[:0]] * (len(group) - 1)]

        return infer(visit, images, run, title)

    def add(batch: Batch, found: RoIDetections) -> Tensor:
        model.mahalanobis.add(found.layers[-1], found.logits.argmax(1))
        return found.scores[:0]

    def add_with_bounds(batch: Batch, found: RoIDetections) -> Tensor:
        model.gram.add(found.layers, found.logits.argmax(1))
        return add(batch, found)

    def add_and_deviate(batch: Batch, found: RoIDetections) -> Tensor:
        add(batch, found)
        return model.gram.deviations(found.layers, found.logits.argmax(1))

    def attack(batch: Batch, found: RoIDetections) -> Tensor:
        attacked = model.attacked_intermediates(batch)
        both = [
            model.safe_features(intermediates, found.rois)
            for intermediates in (found.intermediates, attacked)
        ]
        return torch.stack(both, 1).bfloat16()

    chosen = deterministic_subset(samples, config.baselines.fit_images or len(samples), "fit")
    tenth = np.arange(len(chosen)) % 10 == 9
    over([s for s, last in zip(chosen, tenth, strict=True) if not last], "fitting", add_with_bounds)
    model.gram.fit()
    deviations = over(chosen[9::10], "fitting", add_and_deviate)
    if deviations and model.gram.fitted:
        model.gram.weigh(torch.cat(deviations))
    model.mahalanobis.fit()
    fit_distance(run, model.distance, model.backbone, chosen)
    if pairs := over(
        deterministic_subset(samples, config.baselines.safe_images, "fit"), "SAFE", attack
    ):
        torch.manual_seed(config.run.seed)
        model.safe.fit(*torch.cat(pairs).unbind(1))
