"""From options and a scene to a trainer that is ready for its first step."""

import os
from argparse import Namespace
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from arguments.training import TrainOptions
from diff_gaussian_rasterization.backends import Choice, choose
from diff_gaussian_rasterization.fused.factory import make_stepper
from diff_gaussian_rasterization.fused.step import Exposure, Stepper, StepSetup
from scene.gaussian_model import initial_gaussians
from scene.images.budget import MemoryBudget, estimated_model_bytes
from scene.images.options import ImageOptions
from scene.images.order import ViewOrder
from scene.images.placement import Placement, place_images
from scene.images.stream import decoded
from scene.images.training import TrainingImages
from scene.loading import LoadedScene, load_scene
from scene.system import usable_cores

from .console import Console
from .density import make_strategy
from .density.strategy import SceneFacts, Strategy
from .schedule import Schedule
from .snapshot import Snapshot
from .start import fitted, saved_start, starting_ply
from .trainer import Trainer

FEW_VISITS = 10


@dataclass
class Setting:
    """What is known of a run before anything is decoded or written."""

    options: TrainOptions
    choice: Choice
    scene: LoadedScene
    strategy: Strategy
    budget: MemoryBudget
    placement: Placement
    start: Snapshot | None  # None for the scene's points, and once the trainer has taken it over


def survey(options: TrainOptions, console: Console) -> Setting:
    """Check the devices, the scene and the start, and say what was chosen."""
    model, recipe = options.model, options.optimization
    choice = choose(options.devices.backend, options.devices.device)
    if options.devices.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(
            options.devices.threads or min(torch.get_num_threads(), usable_cores())
        )
    console.say(*choice.describe())
    console.warn(*options.without_effect())

    ply = starting_ply(options)
    with ThreadPoolExecutor(1) as pool:  # a CUDA context takes a second to come up
        measured = pool.submit(MemoryBudget, choice.device, options.memory.vram_budget)
        scene = load_scene(Namespace(**asdict(model)), choice.device, start_ply=ply)
        budget = measured.result()
    console.say(*scene.summary())
    console.warn(*scene.warnings)

    start = saved_start(options, console)
    if start is None and ply and (trained := scene.start_gaussians) is not None:
        console.say(f"{ply} holds no optimizer state or iteration: training starts at iteration 1")
        start = fitted(Snapshot(trained, trained.sh_degree), Path(ply), options, console)

    pixels = [camera.source.layout.pixels for camera in scene.train_cameras]
    views, points = len(pixels), len(scene.points)
    facts = SceneFacts(scene.extent, views, sum(pixels) / views, points, model.white_background)
    strategy = make_strategy(recipe, facts)
    console.say(
        f"Recipe: {options.run.preset}, {recipe.iterations:,} iterations, "
        f"--densify {recipe.densify}, batch size {recipe.batch_size}, seed {recipe.seed}"
    )
    if recipe.iterations < FEW_VISITS * views:
        console.warn(
            f"each of the {views:,} views is seen only {recipe.iterations / views:.1f} times. "
            "For a good result raise --steps_scaler, which stretches the whole recipe."
        )

    def model_bytes(rows: int) -> int:
        rows = min(rows, recipe.cap_max or rows)
        return estimated_model_bytes(rows, model.sh_degree, max(pixels) * recipe.batch_size)

    memory = options.memory
    placement = place_images(
        [camera.source for camera in scene.train_cameras],
        ImageOptions(model.data_device, memory.ram_budget, memory.cache_dir, memory.cache_budget),
        budget,
        start_bytes=model_bytes(start.count if start else points),
        peak_bytes=model_bytes(strategy.expected_count()),
        batch_size=recipe.batch_size,
    )
    console.say(*placement.describe())
    return Setting(options, choice, scene, strategy, budget, placement, start)


def assemble(setting: Setting, console: Console, stack: ExitStack) -> Trainer:
    """Decode the images while the Gaussians and the kernels come up. `stack` closes the images."""
    scene, recipe = setting.scene, setting.options.optimization
    schedule = Schedule(recipe, scene.extent, setting.options.model.white_background)
    order = ViewOrder(len(scene.train_cameras), recipe.seed)
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(_make_stepper, setting, schedule)
        images = stack.enter_context(TrainingImages(setting.placement, order, warn=console.warn))
        # A damaged test photo is to stop the run now, not at its first report.
        deque(decoded([camera.source.for_scoring() for camera in scene.test_cameras]), maxlen=0)
        stepper, exposure, sh_degree = made.result()
    setting.start = None
    reserve = setting.budget.reserver(stepper, images, console.warn, most_rows=recipe.cap_max)
    sh_head_start = sh_degree - schedule.sh_raises(stepper.state.step)
    return Trainer(
        stepper, setting.strategy, reserve, schedule, order, images, exposure, sh_head_start
    )


def _make_stepper(setting: Setting, schedule: Schedule) -> tuple[Stepper, Exposure | None, int]:
    """With the exposures that it trains, and the active SH degree."""
    options, scene, start = setting.options, setting.scene, setting.start
    backend, device, cameras = setting.choice.backend, setting.choice.device, scene.train_cameras
    if start is None:
        raw = initial_gaussians(
            scene.points, scene.colors, options.model.sh_degree, device, backend
        )
        start = Snapshot(setting.strategy.prepare(raw), active_sh_degree=0)
    exposure = None
    if options.model.exposure or options.model.train_test_exp:
        exposure = start.to_exposure([camera.image_name for camera in cameras], device)
    setup = StepSetup(
        views=[camera.view for camera in cameras],
        layouts=[camera.source.layout for camera in cameras],
        batch_size=schedule.batch_size,
        ssim_weight=options.optimization.lambda_dssim,
        antialiasing=options.pipeline.antialiasing,
        exposure=exposure,
        seed=options.optimization.seed,
    )
    stepper = make_stepper(backend, start.to_state(schedule, device), setup)
    return stepper, exposure, start.active_sh_degree
