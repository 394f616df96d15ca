import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils.cpp_extension import include_paths

from benchmarks import kernel_counts
from models.ops import build as building
from models.ops import kernels
from models.ops.build import COMMON_FLAGS, SOURCES, build, cuda_toolkits, packaged_toolkit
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
@pytest.mark.parametrize(("channels", "images"), [(1, 1), (17, 3), (24, 9), (160, 1)])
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


def test_a_killed_build_does_not_hang_and_no_point_reads_outside_the_map(tmp_path, monkeypatch):
    """This build has 16-byte vectors, as Arm's NEON has, and must pass its check to be used."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    folder = tmp_path / "kernels" / building._build_folder("cpu.cpp").name
    (folder / "tmp1234").mkdir(parents=True)
    for left_behind in ("build.lock", "tmp1234/lock", "kernel.so", "verified"):
        (folder / left_behind).touch()
    compiler = tmp_path / "g++"  # with the standard library's bounds checks
    compiler.write_text('#!/bin/sh\nexec c++ -D_GLIBCXX_ASSERTIONS "$@"\n')
    compiler.chmod(0o755)
    environment = {
        "ODDSPOT_CACHE": str(tmp_path),
        "CXX": str(compiler),
        "ATEN_CPU_CAPABILITY": "default",
    }
    done = command(sys.executable, "-c", USE_THE_OP, env=environment)
    assert done.stdout.split() == ["0.25"], done.stderr
    assert (folder / "kernel.so").stat().st_size and "slower" not in done.stderr


def test_a_build_depends_on_the_files_that_it_includes_and_not_on_their_folder(
    monkeypatch, tmp_path
):
    folder = build("cpu.cpp")[1].name
    monkeypatch.setattr(building, "SOURCES", shutil.copytree(SOURCES, tmp_path / "csrc"))
    (tmp_path / "csrc/grid.h").write_text("the CUDA kernel's alone")
    assert building._build_folder("cpu.cpp").name == folder
    (tmp_path / "csrc/bilinear.h").write_text("included by binding.h")
    assert building._build_folder("cpu.cpp").name != folder


def broken_toolkit(home, release):
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(f"#!/bin/sh\necho 'release {release}, V{release}.0'; exit 1\n")
    (home / "bin/nvcc").chmod(0o755)
    return home


def test_each_toolkit_is_tried_and_the_one_that_matches_pytorch_first(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "12.6")  # which has no packaged nvcc
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(broken_toolkit(tmp_path / "module", "11.8")))
    monkeypatch.setenv("PATH", str(broken_toolkit(tmp_path / "system", "12.4") / "bin"))
    tried = []

    def fail(source, library, toolkit):
        tried.append(toolkit.name)
        raise RuntimeError(f"a long command\nnvcc fatal : {toolkit.name} failed")

    monkeypatch.setattr(building, "_compile_and_load", fail)
    monkeypatch.setattr(kernels, "build", build.__wrapped__)
    with pytest.warns(UserWarning, match="system failed.*nvcc of CUDA 12.*cuda-nvcc-impl=12"):
        assert trusted_kernel.__wrapped__("cuda") is None
    assert tried[:2] == ["system", "module"]


BUILD_FOR_A_T4 = """
import torch
from models.ops.build import build
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_capability = lambda card: (7, 5)
torch.cuda.get_arch_list = lambda: ["sm_75", "sm_80"]
print(build("cuda.cu")[1])
"""


@pytest.mark.skipif(not packaged_toolkit(), reason="needs NVIDIA's packages of the compiler")
def test_the_cuda_kernel_builds_and_loads_whatever_a_cluster_has_set(tmp_path):
    environment = {
        "ODDSPOT_CACHE": str(tmp_path / "a b"),
        "CUDA_HOME": str(broken_toolkit(tmp_path / "module", "11.8")),
        "TORCH_CUDA_ARCH_LIST": "7.0 8.0",  # CUDA 13 refuses 7.0
    }
    done = command(sys.executable, "-c", BUILD_FOR_A_T4, env=environment)
    assert done.returncode == 0, done.stderr
    (library,) = tmp_path.glob("a b/kernels/oddspot_cuda-*/kernel.so")
    assert b"deform_attn_kernel" in library.read_bytes()


@pytest.fixture(scope="module")
def accesses():
    return kernel_counts.count_accesses()


def test_the_emulator_counts_what_a_thread_for_each_channel_must_touch(accesses):
    """A query and head has 16 points. Each has 3 numbers, and 4 corners of 4 sectors in fp32."""
    counts = accesses["thread per channel", "fp32", "backward"]
    assert counts["load_sectors"] == 16 * (3 + 4 * 4) + 4 and counts["store_sectors"] == 16 * 3
    assert counts["atomic_sectors"] == 16 * 4 * 4 and counts["atomics"] == 16 * 4


def test_the_cuda_kernel_touches_no_more_sectors_than_a_thread_for_each_channel(accesses):
    compared = [key for key in accesses if key[0].startswith("ours")]
    assert len(compared) == 8
    for kernel, dtype, direction in compared:
        ours = accesses[kernel, dtype, direction]
        usual = accesses["thread per channel", dtype, direction]
        assert ours["load_sectors"] > usual["load_sectors"] / 2  # or accesses went uncounted
        for name in (*kernel_counts.SECTORS, "atomics"):
            assert ours[name] <= usual[name], (kernel, dtype, direction, name)


@pytest.mark.skipif(not cuda_toolkits() and not os.environ.get("CI"), reason="needs nvcc")
def test_the_cuda_kernel_fills_half_of_each_card_without_spilling(accesses):
    usages = kernel_counts.register_usage()
    assert len({usage[:3] for usage in usages}) == 12
    for card, dtype, direction, registers, spilled_bytes in usages:
        block = accesses["ours", dtype, direction]
        limits = kernel_counts.CARDS[card]
        share = kernel_counts.occupancy(limits, registers, block["threads"], block["shared_bytes"])
        assert share >= 0.5 and spilled_bytes == 0, (card, dtype, direction)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_avx2_passes_the_check():
    script = "from models.ops import kernels as k; k.verify(k.build('cpu.cpp')[0], 'cpu')"
    done = command(sys.executable, "-c", script, env={"ATEN_CPU_CAPABILITY": "avx2"})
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
