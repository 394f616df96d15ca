"""The stages of one OOD method, in order."""

import torch

from datasets.ood import OodBenchmark
from engine.build import build_ood_model, take_weights
from engine.checkpoint import Checkpoint
from engine.config.ood import OodConfig, training_settings
from engine.ood.detect import detect_all
from engine.ood.fit_scores import fit_scores
from engine.ood.thresholds import fit_gammas, fit_theta
from engine.preflight import preflight
from engine.run import Run
from engine.train import fit
from evaluation.score_choice import choose_score
from models.gan import Adversary, GanDetector
from util.errors import UserError
from util.process import log
from util.structures import Sample, annotation_digest


def train_method(
    run: Run[OodConfig], benchmark: OodBenchmark, trained: list[Sample], held_out: list[Sample]
) -> Checkpoint[OodConfig]:
    """Trains the method, fits its scores and thresholds, and returns its checkpoint."""
    config, start, classes = run.config, run.start, benchmark.classes
    if start and start.classes.names != classes.names:
        raise UserError(f"{start.path} has other classes; pass a checkpoint of this benchmark")
    identity = training_settings(config) | benchmark.identity()
    identity["training_annotations"] = annotation_digest(trained + held_out)
    if done := run.claim(identity, trained + held_out):
        return done

    log(f"{len(trained):,} training images, {len(classes.names)} classes")
    torch.manual_seed(config.run.seed)
    model = build_ood_model(config, classes)
    take_weights(model, start, config)
    run.runtime.place(model)
    preflight(run, model, trained, config.train)

    # 1. Training
    adversary = Adversary(model) if isinstance(model, GanDetector) else None
    fit(model, trained, config.train, run, "train", before_step=adversary)

    # 2. The confidence threshold θ
    detected = detect_all(run, model.eval(), held_out, classes, "thresholds")
    fit_theta(model, detected)

    # 3. The post-hoc scores. On a pretrained backbone, every method also gets `distance`.
    if config.model.is_pretrained and "distance" not in model.score_names:
        model.set_scores([*model.score_names, "distance"])
    if model.post_hoc_scores:
        fit_scores(run, model, trained)
        detected = detect_all(run, model, held_out, classes, "thresholds")

    # 4. Each score's threshold γ, and the score that prediction takes by default
    fit_gammas(model, detected)
    default_score: str = model.scorings[0]
    if {sample.id for sample in trained}.isdisjoint(sample.id for sample in held_out):
        default_score = choose_score(detected, float(model.confidence_cut), model.scorings)

    return run.finish(
        model,
        classes,
        task=1,
        samples=trained,
        batch_size=config.train.batch_size,
        provenance={
            "scores": list(model.score_names),
            "default_score": default_score,
            "held_out": config.data.held_out,
        },
    )
