"""TensorBoard: one run for each stage of a task, written by the first process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from util.process import is_main_process


class TensorBoardLogger:
    def __init__(self, folder: Path, stage: str, steps_done: int = 0) -> None:
        """Hides the points that an interrupted run wrote after `steps_done`."""
        self.writer: Any = None
        if is_main_process():
            self.writer = SummaryWriter(folder / "tensorboard" / stage, purge_step=steps_done + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.writer:
            self.writer.close()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items() if self.writer else ():
            self.writer.add_scalar(name, value, step)

    def image(self, name: str, image: Image.Image, step: int) -> None:
        if self.writer:
            self.writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()


def read_losses(folder: Path) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Each training stage's curves, by the name of the loss."""
    curves = {}
    for stage in ("proposals", "train", "replay", "stage1", "stage2", "stage3"):
        if (run := folder / "tensorboard" / stage).is_dir():
            events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
            curves[stage] = {
                tag.removeprefix("loss/"): sorted(
                    {e.step: e.value for e in events.Scalars(tag)}.items()
                )
                for tag in events.Tags()["scalars"]
                if tag.startswith("loss/")
            }
    return curves
