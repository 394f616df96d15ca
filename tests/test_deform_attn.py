import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import include_paths

from models.ops import kernels
from models.ops.build import COMMON_FLAGS, CUDA_FLAGS, SOURCES, build, packaged_toolkit
from models.ops.deform_attn import deform_attn
from models.ops.kernels import real_dtype, run_backward, run_forward, trusted_kernel, verify
from models.ops.reference import deform_attn_reference
from tests.conftest import command, golden

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KERNELS = ["cpu.cpp", "emulate.cpp", pytest.param("cuda.cu", marks=needs_gpu)]
SHAPES = [5, 4, 2, 3]


def device_of(source):
    return "cuda" if source.endswith(".cu") else "cpu"


def inputs(dtype=torch.float32, channels=6, images=2, queries=7, device="cpu"):
    torch.manual_seed(0)
    value = torch.randn(images, 26, 2, channels).to(device, dtype)
    weights = torch.rand(images, queries, 2, 2, 3).to(device, real_dtype(value))
    return value, 1.4 * torch.rand(*weights.shape, 2).to(weights) - 0.2, weights


def results(source, value, shapes, locations, weights, grad):
    if source == "reference":
        leaves = [x.clone().requires_grad_() for x in (value, locations, weights)]
        output = deform_attn_reference(leaves[0], shapes, *leaves[1:])
        return output.detach(), *torch.autograd.grad(output, leaves, grad)
    arguments = build(source)[0], value, shapes, locations, weights
    return run_forward(*arguments), *run_backward(*arguments, grad)


