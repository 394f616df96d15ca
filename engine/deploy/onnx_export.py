"""A detector as one ONNX file of standard operators."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from datasets.transforms import ImageConfig
from engine.deploy.detector import Detector
from engine.open_world.thresholds import shown_scores
from models.two_stage import TwoStage
from oddspot import __version__
from util.batch import Batch, Targets
from util.errors import UserError
from util.files import atomic_write

OPSET = 18
MOST_BYTES = 2**31 - 2**24  # of weights in one file, by the format's own limit


def resizing(config: ImageConfig) -> onnx.GraphProto:
    """`for_inference`, in ONNX's own terms: a traced one would hold for one shape of image."""
    numbers = {"short": config.short_side, "long": config.long_side, "most": 2 * config.long_side}
    numbers |= {"step": config.multiple, "one": 1}
    constants = ", ".join(f"double fit_{name} = {{{value}}}" for name, value in numbers.items())
    return onnx.parser.parse_graph(f"""
        resizing (uint8[height, width, 3] image) => (uint8[h, w, 3] pixels) <{constants}> {{
            fit_shape = Shape <end = 2> (image)
            fit_sides = Cast <to = 11> (fit_shape)
            fit_shorter = ReduceMin (fit_sides)
            fit_longer = ReduceMax (fit_sides)
            fit_product = Mul (fit_long, fit_shorter)
            fit_limit = Div (fit_product, fit_longer)
            fit_rounded = Round (fit_limit)
            fit_side = Clip (fit_rounded, fit_one, fit_short)
            fit_products = Mul (fit_side, fit_sides)
            fit_exact = Div (fit_products, fit_shorter)
            fit_whole = Floor (fit_exact)
            fit_capped = Min (fit_whole, fit_most)
            fit_ratios = Div (fit_capped, fit_step)
            fit_nearest = Round (fit_ratios)
            fit_steps = Max (fit_nearest, fit_one)
            fit_new = Mul (fit_steps, fit_step)
            fit_size = Cast <to = 7> (fit_new)
            fit_planes = Transpose <perm = [2, 0, 1]> (image)
            fit_real = Cast <to = 1> (fit_planes)
            fit_resized = Resize <mode = "linear", antialias = 1, exclude_outside = 1,
                axes = [1, 2]> (fit_real, "", "", fit_size)
            fit_levels = Round (fit_resized)
            fit_bytes = Cast <to = 2> (fit_levels)
            pixels = Transpose <perm = [1, 2, 0]> (fit_bytes)
        }}""")


class WholeDetector(nn.Module):
    """From one image, and its resized pixels, to its best detections. Unknown is the label after
    the known ones."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.model, self.unknown = detector.model, len(detector.names)
        self.scoring: Any = detector.scoring

    def forward(self, image: Tensor, pixels: Tensor) -> tuple[Tensor, ...]:
        def size_of(pixels: Tensor) -> Tensor:
            return torch.stack([torch.scalar_tensor(side) for side in pixels.shape[1::-1]])

        pixels = pixels.float()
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
            tuple(torch.zeros(*size, 3, dtype=torch.uint8) for size in ((331, 443), (337, 449))),
            input_names=["image", "pixels"],
            output_names=outputs,
            opset_version=OPSET,
            dynamic_shapes={"image": {0: free, 1: free}, "pixels": {0: free, 1: free}},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    program.model.metadata_props.update({k: json.dumps(v) for k, v in _metadata(detector).items()})
    model, first = program.model_proto, resizing(detector.images)
    first.node.extend(model.graph.node)
    for field in ("node", "input"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(first, field))
    model.graph.initializer.extend(first.initializer)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
