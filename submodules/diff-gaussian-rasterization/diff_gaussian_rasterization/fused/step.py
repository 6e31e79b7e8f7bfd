"""The training step as the loop sees it, whatever the back end.

forward (project, bin, blend) -> loss -> backward (blend backward, update)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..targets import TargetLayout
from ..views import PinholeView
from .adam import AdamSettings
from .frames import Frame
from .own_loss import OwnLoss
from .state import GaussianState

MAX_PLAN_STEPS = 1024


class Statistics(IntEnum):
    """Which columns of `GaussianState.statistics` a step adds to."""

    NONE = 0
    GRADIENT = 1  # GRADIENT and VIEWS
    ALL = 2


class Compared(NamedTuple):
    """One view as the loss sees it."""

    pinhole: PinholeView
    frame: Frame  # as it was drawn
    image: Tensor  # [3, H, W]: its colour under the extras, not clamped
    truth: Tensor  # [3, H, W]: the photo, over the background
    alpha: Tensor | None  # [H, W]: the photo's
    mask: Tensor | None  # [H, W]


class StepExtra:
    """The part in a step of something that is learned besides the Gaussians.

    A step adds to `gradient` for each of its views, sums it over the ranks, and has the extra
    update `values` and clear it. The stepper clears it after an overflow. Native steppers run the
    extra's kernels inside their graph, and the reference runs their twins. No hook does anything
    until it is overridden. An extra with an empty `gradient` may collect `sums` for the host.
    """

    scratch_images = 0  # float32 [3, pixels] buffers that its kernels need
    weighted_mask: Tensor | None = None  # uint8 [pixels], if its kernels write the loss's mask
    needs_depth = False  # whether the next plan must draw inverse depth and alpha for it
    sums: Tensor | None = None  # [S, B, any], which `fill_plan` makes and the kernels add to

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.gradient = torch.zeros_like(values)

    # For the kernels. The fields are those of csrc/common/structs.h.

    def fill_plan(
        self, steps: np.ndarray, shots: np.ndarray, views: np.ndarray, adam: AdamSettings
    ) -> None:
        """Fill its fields of a plan's `Step`s [S], and of the `Shot`s of its views [S, B]."""

    def frame_fields(self, scratch: Sequence[Tensor]) -> dict[str, Any]:
        """Its fields of the `FrameJob`, which blending and the loss read."""
        return {}

    def advance_fields(self) -> dict[str, Any]:
        """Its fields of the `AdvanceJob`, which ends a step."""
        return {}

    def keep_sums(self, views: np.ndarray, sums: Tensor) -> None:
        """Take the `sums` of the steps that took effect, on the CPU and from all ranks."""

    # The twins. `values` is the copy that autograd tracks, and `index` is the view's.

    def change_camera(self, values: Tensor, index: int, camera: PinholeView) -> PinholeView:
        """Return the camera to draw from. No back end sends a gradient back through it."""
        return camera

    def change_image(
        self, values: Tensor, index: int, image: Tensor, alpha: Tensor | None
    ) -> Tensor:
        """Return the image [3, H, W] that the loss compares with the photo, which has `alpha`."""
        return image

    def weigh_pixels(
        self, values: Tensor, index: int, image: Tensor, truth: Tensor, mask: Tensor
    ) -> Tensor:
        """Return the mask for the loss in place of `mask`. Each is [H, W], or one number."""
        return mask

    def measure(self, compared: Compared) -> Tensor | None:
        """Return one view's `sums`."""
        return None

    def update(self, gradient: Tensor, step: int, adam: AdamSettings) -> None:
        """Change `values` in place, given the mean gradient of the views of step number `step`."""


@dataclass(frozen=True)
class StepSetup:
    """What holds for a whole run."""

    views: Sequence[PinholeView]
    layouts: Sequence[TargetLayout]  # of each view's target
    batch_size: int = 1  # views a step; their gradients are averaged
    ssim_weight: float = 0.2
    antialiasing: bool = False
    extras: Sequence[StepExtra] = ()
    seed: int = 0
    loss: OwnLoss | None = None  # in place of L1, SSIM and the depth loss


@dataclass(frozen=True)
class StepSettings:
    """What a density strategy asks of the steps between two of its events."""

    statistics: Statistics = Statistics.NONE
    shrink: int = 1  # train on the means of shrink x shrink blocks of pixels
    opacity_penalty: float = 0.0  # times the mean opacity, added to the loss
    scale_penalty: float = 0.0  # times the mean scale, added to the loss
    position_noise: float = 0.0  # MCMC's noise, as a multiple of the position's learning rate
    dropout: float = 0.0  # share of the Gaussians that each step leaves out at random
    members: int = 1  # step t draws only `MEMBER` 1 + t % members, that many times as opaque, and 0
    huber_weight: float = 0.0  # if set, this times Huber's loss trains in place of L1
    ssim_weight: float = 0.0  # if set, it trains in place of the setup's


@dataclass(frozen=True)
class StepPlan:
    """The next S <= MAX_PLAN_STEPS steps, from `state.step + 1` on. B is the batch size."""

    views: np.ndarray  # [S, B] indices into `StepSetup.views`
    targets: Tensor  # uint8, on the training device
    target_offsets: np.ndarray  # [S, B]: where a view's bytes are in `targets` as its step runs
    backgrounds: np.ndarray  # [S, B, 3]
    depth_weights: np.ndarray  # [S]; applies to the views whose layout has depth
    sh_degree: int
    settings: StepSettings = StepSettings()


class StepLosses(NamedTuple):
    """One entry for each step that took effect; means over the batch, without the penalties.

    They count L1 even where Huber's loss trains. An `OwnLoss` is both `l1` and `total`.
    """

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
