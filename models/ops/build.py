"""Compiles the kernels on first use, and loads them from the cache afterwards."""

import logging
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ninja
import torch
from filelock import FileLock

from util.files import cache_folder, digest

Kernel = Callable[..., None]

BUILD_ERRORS = (RuntimeError, ValueError, OSError, subprocess.SubprocessError)
SOURCES = Path(__file__).with_name("csrc")
COMMON_FLAGS = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]  # the stable ABI of 2.10
CUDA_FLAGS = [*COMMON_FLAGS, "-DUSE_CUDA", "--expt-relaxed-constexpr"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VECTOR_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


def cuda_major() -> str:
    """Returns the major version of CUDA that PyTorch was built for, such as "13"."""
    return str(torch.version.cuda).partition(".")[0]


def packaged_toolkit() -> Path | None:
    """Returns the folder of NVIDIA's Python packages of nvcc, which exist from CUDA 13 on."""
    folders = getattr(find_spec("nvidia"), "submodule_search_locations", None) or ()
    homes = (Path(folder, f"cu{cuda_major()}") for folder in folders)
    return next((home for home in homes if (home / "bin/nvcc").exists()), None)


def _matches_torch(toolkit: Path) -> bool:
    version = subprocess.run([toolkit / "bin/nvcc", "--version"], capture_output=True, text=True)
    return f"release {cuda_major()}." in version.stdout


def cuda_toolkits() -> list[Path]:
    """Returns this machine's CUDA toolkits, with those of PyTorch's major version first."""
    nvcc = shutil.which("nvcc")
    candidates = [
        packaged_toolkit(),
        os.environ.get("CUDA_HOME"),
        os.environ.get("CUDA_PATH"),
        Path(nvcc).resolve().parents[1] if nvcc else None,
        "/usr/local/cuda",
    ]
    homes = dict.fromkeys(Path(home).resolve() for home in candidates if home)
    toolkits = [home for home in homes if os.access(home / "bin/nvcc", os.X_OK)]
    return sorted(toolkits, key=_matches_torch, reverse=True)


def _host_flags() -> list[str]:
    vector_flags = VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    # Without trapping maths, the compiler may vectorise comparisons; the results are the same.
    return [*COMMON_FLAGS, "-fno-trapping-math", *vector_flags]


def _with_headers(source: str) -> list[str]:
    """Returns the text of a file of `csrc/`, and of each of our headers that it includes."""
    text = (SOURCES / source).read_text()
    headers = re.findall(r'#include "(.+)"', text)
    return [text, *(included for header in headers for included in _with_headers(header))]


def _library_name(source: str) -> str:
    return f"oddspot_{Path(source).stem}"


def _build_folder(source: str) -> Path:
    """Returns a folder named after all that the build depends on, as machines may share a cache."""
    inputs = [*_with_headers(source), torch.__version__, platform.machine(), *platform.libc_ver()]
    if source.endswith(".cu"):
        cards = range(torch.cuda.device_count())
        capabilities = {str(torch.cuda.get_device_capability(card)) for card in cards}
        inputs += [*CUDA_FLAGS, *sorted(capabilities)]
    else:
        inputs += _host_flags()
    return cache_folder() / "kernels" / f"{_library_name(source)}-{digest(inputs)}"


def _symlink(link: Path, target: str | Path) -> str:
    link.symlink_to(target)
    return link.name


def _compile_and_load(source: str, library: Path, toolkit: Path | None = None) -> None:
    """Compiles and loads a source file. `library` appears only once it is whole."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime"
    from torch.utils import cpp_extension  # slow to import

    environment = {"PATH": os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])}
    with TemporaryDirectory(dir=library.parent) as scratch:
        # PyTorch quotes neither of these paths, so the build reaches them by links in its folder.
        torch_lib = _symlink(Path(scratch, "torch_lib"), cpp_extension.TORCH_LIB_PATH)
        paths = {"TORCH_LIB_PATH": torch_lib}
        if toolkit:
            paths["CUDA_HOME"] = _symlink(Path(scratch, "toolkit"), toolkit)
            if cudart := next(toolkit.glob("lib/libcudart.so.*"), None):
                _symlink(Path(scratch, "libcudart.so"), cudart)  # the Python packages lack it
            if torch.cuda.device_count():  # build for these cards, whatever a cluster has set
                environment["TORCH_CUDA_ARCH_LIST"] = ""
        with patch.dict(vars(cpp_extension), paths), patch.dict(os.environ, environment):
            built = cpp_extension.load(
                _library_name(source),
                [str(SOURCES / source)],
                extra_cflags=_host_flags(),
                extra_cuda_cflags=CUDA_FLAGS,
                extra_ldflags=["-L."],
                build_directory=scratch,
                is_python_module=False,
            )
        Path(built).replace(library)


def _compile_with_any_toolkit(source: str, library: Path) -> None:
    """Tries each CUDA toolkit in turn, and raises the first one's error if none works."""
    errors = []
    for toolkit in cuda_toolkits():
        try:
            return _compile_and_load(source, library, toolkit)
        except BUILD_ERRORS as error:
            errors.append(error)
    raise errors[0] if errors else FileNotFoundError("nvcc was not found")


def _load(library: Path) -> bool:
    with suppress(OSError):  # absent, or built against another C++ library
        torch.ops.load_library(str(library))
        return True
    return False


@cache
def build(source: str) -> tuple[Kernel, Path]:
    """Returns the kernel in a file of `csrc/` and its folder, compiling it unless it is cached."""
    folder = _build_folder(source)
    library = folder / "kernel.so"
    if not _load(library):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "build.lock"):
            if not _load(library):  # another process may have built it meanwhile
                (folder / "verified").unlink(missing_ok=True)
                if source.endswith(".cu"):
                    _compile_with_any_toolkit(source, library)
                else:
                    _compile_and_load(source, library)
    return getattr(torch.ops, _library_name(source)).run.default, folder
