"""A size and length of training that a CPU can finish, and a forecast of its time."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arguments.cpu_length import QUICK_PRESET, cpu_iterations
from arguments.training import resolve
from diff_gaussian_rasterization.backends import Choice
from diff_gaussian_rasterization.fused.factory import make_renderer
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.machine import usable_cores
from diff_gaussian_rasterization.views import PinholeView
from scene.loading import AUTOMATIC, training_size
from scene.view import Size

# Any of these flags takes that part of the choice away from the plan.
PLANNED = {"resolution", "iterations", "steps_scaler", "cap_max", "budget_factor"}

_PIXELS_PER_THREAD, _FEWEST_THREADS, _MOST_THREADS = 60_000, 2, 10
_GAUSSIANS_PER_PIXEL, _FEWEST_GAUSSIANS = 2.0, 10_000
_REFERENCE_SHARE = 1 / 12  # of the pixels and of the iterations, on that slow back end

_RENDERS_PER_STEP = 4  # of the probe, in the time of an average training step
_STEPS_PER_CLEANED_VIEW = 10
_PROBE_SECONDS, _MOST_PROBED = 0.3, 1_200_000
_PROBED_SHARE, _PROBED_SIZE = 0.25, 1.5  # so that its time grows as a trained model's does


def cpu_flags(flags: Mapping[str, Any], choice: Choice, size: Size, views: int) -> dict[str, Any]:
    """Return the flags to add to the typed training `flags`, for photos of that size and number."""
    share = _REFERENCE_SHARE if choice.backend == "reference" else 1
    threads = min(flags.get("threads") or usable_cores(), usable_cores())
    pixels = share * _PIXELS_PER_THREAD * min(max(threads, _FEWEST_THREADS), _MOST_THREADS)
    chosen: dict[str, Any] = {}
    if "resolution" not in flags and math.prod(size) > pixels:
        chosen["resolution"] = round(math.sqrt(pixels * size[0] / size[1]))
    trained = math.prod(training_size(size, {**flags, **chosen}.get("resolution", AUTOMATIC)))
    if not flags.keys() & {"cap_max", "budget_factor"}:
        most = _GAUSSIANS_PER_PIXEL * min(trained, pixels)
        chosen["cap_max"] = max(int(round(most, -3)), _FEWEST_GAUSSIANS)
    options = resolve(flags)
    shortens_itself = options.run.preset == QUICK_PRESET and share == 1
    if not (flags.keys() & {"iterations", "steps_scaler"} or shortens_itself):
        length = share * cpu_iterations(options.run.preset, views, trained / share)
        chosen["steps_scaler"] = min(round(length / options.optimization.iterations, 2), 1.0)
    return chosen


def forecast(flags: Mapping[str, Any], choice: Choice, size: Size, views: int) -> str:
    """Return a line on what these training flags come to, and how long that will take here."""
    options = resolve(flags)
    width, height = training_size(size, options.model.resolution)
    recipe = options.adapted(views, False, width * height)[0].optimization
    count = recipe.cap_max or int(recipe.budget_factor * math.sqrt(views * width * height))
    step = _RENDERS_PER_STEP * _render_seconds(choice, width, height, count)
    seconds = step * (recipe.iterations + _STEPS_PER_CLEANED_VIEW * views)
    duration = f"{seconds / 60:.0f} minutes" if seconds > 90 else f"{max(seconds, 1):.0f} s"
    return (
        f"On the CPU it trains at {width}x{height} for {recipe.iterations:,} iterations, with up "
        f"to {count:,} Gaussians. Training and clean-up will take about {duration}. "
        "-r, --iterations and --cap_max choose otherwise."
    )


def _render_seconds(choice: Choice, width: int, height: int, count: int) -> float:
    """Time a render of random Gaussians, half of which are in view, at a size that is quick."""
    factor = math.ceil(math.sqrt(count / _MOST_PROBED))
    camera = PinholeView(np.eye(3, 4), width, height, width, height, width / 2, height / 2)
    camera, count = (
        camera.shrunk(min(factor, width, height)),
        int(_PROBED_SHARE * count / factor**2) + 1,
    )
    noise = torch.rand(count, 7, generator=torch.Generator().manual_seed(0))
    xyz = (noise[:, :3] - 0.5) * torch.tensor([2.0, 1.0, 0.1]) + torch.tensor([0, 0, 1.0])
    sh, scaling = (
        torch.zeros(count, 16, 3),
        torch.full((count, 3), math.log(_PROBED_SIZE / count**0.5)),
    )
    raw = RawGaussians(xyz, sh[:, :1], sh[:, 1:], -torch.ones(count, 1), scaling, noise[:, 3:])
    renderer = make_renderer(choice.backend, raw, choice.device)
    renderer.render(camera, (0, 0, 0))  # which sizes its buffers
    began, renders = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _PROBE_SECONDS:
        renderer.render(camera, (0, 0, 0))
        renders += 1
    return factor**2 * seconds / renders
