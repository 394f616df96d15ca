"""Calling a compiled kernel safely, and deciding whether to trust it."""

import re
import warnings
from collections.abc import Sequence
from functools import cache
from subprocess import SubprocessError

import torch
from torch import Tensor

from models.ops.build import Kernel, build
from models.ops.reference import deform_attn_reference
from util.errors import first_line

MAX_LEVELS = 8  # kMaxLevels in csrc/bilinear.h
VALUE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def real_dtype(value: Tensor) -> torch.dtype:
    """Of locations, weights and sums: 16 bits cannot place a point within a pixel."""
    return torch.promote_types(value.dtype, torch.float32)


def _check(value: Tensor, shapes: Sequence[int], locations: Tensor, weights: Tensor) -> None:
    """The kernels read raw pointers, so nothing reaches them unchecked."""
    if not (
        value.ndim == 4
        and weights.ndim == 5
        and locations.shape == (*weights.shape, 2)
        and (weights.shape[0], weights.shape[2]) == (value.shape[0], value.shape[2])
        and len(shapes) == 2 * weights.shape[3] <= 2 * MAX_LEVELS
        and min(*shapes, weights.shape[4], value.shape[3]) > 0
        and sum(h * w for h, w in zip(shapes[::2], shapes[1::2], strict=True)) == value.shape[1]
        and value.dtype in VALUE_DTYPES
        and locations.dtype == weights.dtype == real_dtype(value)
        and locations.device == weights.device == value.device
    ):
        given = [(tuple(x.shape), x.dtype, str(x.device)) for x in (value, locations, weights)]
        raise ValueError(f"deform_attn: value, locations, weights {given} do not fit {shapes}")


def run_forward(
    kernel: Kernel, value: Tensor, shapes: Sequence[int], locations: Tensor, weights: Tensor
) -> Tensor:
    _check(value, shapes, locations, weights)
    output = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    if output.numel():
        inputs = value.contiguous(), shapes, locations.contiguous(), weights.contiguous()
        kernel(*inputs, output, None, None, None)
    return output


def run_backward(
    kernel: Kernel,
    value: Tensor,
    shapes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(value, shapes, locations, weights)
    grad_output = grad_output.to(value).reshape(*weights.shape[:3], value.shape[3]).contiguous()
    grad_value = weights.new_zeros(value.shape)
    grads = locations.new_empty(locations.shape), weights.new_empty(weights.shape)
    if grad_output.numel():
        inputs = value.contiguous(), shapes, locations.contiguous(), weights.contiguous()
        kernel(*inputs, grad_output, grad_value, *grads)
    return grad_value.to(value.dtype), *grads


def verify(kernel: Kernel, device: str) -> None:
    """Raise unless the output and all gradients match the reference, on every code path."""
    generator = torch.Generator().manual_seed(0)
    shapes = [9, 13, 4, 7, 1, 2]
    for dtype in VALUE_DTYPES:
        tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
        for channels in (32, 5):
            value = torch.randn(2, 147, 4, channels, generator=generator).to(device, dtype)
            weights = torch.rand(2, 37, 4, 3, 4, generator=generator).to(device, real_dtype(value))
            locations = 1.4 * torch.rand(*weights.shape, 2, generator=generator).to(weights) - 0.2
            grad = torch.randn(2, 37, 4 * channels, generator=generator).to(value)
            inputs = [tensor.clone().requires_grad_() for tensor in (value, locations, weights)]
            expected = deform_attn_reference(inputs[0], shapes, *inputs[1:])
            output = run_forward(kernel, value, shapes, locations, weights)
            torch.testing.assert_close(
                (output, *run_backward(kernel, value, shapes, locations, weights, grad)),
                (expected.detach(), *torch.autograd.grad(expected, inputs, grad)),
                atol=10 * tolerance,
                rtol=tolerance,
            )


@cache
def trusted_kernel(device_type: str) -> Kernel | None:
    """The device's kernel, checked once after its build; None if the reference must serve."""
    source = {"cpu": "cpu.cpp", "cuda": "cuda.cu"}.get(device_type)
    if source is None:
        return None
    try:
        kernel, folder = build(source)
        if not (folder / "verified").exists():
            with torch.inference_mode(False), torch.autocast(device_type, enabled=False):
                verify(kernel, device_type)  # leaving inference mode also turns gradients on
            (folder / "verified").touch()
    except (RuntimeError, ValueError, OSError, SubprocessError, AssertionError) as error:
        compiler = "a C++ compiler" if device_type == "cpu" else "a C++ compiler and nvcc"
        lines = str(error).splitlines()  # a compiler's complaint follows its long command
        cause = next((line for line in lines if re.search("error:|not found", line)), None)
        warnings.warn(
            f"deformable attention runs on the slower PyTorch path: its {device_type} kernel did "
            f"not build or failed its check ({cause or first_line(error)}). It needs {compiler}.",
            stacklevel=2,
        )
        return None
    return kernel
