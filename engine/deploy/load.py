"""Opening a detector. Only the library that its file needs is imported, since both are slow to."""

from os import PathLike
from pathlib import Path

from engine.config.common import DetectorOptions
from engine.deploy.detector import Detector


def load_detector(path: str | PathLike[str] | None, options: DetectorOptions) -> Detector:
    """Opens an ONNX file, a checkpoint or a run's folder, or with None the untrained detector."""
    file = None if path is None else Path(path)
    if file and file.suffix.lower() == ".onnx" and not file.is_dir():
        from engine.deploy.onnx_detector import OnnxDetector

        return OnnxDetector(file, options)
    from engine.deploy.torch_detector import TorchDetector

    return TorchDetector(file, options)
