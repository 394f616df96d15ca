"""Choosing a device on machines that we do not have. The errors are PyTorch's own words."""

import os
from types import SimpleNamespace

import pytest
import torch

from engine.config.common import Machine
from engine.devices import choose_device
from engine.runtime import Runtime
from util.errors import UserError

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up four cards under a driver. PyTorch's first kernel on one raises `error`."""

    def set_up(driver="580.65.06", cuda="13.0", available=True, error=None):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho {driver}\n" if driver else "#!/bin/sh\nexit 9\n")
        program.chmod(0o755)

        def ones(size, device):
            if error and device.type == "cuda":
                raise error
            return torch.tensor([1])

        card = SimpleNamespace(name="NVIDIA A100", total_memory=40e9)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)

    return set_up


@pytest.mark.parametrize(
    ("driver", "cuda", "available", "error", "message"),
    [
        ("535.183.01", "13.0", False, OLD_DRIVER, r"too old \(found version 12020\).*whl/cu126"),
        ("470.256.02", "13.0", False, OLD_DRIVER, "update the NVIDIA driver from 470 to 525"),
        ("580.65.06", "13.0", True, NO_KERNEL, "no kernel image.*whl/cu126"),  # a V100
        ("580.65.06", "12.6", True, NO_KERNEL, "no kernel image.*whl/cu130"),  # a B200
        ("580.65.06", None, False, "Torch not compiled with CUDA enabled", "compiled.*whl/cu130"),
        ("580.65.06", "13.0", True, "CUDA error: out of memory", "out of memory.*free that GPU"),
    ],
)
def test_a_card_that_cannot_be_used_is_an_error_with_its_cause(
    machine, driver, cuda, available, error, message
):
    machine(driver, cuda, available, RuntimeError(error))
    with pytest.raises(UserError, match=message):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


def test_auto_takes_the_cpu_if_no_card_is_there_or_all_are_hidden(machine, monkeypatch):
    machine(driver=None, available=False)  # a login node, which has nvidia-smi
    assert choose_device("auto").type == "cpu"
    machine(available=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


def test_each_process_needs_a_card_to_itself(machine, monkeypatch):
    machine()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert choose_device("auto") == torch.device("cuda:3")
    with pytest.raises(UserError, match="cannot share cuda:1"):
        choose_device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(UserError, match=r"no more processes than there are GPUs \(4\)"):
        choose_device("auto")


def test_a_run_says_where_it_works_and_which_cards_it_leaves_idle(machine):
    machine()
    where, idle = Runtime(Machine(precision="bf16")).describe().splitlines()
    assert where == "running on NVIDIA A100 (40 GB), in 1 process, in bf16"
    assert "1 of this machine's 4 GPUs" in idle and "--nproc-per-node 4" in idle
    assert "GPU" not in Runtime(Machine(device="cpu")).describe()
