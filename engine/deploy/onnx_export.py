"""A detector as one ONNX file of standard operators."""

import logging
import os
import warnings
from contextlib import suppress
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnxscript import optimizer
from torch import Tensor, nn

from datasets.transforms import ImageConfig
from engine.deploy.onnx_compression import halve_weights, quantized
from engine.deploy.onnx_detector import (
    DESCRIPTION,
    FEATURES,
    GIVEN,
    OOD_VALUES,
    PIXELS,
    TOP_LIST,
    metadata,
)
from engine.deploy.onnx_display import shown_mask
from engine.deploy.torch_detector import TorchDetector, describe_boxes, predict_with_features
from util.batch import Batch, Targets
from util.errors import UserError
from util.files import atomic_write
from util.outputs import foreign_file_error

OPSET = 18
FUSED_OPSET = 23  # its Attention and Gelu are faster, but fewer runtimes read it
OUTPUTS = ("boxes", "scores", "labels", "ood_scores")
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

    def __init__(self, detector: TorchDetector, raw: bool) -> None:
        super().__init__()
        self.model, self.info, self.raw = detector.model, detector.info, raw

    def forward(
        self, image: Tensor, pixels: Tensor, given_cells: Tensor, given_boxes: Tensor
    ) -> dict[str, Tensor]:
        """Returns the file's `OUTPUTS`, and the inner values that `OnnxDetector` reads.

        `pixels` is the resized copy of `image`. Unknown is the label after the known ones.
        """
        step = self.info.images.multiple  # told that the sides are multiples, tracing is faster
        pixels = pixels.reshape(*(side // step * step for side in pixels.shape[:2]), 3)
        no_targets = Targets(torch.zeros(1, 0), torch.zeros(1, 0), torch.zeros(1, 0))
        batch = Batch(pixels.float()[None], _size(pixels)[None], None, no_targets)
        found, (features,) = predict_with_features(self.model, batch, self.info.scoring)
        extras = {name: values.float() for name, values in found.extras.items()}

        size, known = _size(image).repeat(2), self.info.known
        boxes, labels = found.boxes * size, found.labels.clamp(max=known)
        outputs = {"boxes": boxes, "scores": found.scores, "labels": labels}
        outputs |= {name: extras[name] for name in OUTPUTS if name in extras}
        if not self.raw:
            is_shown = shown_mask(boxes, found.scores, labels, known, self.info.thresholds)
            outputs["boxes"] = boxes.clamp(min=0).minimum(size)
            outputs = {name: values[is_shown] for name, values in outputs.items()}

        inner = dict(zip(TOP_LIST + FEATURES, (*found[1:4], *features), strict=True))
        inner |= dict(zip(OOD_VALUES, extras.values(), strict=False))
        description = describe_boxes(self.model, given_cells, given_boxes)
        return outputs | inner | dict(zip(DESCRIPTION, description, strict=True))


def _size(pixels: Tensor) -> Tensor:
    """Returns an image's width and height, as a tensor that follows the input's shape."""
    height, width, _ = pixels.shape
    return torch.stack([torch.scalar_tensor(width), torch.scalar_tensor(height)])


def require_replaceable(path: Path) -> None:
    """Raises if something is at `path` that an earlier export did not write."""
    if not os.path.lexists(path):
        return
    with suppress(OSError, DecodeError):
        metadata = onnx.load(path, load_external_data=False).metadata_props
        if any(entry.key == "oddspot" for entry in metadata):
            return
    raise foreign_file_error(path)


def write_onnx(detector: TorchDetector, path: Path, raw: bool, int8: bool) -> None:
    """Writes the detector, with the resizing of its input and its metadata, as one file.

    With `raw`, it returns the whole top list in place of what is shown.
    """
    whole = WholeDetector(detector, raw).eval().requires_grad_(False)
    model = _traced(whole, FUSED_OPSET if int8 else OPSET)
    backbone = [node.name for node in model.graph.node if _is_in_backbone(node)]
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this computer's paths
    if int8:
        model = quantized(model, backbone)
        halve_weights(model.graph)
    _keep_only_public_ends(model.graph, resizing(detector.images))
    onnx.helper.set_model_props(model, metadata(detector.info))
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def _traced(whole: WholeDetector, opset: int) -> onnx.ModelProto:
    if sum(weights.nbytes for weights in whole.parameters()) > MAX_WEIGHT_BYTES:
        raise UserError("this model's weights pass ONNX's limit of 2 GB; export a smaller backbone")
    # The sides all differ, so that the exporter ties none to another.
    image, step = torch.zeros(331, 443, 3, dtype=torch.uint8), whole.info.images.multiple
    pixels = torch.zeros(353 // step * step, 467 // step * step, 3, dtype=torch.uint8)
    cells = torch.zeros(3, 5, whole.model.backbone.pretrained_shape[0])
    inputs, free = (image, pixels, cells, torch.zeros(7, 4)), torch.export.Dim.DYNAMIC
    for logger in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the exporter's internals
        program = torch.onnx.export(
            whole,
            inputs,
            input_names=["image", PIXELS, *GIVEN],
            opset_version=opset,
            dynamic_shapes=(*[{0: free, 1: free}] * 3, {0: free}),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.optimize(program.model, num_iterations=0)  # its rewriting would double the time
    for output, name in zip(program.model.graph.outputs, whole(*inputs), strict=True):
        output.name = name  # only now is a tensor that is returned twice two values
    return program.model_proto


def _is_in_backbone(node: onnx.NodeProto) -> bool:
    scopes = (entry.value for entry in node.metadata_props if entry.key == "namespace")
    return any("model.backbone.body" in scope for scope in scopes)


def _keep_only_public_ends(graph: onnx.GraphProto, resize: onnx.GraphProto) -> None:
    """Leaves the graph with `resize`'s input and its `OUTPUTS`. Other ends become inner values."""
    graph.value_info.extend(graph.input[1:])
    graph.value_info.extend(value for value in graph.output if value.name not in OUTPUTS)
    constants = []
    for value in graph.input[2:]:
        shape = [side.dim_value or 1 for side in value.type.tensor_type.shape.dim]
        zeros = onnx.numpy_helper.from_array(torch.zeros(shape).numpy())
        constants.append(onnx.helper.make_node("Constant", [], [value.name], value=zeros))
    fields = {
        "node": [*resize.node, *constants, *graph.node],
        "input": list(resize.input),
        "output": [value for value in graph.output if value.name in OUTPUTS],
    }
    for field, values in fields.items():
        graph.ClearField(field)
        getattr(graph, field).extend(values)
    graph.initializer.extend(resize.initializer)
