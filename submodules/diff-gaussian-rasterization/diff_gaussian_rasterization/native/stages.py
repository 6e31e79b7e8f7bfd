"""The stages that a native back end provides. Their jobs are in `csrc/common/structs.h`."""

from __future__ import annotations

import functools
from typing import Callable, Protocol

import torch

from .structs import Struct


class TileLists(Protocol):
    """A back end's memory between `bin`, `blend` and `blend_backward`. Each takes a `FrameJob`."""

    def prepare(self, frame: Struct) -> bytes:
        """Allocate for such frames. The result changes whenever recorded stages become stale."""

    def bin(self, frame: Struct) -> None:
        """Order the splats by depth, ties by index, and list them for each tile."""

    def blend(self, frame: Struct) -> None:
        """Write `images`, and what `channels` asks for."""

    def blend_backward(self, frame: Struct) -> None:
        """From `gradients`, add to each splat's `SplatGradient`, and to those in `channels`."""

    def fit(self, status: Struct) -> None:
        """Take note of what a `Status` says was needed, for the next `prepare`."""

    def nbytes(self, splats: int) -> int:
        """The memory held after `prepare` for this many splats."""

    def release(self) -> None:
        """Free the memory until the next `prepare`."""


class Stages(Protocol):
    device: torch.device

    def project(self, model: Struct) -> None:
        """`ModelJob`: write the keys and splats of every view."""

    def tile_lists(self) -> TileLists: ...

    def loss(self, frame: Struct) -> None:
        """`FrameJob`: shrink the target, apply the extras, write `gradients` and `status`."""

    def before_loss(self, frame: Struct) -> None:
        """`FrameJob`: the part of `loss` that prepares the image, the target and its mask."""

    def after_loss(self, frame: Struct) -> None:
        """`FrameJob`: the part of `loss` that takes the colour's gradient through the extras."""

    def update(self, model: Struct) -> None:
        """`ModelJob`: projection backward, Adam and statistics. Clears the splat gradients."""

    def advance(self, job: Struct) -> None:
        """`AdvanceJob`: update the extras, record the losses and load the next step."""

    def project_inputs(self, inputs: Struct) -> None:
        """`InputsJob`: write the camera, keys, splats and radii."""

    def project_inputs_backward(self, inputs: Struct) -> None:
        """`InputsJob`: write every Gaussian's gradients. Clears the splat gradients."""

    def move_frame(self, source: Struct, target: Struct) -> None:
        """Two `FrameJob`s: copy the images and the status, and zero the source's status."""

    def find_neighbours(self, job: Struct) -> None:
        """`NeighboursJob`: write each point's mean squared distance to its nearest three."""

    def count_splats(self, job: Struct) -> None:
        """`CountJob`: count the sampled Gaussians that each view would draw."""

    def project_packed(self, exchange: Struct) -> None:
        """`ExchangeJob`: `project`, into the slots of `outgoing`."""

    def unpack_splats(self, exchange: Struct) -> None:
        """`ExchangeJob`: from `incoming`, write the keys and splats of `gathered`."""

    def pack_gradients(self, exchange: Struct) -> None:
        """`ExchangeJob`: move the gradients of `gathered` to `replies`."""

    def unpack_gradients(self, exchange: Struct) -> None:
        """`ExchangeJob`: from `outgoing`, write the model's splat gradients and any overflow."""

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """A cheap way to repeat the stages that `run` calls. Does not run them."""


@functools.cache
def load_stages(backend: str, device: torch.device) -> Stages:
    """The stages of "cuda" or "cpu", loaded once for each device."""
    if backend == "cuda":
        from ..cuda.launcher import DriverLauncher
        from ..cuda.stages import CudaStages

        return CudaStages(DriverLauncher(device))
    from ..cpu.stages import CpuStages

    return CpuStages()
