"""One training run, from its options to its summary."""

import json
import logging
import os
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from arguments.cfg_args import write_cfg_args
from arguments.command import command_line
from arguments.presets import DEFAULT_PRESET, PRESETS, PUBLISHED_PRESET
from arguments.training import TrainOptions, resolve
from scene.errors import UserError
from scene.loading import load_scene
from scene.loading.record import has_other_views
from scene.readers.archive import is_archive
from scene.storage.files import write_json
from scene.storage.model_folder import (
    SUMMARY_FILE,
    TRACE_FILE,
    read_summary,
    saved_iterations,
    set_aside,
)
from scene.storage.system import peak_rss
from splatwright.console import PLAIN, showing_log
from splatwright.training import folder as folders
from splatwright.training.density.strategy import Strategy
from splatwright.training.distributed.launch import joined, world_size
from splatwright.training.distributed.team import Team
from splatwright.training.head_start import HeadStart
from splatwright.training.inputs import check_inputs
from splatwright.training.loop import Loop
from splatwright.training.own_code import STORED_KEY, LiveRun, LossInputs, OwnCode
from splatwright.training.report import PsnrFloor
from splatwright.training.timing import DENSITY, STEPS
from splatwright.training.trainer import Trainer
from splatwright.viewer import Ending

log = logging.getLogger(__name__)

SUMMARY_VERSION = 1


def train(
    *,
    loss: Callable[[LossInputs], torch.Tensor] | None = None,
    strategy: type[Strategy] | None = None,
    callback: Callable[[LiveRun], object] | None = None,
    callback_interval: int = 100,
    **flags: Any,
) -> dict[str, Any]:
    """Run train.py with these flags, and return what it writes to run.json ({} for a dry run).

    `loss` and `strategy` replace the built-in loss and density rule, and `callback` runs every
    `callback_interval` iterations: see docs/api.md.

    Raises `UserError` or `BackendError` for what the caller can mend, and `Interrupted`, a
    `SystemExit`, after Ctrl-C. Under torchrun all ranks call it, and a failure in one ends the
    processes of the others.
    """
    return run(flags, OwnCode(loss, strategy, callback, callback_interval))


def run(flags: dict[str, Any], own: OwnCode, head_start: HeadStart | None = None) -> dict[str, Any]:
    """As `train`, with any `head_start` that was made for these flags."""
    began = time.perf_counter()
    options, is_same_run = _options(own.flags() | flags, own)
    with ExitStack() as stack, joined(options.run.rank_timeout) as team:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        level = logging.INFO if team.leads and not options.run.quiet else logging.WARNING
        stack.enter_context(showing_log(level, stamped=True))
        if not team.leads:  # it leaves ours to the leader, but warns of its own memory and cache
            logging.getLogger("splatwright").setLevel(logging.ERROR)
        model = replace(options.model, model_path=team.announce(options.model.model_path))
        return _train(replace(options, model=model), own, team, is_same_run, began, head_start)


