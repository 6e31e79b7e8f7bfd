"""The accelerated rasterizer's optimizer, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class SparseGaussianAdam(torch.optim.Adam):
    """Adam on the visible rows only, without bias correction."""

    def __init__(self, params: Iterable[Any], lr: float, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps)

    @torch.no_grad()
    def step(self, visibility: Tensor, N: int) -> None:  # type: ignore[override]
        """`visibility` is bool [N], and each parameter has N rows."""
        if visibility.dtype != torch.bool or visibility.shape != (N,):
            raise ValueError(
                f"visibility must be bool [{N}], not {visibility.dtype} {list(visibility.shape)}"
            )
        rows = visibility.nonzero()[:, 0]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if len(parameter) != N:
                    raise ValueError(f"A parameter has {len(parameter)} rows, but N is {N}")
                self._update_rows(parameter, parameter.grad[rows], rows, group)

    def _update_rows(
        self, parameter: Tensor, gradient: Tensor, rows: Tensor, group: dict[str, Any]
    ) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device="cpu")
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"][rows].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"][rows].lerp_(gradient.square(), 1 - beta2)
        state["step"] += 1
        state["exp_avg"][rows] = mean
        state["exp_avg_sq"][rows] = square
        divisor = square.sqrt_().add_(group["eps"])
        parameter[rows] = parameter[rows].addcdiv_(mean, divisor, value=-float(group["lr"]))
