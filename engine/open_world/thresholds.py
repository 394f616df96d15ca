"""Fitting the thresholds that a checkpoint stores, on training images alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.config.open_world import Config
from engine.features import fit_distance, fit_statistics
from engine.infer import infer, to_detections
from engine.open_world.unknown_score import fit_unknown_score
from engine.run import Run
from evaluation.display import best_f1_threshold, filter_detections
from evaluation.open_world import match_detections
from models.deformable_detr import DeformableDETR
from models.dense_detr import DenseDETR
from models.general_detr import GeneralDETR
from models.o1o import O1O
from util.batch import Batch
from util.structures import Array, Detections, Sample

IMAGES = 1000  # the most that thresholds are fitted on


def fit_thresholds(run: Run[Config], model: DeformableDETR, samples: list[Sample]) -> None:
    """Fits O1O's τ and the display thresholds. Pseudo-labels stand for the unknown objects."""
    model.eval()
    if isinstance(model, GeneralDETR):
        fit_statistics(run, model, samples)
    elif isinstance(model, DenseDETR):
        fit_distance(run, model.distance, model.backbone, samples)
        fit_unknown_score(run, model, samples)
    picks = np.random.default_rng(run.config.run.seed).permutation(len(samples))[:IMAGES]
    samples, unknown = [samples[index] for index in sorted(picks)], model.classes.unknown

    def measure(batch: Batch, group: Sequence[Sample]) -> list[tuple[Tensor, Detections]]:
        """Returns each image's p(u|q) of the queries on known objects, and its detections."""
        outputs, targets = model.last_layer(batch), batch.targets
        known = targets._replace(valid=targets.valid & (targets.labels != unknown))
        matched = (model.assign(outputs, batch._replace(targets=known)) >= 0).cpu()
        scores = model.scores(outputs, "sum" if isinstance(model, O1O) else "paper")[..., -1].cpu()
        found = to_detections(model.select(outputs, model.scorings[0]), group, model.classes)
        return [(scores[index][matched[index]], found[index]) for index in range(len(group))]

    scores, found = zip(*infer(measure, samples, run, "thresholds"), strict=True)
    if isinstance(model, O1O) and len(unknown_scores := torch.cat(scores)):
        model.fit_threshold(unknown_scores)
    if not run.config.model.objectness:
        return

    def best_threshold(labels: Array, known_score: float, max_unknowns: int | None) -> float:
        kept = [filter_detections(image, known_score, 0, max_unknowns) for image in found]
        matches = match_detections(samples, kept, model.known, unknown)
        threshold = best_f1_threshold(matches, labels)
        return 0.5 if threshold is None else threshold

    # Known first: the unknowns that are left depend on which known objects are shown.
    model.shown_scores[0] = best_threshold(np.arange(model.known), 0, max_unknowns=0)
    if not isinstance(model, DenseDETR):  # its threshold is fitted with its score
        known_score, _, max_unknowns = model.display_thresholds("objectness")
        model.shown_scores[1] = best_threshold(np.array([unknown]), known_score, max_unknowns)