def _train(
    options: TrainOptions,
    own: OwnCode,
    team: Team,
    is_same_run: bool,
    began: float,
    head_start: HeadStart | None,
) -> dict[str, Any]:
    folder = Path(options.model.model_path)
    summary = read_summary(folder) if options.run.resume else None
    last = options.optimization.iterations
    is_complete = summary and [summary["iterations"]] == [last] == saved_iterations(folder)[-1:]
    if summary := team.announce(summary if is_complete else None):
        with team.busy():  # refuses a changed scene, and --eval if nothing was held out
            cache_dir = options.memory.cache_dir
            load_scene(options.model, earlier_run=(folder, "resume"), cache_dir=cache_dir)
        typed = round(last / options.run.steps_scaler)
        log.info(f"The run in {folder} is complete. To train on, raise --iterations above {typed}.")
        return summary
    if team.is_sharded and (options.viewers.viewer or options.sibr_port is not None):
        log.warning(
            "SIBR and --viewer cannot show a model that is spread over ranks. "
            "To see a saved one:\n  " + command_line("view", folder)
        )
    with team.busy():
        inputs = check_inputs(options, own, team, head_start)
        if team.leads:
            folders.check(folder, inputs.capture.scene.path)
    if options.run.dry_run:
        beside = " outside the cache" * is_archive(Path(options.model.source_path))
        lines = [
            *inputs.placement.needs(),
            f"The scene can be trained. Nothing was written{beside}.",
        ]
        log.info("\n".join(lines), extra=PLAIN)
        return {}

    with ExitStack() as stack:
        if team.leads:
            folders.claim(folder, stack)
        log.info(f"Output folder: {options.model.model_path}")
        if inputs.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(inputs.device)
        with team.busy():
            trainer = Trainer(inputs, stack)
            floor = PsnrFloor(trainer)
            if team.leads:
                _open_folder(trainer, floor, is_same_run)
                trainer.scene.write_inputs(folder, trainer.refined, inputs.capture.record)
        loop = Loop(trainer, floor, stack)
        with closing(loop.progress):
            loop.run()
        floor.require_passed()
        summary = _summary(loop, began)
        if loop.profiler:
            summary["stage_milliseconds"] = loop.profiler.stage_milliseconds()
        summary = team.announce(summary)
        if not team.leads:
            return summary
        with team.busy():
            write_json(folder / SUMMARY_FILE, summary, indent=2)
            loop.finish()
            if loop.profiler:
                loop.profiler.write_trace(folder / TRACE_FILE)
                with showing_log():  # even under --quiet
                    table = [*loop.profiler.table(), f"Trace: {folder / TRACE_FILE}"]
                    log.info("\n".join(table))
        for line in filter(None, (extra.findings() for extra in trainer.extras)):
            log.info(line)
        loop.viewers.ending = _say_goodbye(summary, folder)
        if inputs.capture.scene.caveat and not options.run.quiet:  # the first has scrolled away
            log.warning(inputs.capture.scene.caveat)
        loop.serve_viewers()
    return summary


