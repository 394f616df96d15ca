"""A detector that runs a file of `export.py` in ONNX Runtime, without torch.

The file also resizes and filters, for other programs. Here, those steps are left to the code that
a checkpoint goes through, so the network is cut out of the graph at the values named below.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnxruntime import InferenceSession, SessionOptions

from datasets.transforms import ImageConfig
from engine.config.common import DetectorOptions
from engine.deploy.detector import Description, Detector, ModelInfo
from engine.deploy.tiles import TrainingSizes
from oddspot import __version__
from util.config import override
from util.errors import UserError, describe
from util.files import read_bytes
from util.process import usable_cores
from util.structures import UNKNOWN, Array, ClassSplit, Detections, DisplayThresholds, OodDetections

MAX_BYTES = 2**31  # the format's limit
PIXELS = "pixels"
TOP_LIST = ["top_boxes", "top_scores", "top_labels"]
OOD_VALUES = ["top_roi_confidence", "top_ood_scores"]
FEATURES = ["feature_cells", "feature_extent"]
# A branch apart describes any boxes. Its inputs are constants in the file, and so cost nothing.
GIVEN, DESCRIPTION = ["given_cells", "given_boxes"], list(Description._fields)


class OnnxDetector(Detector):
    def __init__(self, path: Path, options: DetectorOptions) -> None:
        self.path = path
        try:
            model = onnx.load_from_string(read_bytes(path, MAX_BYTES))
            info = read_metadata(model)
        except (DecodeError, KeyError, TypeError, ValueError) as error:
            raise self._foreign(error) from error
        _require_applicable(path, options, info)
        super().__init__(info, options)
        self.graph = onnx.utils.Extractor(model)
        extras = [name for name in OOD_VALUES if name in self.graph.value_infos]
        self.network = self._session([PIXELS], TOP_LIST + FEATURES + extras)

    def run(self, pixels: Sequence[Array]) -> list[tuple[Detections, list[Array]]]:
        (view,) = pixels
        boxes, scores, labels, cells, extent, *extras = self.network.run(None, {PIXELS: view})
        found = Detections(boxes, scores, labels, self.classes)
        if extras:
            ood_scores = {self.scoring: extras[1].astype(float)} if self.scoring else {}
            found = OodDetections(boxes, scores, labels, self.classes, extras[0], ood_scores)
        return [(found, [cells, extent])]

    def describe_view(self, features: list[Array], boxes: Array) -> Description:
        cells, extent = features
        inputs = dict(zip(GIVEN, (cells, boxes * extent), strict=True))
        return Description(*self._describer.run(None, inputs))

    @cached_property
    def _describer(self) -> InferenceSession:
        return self._session(GIVEN, DESCRIPTION)

    def _session(self, inputs: list[str], outputs: list[str]) -> InferenceSession:
        """Returns a session of the part of the graph between these values."""
        options = SessionOptions()
        options.log_severity_level = 4  # errors are raised
        # ONNX Runtime would count all of the machine's cores, and ignore what PyTorch obeys.
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or usable_cores())
        try:
            part = self.graph.extract_model(inputs, outputs).SerializeToString()
            return InferenceSession(part, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no other base class
            raise self._foreign(error) from error

    def _foreign(self, error: Exception) -> UserError:
        return UserError(
            f"{self.path} is damaged, or not from this version's export.py ({describe(error)}); "
            "export the checkpoint again"
        )


def _require_applicable(path: Path, options: DetectorOptions, info: ModelInfo) -> None:
    """Raises for an option that was settled by the export."""
    allowed = {"scoring": (None, info.scoring), "precision": ("auto",), "device": ("auto", "cpu")}
    for name in (*allowed, "threshold", "names", "benchmark", "task"):
        if getattr(options, name) not in allowed.get(name, (None,)):
            raise UserError(
                f"{path} runs as it was exported, on the CPU; drop --{name}, or pass the checkpoint"
            )


def metadata(info: ModelInfo) -> dict[str, str]:
    """Returns the metadata of a file, which `read_metadata` reads back."""
    values = {
        "names": [*info.classes.names[: info.known], UNKNOWN],
        "scoring": info.scoring,
        "short_side": info.images.short_side,
        "long_side": info.images.long_side,
        "multiple": info.images.multiple,
        "min_known_score": info.thresholds.known,
        "min_unknown_score": info.thresholds.unknown,
        "max_unknowns": info.thresholds.max_unknowns,
        "classes": asdict(info.classes),
        "training_sizes": info.training_sizes,
        "max_distance": info.max_distance,
        "oddspot": __version__,
    }
    return {key: json.dumps(value) for key, value in values.items()}


def read_metadata(model: onnx.ModelProto) -> ModelInfo:
    """Reads what `metadata` wrote, and passes over what other programs have added."""
    entries = {entry.key: entry.value for entry in model.metadata_props}

    def read(key: str) -> Any:
        return json.loads(entries[key])

    sizes = {key: read(key) for key in ("short_side", "long_side", "multiple")}
    thresholds = map(read, ("min_known_score", "min_unknown_score", "max_unknowns"))
    return ModelInfo(
        classes=override(ClassSplit((), (), ()), read("classes")),
        known=len(read("names")) - 1,
        scoring=read("scoring"),
        images=ImageConfig(**sizes),
        thresholds=DisplayThresholds(*thresholds),
        training_sizes=read("training_sizes") and TrainingSizes(*read("training_sizes")),
        max_distance=read("max_distance"),
    )
