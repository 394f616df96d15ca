"""Making an exported graph small and fast: DINOv2's products in 8 bits, other weights in 16."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

MIN_HALVED_SIZE = 4096  # smaller tensors are scales and statistics, and take little room


def quantized(model: onnx.ModelProto, nodes: list[str]) -> onnx.ModelProto:
    """Returns the model with 8-bit weights and activations in these nodes' products."""
    _scale_rows(model.graph, nodes)
    with TemporaryDirectory(prefix="oddspot-") as folder:
        logging.disable(logging.WARNING)  # it advises steps that the exporter has taken
        try:
            quantize_dynamic(
                model,
                path := Path(folder) / "model.onnx",
                op_types_to_quantize=["MatMul"],
                nodes_to_quantize=nodes,
                per_channel=True,
                reduce_range=True,  # or sums would overflow on a CPU without VNNI
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(path)


def _scale_rows(graph: onnx.GraphProto, names: list[str]) -> None:
    """Divides each token by its maximum before a product of GELU's output, and multiplies after.

    All tokens share 256 levels, and a few have activations far above the others'.
    """
    activations = {node.output[0] for node in graph.node if node.op_type == "Gelu"}
    nodes = []
    for node in graph.node:
        if node.op_type == "MatMul" and node.name in names and node.input[0] in activations:
            x, y = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{x}_scaled", f"{y}_scaled"
            nodes += [
                helper.make_node("ReduceMax", [x, "rows_axis"], [f"{x}_max"]),
                helper.make_node("Max", [f"{x}_max", "rows_least"], [f"{x}_scale"]),
                helper.make_node("Div", [x, f"{x}_scale"], [f"{x}_scaled"]),
                node,
                helper.make_node("Mul", [f"{y}_scaled", f"{x}_scale"], [y]),
            ]
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.append(numpy_helper.from_array(np.array([-1]), "rows_axis"))
    graph.initializer.append(numpy_helper.from_array(np.ones(1, np.float32), "rows_least"))


def halve_weights(graph: onnx.GraphProto) -> None:
    """Stores the large weights as 16-bit floats. A runtime widens them again as it loads them."""
    for weights in graph.initializer:
        if weights.data_type != TensorProto.FLOAT or np.prod(weights.dims) < MIN_HALVED_SIZE:
            continue
        name, values = weights.name, numpy_helper.to_array(weights)
        if np.abs(values).max() < np.finfo(np.float16).max:
            weights.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}_half"))
            cast = helper.make_node("Cast", [weights.name], [name], to=TensorProto.FLOAT)
            graph.node.insert(0, cast)
