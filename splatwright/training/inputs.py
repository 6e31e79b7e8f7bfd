"""What a run is given, checked before anything is decoded or written: scene, start and memory."""

import logging
import math
import os
import zlib
from bisect import bisect_left
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from arguments.cpu_length import COARSE_PIXELS
from arguments.training import TrainOptions
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.machine import usable_cores
from scene import backdrop
from scene.errors import UserError
from scene.formats.ply import read_gaussians
from scene.images.budget import MemoryBudget, estimated_model_bytes
from scene.images.cache import ImageCache
from scene.images.photos import layout_of
from scene.images.placement import Placement, Planner
from scene.loading.record import Use
from scene.storage.model_folder import ply_path, read_summary
from splatwright.training.capture import Capture
from splatwright.training.checkpoint import Snapshot, read_checkpoint
from splatwright.training.density import STRATEGIES, make_strategy
from splatwright.training.density.free_space import FreeSpace
from splatwright.training.density.long_axis import LongAxis
from splatwright.training.density.near_space import NearSpace
from splatwright.training.density.sky import Sky
from splatwright.training.density.strategy import SceneFacts, Strategy
from splatwright.training.distributed.forecast import forecast
from splatwright.training.distributed.launch import device_name
from splatwright.training.distributed.team import DistributedTeam, Team
from splatwright.training.folder import checkpoints, read_options
from splatwright.training.head_start import HeadStart
from splatwright.training.learned import EXTRAS
from splatwright.training.own_code import OwnCode
from splatwright.training.warm_up import warm_up

log = logging.getLogger(__name__)

FEW_VISITS = 10
_MODEL_SHARE = 0.85  # of the memory, which leaves the images room to pass through
_EXCHANGE_BYTES = 128  # in a rank, for each Gaussian of the whole model and each of its views


@dataclass
class Inputs:
    options: TrainOptions
    own: OwnCode
    team: Team
    backend: str
    device: torch.device
    capture: Capture
    strategy: Strategy
    budget: MemoryBudget
    placement: Placement
    start: Snapshot | None  # None for the scene's points, and once the trainer has taken it over
    warmed: list[Future[None]]  # done once any kernels are loaded
    head_start: HeadStart | None


