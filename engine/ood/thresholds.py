"""Fitting a two-stage detector's thresholds: θ on the confidence, and γ on each OOD score.

The rules are the protocol's, on training images in place of the test set.
"""

from evaluation.ood import ConfidentDetections, DetectedSet
from evaluation.roc import threshold_at_95_tpr
from models.two_stage import TwoStage
from util.process import log


def fit_theta(model: TwoStage, detected: DetectedSet) -> None:
    """Sets θ to the mean, over the classes, of the confidence that gives the best F1."""
    theta = detected.curves().confidence_threshold(len(detected.samples))
    if theta is None:
        log(f"no object is found to fit θ on, so it stays at {float(model.confidence_cut)}")
    else:
        model.confidence_cut.fill_(theta)


def fit_gammas(model: TwoStage, detected: DetectedSet) -> None:
    """Sets each score's γ so that 95% of the detections that reach θ pass it."""
    confident = ConfidentDetections(detected, float(model.confidence_cut))
    for name in model.scorings:
        gamma = threshold_at_95_tpr(confident.scores(name).values)
        if gamma is None:
            log(f"no held-out detection reaches θ, so {name} has no γ and calls nothing unknown")
        else:
            model.score_cuts[model.score_names.index(name)] = gamma
