"""Counts the CUDA kernel's memory accesses and its occupancy, without a GPU. Nothing is timed.

python -m benchmarks.kernel_counts
"""

import json
import math
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from evaluation.tables import markdown
from models.ops.build import CUDA_FLAGS, SOURCES, cuda_toolkits

PROGRAMS = Path(__file__).with_name("csrc")
FLAGS = ["-std=c++17", f"-I{SOURCES}", f"-I{Path(torch.__file__).with_name('include')}"]
SECTORS = ("load_sectors", "store_sectors", "atomic_sectors")


class Multiprocessor(NamedTuple):
    """Holds a card's limits, from the CUDA programming guide. All have 65,536 registers."""

    warps: int
    blocks: int
    shared_bytes: int


CARDS = {
    80: Multiprocessor(warps=64, blocks=32, shared_bytes=164 * 1024),  # A100
    89: Multiprocessor(warps=48, blocks=24, shared_bytes=100 * 1024),  # L40S, RTX 4090
    90: Multiprocessor(warps=64, blocks=32, shared_bytes=228 * 1024),  # H100
}


class Usage(NamedTuple):
    card: int
    dtype: str
    direction: str
    registers: int
    spilled_bytes: int


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout)
    return done.stdout


def count_accesses() -> dict[tuple[str, str, str], dict[str, Any]]:
    """Returns the emulator's counts for one query and head, by kernel, dtype and direction."""
    with TemporaryDirectory() as folder:
        _run("c++", *FLAGS, PROGRAMS / "count_sectors.cpp", "-o", f"{folder}/count")
        rows = map(json.loads, _run(f"{folder}/count").splitlines())
    return {(row["kernel"], row["dtype"], row["direction"]): row for row in rows}


def register_usage() -> list[Usage]:
    """Returns what ptxas reports of each kernel that the paper's model launches, on each card."""
    targets = [f"-gencode=arch=compute_{card},code=sm_{card}" for card in CARDS]
    options = [*FLAGS, *CUDA_FLAGS, *targets, "-fatbin", "--ptxas-options=-v"]
    with TemporaryDirectory() as folder:
        nvcc = cuda_toolkits()[0] / "bin/nvcc"
        report = _run(nvcc, *options, PROGRAMS / "registers.cu", "-o", f"{folder}/kernels")
    entry = r"entry function '(\w+)' for 'sm_(\d+)'.*?(\d+) bytes spill stores.*?(\d+) registers"
    return [
        Usage(
            card=int(card),
            dtype="bf16" if "BFloat16" in name else "fp32",
            direction="backward" if "Lb1E" in name else "forward",  # a mangled `true`
            registers=int(registers),
            spilled_bytes=int(spilled),
        )
        for name, card, spilled, registers in re.findall(entry, report, re.DOTALL)
    ]


def occupancy(card: Multiprocessor, registers: int, threads: int, shared_bytes: int) -> float:
    """Returns the share of a multiprocessor's warps that such blocks can fill."""
    block_warps = math.ceil(threads / 32)
    warp_registers = 32 * 8 * math.ceil(registers / 8)
    warps_by_registers = 4 * (16384 // warp_registers)  # each quarter has its own registers
    block_bytes = 128 * math.ceil(shared_bytes / 128) + 1024  # CUDA keeps 1 KB for each block
    blocks = min(
        card.blocks,
        min(card.warps, warps_by_registers) // block_warps,
        card.shared_bytes // block_bytes,
    )
    return blocks * block_warps / card.warps


def main() -> None:
    counts = count_accesses()
    table = [["Kernel", "Loads", "Stores", "Atomics", "Atomic instructions"]]
    for key, row in counts.items():
        table.append([", ".join(key), *(f"{row[name]:.0f}" for name in (*SECTORS, "atomics"))])
    print(f"32-byte sectors for one query and head\n\n{markdown(table)}\n")

    table = [["Kernel", "Registers", "Spilled bytes", "Shared bytes", "Occupancy"]]
    for card, dtype, direction, registers, spilled in register_usage():
        block = counts["ours", dtype, direction]
        share = occupancy(CARDS[card], registers, block["threads"], block["shared_bytes"])
        figures = map(str, (registers, spilled, block["shared_bytes"]))
        table.append([f"sm_{card}, {dtype}, {direction}", *figures, f"{share:.0%}"])
    print(markdown(table))


if __name__ == "__main__":
    main()
