"""Time convert.py and its stages, and compare its poses with a scene's own.

    python -m benchmarks.poses SOURCE... [--shuffle] [--pycolmap] [--float64] [--psnr] [FLAGS]

A source is a scene with poses, whose photos alone are then converted, a bare capture, or aerial:N
for a generated survey of N x N photos. Each conversion is a fresh process, which gets the FLAGS.
--psnr trains the original recipe on the result, and on the scene's own poses.
--pycolmap also runs plain pycolmap, with its defaults, on the same prepared photos.
--float64 solves once more, and times every torch operation on its own.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.runs import train_apart
from benchmarks.scenes import write_aerial
from diff_gaussian_rasterization.backends import choose
from scene.readers import colmap

# Runs a conversion, and prints its stages' seconds last.
_CONVERT = """
import json, sys, time
start = time.perf_counter()
from splatwright.capture import pipeline, poses
from splatwright.commands import convert
import torch
seconds = {"Imports": time.perf_counter() - start}

def timed(module, name, title):
    def run(*arguments, inner=getattr(module, name)):
        start = time.perf_counter()
        result = inner(*arguments)
        seconds.update(result.seconds if title is None else {title: time.perf_counter() - start})
        return result
    setattr(module, name, run)

timed(pipeline, "_prepare", "Reading")
timed(poses, "solve", None)
timed(pipeline, "undistort_parts", "Undistorting")
if sys.argv.pop(1) == "True":
    from benchmarks.poses import OperationTimer
    with OperationTimer() as timer:
        convert.main(sys.argv[1:])
    seconds = dict(timer.seconds)
else:
    convert.main(sys.argv[1:])
print(json.dumps([seconds, torch.cuda.max_memory_allocated() / 2**30]))
"""
_PYCOLMAP = """
import json, os, time, zlib, pycolmap
os.makedirs("plain/sparse")
seconds, few = {}, len(os.listdir("images")) <= 150
match = pycolmap.match_exhaustive if few else pycolmap.match_sequential
for title, run in {
    "Features": lambda: pycolmap.extract_features(
        "plain.db", "images", [], pycolmap.CameraMode.SINGLE, {"camera_model": "OPENCV"}),
    "Matching": lambda: match("plain.db"),
    "Mapping": lambda: pycolmap.incremental_mapping("plain.db", "images", "plain/sparse"),
}.items():
    start = time.perf_counter()
    run()
    seconds[title] = time.perf_counter() - start
