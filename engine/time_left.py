"""Estimates how long training will yet take."""

import math
from collections import deque
from statistics import median

import numpy as np
from torch import nn

from datasets.loader import GroupedBatchSampler
from engine.feature_cache import FeatureCache
from models.dinov2 import PatchFeatures
from util.process import log

LOG_AFTER = 200  # steps, when the estimate is also written to the log
INTERVALS = 10  # between points of the curves; the latest ones give the speed


def format_duration(seconds: float) -> str:
    """Returns a duration as text, such as "40 s", "12 min" or "5 h 10 min"."""
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def feature_seconds(model: nn.Module) -> float:
    """Returns the time that the model has spent on frozen features that were not yet cached."""
    caches = (part.cache for part in model.modules() if isinstance(part, PatchFeatures))
    return sum(cache.compute_seconds for cache in caches if isinstance(cache, FeatureCache))


class TimeLeft:
    """Estimates a stage's remaining time from its recent steps.

    A step that computes frozen features takes many times as long as one that finds them cached, so
    that time is kept apart, and charged only for the views that the stage has yet to draw.
    `later_images` is the task's work after this stage, in training images.
    """

    def __init__(
        self, sampler: GroupedBatchSampler, first_step: int, last_step: int, later_images: float = 0
    ) -> None:
        self.per_epoch, self.views = sampler.per_epoch, sampler.views
        self.last_step, self.later_steps = last_step, later_images / sampler.batch_size
        self.log_at: float = first_step + LOG_AFTER
        self.points: deque[tuple[int, float, float]] = deque(maxlen=INTERVALS + 1)

    def record(self, steps_done: int, clock: float, feature_clock: float) -> None:
        """Notes the time after a step, and how much of it has gone into features."""
        self.points.append((steps_done, clock, feature_clock))

    def forget(self) -> None:
        """Drops the recorded times, after other work than training."""
        self.points.clear()

    def _views_drawn(self, steps: int) -> float:
        """Returns how many distinct views of an image so many steps draw, on average."""
        if not self.views:
            return steps / self.per_epoch
        epochs, part = divmod(steps / self.per_epoch, 1)
        never_drawn = float((1 - 1 / self.views) ** epochs) * (1 - part / self.views)
        return self.views * (1 - never_drawn)

    def seconds(self) -> float | None:
        """Returns the time that is left, or None before two points are recorded.

        The steps before the first point are ignored, since they start the loaders and plan kernels.
        """
        if len(self.points) < 2:
            return None
        steps, clock, feature_clock = np.array(self.points).T
        step_seconds = median(np.diff(clock - feature_clock) / np.diff(steps))
        first, now, last = map(self._views_drawn, (steps[0], steps[-1], self.last_step))
        view_seconds = (feature_clock[-1] - feature_clock[0]) / max(now - first, 1e-9)
        steps_left = self.last_step - steps[-1] + self.later_steps
        return float(steps_left * step_seconds + (last - now) * view_seconds)

    def report(self) -> list[str]:
        """Returns the estimate in words, if there is one yet, and once writes it to the log."""
        if (seconds := self.seconds()) is None:
            return []
        scope = "task" if self.later_steps else "stage"
        text = f"about {format_duration(seconds)} left in this {scope}"
        if self.points[-1][0] >= self.log_at:
            log(text)
            self.log_at = math.inf
        return [text]
