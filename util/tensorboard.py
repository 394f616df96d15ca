"""TensorBoard: one run for each stage of a task, written by the main process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from util.process import is_main_process


class TensorBoardLogger:
    """Writes one stage's scalars and images. On other processes than the main one it is idle."""

    def __init__(self, folder: Path, stage: str, steps_done: int = 0) -> None:
        """Opens the stage's log, and hides what an interrupted run wrote after `steps_done`."""
        self.writer: Any = None
        if is_main_process():
            self.writer = SummaryWriter(folder / "tensorboard" / stage, purge_step=steps_done + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.writer:
            self.writer.close()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.writer:
            for name, value in values.items():
                self.writer.add_scalar(name, value, step)

    def image(self, name: str, image: Image.Image, step: int) -> None:
        if self.writer:
            self.writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()


def read_losses(folder: Path) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Returns the (step, value) points of each loss in each training stage of a run."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for stage in ("proposals", "train", "replay", "stage1", "stage2", "stage3"):
        if not (path := folder / "tensorboard" / stage).is_dir():
            continue
        events = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()  # 0 keeps all
        curves[stage] = {}
        for tag in events.Tags()["scalars"]:
            if tag.startswith("loss/"):
                by_step = {event.step: event.value for event in events.Scalars(tag)}
                curves[stage][tag.removeprefix("loss/")] = sorted(by_step.items())
    return curves
