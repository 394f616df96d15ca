"""Calls a compiled kernel safely, and decides whether to trust it."""

import re
import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from models.ops.build import BUILD_ERRORS, Kernel, build, cuda_major
from models.ops.reference import deform_attn_reference
from util.errors import first_line

MAX_LEVELS = 8  # kMaxLevels in csrc/bilinear.h
VALUE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def real_dtype(value: Tensor) -> torch.dtype:
    """Returns the dtype of locations, weights and sums; 16 bits cannot place a point finely."""
    return torch.promote_types(value.dtype, torch.float32)


def _check(value: Tensor, shapes: Sequence[int], locations: Tensor, weights: Tensor) -> None:
    """Raises unless the inputs fit each other, since the kernels read raw pointers."""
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
    """Raises unless the output and all gradients match the reference, on every code path."""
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


def _failure_message(device_type: str, error: Exception) -> str:
    lines = str(error).splitlines()  # a compiler's complaint follows its long command
    cause = next((line for line in lines if re.search("error ?:|fatal|not found", line)), None)
    needs = "a C++ compiler"
    if device_type == "cuda":
        major = cuda_major()
        needs += (
            f" and the nvcc of CUDA {major}: load your cluster's module for it, or run `conda "
            f"create -p ~/cuda -c conda-forge cuda-nvcc-impl={major}` and set CUDA_HOME=~/cuda"
        )
    return (
        f"deformable attention runs on the slower PyTorch path, which also takes more memory: its "
        f"{device_type} kernel did not build or failed its check ({cause or first_line(error)}). "
        f"It needs {needs}."
    )


@cache
def trusted_kernel(device_type: str) -> Kernel | None:
    """Returns the device's kernel, checked once after its build, or None if there is none."""
    source = {"cpu": "cpu.cpp", "cuda": "cuda.cu"}.get(device_type)
    if source is None:
        return None
    try:
        kernel, folder = build(source)
        if not (folder / "verified").exists():
            with torch.inference_mode(False), torch.autocast(device_type, enabled=False):
                verify(kernel, device_type)  # leaving inference mode also turns gradients on
            (folder / "verified").touch()
    except (*BUILD_ERRORS, AssertionError) as error:
        warnings.warn(_failure_message(device_type, error), stacklevel=2)
        return None
    return kernel


def kernel_name(device_type: str) -> str:
    """Returns what runs deformable attention on a device: "cuda", "cpu" or "pytorch"."""
    return device_type if trusted_kernel(device_type) else "pytorch"
