"""A detector as one ONNX file of standard operators."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.calibration import shown_scores
from engine.detector import Detector
from models.two_stage import TwoStage
from oddspot import __version__
from util.batch import Batch, Targets
from util.errors import UserError
from util.files import atomic_write

OPSET = 18
MOST_BYTES = 2**31 - 2**24  # of weights in one file, by the format's own limit


class WholeDetector(nn.Module):
    """From one image to its best detections. Unknown is the label after the known ones."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.model, self.multiple = detector.model, detector.images.multiple
        self.scoring: Any = detector.scoring
        self.unknown = len(detector.names)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        def size_of(pixels: Tensor) -> Tensor:
            return torch.stack([torch.scalar_tensor(side) for side in pixels.shape[1::-1]])

        pixels = image.float()
        if self.multiple > 1:
            sides = [
                (side + self.multiple - 1) // self.multiple * self.multiple
                for side in image.shape[:2]
            ]
            pixels = F.interpolate(pixels.permute(2, 0, 1)[None], sides, mode="bilinear")
            pixels = pixels[0].permute(1, 2, 0)
        batch = Batch(pixels[None], size_of(pixels)[None], None, Targets(*[torch.zeros(1, 0)] * 3))
        if not isinstance(self.model, TwoStage):
            boxes, scores, labels = (x[0] for x in self.model.detect(batch, self.scoring))
            return boxes * size_of(image).repeat(2), scores, labels.clamp(max=self.unknown)
        found = self.model.detect(batch)
        boxes = found.rois[:, 1:] * (size_of(image) / size_of(pixels)).repeat(2)
        if not self.scoring:
            return boxes, found.scores, found.labels
        ood_scores = self.model.ood_score(found, self.scoring)
        cut = self.model.score_cuts[self.model.score_names.index(self.scoring)]
        labels = found.labels.masked_fill(ood_scores < cut, self.unknown)
        return boxes, found.scores, labels, ood_scores.float()


def _metadata(detector: Detector) -> dict[str, Any]:
    model = detector.model
    if isinstance(model, TwoStage):
        known = unknown = float(model.confidence_cut)
    else:
        known, unknown = shown_scores(model, str(detector.scoring))
    return {
        "names": [*detector.names, "unknown"],
        "scoring": detector.scoring,
        "short_side": detector.images.short_side,
        "long_side": detector.images.long_side,
        "min_known_score": known,
        "min_unknown_score": unknown,
        "oddspot": __version__,
    }


def write_onnx(detector: Detector, path: Path) -> None:
    whole = WholeDetector(detector).eval().requires_grad_(False)
    if sum(weights.nbytes for weights in whole.parameters()) > MOST_BYTES:
        raise UserError("this model's weights pass ONNX's limit of 2 GB; export a smaller backbone")
    outputs = ["boxes", "scores", "labels"]
    outputs += ["ood_scores"] if isinstance(detector.model, TwoStage) and detector.scoring else []
    free = torch.export.Dim.DYNAMIC
    for logger in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the exporter's own internals
        program = torch.onnx.export(
            whole,
            (torch.zeros(331, 443, 3, dtype=torch.uint8),),
            input_names=["image"],
            output_names=outputs,
            opset_version=OPSET,
            dynamic_shapes={"image": {0: free, 1: free}},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    program.model.metadata_props.update({k: json.dumps(v) for k, v in _metadata(detector).items()})
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())
