"""Whether each scene is solved, trained, viewed and exported within a --vram_budget. Needs a GPU.

    python -m benchmarks.memory_budgets SCENES OUTPUT [--scenes fox] [--budgets none 6G 2.5G]

Other flags go to train.py. All commands run in this process, and each is held to the peak of what
torch has reserved. Training starts from the scene's own poses, so that scores compare.
"""

import argparse
import gc
import json
import logging
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from arguments.training import resolve
from benchmarks.poses import pose_errors, read_poses
from benchmarks.runs import check, describe, missed
from benchmarks.viewer import connected, free_port
from scene.limits import MIB, parse_size
from scene.storage.model_folder import read_summary
from splatwright.commands import convert, export, train, view
from splatwright.console import showing_log
from splatwright.training.distributed.team import ALONE
from splatwright.training.inputs import check_inputs
from splatwright.training.own_code import OwnCode
from tests.support.viewer_clients import PageClient

UNLIMITED = "none"
STEPS = "solve", "train", "view", "export"
WINDOW = 3840, 2160


@contextmanager
def watched(title: str, budget: str) -> Iterator[list[str]]:
    """Give a command's flag for the budget, and then check its peak."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    refusals = torch.cuda.memory_stats().get("num_ooms", 0)
    yield [f"--vram_budget={budget}"] * (budget != UNLIMITED)
    most = torch.inf if budget == UNLIMITED else parse_size(budget) / MIB
    check(f"{title}, peak MiB", torch.cuda.max_memory_reserved() / MIB, high=most)
    if refusals := torch.cuda.memory_stats().get("num_ooms", 0) - refusals:  # it went on without
        check(f"{title}, allocations refused", refusals, high=0)


def plan(scene: Path, preset: str, budget: str) -> tuple[int, str]:
    """Return all that a budget decides before a run: the most Gaussians, and where images wait."""
    flags = {"source_path": scene, "preset": preset, "eval": True, "dry_run": True}
    flags |= {"vram_budget": parse_size(budget)} if budget != UNLIMITED else {}
    with showing_log(logging.ERROR):
        inputs = check_inputs(resolve(flags), OwnCode(), ALONE)
    return inputs.strategy.expected_count(), inputs.placement.name


def solve(scene: Path, folder: Path, flags: list[str]) -> None:
    photos = scene / "images" if (scene / "images").is_dir() else scene / "train"
    convert.main([f"-s={photos}", f"-o={folder}", "--overwrite", *flags])
    report = json.loads((folder / "convert.json").read_bytes())
    found, true = read_poses(folder), read_poses(scene)
    print(f"  {report['placed']} of {report['photos']} photos placed")
    if true:
        columns = (*zip(*found.values()), *zip(*(true[name] for name in found)))
        print(f"  rotation error {np.median(pose_errors(*map(np.array, columns))[0]):.3f}°")


def look_at(model: Path, flags: list[str]) -> None:
    """Run view.py until a client has seen colour and depth in a 4K window."""

    def look() -> None:
        try:
            with closing(connected(PageClient, port, WINDOW)) as client:
                for depth in (False, True):
                    assert client.picture(depth=depth).shape[1::-1] == WINDOW
        finally:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    port = free_port()
    with ThreadPoolExecutor(1) as pool:
        looked = pool.submit(look)
        with suppress(KeyboardInterrupt):
            view.main([str(model), f"--port={port}", *flags])
        looked.result()


def measure(scene: Path, folder: Path, budget: str, steps: list[str], words: list[str]) -> None:
    model, page = folder / "model", folder / "splat.html"
    for step in steps:
        with watched(f"{scene.name} within {budget}: {step}", budget) as flags:
            if step == "solve":
                solve(scene, folder / "scene", flags)
            elif step == "train":
                train.main([f"-s={scene}", f"-m={model}", "--eval", "--quiet", *words, *flags])
                print(" ", describe(read_summary(model) or {}))
            elif step == "view":
                look_at(model, flags)
            else:
                finish = "--clean", "--upright", "--overwrite"
                export.main([str(model), f"-o={page}", *finish, *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder that holds the scenes")
    parser.add_argument("output", type=Path)
    parser.add_argument("--scenes", nargs="+", help="default: all")
    parser.add_argument("--budgets", nargs="+", default=[UNLIMITED, "6G", "2.5G"])
    parser.add_argument("--steps", nargs="*", default=STEPS, choices=STEPS)
    parser.add_argument("--plans", nargs="*", default=["auto", "fast"], help="presets to compare")
    args, words = parser.parse_known_args()
    for name in args.scenes or sorted(path.name for path in args.data.iterdir()):
        scene, scores = args.data / name, {}
        for budget in args.budgets:
            measure(scene, folder := args.output / f"{name}-{budget}", budget, args.steps, words)
            scores[budget] = (read_summary(folder / "model") or {}).get("test_psnr")
        for budget, score in scores.items() if (usual := scores.pop(UNLIMITED, None)) else ():
            gain = -np.inf if score is None else score - usual
            check(f"{name} within {budget}: dB over the unlimited run", gain, low=-0.2)
        for preset in args.plans:
            plans = {budget: plan(scene, preset, budget) for budget in (UNLIMITED, *scores)}
            print(f"{name}, {preset}: most Gaussians and place of the images: {plans}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
