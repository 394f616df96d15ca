"""A frozen backbone's features on disk, so that a CPU computes them once for each picture."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from util.errors import UserError
from util.files import atomic_write, cache_folder

VERSION = 1  # raise it with any change to how features are computed or stored


class FeatureCache:
    """Within the budget, it makes room by deleting what this run has not read. Past that, features
    are computed each time. They are rounded to 16 bits either way, so no result depends on it."""

    def __init__(self, network: nn.Module, precision: str, gigabytes: float) -> None:
        state = hashlib.sha256(precision.encode())
        for weights in network.parameters():
            state.update(weights.detach().contiguous().numpy().data)
        self.folder, self.prefix = cache_folder() / f"features-v{VERSION}", state.hexdigest()[:16]
        self.started, self.free = time.time(), gigabytes * 1e9
        self.older: list[tuple[float, int, str]] = []  # the least recently used last
        for path in self.folder.glob("*.npy"):
            with suppress(FileNotFoundError):  # other runs share the folder
                status = path.stat()
                self.older.append((status.st_mtime, status.st_size, path.name))
                self.free -= status.st_size
        self.older.sort(reverse=True)

    def _has_room(self, size: int) -> bool:
        while self.free < size and self.older:
            _, old_size, name = self.older.pop()
            with suppress(FileNotFoundError):
                if (self.folder / name).stat().st_mtime < self.started:
                    (self.folder / name).unlink()
                    self.free += old_size
        return self.free >= size

    def __call__(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        path = self.folder / f"{self.prefix}-{key}.npy"
        with suppress(OSError, ValueError, EOFError):  # absent or cut short: compute it again
            os.utime(path)
            return torch.from_numpy(np.load(path))
        features = compute().half()
        if self._has_room(features.nbytes):
            self.free -= features.nbytes
            try:
                with atomic_write(path, durable=False) as file:
                    np.save(file, features.numpy())
            except UserError:  # a full disk costs speed, and need not cost the run
                self.free, self.older = 0, []
        return features