@pytest.mark.parametrize("source", ["reference", *KERNELS])
@pytest.mark.parametrize("case", ["model", "odd", "border"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_golden_output_and_gradients(source, case, dtype):
    arrays = golden("deformable_attention.npz")

    def get(name):
        return torch.from_numpy(arrays[f"{case}_{name}"]).to(device_of(source), dtype)

    shapes = arrays[f"{case}_level_shapes"].flatten().tolist()
    found = results(
        source, get("value"), shapes, get("locations"), get("weights"), get("grad_output")
    )
    tolerance = (
        {"atol": 1e-10, "rtol": 0} if dtype == torch.float64 else {"atol": 1e-4, "rtol": 1e-4}
    )
    for name, value in zip(
        ("output", "grad_value", "grad_locations", "grad_weights"), found, strict=True
    ):
        compared = get("smooth").bool() if name == "grad_locations" else ...
        torch.testing.assert_close(value[compared], get(name)[compared], **tolerance)


@pytest.mark.parametrize("source", KERNELS)
def test_every_precision_matches_the_reference(source):
    verify(build(source)[0], device_of(source))


@pytest.mark.parametrize("source", KERNELS)
@pytest.mark.parametrize(("channels", "images"), [(1, 1), (17, 3), (160, 1)])
def test_any_head_size(source, channels, images):
    value, locations, weights = inputs(channels=channels, images=images, device=device_of(source))
    arguments = value, SHAPES, locations, weights, torch.randn(images, 7, 2 * channels).to(value)
    torch.testing.assert_close(
        results(source, *arguments), results("reference", *arguments), atol=1e-4, rtol=1e-4
    )


def test_the_op_uses_the_kernel_and_is_registered_rightly():
    assert trusted_kernel("cpu") is not None
    value, locations, weights = (x.requires_grad_() for x in inputs(torch.float64, 3, 1, 2))
    assert torch.autograd.gradcheck(deform_attn, (value, SHAPES, locations, weights))
    torch.library.opcheck(torch.ops.oddspot.deform_attn, (value, SHAPES, locations, weights))


@pytest.mark.parametrize("size", [{"images": 0}, {"queries": 0}])
def test_empty_input(size):
    value, locations, weights = inputs(**size)
    deform_attn(value.requires_grad_(), SHAPES, locations, weights).sum().backward()
    assert not value.grad.any()


def test_shapes_that_do_not_fit_never_reach_the_kernel():
    value, locations, weights = inputs()
    with pytest.raises(ValueError, match="do not fit"):
        deform_attn(value, [5, 5, 2, 3], locations, weights)


def test_a_wrong_kernel_is_not_trusted(monkeypatch, tmp_path):
    def wrong(value, shapes, locations, *rest):
        build("cpu.cpp")[0](value, shapes, locations + 0.01, *rest)

    monkeypatch.setattr(kernels, "build", lambda source: (wrong, tmp_path))
    with pytest.warns(UserWarning, match="failed its check"):
        assert trusted_kernel.__wrapped__("cpu") is None


USE_THE_OP = """
import torch
from models.ops.deform_attn import deform_attn
edges = torch.tensor([-1e9, -0.25, -0.249, 0, 1, 1.2499999, 1.25, 1e9, torch.nan])
locations = torch.cartesian_prod(edges, edges).view(1, -1, 1, 1, 1, 2)
for _ in range(2):
    value = torch.ones(1, 4, 1, 8, requires_grad=True)
    output = deform_attn(value, [2, 2], locations, torch.ones(1, 81, 1, 1, 1))
    output.sum().backward()
print(output[0, 30, 0].item())
"""


def test_no_compiler_warns_once_and_runs(tmp_path):
    environment = {"ODDSPOT_CACHE": str(tmp_path), "CXX": "no-such-compiler"}
    done = command(sys.executable, "-c", USE_THE_OP, env=environment)
    assert done.stdout.split() == ["0.25"]
    assert done.stderr.count("slower PyTorch path") == 1


def test_a_killed_build_does_not_hang_and_no_point_reads_outside_the_map(tmp_path):
    folder = tmp_path / "kernels" / build("cpu.cpp")[1].name
    folder.mkdir(parents=True)
    (folder / "lock").touch()
    compiler = tmp_path / "g++"  # with the standard library's bounds checks
    compiler.write_text('#!/bin/sh\nexec c++ -D_GLIBCXX_ASSERTIONS "$@"\n')
    compiler.chmod(0o755)
    environment = {"ODDSPOT_CACHE": str(tmp_path), "CXX": str(compiler)}
    done = command(sys.executable, "-c", USE_THE_OP, env=environment)
    assert done.stdout.split() == ["0.25"], done.stderr
    assert (folder / "verified").exists()


@pytest.mark.skipif(not shutil.which("nvcc") and not os.environ.get("CI"), reason="needs nvcc")
def test_the_cuda_kernel_compiles(tmp_path):
    includes = [f"-I{Path(folder)}" for folder in include_paths()]
    targets = [f"-gencode=arch=compute_{card},code=sm_{card}" for card in (80, 90)]
    flags = ["-std=c++17", "--threads=2", *targets, *CUDA_FLAGS, *includes]
    subprocess.run(
        ["nvcc", "-c", *flags, SOURCES / "cuda.cu", "-o", tmp_path / "cuda.o"], check=True
    )
    assert b"deform_attn_kernel" in (tmp_path / "cuda.o").read_bytes()


@pytest.mark.skipif(not packaged_toolkit(), reason="needs NVIDIA's packages of the compiler")
def test_the_cuda_kernel_builds_and_loads_without_a_system_toolkit(tmp_path):
    script = "from models.ops.build import build; print(build('cuda.cu')[1])"
    environment = {"ODDSPOT_CACHE": str(tmp_path / "a b"), "TORCH_CUDA_ARCH_LIST": "8.0"}
    done = command(sys.executable, "-c", script, env=environment)
    assert done.returncode == 0, done.stderr
    assert b"deform_attn_kernel" in Path(done.stdout.strip(), "kernel.so").read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors_pass_the_check(capability):
    """`default` has 16-byte vectors, as Arm's NEON has."""
    script = "from models.ops import kernels as k; k.verify(k.build('cpu.cpp')[0], 'cpu')"
    done = command(sys.executable, "-c", script, env={"ATEN_CPU_CAPABILITY": capability})
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a compiler for Arm")
def test_the_cpu_kernel_compiles_for_arm(tmp_path):
    flags = ["-std=c++20", *COMMON_FLAGS, *(f"-I{folder}" for folder in include_paths())]
    files = [SOURCES / "cpu.cpp", "-o", tmp_path / "cpu.o"]
    subprocess.run(["aarch64-linux-gnu-g++", "-c", *flags, *files], check=True)


@needs_gpu
def test_values_past_two_gigabytes():
    value, locations, weights = inputs(channels=32, images=1, device="cuda")
    count = 2**31 // value.nbytes + 2
    many = [x.expand(count, *x.shape[1:]) for x in (value, locations, weights)]
    grad = torch.ones(count, 7, 64, device="cuda")
    found = results("cuda.cu", many[0], SHAPES, *many[1:], grad)
    expected = results("reference", value, SHAPES, locations, weights, grad[:1])
    torch.testing.assert_close(tuple(x[-1:] for x in found), expected, atol=1e-4, rtol=1e-4)