print(json.dumps([seconds, 0]))
"""


class OperationTimer(TorchDispatchMode):
    """Sums the seconds of this thread's torch operations, by whether they touch float64."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = {"float64": 0.0, "other": 0.0}

    def __torch_dispatch__(self, run: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = run(*args, **kwargs or {})
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        spent = time.perf_counter() - start
        kinds = [getattr(leaf, "dtype", None) for leaf in tree_leaves((args, result))]
        self.seconds["float64" if torch.double in kinds else "other"] += spent
        return result


def pose_errors(
    rotations: np.ndarray, centres: np.ndarray, true_rotations: np.ndarray, true_centres: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each pose's error after the similarity that best fits the centres; rotations lead to cameras.

    In degrees, and as a share of the centres' mean distance from their middle.
    """
    ours, true = centres - centres.mean(0), true_centres - true_centres.mean(0)
    # A little of the rotations settles the roll that a straight path leaves open.
    roll = np.einsum("nji,njk->ik", true_rotations, rotations) * ours.std() * true.std()
    left, _, right = np.linalg.svd(true.T @ ours + 1e-2 * roll)
    turn = left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right
    ours = ours @ turn.T
    misses = np.linalg.norm(ours * (ours * true).sum() / (ours * ours).sum() - true, axis=1)
    return _angles(rotations, true_rotations, turn), misses / np.linalg.norm(true, axis=1).mean()


def _angles(rotations: np.ndarray, true_rotations: np.ndarray, turn: np.ndarray) -> np.ndarray:
    chords = np.linalg.norm(rotations @ turn.T - true_rotations, axis=(1, 2))
    return np.degrees(2 * np.arcsin((chords / 8**0.5).clip(0, 1)))


def read_poses(scene: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """World-to-camera rotations and centres by file name; none for a bare capture."""
    if (scene / "transforms.json").exists():
        frames = json.loads((scene / "transforms.json").read_text())["frames"]
        poses = {Path(f["file_path"]).name: np.array(f["transform_matrix"]) for f in frames}
        return {name: ((m[:3, :3] * [1, -1, -1]).T, m[:3, 3]) for name, m in poses.items()}
    views = colmap.read_poses(scene / "sparse").views if (scene / "sparse").is_dir() else []
    return {view.name: (view.rotation.T, view.position) for view in views}


def _run(program: str, arguments: list[str], folder: Path | None) -> tuple[float, Any, float]:
    start = time.perf_counter()
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    *said, figures = done.stdout.splitlines()
    print(
        *(f"  {line}\n" for line in said if re.match("In the quick|Not pl|That is", line)), end=""
    )
    stages, gibibytes = json.loads(figures)
    return time.perf_counter() - start, stages, gibibytes


def _report(
    title: str, run: tuple[float, Any, float], scene: Path, offered: int, true: dict
) -> None:
    found = read_poses(scene)
    line = f"{title}: {run[0]:.1f} s, {len(found)} of {offered} placed, {run[2]:.1f} GiB of GPU"
    if true and found:
        columns = (*zip(*found.values()), *zip(*(true[name] for name in found)))
        rotations, centres, true_rotations, true_centres = map(np.array, columns)
        angles, _ = pose_errors(rotations, centres, true_rotations, true_centres)
        line += f", rotation error {np.median(angles):.3f}° (worst {angles.max():.2f}°"
        left, _, right = np.linalg.svd(np.einsum("nji,njk->ik", true_rotations, rotations))
        line += f"; {np.median(_angles(rotations, true_rotations, left @ right)):.3f}° if fitted to"
        line += " the rotations)"
    print(line, "\n ", ", ".join(f"{stage} {s:.1f}" for stage, s in run[1].items()), flush=True)


def timed_conversion(title: str, source: Path, scene: Path, flags: list[str], true: dict) -> int:
    """Converts in a fresh process and prints the figures. Returns the number of photos."""
    run = _run(_CONVERT, ["False", "-s", str(source), "-o", str(scene), *flags], None)
    offered = sum(path.is_file() for path in (scene / "distorted/images").rglob("*"))
    _report(title, run, scene, offered, true)
    return offered


def measure(source: Path, work: Path, args: argparse.Namespace, flags: list[str]) -> None:
    title = source.name
    if title.startswith("aerial:"):
        write_aerial(source := work / "aerial", choose().device, int(title.partition(":")[2]))
    true, given = read_poses(source), source
    source = source / "images" if true else source
    if args.shuffle:
        paths = sorted(source.iterdir())
        order = np.random.default_rng(0).permutation(len(paths))
        names = {path.name: f"{place:05}{path.suffix}" for place, path in zip(order, paths)}
        (source := work / "shuffled").mkdir()
        for path in paths:
            shutil.copyfile(path, source / names[path.name])
        true = {names[name]: pose for name, pose in true.items()}
    scene = args.keep / title if args.keep else work / "scene"
    offered = timed_conversion(title, source, scene, flags, true)
    if args.float64:
        again = ["-s", str(source), "-o", str(work / "timed"), *flags]
        seconds = _run(_CONVERT, ["True", *again], None)[1]
        share = seconds["float64"] / sum(seconds.values())
        print(f"  float64: {seconds['float64']:.2f} s, {share:.0%} of the time in torch")
    for name, posed in {"these": scene, "the given": given}.items() if args.psnr else ():
        if posed is scene or true:
            score = train_apart(posed, work / name, "--preset", "original", "--eval")["test_psnr"]
            print(f"  {score:.2f} dB from {name} poses", flush=True)
    if args.pycolmap:
        shutil.copytree(scene / "distorted/images", work / "images")
        _report("plain pycolmap", _run(_PYCOLMAP, [], work), work / "plain", offered, true)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--shuffle", action="store_true", help="give the photos random names")
    parser.add_argument("--pycolmap", action="store_true", help="also run plain pycolmap")
    parser.add_argument("--float64", action="store_true", help="also time float64's share")
    parser.add_argument("--psnr", action="store_true", help="also train, and score")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted scenes")
    args, flags = parser.parse_known_args()
    for source in args.sources:
        with tempfile.TemporaryDirectory() as work:
            measure(source, Path(work), args, flags)


if __name__ == "__main__":
    main()
