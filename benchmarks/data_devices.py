"""What each --data_device costs in time and memory. Needs a GPU and Linux.

    python -m benchmarks.data_devices SCENES OUTPUT

SCENES holds fox and bonsai. OUTPUT needs 23 GiB, on the disk that is to be measured.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.runs import (
    Summary,
    check,
    describe,
    missed,
    path_arguments,
    train_apart,
    train_here,
)
from benchmarks.scenes import POINTS_FILE, Photo, write_photos
from scene.formats.ply_elements import write_points
from scene.geometry import evenly_chosen, resized
from scene.images.photos import decode, layout_of
from scene.limits import MIB
from scene.loading import load_scene
from scene.view import View

STEPS, LARGE_STEPS = 2000, 800
COLD_STEPS = 150  # within an epoch, so that no photo is read twice
FEW, MANY, HELD_OUT, SIZE = 75, 750, 2, (3840, 2160)
SMALL_MODEL = ["--densify_from_iter=200"]
LARGE_MODEL = ["--preset=auto", "--cap_max=10000000", "--split_threshold=0"]


def compare_loops(scene: Path, cache: Path) -> None:
    """Check the loop's time under `cpu` and `disk` against `cuda`, by the quicker of two runs."""
    times: dict[str, list[float]] = {"cuda": [], "cpu": [], "disk": []}
    train_here(scene, data_device="disk", cache_dir=cache, iterations=STEPS // 3)  # warms up
    for store in [*times, *reversed(times)]:
        run = train_here(scene, data_device=store, cache_dir=cache, iterations=STEPS, eval=True)
        print(f"{scene.name}, {store}: {describe(run)}")
        times[store].append(run["loop_seconds"])
    for store, most in ("cpu", 1.03), ("disk", 1.10):
        check(f"loop time, {store} over cuda", min(times[store]) / min(times["cuda"]), high=most)


def enlarged(view: View) -> Photo:
    color = layout_of(view).planes(torch.from_numpy(decode(view))).color
    photo = Image.fromarray(color.permute(1, 2, 0).numpy())
    return resized(view.pinhole, *SIZE), np.asarray(photo.resize(SIZE))


def write_large(source: Path, few: Path, many: Path) -> None:
    """Write a scene of `FEW` enlarged photos, and one that has each under several names."""
    scene = load_scene(argparse.Namespace(source_path=source, resolution=1))
    chosen = evenly_chosen(len(scene.train_views), FEW + HELD_OUT)
    write_photos(few, (enlarged(scene.train_views[i]) for i in chosen), quality=92)
    transforms = json.loads((few / "transforms.json").read_bytes())
    frames = transforms["frames"]
    test = [frames.pop(index) for index in range(FEW // 2, FEW // 2 + HELD_OUT)]
    for folder, count in (few, FEW), (many, MANY):
        shutil.rmtree(folder / "links", ignore_errors=True)
        (folder / "links").mkdir(parents=True)
        linked = []
        for index, frame in enumerate(test + (frames * count)[:count]):
            linked.append(frame | {"file_path": f"links/{index:05}.jpg"})
            os.link(few / frame["file_path"], folder / linked[-1]["file_path"])
        held_out = [frame["file_path"] for frame in linked[:HELD_OUT]]
        listed = transforms | {"frames": linked, "test_filenames": held_out}
        (folder / "transforms.json").write_text(json.dumps(listed))
        write_points(folder / POINTS_FILE, scene.points, np.rint(255 * scene.colors))


def train_large(folder: Path, store: str, steps: int, recipe: list[str] = SMALL_MODEL) -> Summary:
    flags = [f"--data_device={store}", f"--cache_dir={folder / 'cache'}", "--vram_budget=6G"]
    flags += [f"--iterations={steps}", "-r=1", "--eval", *recipe]
    run = train_apart(folder / "scene", folder / "model", *flags)
    print(f"{folder.name} photos, {store} (on {run['data_device']}): {describe(run)}")
    peak, first = run["peak_gpu_bytes"] / MIB, run["first_step_seconds"]
    print(f"  {peak:,.0f} MiB allocated on the GPU; first step after {first:.1f} s")
    check("MiB reserved on the GPU", run["reserved_gpu_bytes"] / MIB, high=6 * 1024)
    return run


def measure_large(few: Path, many: Path) -> None:
    """Check memory and start-up on many 4K photos."""
    for folder in few, many:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    # The first start builds the pack, and takes that much longer than the second.
    for start, steps in ("first start", 1), ("second start", LARGE_STEPS):
        small, disk = (train_large(folder, "disk", steps) for folder in (few, many))
        growth = (disk["peak_rss_bytes"] - small["peak_rss_bytes"]) / MIB
        check(f"{start}: MiB of RSS for {MANY} photos over {FEW}", growth, -150, 150)
    check("second start: seconds to the first step", disk["first_step_seconds"], high=10)
    for run in disk, train_large(many, "auto", LARGE_STEPS):
        store = run["data_device"]
        check(f"{store}: MiB of images on the GPU", run["image_gpu_bytes"] / MIB, high=150)
    (pack,) = many.glob("cache/*.pack")
    with pack.open("rb") as file:  # drops the pack from the system's file cache
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rate = COLD_STEPS / train_large(many, "disk", COLD_STEPS)["loop_seconds"]
    print(f"from the disk: {rate:.0f} steps/s, {rate * pack.stat().st_size / MANY / 1e9:.2f} GB/s")


def measure_large_model(many: Path) -> None:
    """Check that 10M Gaussians grow, train, are scored and saved beside those photos."""
    run = train_large(many, "auto", MANY, LARGE_MODEL)
    check("millions of Gaussians within 6 GiB", run["gaussians"] / 1e6, low=9.9)


def main() -> None:
    scenes, output = path_arguments(__doc__, "scenes", "output")
    for name in ("fox", "bonsai"):
        compare_loops(scenes / name, output / "cache")
    few, many = output / str(FEW), output / str(MANY)
    write_large(scenes / "bonsai", few / "scene", many / "scene")
    measure_large(few, many)
    measure_large_model(many)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
