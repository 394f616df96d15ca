"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for everything else.

PyTorch's own takes no convolutions, and computes in bf16, which most CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
SMALLEST_SIDE = 24  # a narrower matrix is an input or an output layer
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 4
ADAMW_RMS = 0.2  # of a usual update, so that both take the same rate (Liu et al., 2025)


def orthogonalised(matrices: Tensor) -> Tensor:
    """(N, rows, columns), with rows <= columns: the same singular vectors, with values near 1."""
    a, b, c = NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _is_hidden(weights: Tensor) -> bool:
    return weights.ndim > 1 and min(len(weights), weights.shape[1:].numel()) >= SMALLEST_SIDE


class Muon(torch.optim.AdamW):
    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._step_supports_amp_scaling = False  # so that the scaler skips an overflowed step

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weights in group["params"]:
                if weights.grad is not None and _is_hidden(weights):
                    by_shape.setdefault(weights.shape, []).append(weights)
            for alike in by_shape.values():
                self._update(alike, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, alike: list[Tensor], rate: float, decay: float) -> None:
        directions = []
        for weights in alike:
            grad, state = weights.grad, self.state[weights]
            assert grad is not None
            if not state:  # AdamW's names, so that a later stage may take either optimiser
                state["step"] = torch.zeros((), device=weights.device)
                state |= {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
            directions.append(grad.lerp(state["exp_avg"].lerp_(grad, 1 - MOMENTUM), MOMENTUM))
            weights.grad = None  # AdamW passes it over
        x = torch.stack(directions).flatten(2)
        x = orthogonalised(x) if x.shape[1] <= x.shape[2] else orthogonalised(x.mT).mT
        size = rate * ADAMW_RMS * max(x.shape[1:]) ** 0.5
        for weights, update in zip(alike, x, strict=True):
            weights.mul_(1 - rate * decay).sub_(update.reshape(weights.shape), alpha=size)
