"""Steppers and renderers by back end. Each back end is imported when it is first asked for."""

from __future__ import annotations

import torch

from ..backends import choose
from .frames import Renderer
from .raw import RawGaussians
from .state import GaussianState
from .step import Stepper, StepSetup


def make_stepper(backend: str, state: GaussianState, setup: StepSetup) -> Stepper:
    choice = choose(backend, state.device)
    if choice.backend == "reference":
        from ..reference.stepper import ReferenceStepper

        return ReferenceStepper(state, setup)
    from ..native.stages import load_stages
    from ..native.stepper import NativeStepper

    return NativeStepper(load_stages(choice.backend, choice.device), state, setup)


def make_renderer(
    backend: str,
    gaussians: RawGaussians | GaussianState,
    device: torch.device,
    antialiasing: bool = False,
) -> Renderer:
    """`RawGaussians` may lie on any device; a state must be on `device`."""
    choice = choose(backend, device)
    if choice.backend == "reference":
        from ..reference.renderer import ReferenceRenderer

        return ReferenceRenderer(gaussians, choice.device, antialiasing)
    from ..native.renderer import NativeRenderer
    from ..native.stages import load_stages

    return NativeRenderer(load_stages(choice.backend, choice.device), gaussians, antialiasing)
