"""Rendering without gradients, as evaluation and the viewers see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..views import PinholeView


class Frame(NamedTuple):
    color: Tensor  # [3, H, W] float32, background included, not clamped
    inverse_depth: Tensor | None  # [1, H, W], if asked for
    alpha: Tensor | None  # [1, H, W], likewise


class Renderer(Protocol):
    """Draws fixed `RawGaussians`, or a `GaussianState` as it is at the time of each call."""

    def render(
        self,
        view: PinholeView,
        background: Sequence[float],
        *,
        sh_degree: int | None = None,
        scale_modifier: float = 1.0,
        depth_and_alpha: bool = False,
    ) -> Frame:
        """The frame's tensors belong to the caller. `sh_degree` defaults to all the bands."""
