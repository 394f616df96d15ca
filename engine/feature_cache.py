"""A frozen backbone's features on disk, so that a CPU computes them once for each image."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from util.errors import UserError
from util.files import atomic_write, cache_folder

VERSION = 1  # raise it with any change to how features are computed or stored


class FeatureCache:
    """Stores features until the folder holds `gigabytes`, and computes the rest each time.

    In a full folder, a new file replaces its own size of the least recently used ones that this
    run has not read. A folder that another run has filled past this budget is therefore not cut
    down to it. Features are rounded to 16 bits either way, so no result depends on the cache.
    """

    def __init__(self, network: nn.Module, precision: str, gigabytes: float) -> None:
        state = hashlib.sha256(precision.encode())
        for weights in network.parameters():
            state.update(weights.detach().contiguous().numpy().data)
        self.folder = cache_folder() / f"features-v{VERSION}"
        self.prefix = state.hexdigest()[:16]
        self.started = time.time()
        self.budget = gigabytes * 1e9
        self.written = self.evicted = 0  # bytes, by this run
        self.compute_seconds = 0.0  # spent on features that were not stored

    def __call__(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the features that are stored under `key`, or else computes and stores them."""
        path = self.folder / f"{self.prefix}-{key}.npy"
        with suppress(OSError):  # absent, or in a read-only cache
            os.utime(path)
        with suppress(OSError, ValueError, EOFError):  # absent or cut short
            return torch.from_numpy(np.load(path))
        started = time.monotonic()
        features = compute().half()
        self.compute_seconds += time.monotonic() - started
        try:
            if self._make_room(features.nbytes):
                with atomic_write(path, durable=False) as file:
                    np.save(file, features.numpy())
                self.written += features.nbytes
        except (UserError, OSError):  # a full or read-only disk need cost only speed
            self.budget = 0
        return features

    @cached_property
    def _found(self) -> tuple[float, list[tuple[float, int, Path]]]:
        """Returns the bytes that were free, and the files with the least recently used last."""
        files = []
        for path in self.folder.glob("*.npy"):
            with suppress(FileNotFoundError):  # other runs share the folder
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        free = self.budget - sum(size for _, size, _ in files)
        return max(free, 0), sorted(files, reverse=True)

    def _make_room(self, size: int) -> bool:
        """Evicts what a new file needs, and tells whether it may be stored."""
        needed = self.written + size
        if needed > self.budget:
            return False
        free, files = self._found
        while needed > free + self.evicted and files:
            _, old_size, path = files.pop()
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < self.started:
                    path.unlink()
                    self.evicted += old_size
        return needed <= free + self.evicted
