"""Open-world object detection: `oddspot.load(path)` gives a detector that can say "unknown"."""

from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.deploy.detector import Detector

__version__ = "0.1.0"


def load(checkpoint: str | PathLike[str] | None = None, **options: Any) -> "Detector":
    """Opens the folder of a task or an OOD run, a checkpoint, an ONNX file or an official file.

    Without one, the detector knows no class, and calls every object unknown.

    The options are `predict.py`'s flags, with underscores: min_score, max_distance, short_side,
    tiles, scoring, precision, device and font; for an official file benchmark, task and threshold;
    and for an open-vocabulary detector names, which may be a list.
    """
    from engine.config.common import DetectorOptions
    from engine.deploy.load import load_detector

    return load_detector(checkpoint, DetectorOptions(**options))
