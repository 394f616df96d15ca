"""Registers multi-scale deformable attention as one op over the CPU and CUDA kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.ops.build import Kernel
from models.ops.kernels import real_dtype, run_backward, run_forward, trusted_kernel
from models.ops.reference import deform_attn_reference


def deform_attn(value: Tensor, shapes: Sequence[int], locations: Tensor, weights: Tensor) -> Tensor:
    """Returns, for each query and head, a weighted sum of bilinear samples from L feature maps.

    value      (N, S, M, D), with the S tokens ordered by level, row and column
    shapes     the height and width of each level in turn
    locations  (N, Q, M, L, P, 2), x and y, with 0 and 1 at a map's outer edges
    weights    (N, Q, M, L, P)
    returns    (N, Q, M·D), in the dtype of `value`
    """
    locations, weights = locations.to(real_dtype(value)), weights.to(real_dtype(value))
    if torch.onnx.is_in_onnx_export() or not _has_kernel(value.device.type):
        return deform_attn_reference(value, shapes, locations, weights)
    output: Tensor = torch.ops.oddspot.deform_attn(value, shapes, locations, weights)
    return output


def _has_kernel(device_type: str) -> bool:
    return trusted_kernel(device_type) is not None


# This is `torch.compiler.assume_constant_result`, without the second that its import takes.
_has_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _kernel(value: Tensor) -> Kernel:
    kernel = trusted_kernel(value.device.type)
    if kernel is None:
        raise RuntimeError(f"no deformable-attention kernel for {value.device}")
    return kernel


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    value, ctx.shapes, locations, weights = inputs
    ctx.save_for_backward(value, locations, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    value, locations, weights = ctx.saved_tensors
    grads = torch.ops.oddspot.deform_attn_backward(value, ctx.shapes, locations, weights, grad)
    return grads[0], None, *grads[1:]


_FORWARD, _BACKWARD = "oddspot::deform_attn", "oddspot::deform_attn_backward"
_INPUTS = "Tensor value, SymInt[] shapes, Tensor locations, Tensor weights"

torch.library.define(_FORWARD, f"({_INPUTS}) -> Tensor")
torch.library.impl(_FORWARD, ("cpu", "cuda"), lambda *args: run_forward(_kernel(args[0]), *args))
torch.library.register_fake(
    _FORWARD,
    lambda value, shapes, locations, weights: value.new_empty(
        *weights.shape[:2], value.shape[2] * value.shape[3]
    ),
)
torch.library.define(_BACKWARD, f"({_INPUTS}, Tensor grad) -> (Tensor, Tensor, Tensor)")
torch.library.impl(_BACKWARD, ("cpu", "cuda"), lambda *args: run_backward(_kernel(args[0]), *args))
torch.library.register_fake(
    _BACKWARD,
    lambda value, shapes, locations, weights, grad: tuple(
        tensor.new_empty(tensor.shape) for tensor in (value, locations, weights)
    ),
)
torch.library.register_autograd(_FORWARD, _backward, setup_context=_save_inputs)
