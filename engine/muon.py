"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for everything else.

PyTorch's own takes no convolutions, and computes in bf16, which most CPUs only emulate.
"""

import re
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
# These layers have a row for each class. However many there are, they are not hidden layers.
CLASS_LAYER = re.compile(r"\b(class_embed|superclass_embed|classifier|label_enc)(\.\d+)?\.weight$")
SMALLEST_SIDE = 24  # a narrower matrix reads pixels or gives boxes
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 4
ADAMW_RMS = 0.2  # of a usual update, so that both take the same rate (Liu et al., 2025)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Returns matrices with the same singular vectors, and singular values near 1.

    The shape is (N, rows, columns), with rows <= columns.
    """
    a, b, c = NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def is_hidden(name: str, weights: Tensor) -> bool:
    """Returns whether a parameter is a hidden layer's matrix or convolution kernel."""
    if weights.ndim < 2 or CLASS_LAYER.search(name):
        return False
    return min(len(weights), weights[0].numel()) >= SMALLEST_SIDE


class Muon(torch.optim.AdamW):
    """Updates hidden layers by Muon. A group's `param_names` tell the class layers apart."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._step_supports_amp_scaling = False  # so that the scaler skips an overflowed step
        self.hidden: set[Tensor] = set()
        for group in self.param_groups:
            names = group.get("param_names", [""] * len(group["params"]))
            named = zip(names, group["params"], strict=True)
            self.hidden |= {weights for name, weights in named if is_hidden(name, weights)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # An older checkpoint may hold Muon's momentum for a class layer. Without a second moment
        # to divide it by, AdamW would take a huge step. Muon counts no steps.
        for weights, state in list(self.state.items()):
            if weights not in self.hidden and state["step"] == 0:
                del self.state[weights]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weights in group["params"]:
                if weights.grad is not None and weights in self.hidden:
                    by_shape.setdefault(weights.shape, []).append(weights)
            for layers in by_shape.values():
                self._update(layers, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, layers: list[Tensor], lr: float, weight_decay: float) -> None:
        """Takes one step for layers of one shape, which are orthogonalised as a batch."""
        directions = []
        for weights in layers:
            grad, state = weights.grad, self.state[weights]
            assert grad is not None
            if not state:  # AdamW's `load_state_dict` expects its own keys
                state["step"] = torch.zeros((), device=weights.device)
                state |= {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
            momentum = state["exp_avg"].lerp_(grad, 1 - MOMENTUM)
            directions.append(grad.lerp(momentum, MOMENTUM))  # Nesterov
            weights.grad = None  # AdamW passes it over
        matrices = torch.stack(directions).flatten(2)
        rows, columns = matrices.shape[1:]
        updates = orthogonalised(matrices) if rows <= columns else orthogonalised(matrices.mT).mT
        size = lr * ADAMW_RMS * max(rows, columns) ** 0.5
        for weights, update in zip(layers, updates, strict=True):
            weights.mul_(1 - lr * weight_decay).sub_(update.reshape(weights.shape), alpha=size)
