"""Chooses this process's device, and says why a GPU that is there cannot be used."""

import os
import shutil
import subprocess

import torch

from util.errors import UserError, first_line

CUDA_12_DRIVER, CUDA_13_DRIVER = 525, 580  # the oldest NVIDIA driver that runs each


def _nvidia_smi(field: str) -> list[str]:
    """Returns a field for each of this machine's NVIDIA cards, whatever PyTorch makes of them."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def _has_gpu() -> bool:
    """Returns whether there is a GPU that the user has not hidden, even one that cannot be used."""
    if torch.cuda.is_available():
        return True
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(_nvidia_smi("name"))


def _install_line(build: str) -> str:
    index = f"https://download.pytorch.org/whl/{build}"
    return f"run `pip install --force-reinstall torch torchvision --index-url {index}`"


def _remedy(cause: str) -> str:
    """Returns what to do about PyTorch's reason for not using a CUDA device."""
    if "out of memory" in cause or "busy" in cause:
        return "free that GPU or choose another with CUDA_VISIBLE_DEVICES"
    drivers = _nvidia_smi("driver_version")
    if not drivers:
        return "check that `nvidia-smi` lists a GPU"
    driver, built_for = int(drivers[0].partition(".")[0]), torch.version.cuda or ""
    if driver < CUDA_12_DRIVER:
        return f"update the NVIDIA driver from {driver} to {CUDA_12_DRIVER} or later"
    if driver < CUDA_13_DRIVER and not built_for.startswith("12."):
        return _install_line("cu126")
    if "no kernel image" in cause:  # CUDA 13 dropped the V100, and 12.6 predates Blackwell
        return _install_line("cu130" if built_for.startswith("12.") else "cu126")
    if not built_for:
        return _install_line("cu130")
    return "check the NVIDIA driver and CUDA_VISIBLE_DEVICES"


def _cuda_device(name: str) -> torch.device:
    """Returns this process's card: the one that is named, or else that of its local rank."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if name != "cuda" and processes > 1:
        raise UserError(
            f"{processes} processes cannot share {name}; pass --device cuda, and choose their "
            "GPUs with CUDA_VISIBLE_DEVICES"
        )
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if torch.cuda.is_available() and device.index >= (cards := torch.cuda.device_count()):
        raise UserError(
            f"this process has no device {device}; pass --device cpu, or start no more processes "
            f"than there are GPUs ({cards})"
        )
    return device


def choose_device(name: str) -> torch.device:
    """Returns the device for `--device`, once it has run a kernel. `auto` never skips a GPU."""
    if name == "auto":
        name = "cuda" if _has_gpu() else "cpu"
    is_cuda = name.startswith("cuda")
    try:
        device = _cuda_device(name) if is_cuda else torch.device(name)
        torch.ones(1, device=device).tolist()  # zeros would need no kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).partition(". ")[0]
        remedy = _remedy(cause) if is_cuda else "check the device's name"
        raise UserError(
            f"this process has no device {name} that works ({cause}); {remedy}, or pass "
            "--device cpu"
        ) from error
    if is_cuda:
        torch.cuda.set_device(device)
    return device


def describe_device(device: torch.device) -> str:
    """Returns a device's name and size, such as "NVIDIA A100-SXM4-40GB (42 GB)"."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} ({card.total_memory / 1e9:.0f} GB)"
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"the CPU ({threads} thread{'s' if threads > 1 else ''} per process)"
    return str(device)
