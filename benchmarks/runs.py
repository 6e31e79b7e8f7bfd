"""What the benchmarks share: running the product, and checking a figure against its target."""

import argparse
import gc
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from scene.storage.model_folder import read_summary
from splatwright.training.run import train

Summary = dict[str, Any]  # a run's run.json

missed: list[str] = []  # the figures that `check` found wanting


def path_arguments(description: str | None, *names: str) -> list[Path]:
    """Parse a command line that consists of paths."""
    parser = argparse.ArgumentParser(description=description)
    for name in names:
        parser.add_argument(name, type=Path)
    return list(vars(parser.parse_args()).values())


def run_splatwright(*words: object) -> str:
    """Run a command in a new process. Return stdout, or exit."""
    command = [sys.executable, "-m", "splatwright", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def train_apart(scene: Path, folder: Path, *flags: object) -> Summary:
    """Train in a new process, by default under `original`.

    Return run.json, with the process's time as `process_seconds`.
    """
    began = time.perf_counter()
    run_splatwright("train", "-s", scene, "-m", folder, "--preset=original", *flags)
    return (read_summary(folder) or {}) | {"process_seconds": time.perf_counter() - began}


def train_here(scene: Path, **options: Any) -> Summary:
    """Train in this process, whose kernels stay loaded. Return run.json, and keep no model."""
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as model:
        usual: dict[str, Any] = {"preset": "original", "quiet": True, "test_iterations": [-1]}
        return train(source_path=scene, model_path=model, **usual | options)


def call_apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function in a new process, which has its own peak of memory and nothing mapped yet."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def describe(run: Summary) -> str:
    score = f"{run['test_psnr']:.2f} dB, " if run["test_psnr"] else ""
    return (
        f"{run['iterations']:,} steps in {run['loop_seconds']:.3f} s, {score}"
        f"{run['gaussians']:,} Gaussians, {run['peak_rss_bytes'] / 2**20:,.0f} MiB of RSS"
    )


def check(name: str, value: float, low: float = -torch.inf, high: float = torch.inf) -> None:
    """Print a figure beside its target, and add it to `missed` if it lies outside."""
    is_met = low <= value <= high
    print(f"{'ok' if is_met else 'MISSED':<8}{name}: {value:,.3f} (target: {low:g} to {high:g})")
    if not is_met:
        missed.append(name)
