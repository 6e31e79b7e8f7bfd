"""The `cpu` back end's figures, which need idle cores.

    python -m benchmarks.cpu SCENES OUTPUT

SCENES holds fox_tiny and bonsai.
"""

import sys
import time
from pathlib import Path

import torch

from benchmarks.kernels import LateTraining
from benchmarks.runs import check, describe, missed, path_arguments, run_splatwright, train_apart
from diff_gaussian_rasterization.cpu.library import available_simd
from diff_gaussian_rasterization.cpu.stages import CpuStages
from diff_gaussian_rasterization.fused.step import Statistics
from diff_gaussian_rasterization.native.stepper import NativeStepper
from scene.storage.model_folder import read_summary

REPEATS = 3  # the fastest counts
TIMED_STEPS = 20
ON_CPU = "--eval", "--device=cpu"


def compare(scene: Path, folder: Path, slow: str, fast: str, iterations: int, repeats: int) -> None:
    """Print the quickest run under each of two flags, which take turns."""
    runs = [
        train_apart(scene, folder, *ON_CPU, flag, f"--iterations={iterations}")
        for flag in [slow, fast] * repeats
    ]
    first, second = (min(runs[i::2], key=lambda run: run["loop_seconds"]) for i in (0, 1))
    print(f"{slow}: {describe(first)}\n{fast}: {describe(second)}")
    print(f"  {first['loop_seconds'] / second['loop_seconds']:.2f} times as fast")


def print_stages(folder: Path) -> None:
    late = LateTraining(folder, torch.device("cpu"))
    print(f"Milliseconds a step, with {late.visible_share():.0%} of the Gaussians in view")
    for simd in available_simd():
        native = CpuStages(simd)
        late.stepper = NativeStepper(native, late.state, late.setup)
        timings: dict[int, list[tuple[float, dict[str, float]]]] = {1: [], 2: []}
        for count in [*timings] * REPEATS:
            native.set_threads(count)
            native.stage_seconds.clear()
            step = late.seconds_a_step(TIMED_STEPS, Statistics.GRADIENT)
            timings[count].append((step, dict(native.stage_seconds)))
        for count, runs in timings.items():
            step, parts = min(runs, key=lambda run: run[0])
            columns = (f"{name} {1e3 * total / TIMED_STEPS:.1f}" for name, total in parts.items())
            print(f"  {simd}, {count} thread(s): {1e3 * step:.1f}", *columns, sep=", ")


def main() -> None:
    scenes, output = path_arguments(__doc__, "scenes", "output")
    fox = scenes / "fox_tiny", output / "fox_tiny"
    compare(*fox, "--backend=reference", "--backend=cpu", 300, 1)
    compare(*fox, "--threads=1", "--threads=2", 2000, REPEATS)
    model, demo = output / "bonsai", output / "demo"
    run = train_apart(scenes / "bonsai", model, *ON_CPU, "-r=2", "--iterations=7000")
    print(f"bonsai -r 2: {describe(run)}; {run['wall_seconds']:.0f} s in all")
    print_stages(model)
    quick = "--preset=fast", "-r=2", "--threads=2"
    run = train_apart(scenes / "bonsai", output / "fast", *ON_CPU, *quick)
    print(f"bonsai -r 2, fast: {describe(run)}; {run['test_psnr_ply']:.2f} dB for the bare PLY")
    check("its dB", run["test_psnr"], low=30.2)
    check("its whole command's seconds", run["process_seconds"], high=90)
    began = time.perf_counter()
    run_splatwright("demo", "--device=cpu", "--output", demo)
    seconds = time.perf_counter() - began
    print(f"demo: {describe(read_summary(demo / 'model') or {})}; {seconds:.0f} s in all")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
