"""Reports on a task while it trains. Nothing here changes a weight or chooses a checkpoint."""

from collections.abc import Sequence

from datasets.benchmark import deterministic_subset
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.evaluation_set import EvaluationSet
from engine.run import Run
from engine.train import count_steps
from evaluation.open_world import evaluate
from models.deformable_detr import DeformableDETR
from util.batch import Batch
from util.structures import Detections, Sample, relabelled

CURVE_IMAGES = 500
CURVE_METRICS = ("map_previous", "map_current", "map_both", "unknown_recall")
INFERENCE_COST = 1 / 3  # of an image, against training on it


def metric_curves(
    run: Run[Config], model: DeformableDETR, test_set: EvaluationSet, task: int
) -> dict[str, float]:
    """Returns the model's mAP and U-Recall on a fixed subset of the test images, by curve name."""
    subset = deterministic_subset(test_set.samples, CURVE_IMAGES, "curves")
    samples = relabelled(subset, test_set.benchmark.classes, model.classes)

    def detect(batch: Batch, group: Sequence[Sample]) -> list[Detections]:
        selected = model.detect(batch, run.config.evaluation.scoring)
        return to_detections(selected, group, model.classes)

    found = infer(detect, samples, run, "curves", batching="alone")
    metrics = evaluate(samples, found, model.classes, task, published=False)
    return {f"test/{name}": metrics[name] for name in CURVE_METRICS if metrics[name] is not None}


def work_after_training(
    config: Config, task: int, new_images: int, new_classes: int, replayed: int, test_images: int
) -> float:
    """Returns about how much work follows a task's first training stage, in training images."""
    inference = INFERENCE_COST * (new_images + test_images)  # exemplars, and the evaluation
    if task == 1 or not config.replay.replay:
        return inference
    most_kept = max(config.replay.keep_all, 2 * config.replay.exemplars * new_classes)
    exemplars = replayed + min(new_images, most_kept)
    batch_size = min(config.train_replay.batch_size, exemplars)
    steps = count_steps(config.train_replay, exemplars // batch_size, config.run.max_steps)
    return inference + steps * batch_size
