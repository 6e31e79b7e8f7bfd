"""Time and memory of export.py on a large model of random values, which compress worst.

    python -m benchmarks.export

Each conversion is a process of its own. Its memory is its peak less that of the imports.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.runs import call_apart
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.machine import usable_cores
from scene.formats.splats import save_splats
from scene.storage.system import peak_rss
from splatwright.commands import export

COUNT = 5_000_000
EDITS = "--up 0 0 1 --crop -20 -20 -20 20 20 20 --min_opacity 0.05"
CASES = [
    ("in.ply", "a.ply", ""),
    ("in.ply", "a.compressed.ply", ""),
    ("in.ply", "a.splat", ""),
    ("in.ply", "a.spz", ""),
    ("in.ply", "b.spz", EDITS),
    ("a.compressed.ply", "a.ply", ""),
    ("a.spz", "a.ply", ""),
]


def write_model(path: Path, count: int) -> None:
    torch.manual_seed(0)
    colors = torch.randn(count, 1, 3), 0.1 * torch.randn(count, 15, 3)
    shape = torch.randn(count, 3) - 5, torch.randn(count, 4)
    xyz, opacity = 8 * torch.randn(count, 3), 2 * torch.randn(count, 1)
    save_splats(path, RawGaussians(xyz, *colors, opacity, *shape))


def convert(words: list[str]) -> tuple[float, int]:
    """Run export.py. Return its seconds and the bytes by which it raised the peak of memory."""
    imports, start = peak_rss(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        export.main(words)
    return time.perf_counter() - start, peak_rss() - imports


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        call_apart(write_model, Path("in.ply"), COUNT)
        size = Path("in.ply").stat().st_size
        print(f"{COUNT:,} Gaussians of SH degree 3, {size / 1e6:,.0f} MB; {usable_cores()} cores")
        for source, target, edits in CASES:
            seconds, memory = call_apart(
                convert, [source, "-o", target, "--overwrite", *edits.split()]
            )
            megabytes = Path(target).stat().st_size / 1e6
            print(f"{source} to {target} {edits}: {seconds:.1f} s, {megabytes:,.0f} MB,", end=" ")
            print(f"RAM of {memory / size:.2f} times the PLY")


if __name__ == "__main__":
    main()
