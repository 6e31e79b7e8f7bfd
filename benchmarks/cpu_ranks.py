"""Whether two CPU ranks train as well as one process at --batch_size 2, under each recipe.

    python -m benchmarks.cpu_ranks SCENE [--seeds 4] [--iterations 2000] [--jobs 1]

Runs differ by chance, so take a scene with many test views, and enough seeds for a small standard
error. One with flaws shows the learned extras at work. Other flags go to train.py.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

from arguments.presets import PRESETS, PUBLISHED_PRESET
from benchmarks.runs import check, missed
from splatwright.commands.check_gpus import train_on

EXTRAS = "--appearance --refine_poses --passers_by --sky"  # typed, they are forced on
RECIPES = {name: f"--preset={name} {EXTRAS * (name != PUBLISHED_PRESET)}" for name in PRESETS}
RECIPES["quality"] += " --ensemble=3"  # which a run this short would do without
RECIPES |= {"exposure": "--preset=original --exposure", "mcmc": "--densify=mcmc"}


def gap(*flags: str) -> float:
    """Return the test PSNR of two ranks less that of one process."""
    words = ["--device=cpu", "--batch_size=2", "--threads=1", "--test_iterations=-1", *flags]
    with tempfile.TemporaryDirectory() as models:
        one, two = (train_on(Path(models, str(n)), n, words)["test_psnr"] for n in (1, 2))
    print(f"  {flags[0]} {flags[1]}: {one:.3f} dB alone, {two:.3f} dB on two ranks", flush=True)
    return float(two - one)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scene")
    parser.add_argument("--seeds", type=int, default=4, help="at least 2")
    parser.add_argument("--iterations", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    args, flags = parser.parse_known_args()
    flags += ["-s", args.scene, f"--iterations={args.iterations}"]
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            name: [
                pool.submit(gap, f"--seed={seed}", *RECIPES[name].split(), *flags)
                for seed in range(args.seeds)
            ]
            for name in args.recipes
        }
        for name, futures in runs.items():
            gaps = [future.result() for future in futures]
            error = f"standard error {stdev(gaps) / len(gaps) ** 0.5:.3f}"
            check(f"{name}, two ranks less one process, dB ({error})", fmean(gaps), -0.1, 0.1)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
