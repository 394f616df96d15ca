"""Compiling the kernels on first use."""

import logging
import os
import platform
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import ninja
import torch
from filelock import FileLock

from util.files import cache_folder, digest

Kernel = Callable[..., None]

SOURCES = Path(__file__).with_name("csrc")
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]  # the stable ABI of 2.10
CUDA_FLAGS = [*COMMON_FLAGS, "-DUSE_CUDA", "--expt-relaxed-constexpr"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


def packaged_toolkit() -> Path | None:
    """NVIDIA's Python packages of the compiler, for PyTorch's own version of CUDA."""
    major = str(torch.version.cuda).partition(".")[0]
    folders = getattr(find_spec("nvidia"), "submodule_search_locations", None) or ()
    homes = (Path(folder, f"cu{major}") for folder in folders)
    return next((home for home in homes if (home / "bin/nvcc").exists()), None)


def _linked(link: Path, target: str | Path) -> str:
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link.name


@cache
def build(source: str) -> tuple[Kernel, Path]:
    """Compile a file of `csrc/` unless it is cached, and load it. Also gives its build folder."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime"
    from torch.utils import cpp_extension  # slow to import

    name = f"oddspot_{Path(source).stem}"
    # Without trapping maths, the compiler may vectorise comparisons; the results are the same.
    flags = [*COMMON_FLAGS, "-fno-trapping-math"]
    flags += VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    # Unlike machines may share a cache, so the folder's name covers all that the build depends on.
    inputs = [path.read_text() for path in sorted(SOURCES.iterdir())]
    inputs += [*flags, platform.machine(), torch.__version__, torch.__file__, str(SOURCES)]
    if source.endswith(".cu"):
        cards = range(torch.cuda.device_count())
        inputs += sorted({str(torch.cuda.get_device_capability(card)) for card in cards})
    folder = cache_folder() / "kernels" / f"{name}-{digest(inputs)}"
    folder.mkdir(parents=True, exist_ok=True)

    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
    with FileLock(folder / "build.lock"):
        (folder / "lock").unlink(missing_ok=True)  # PyTorch's own lock outlives a killed build
        # PyTorch quotes neither of these paths, so the build reaches them by links in its folder.
        paths = {"TORCH_LIB_PATH": _linked(folder / "torch_lib", cpp_extension.TORCH_LIB_PATH)}
        if (
            source.endswith(".cu")
            and "CUDA_HOME" not in os.environ
            and (home := packaged_toolkit())
        ):
            paths["CUDA_HOME"] = _linked(folder / "toolkit", home)
            _linked(folder / "libcudart.so", next(home.glob("lib/libcudart.so.*")))
        with patch.dict(vars(cpp_extension), paths):
            cpp_extension.load(
                name,
                [str(SOURCES / source)],
                extra_cflags=flags,
                extra_cuda_cflags=CUDA_FLAGS,
                extra_ldflags=["-L."],
                build_directory=str(folder),
                is_python_module=False,
            )
    return getattr(torch.ops, name).run.default, folder
