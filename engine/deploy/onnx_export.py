"""A detector as one ONNX file of standard operators."""

import json
import logging
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from torch import Tensor, nn

from datasets.transforms import ImageConfig
from engine.deploy.detector import Detector
from oddspot import __version__
from util.batch import Batch, Targets
from util.errors import UserError
from util.files import atomic_write
from util.outputs import foreign_file_error
from util.structures import UNKNOWN

OPSET = 18
MAX_WEIGHT_BYTES = 2**31 - 2**24  # the format limits a file to 2 GB


def resizing(config: ImageConfig) -> onnx.GraphProto:
    """Returns `for_inference` as a graph. A traced one would hold for only one shape of image."""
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
    """Wraps a model's `predict` for one image, with plain tensors in and out."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.model, self.scoring = detector.model, detector.scoring

    def forward(self, image: Tensor, pixels: Tensor) -> dict[str, Tensor]:
        """Returns the detections in the pixels of `image`, of which `pixels` is the resized copy.

        Unknown is the label after the known ones.
        """
        pixels = pixels.float()
        no_targets = Targets(torch.zeros(1, 0), torch.zeros(1, 0), torch.zeros(1, 0))
        batch = Batch(pixels[None], _size(pixels)[None], None, no_targets)
        found = self.model.predict(batch, self.scoring)
        outputs = {
            "boxes": found.boxes * _size(image).repeat(2),
            "scores": found.scores,
            "labels": found.labels.clamp(max=self.model.known),
        }
        if "ood_scores" in found.extras:
            outputs["ood_scores"] = found.extras["ood_scores"].float()
        return outputs


def _size(pixels: Tensor) -> Tensor:
    """Returns an image's width and height, as a tensor that follows the input's shape."""
    height, width, _ = pixels.shape
    return torch.stack([torch.scalar_tensor(width), torch.scalar_tensor(height)])


def _metadata(detector: Detector) -> dict[str, Any]:
    thresholds = detector.model.display_thresholds(detector.scoring)
    return {
        "names": [*detector.names, UNKNOWN],
        "scoring": detector.scoring,
        "short_side": detector.images.short_side,
        "long_side": detector.images.long_side,
        "min_known_score": thresholds.known,
        "min_unknown_score": thresholds.unknown,
        "oddspot": __version__,
    }


def require_replaceable(path: Path) -> None:
    """Raises if something is at `path` that an earlier export did not write."""
    if not os.path.lexists(path):
        return
    with suppress(OSError, DecodeError):
        metadata = onnx.load(path, load_external_data=False).metadata_props
        if any(entry.key == "oddspot" for entry in metadata):
            return
    raise foreign_file_error(path)


def write_onnx(detector: Detector, path: Path) -> None:
    """Writes the detector, with the resizing of its input and its metadata, as one file."""
    whole = WholeDetector(detector).eval().requires_grad_(False)
    if sum(weights.nbytes for weights in whole.parameters()) > MAX_WEIGHT_BYTES:
        raise UserError("this model's weights pass ONNX's limit of 2 GB; export a smaller backbone")
    # Four different sides, so that the exporter ties none to another.
    image = torch.zeros(331, 443, 3, dtype=torch.uint8)
    pixels = torch.zeros(337, 449, 3, dtype=torch.uint8)
    free = torch.export.Dim.DYNAMIC
    for logger in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the exporter's internals
        program = torch.onnx.export(
            whole,
            (image, pixels),
            input_names=["image", "pixels"],
            output_names=list(whole(image, pixels)),
            opset_version=OPSET,
            dynamic_shapes={"image": {0: free, 1: free}, "pixels": {0: free, 1: free}},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    for key, value in _metadata(detector).items():
        program.model.metadata_props[key] = json.dumps(value)
    model = program.model_proto
    _prepend(resizing(detector.images), model.graph)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def _prepend(first: onnx.GraphProto, graph: onnx.GraphProto) -> None:
    """Puts the nodes of `first` before those of `graph`, which takes over its inputs."""
    first.node.extend(graph.node)
    for field in ("node", "input"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(first, field))
    graph.initializer.extend(first.initializer)
