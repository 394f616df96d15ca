"""Fitting the thresholds that a checkpoint stores, on training images alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.config.open_world import Config
from engine.features import fit_distance
from engine.infer import infer, to_detections
from engine.run import Run
from evaluation.display import best_f1_threshold, filter_detections
from evaluation.open_world import match_detections
from models.config import Scoring
from models.deformable_detr import DeformableDETR
from models.dense_detr import DenseDETR
from models.o1o import O1O
from util.batch import Batch
from util.structures import Array, Detections, Sample

IMAGES = 1000
DENSE_UNKNOWN_SCORE = 0.55  # about one unknown in a photograph
MOST_UNKNOWNS = 5  # shown in an image, under objectness scoring
MOST_UNRANKED_UNKNOWNS = 3  # under other scorings, which cannot tell an object from background


def shown_scores(model: DeformableDETR, scoring: str) -> tuple[float, float]:
    """The lowest of a known object, and of an unknown one."""
    known, unknown = model.shown_scores.tolist() if scoring == "objectness" else (0.5, 0)
    return known, unknown


def postprocess(
    found: Detections, model: DeformableDETR, scoring: Scoring, min_score: float | None = None
) -> Detections:
    """What `predict.py` keeps. `min_score` replaces the fitted scores, and 0 keeps everything."""
    if min_score == 0:
        return found
    if min_score is not None:
        return filter_detections(found, min_score, min_score, len(found))
    most = MOST_UNKNOWNS if scoring == "objectness" else MOST_UNRANKED_UNKNOWNS
    return filter_detections(found, *shown_scores(model, scoring), most)


def fit_thresholds(run: Run[Config], model: DeformableDETR, samples: list[Sample]) -> None:
    """`samples` hold the known objects, and pseudo-labels to stand for the unknown ones."""
    config = run.config
    model.eval()
    if isinstance(model, DenseDETR):
        fit_distance(run, model.distance, model.backbone, samples)
    picks = np.random.default_rng(config.run.seed).permutation(len(samples))[:IMAGES]
    samples, unknown = [samples[index] for index in sorted(picks)], model.classes.unknown

    def measure(batch: Batch, group: Sequence[Sample]) -> list[tuple[Tensor, Detections]]:
        outputs = model.last_layer(batch)
        real = batch.targets._replace(valid=batch.targets.valid & (batch.targets.labels != unknown))
        matched = (model.assign(outputs, batch._replace(targets=real)) >= 0).cpu()
        scores = model.scores(outputs, "sum" if isinstance(model, O1O) else "paper")[..., -1].cpu()
        found = to_detections(model.select(outputs, model.scorings[0]), group, model.classes)
        return [(scores[index][matched[index]], own) for index, own in enumerate(found)]

    scores, found = zip(*infer(measure, samples, run, "thresholds"), strict=True)
    if isinstance(model, O1O) and len(unknown_scores := torch.cat(scores)):
        model.fit_threshold(unknown_scores)
    if not config.model.objectness:
        return

    def fitted_cut(labels: Array, known_score: float, most_unknowns: int) -> float:
        kept = [filter_detections(own, known_score, 0, most_unknowns) for own in found]
        cut = best_f1_threshold(match_detections(samples, kept, model.known, unknown), labels)
        return 0.5 if cut is None else cut

    # Known first: the unknowns that are left depend on which known objects are shown.
    model.shown_scores[0] = fitted_cut(np.arange(model.known), 0, 0)
    if isinstance(model, DenseDETR):  # its score estimates a precision already
        model.shown_scores[1] = DENSE_UNKNOWN_SCORE
    else:
        known_score = float(model.shown_scores[0])
        model.shown_scores[1] = fitted_cut(np.array([unknown]), known_score, MOST_UNKNOWNS)
