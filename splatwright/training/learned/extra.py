"""The interface between training and all that it learns besides the Gaussians."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arguments.training import TrainOptions
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from diff_gaussian_rasterization.fused.step import StepExtra, StepSettings
from scene.view import View
from splatwright.training.learned.hulls import Hull
from splatwright.training.schedule import Schedule


class Extra:
    """Something that is learned besides the Gaussians, such as exposure.

    Every run makes each extra, on every rank. One that the options turn off has no `step`.
    No hook does anything until it is overridden.
    """

    key: str  # of its part of a checkpoint
    files: tuple[str, ...] = ()  # that it writes in the model folder
    step: StepExtra | None = None  # its part in a step: camera, image, pixel weights and update

    def __init__(
        self, options: TrainOptions, views: list[View], schedule: Schedule, device: torch.device
    ) -> None:
        """`views` are the training views, in the order of the step's indices."""

    def take_points(self, points: np.ndarray) -> None:
        """Take the scene's starting points [N, 3], before the first step."""

    def take_model(self, renderer: Renderer, views: Iterable[View]) -> None:
        """Look at the model before a save or report, on the leader of a run with test views.

        `views` are all the scene's, with their refined cameras.
        """

    def before_span(self, done: int, last: int) -> int:
        """Act after step `done`. Return the step, `last` at most, at which the span must end.

        Spans also end at times that vary, so act by `done` alone, or results will vary too. After
        an overflow the same `done` may come twice.
        """
        return last

    def suited(self, settings: StepSettings) -> StepSettings:
        """Return the next span's settings, less what does not suit what it has found."""
        return settings

    def missing(self, after: int, iteration: int) -> Hull | None:
        """Return what the model lacks, at a round of densification and given the one before it.

        All ranks must return None alike.
        """
        return None

    def refined(self, view: View) -> View:
        """Return a training or test view with the camera that it is scored from and saved with."""
        return view

    def scored_image(self, view: View, frame: Frame) -> Tensor:
        """Return the image that is scored against the view's photo, as a `Shown` does."""
        return frame.color

    def findings(self) -> str | None:
        """Return a line for the run's end, on what it found and did."""
        return None

    def state(self) -> dict[str, Any]:
        """Return its part of a checkpoint, in numbers and tensors on the CPU."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from what `state`, `checked_state` or `read` returned."""

    @staticmethod
    def checked_state(state: Any) -> dict[str, Any]:
        """Return its part of a checkpoint file as `restore` needs it, or raise `ValueError`."""
        return dict(state)

    def write(self, folder: Path) -> None:
        """Write its `files`, whenever the Gaussians are saved."""

    @staticmethod
    def read(folder: Path) -> dict[str, Any]:
        """Return a state from its `files`, for a finished run that left no checkpoint."""
        return {}


def checked_tensors(state: Any, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Return a state of one plain tensor of this shape for each name, or raise `ValueError`."""
    for saved in state.values():
        is_dense = saved.layout == torch.strided and saved.is_cpu and saved.is_floating_point()
        if not is_dense or saved.shape != shape:
            raise ValueError
    return {name: saved.detach() for name, saved in state.items()}
