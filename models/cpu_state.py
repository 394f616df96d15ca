"""Float64 tensors that are saved with a model's weights, but never move to its device."""

from typing import Any

from torch import nn


class CpuStateModule(nn.Module):
    """Keeps the tensors that `cpu_state` names in its `state_dict`, and on the CPU.

    They are not buffers, which `.to(device)` would move and DDP would broadcast. Apple's GPUs have
    no float64, and most others are slow at it.
    """

    cpu_state: tuple[str, ...] = ()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.cpu_state:
            destination[prefix + name] = getattr(self, name)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        _metadata, _strict, missing_keys, *_ = arguments
        for name in self.cpu_state:
            if prefix + name in state:
                getattr(self, name).copy_(state.pop(prefix + name))  # `state` is torch's copy
            else:
                missing_keys.append(prefix + name)
        super()._load_from_state_dict(state, prefix, *arguments)
