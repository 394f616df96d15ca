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