def check_inputs(
    options: TrainOptions, own: OwnCode, team: Team, head_start: HeadStart | None = None
) -> Inputs:
    """Check the devices, the scene and the start, and say what was chosen."""
    model = options.model
    choice = choose(options.devices.backend, device_name(options.devices, team))
    if team.is_sharded and choice.backend == "reference":
        raise UserError(
            "Several ranks need the cuda or the cpu back end, not the reference. "
            + " ".join(f"Here {warning}." for warning in choice.warnings)
        )
    team.use(device := choice.device)
    if options.devices.threads or "OMP_NUM_THREADS" not in os.environ:
        cores = max(usable_cores() // team.local_size, 1)
        torch.set_num_threads(options.devices.threads or min(torch.get_num_threads(), cores))
    log.info(choice.describe()[0])
    for warning in (*(f"{text}." for text in choice.warnings), *options.without_effect()):
        log.warning(warning)

    ply = _starting_ply(options)
    pool = ThreadPoolExecutor(1)  # the GPU comes up meanwhile
    measured = pool.submit(MemoryBudget, device, options.memory.vram_budget)
    warmed = [] if options.run.dry_run else warm_up(choice)
    pool.shutdown(wait=False)
    capture = (head_start and head_start.capture()) or Capture(options, ply, _earlier_run(options))
    scene = capture.scene
    budget = measured.result()
    if scene.caveat:
        log.warning(scene.caveat)
    for line in scene.summary():
        log.info(line)
    for warning in scene.warnings:
        if warning != scene.caveat:
            log.warning(warning)

    has_alpha = all(view.has_alpha for view in scene.train_views)
    pixels = [layout_of(view).pixels for view in scene.train_views]
    cpu_pixels = fmean(pixels) if _suits_cpu(options, device) else None
    options, changes = options.adapted(len(pixels), has_alpha, cpu_pixels, bool(scene.points_path))
    if scene.start_is_antialiased and not (options.is_resumed or "antialiasing" in options.typed):
        options = replace(options, pipeline=replace(options.pipeline, antialiasing=True))
        changes.append(f"Antialiasing: on, as {ply} was trained with it")
    is_long_axis = issubclass(own.strategy or STRATEGIES[options.optimization.densify], LongAxis)
    if not is_long_axis:
        options = replace(options, optimization=replace(options.optimization, ensemble=1))
    recipe = options.optimization
    for line in filter(None, (options.preset_notice(), *changes)):
        log.info(line)

    start = _saved_start(options)
    if start is None and ply and (trained := scene.start_gaussians) is not None:
        log.info(f"{ply} holds no optimizer state or iteration: training starts at iteration 1")
        start = _fitted(Snapshot(trained, trained.sh_degree), Path(ply), options)

    views, points = len(pixels), len(scene.points)
    own_batch = recipe.batch_size // team.size

    def model_bytes(rows: int) -> int:
        rows = min(rows, recipe.cap_max or rows)
        shard = estimated_model_bytes(
            rows // team.size, model.sh_degree, max(pixels) * own_batch, device
        )
        return shard + team.is_sharded * rows * own_batch * _EXCHANGE_BYTES

    facts = SceneFacts(scene.extent, views, sum(pixels) / views, points, model.white_background)
    if recipe.clear_fog and is_long_axis:
        facts = _with_clear_spaces(facts, capture)
    if recipe.sky and is_long_axis:
        facts = replace(facts, sky=_sky(capture, options))
    adapts = recipe.adapt_budget and recipe.densify != "original" and not recipe.cap_max
    if adapts:
        room = _MODEL_SHARE * budget.room
        fitting = team.gather(bisect_left(range(2**31), room, key=model_bytes)).min()
        facts = replace(facts, spread=capture.spread, most_gaussians=int(fitting))
    strategy = (own.strategy or make_strategy)(recipe, facts, team)
    rule = f"strategy {own.strategy.__name__}" if own.strategy else f"--densify {recipe.densify}"
    log.info(
        f"Recipe: {options.run.preset}, {recipe.iterations:,} iterations, "
        f"{rule}, batch size {recipe.batch_size}, seed {recipe.seed}"
    )
    if adapts:
        reason = f"for {views:,} views" + ", of which each shows little" * (facts.spread > 1)
        reason = "as memory allows" if facts.most_gaussians < strategy.budget() else reason
        log.info(f"Budget: up to {strategy.expected_count():,} Gaussians, {reason}")
    if turns := recipe.turns:
        span = f"from iteration {turns.start:,} to {turns.stop:,}"
        log.info(f"Ensemble: {recipe.ensemble} copies of the model take turns {span}")
    if own.loss is not None:
        log.info("Loss: your own, in place of L1, SSIM and the depth loss")
    has_said_length = any(line.startswith("Length") for line in changes)
    if recipe.iterations < FEW_VISITS * views and not has_said_length:
        log.warning(
            f"each of the {views:,} views is seen only {recipe.iterations / views:.1f} times. "
            "For a good result raise --steps_scaler, which stretches the whole recipe."
        )

    count = start.count if start else points
    _require_agreement(
        team, options, own, views=views, Gaussians=count, start=start.iteration if start else 0
    )
    if isinstance(team, DistributedTeam):
        expected = max(strategy.expected_count(), count)
        forecast(team, device, expected, facts.pixels_per_view)

    memory = options.memory
    placement = Planner(
        scene.train_views,
        budget,
        model.data_device,
        memory.ram_budget,
        ImageCache(memory.cache_dir, memory.cache_budget),
        start_bytes=model_bytes(count),
        peak_bytes=model_bytes(strategy.expected_count()),
        batch_size=own_batch,
        local_ranks=team.local_size,
    ).choose()
    for line in placement.describe():
        log.info(line)
    return Inputs(
        options,
        own,
        team,
        choice.backend,
        device,
        capture,
        strategy,
        budget,
        placement,
        start,
        warmed,
        head_start,
    )


def _suits_cpu(options: TrainOptions, device: torch.device) -> bool:
    """Whether to plan for a CPU. A checkpoint goes on as its run was planned, on any device."""
    if not (path := options.run.start_checkpoint) or _starting_ply(options):
        return device.type == "cpu"
    with suppress(UserError):
        return (read_options(Path(path).parent) or {}).get("coarse_pixels") == COARSE_PIXELS
    return False


def _with_clear_spaces(facts: SceneFacts, capture: Capture) -> SceneFacts:
    scene = capture.scene
    if not scene.points_path:
        log.info("Fog: random starting points show no space that is free")
        return facts
    views, points, distance = scene.train_views, scene.points, capture.distance
    path, near = FreeSpace(views, points, distance), NearSpace(views, points, distance)
    gaps = f", and across {path.gaps} wide gaps between them" if path.gaps else ""
    log.info(f"Fog: the path is kept clear before the cameras{gaps}")
    return replace(facts, free_space=path if path.gaps else None, near_space=near)


def _sky(capture: Capture, options: TrainOptions) -> Sky | None:
    if not capture.may_have_sky:
        return None
    if not capture.sky or (sky := Sky(capture.sky)).count == backdrop.COUNT:
        log.info("Sky: none found")
        return None
    if (options.optimization.cap_max or math.inf) < 2 * sky.count:
        log.info(f"Sky: not held far away, which needs --cap_max {2 * sky.count} or more")
        return None
    log.info(f"Sky: {sky.share:.0%} of the photos, held at a distance of {sky.distance:.3g}")
    return sky


def _require_agreement(team: Team, options: TrainOptions, own: OwnCode, **facts: int) -> None:
    """Refuse ranks that differ: each machine reads its own command line and files."""
    run = options.run
    plan = (
        options.optimization,
        run.test_iterations,
        run.save_iterations,
        run.checkpoint_iterations,
        own.names(),
        own.next_callback(0),
    )
    facts["options"] = zlib.crc32(repr((plan, run.profile, options.model.sh_degree)).encode())
    for name, values in zip(facts, team.gather(*facts.values()), strict=True):
        if (others := (values != values[0]).nonzero()[0]).size:
            raise UserError(
                f"Ranks 0 and {others[0]} differ in their {name}. Every machine needs the same "
                "flags and scene and, to resume, the same model folder."
            )


def _starting_ply(options: TrainOptions) -> str | None:
    named = options.run.start_checkpoint
    if named and options.run.init_ply:
        raise UserError("--start_checkpoint and --init_ply both name a start. Give one of them.")
    return named if named and named.lower().endswith(".ply") else options.run.init_ply


def _earlier_run(options: TrainOptions) -> tuple[Path, Use] | None:
    """Return the model folder whose Gaussians the run goes on with, if there is one."""
    folder = Path(options.model.model_path)
    if options.run.resume and (checkpoints(folder) or read_summary(folder)):
        return folder, "resume"
    if ply := _starting_ply(options):
        above = Path(ply).resolve().parent.parent
        return (above.parent, "ply") if above.name == "point_cloud" else None
    named = options.run.start_checkpoint
    return (Path(named).resolve().parent, "checkpoint") if named else None


def _saved_start(options: TrainOptions) -> Snapshot | None:
    """Load the snapshot that --resume or --start_checkpoint calls for, if any."""
    folder, total = Path(options.model.model_path), options.optimization.iterations
    found = _newest(folder, total) if options.run.resume else None
    if not found and options.run.start_checkpoint and not _starting_ply(options):
        path = Path(options.run.start_checkpoint)
        found = read_checkpoint(path), path
    if not found:
        if options.run.resume:
            log.info(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        return None
    snapshot, path = found
    if snapshot.iteration > total:
        raise UserError(
            f"{path} is from iteration {snapshot.iteration}, but --iterations is only {total}."
        )
    log.info(f"Starting from {path}: iteration {snapshot.iteration}, {snapshot.count:,} Gaussians")
    if snapshot.moments is None and snapshot.iteration < total:
        log.warning(f"{path} holds no optimizer state, so Adam starts afresh.")
    return _fitted(snapshot, path, options)


def _fitted(snapshot: Snapshot, path: Path, options: TrainOptions) -> Snapshot:
    """Bring trained Gaussians within this run's limits."""
    sound = snapshot.finite()
    if sound.count == 0:
        raise UserError(f"{path} holds no Gaussian with finite values.")
    if sound.count < snapshot.count:
        log.warning(f"{path}: left out {snapshot.count - sound.count:,} non-finite Gaussians.")
    capped = sound.capped(options.optimization.cap_max)
    if capped.count < sound.count:
        log.info(f"--cap_max keeps the {capped.count:,} most opaque of {sound.count:,} Gaussians")
    degree = options.model.sh_degree
    if degree < capped.gaussians.sh_degree:
        log.warning(
            f"{path} has SH degree {capped.gaussians.sh_degree}; --sh_degree keeps {degree}."
        )
    return capped.with_sh_degree(degree)


def _newest(folder: Path, total: int) -> tuple[Snapshot, Path] | None:
    """Load the newest whole checkpoint, or the last PLY of a finished run if that is newer.

    The PLY of a run that has not finished does not count: only a checkpoint continues exactly.
    """
    summary = read_summary(folder)
    finished = summary["iterations"] if summary else -1
    for iteration, path in checkpoints(folder):
        if iteration == total:  # it follows density control, which the result does not
            finished = max(finished, total)
        if (iteration < finished or iteration == total) and ply_path(folder, finished).is_file():
            break
        try:
            return read_checkpoint(path), path
        except UserError as error:
            log.warning(f"{error} Looking for an older one.")
    path = ply_path(folder, finished)
    if not path.is_file():
        return None
    gaussians = read_gaussians(path)
    extras = {kind.key: kind.read(folder) for kind in EXTRAS}
    return Snapshot(gaussians, gaussians.sh_degree, finished, extras=extras), path
