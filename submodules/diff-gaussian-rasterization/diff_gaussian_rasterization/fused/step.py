"""The training step as the loop sees it, whatever the back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..targets import TargetLayout
from ..views import PinholeView
from .state import GaussianState

MAX_PLAN_STEPS = 1024


class Statistics(IntEnum):
    """Which columns of `GaussianState.statistics` a step adds to."""

    NONE = 0
    GRADIENT = 1  # GRADIENT and VIEWS
    ALL = 2


class Exposure:
    """A 3 x 4 colour transform for each training view, under its own dense Adam."""

    EPSILON = 1e-8

    def __init__(self, views: int, device: torch.device) -> None:
        self.values = torch.eye(3, 4, device=device).repeat(views, 1, 1)
        self.mean = torch.zeros_like(self.values)
        self.square = torch.zeros_like(self.values)


@dataclass(frozen=True)
class StepSetup:
    """What holds for a whole run."""

    views: Sequence[PinholeView]
    layouts: Sequence[TargetLayout]  # of each view's target
    batch_size: int = 1  # views a step; their gradients are averaged
    ssim_weight: float = 0.2
    antialiasing: bool = False
    exposure: Exposure | None = None
    seed: int = 0


@dataclass(frozen=True)
class StepSettings:
    """What a density strategy asks of the steps between two of its events."""

    statistics: Statistics = Statistics.NONE
    shrink: int = 1  # train on the means of shrink x shrink blocks of pixels
    opacity_penalty: float = 0.0  # times the mean opacity, added to the loss
    scale_penalty: float = 0.0  # times the mean scale, added to the loss
    position_noise: float = 0.0  # MCMC's noise, as a multiple of the position's learning rate


@dataclass(frozen=True)
class StepPlan:
    """The next S <= MAX_PLAN_STEPS steps, from `state.step + 1` on. B is the batch size."""

    views: np.ndarray  # [S, B] indices into `StepSetup.views`
    targets: Tensor  # uint8, on the training device
    target_offsets: np.ndarray  # [S, B]: where in `targets` each record lies when its step runs
    backgrounds: np.ndarray  # [S, B, 3]
    depth_weights: np.ndarray  # [S]; applies to the views whose layout has depth
    exposure_rates: np.ndarray  # [S]
    sh_degree: int
    settings: StepSettings = StepSettings()


class StepLosses(NamedTuple):
    """One entry for each step that took effect; means over the batch, without the penalties."""

    l1: np.ndarray
    depth: np.ndarray  # weighted
    total: np.ndarray


class Stepper(Protocol):
    """Runs plans: `begin`, `step` once for each step (or fewer times), then `finish`.

    The state may be read and edited only between `finish` and the next `begin`.
    """

    state: GaussianState

    def begin(self, plan: StepPlan) -> None: ...

    def step(self) -> None:
        """Queue the plan's next step on the device's current stream. Never waits for a GPU."""

    def finish(self) -> StepLosses:
        """Wait for the queued steps and advance `state.step` past those that took effect.

        A step that overflows a buffer changes nothing, nor do those queued behind it. The
        buffer then grows, and the caller plans again from `state.step + 1`.
        """

    def scratch_bytes(self, capacity: int) -> int:
        """Device memory that steps would need beside a state with room for `capacity` rows."""

    def release_scratch(self) -> None:
        """Free that memory until the next `begin`, to leave room for growing the state."""