def _options(flags: dict[str, Any], own: OwnCode) -> tuple[TrainOptions, bool]:
    """Return the options, and whether they continue the run that the model folder holds."""
    if flags.get("resume") and not flags.get("model_path"):
        raise UserError("--resume needs the folder of the run: name it with --model_path (-m).")
    model_path = os.path.expanduser(flags.get("model_path") or folders.new_folder_name())
    stored = folders.read_options(Path(model_path)) if flags.get("resume") else None
    own.require_for(stored or {}, model_path)
    preset = _checkpoint_preset(flags, Path(model_path))
    options = resolve(flags | {"model_path": model_path}, stored, preset)
    if not options.model.source_path:
        lacking = (
            f"{model_path} holds no run to resume" if options.run.resume else "No scene was given"
        )
        raise UserError(f"{lacking}: name the scene's folder with --source_path (-s).")
    batch, ranks = options.optimization.batch_size, world_size()
    if batch % ranks:
        if "batch_size" in flags:
            raise UserError(f"--batch_size {batch} must be a multiple of the {ranks} ranks.")
        return _options(flags | {"batch_size": -(-batch // ranks) * ranks}, own)
    return options, stored is not None


def _checkpoint_preset(flags: dict[str, Any], folder: Path) -> str:
    """Return the preset of the run that wrote the checkpoint to start from: ours, or not."""
    path = Path(os.path.expanduser(str(flags.get("start_checkpoint") or "")))
    if flags.get("resume") and (saved := folders.checkpoints(folder)):
        path = saved[0][1]
    if not path.name or path.suffix.lower() == ".ply":
        return DEFAULT_PRESET
    with suppress(UserError):
        if (preset := str((folders.read_options(path.parent) or {}).get("preset"))) in PRESETS:
            return preset
    return PUBLISHED_PRESET


def _open_folder(trainer: Trainer, floor: PsnrFloor, is_same_run: bool) -> None:
    """Set stale results aside, and write the files that describe this run."""
    options, iteration = trainer.options, trainer.iteration
    start = options.run.start_checkpoint
    folder, values = Path(options.model.model_path), options.stored_values()
    if names := trainer.own.names():
        values[STORED_KEY] = names
    home = folder.resolve()
    continues = options.run.resume or (start and Path(start).resolve().parent == home)
    after = iteration if continues and iteration else -1
    # The floor is a score on some of the views, so a scene that has grown gets a new one.
    keeps_floor = is_same_run and iteration and not has_other_views(folder, trainer.scene.record)
    first, passed_at = folders.read_floor(folder) if keeps_floor else (None, 0)
    passed_at = min(passed_at, iteration)
    # An unchanged run makes the same saves again, unless renders depend on those that are there.
    repeats = is_same_run and json.dumps(folders.read_options(folder)) == json.dumps(values)
    if (not repeats or any(folder.glob("*/ours_*"))) and (
        aside := set_aside(folder, after, folders.extras_files())
    ):
        for name in ("start_checkpoint", "init_ply"):
            if values[name] and not os.path.exists(values[name]):  # it has moved with the rest
                values[name] = str(aside.resolve() / Path(values[name]).resolve().relative_to(home))
    folders.write_options(folder, values, first or floor.least_psnr, passed_at)
    if first:
        floor.raise_to(first, passed_at)
    write_cfg_args(
        folder, Namespace(**options.values() | {"data_device": trainer.images.placement.name})
    )


def _summary(loop: Loop, began: float) -> dict[str, Any]:
    trainer, totals, now = loop.trainer, loop.timeline.totals(), time.perf_counter()
    options, device, images = trainer.options, trainer.device, trainer.images
    first_step = next((part.start for part in loop.timeline.intervals if part.name == STEPS), now)
    process_seconds = time.time() - psutil.Process().create_time()
    peak_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    reserved = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    peaks = trainer.team.gather(peak_gpu, peak_rss(), images.wait_seconds, reserved).max(axis=1)
    return {
        "version": SUMMARY_VERSION,
        "backend": trainer.backend,
        "device": str(device),
        "data_device": images.name,
        "world_size": trainer.team.size,
        "preset": options.run.preset,
        "batch_size": options.optimization.batch_size,
        "iterations": options.optimization.iterations,
        "train_views": len(trainer.scene.train_views),
        "test_views": len(trainer.scene.test_views),
        "gaussians": loop.saver.gaussians,
        "loop_seconds": loop.timeline.loop_seconds(),
        "density_seconds": totals[DENSITY],
        "image_wait_seconds": float(peaks[2]),
        "first_step_seconds": process_seconds - (now - first_step),
        "wall_seconds": now - began,
        "peak_gpu_bytes": int(peaks[0]),
        "reserved_gpu_bytes": int(peaks[3]),
        "image_gpu_bytes": images.device_bytes if device.type == "cuda" else 0,
        "peak_rss_bytes": int(peaks[1]),
        "test_psnr": loop.reporter.test_psnr,
        "test_ssim": loop.reporter.test_ssim,
        **{f"test_{name.lower()}": score for name, score in loop.reporter.further_scores.items()},
    }


def _say_goodbye(summary: dict[str, Any], folder: Path) -> Ending:
    """Log the result and the commands that may follow. Return what the page says instead."""
    log.info("Training complete.")
    result = f"{summary['gaussians']:,} Gaussians in {summary['loop_seconds']:.1f} s. "
    scripts = ["render"]
    if summary["test_psnr"] is None and summary["test_views"]:
        result += "Masks hide all of every test view, so there is no test score."
    elif summary["test_psnr"] is None:
        result += "No views were held out, so there is no test score: --eval holds some out."
    else:
        result += (
            f"Test PSNR {summary['test_psnr']:.2f} dB and SSIM {summary['test_ssim']:.4f}, "
            f"on {summary['test_views']} views.\n"
            f"PSNR_ply {summary['test_psnr_ply']:.2f} dB for the bare PLY; PSNR_fitted "
            f"{summary['test_psnr_fitted']:.2f} dB with colour and pose fitted to each photo."
        )
        scripts.append("metrics")
    commands = [
        f"  {command_line('view', folder)}",
        f"  {command_line('export', folder, '--clean', '--upright', '-o', folder / 'splat.html')}",
        *(f"  {command_line(name, '-m', folder)}" for name in scripts),
    ]
    log.info("\n".join([result, "Next:", *commands]), extra=PLAIN)
    text = (
        f"Training complete. {result}\nTo go on looking at the model, run this and open its link:"
    )
    return Ending(text, command_line("view", folder))
