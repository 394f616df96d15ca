"""Fitting the post-hoc OOD scores on the training images, after training."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.config.ood import OodConfig
from engine.features import fit_distance
from engine.infer import infer
from engine.run import Run
from engine.train import derived_seed
from models.faster_rcnn import FasterRCNN
from models.ood_scores import SAFE, Distance, FittedScore, Gram, attacked_intermediates
from models.two_stage import RoIDetections
from util.batch import Batch
from util.structures import Sample


def fit_scores(run: Run[OodConfig], model: FasterRCNN, samples: list[Sample]) -> None:
    """Fits each of the model's post-hoc scores that needs it.

    They see the detections that reach the confidence threshold θ, which must be fitted first.
    """
    config, scores = run.config.baselines, model.post_hoc_scores.values()
    subset = deterministic_subset(samples, config.fit_images or len(samples), "fit")
    if fitted_scores := [score for score in scores if isinstance(score, FittedScore)]:
        _fit_statistics(run, model, fitted_scores, subset)
    for score in scores:
        if isinstance(score, Distance):
            fit_distance(run, score, model.backbone, subset)
        elif isinstance(score, SAFE):
            _fit_safe(run, model, score, deterministic_subset(samples, config.safe_images, "fit"))


def _fit_statistics(
    run: Run[OodConfig], model: FasterRCNN, scores: list[FittedScore], samples: list[Sample]
) -> None:
    """Updates the scores with every image, but for a tenth on which Gram weighs its layers."""

    def update(scores: Iterable[FittedScore], batch: Batch, detections: RoIDetections) -> None:
        for score in scores:
            score.update(detections)

    tenth = samples[9::10]
    rest = [sample for index, sample in enumerate(samples) if index % 10 != 9]
    gram = next((score for score in scores if isinstance(score, Gram)), None)
    others = [score for score in scores if score is not gram]
    _map_detections(run, model, rest, "fitting", partial(update, scores))
    _map_detections(run, model, tenth, "fitting", partial(update, others))
    for score in scores:
        score.finalize()
    if gram and gram.fitted and tenth:
        deviations = _map_detections(
            run, model, tenth, "Gram", lambda batch, detections: gram.deviations(detections)
        )
        gram.weigh_layers(torch.cat(deviations))


def _fit_safe(run: Run[OodConfig], model: FasterRCNN, safe: SAFE, samples: list[Sample]) -> None:
    def clean_and_attacked(batch: Batch, detections: RoIDetections) -> Tensor:
        clean = safe.features(detections.intermediates, detections.rois)
        attacked = safe.features(attacked_intermediates(model, batch), detections.rois)
        return torch.stack([clean, attacked], 1).bfloat16().cpu()

    if pairs := _map_detections(run, model, samples, "SAFE", clean_and_attacked):
        torch.manual_seed(run.config.run.seed)
        safe.fit(*torch.cat(pairs).unbind(1))


def _map_detections(
    run: Run[OodConfig],
    model: FasterRCNN,
    samples: list[Sample],
    title: str,
    function: Callable[[Batch, RoIDetections], Tensor | None],
) -> list[Tensor]:
    """Calls `function` on each batch's detections that reach θ, and returns the tensors it gave."""
    theta = float(model.confidence_cut)

    def visit(batch: Batch, images: Sequence[Sample]) -> list[Tensor | None]:
        torch.manual_seed(derived_seed(run.config.run.seed, images[0].id))  # the attack draws RoIs
        detections = model.detect(batch)
        result = function(batch, detections.select(detections.confidence >= theta))
        return [result] + [None] * (len(images) - 1)  # `infer` takes one result for each image

    return [result for result in infer(visit, samples, run, title) if result is not None]
