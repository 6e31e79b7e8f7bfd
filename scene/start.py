"""What training starts from: a capture's points, random ones, or a PLY that the user names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from diff_gaussian_rasterization.fused.raw import RawGaussians
from scene.errors import UserError
from scene.formats import ply
from scene.frame import read_ply_origin
from scene.readers import colmap
from scene.readers.description import Capture
from scene.readers.limits import MAX_MAGNITUDE
from scene.survey import Rig, blender_points, random_points

_FEWEST_POINTS = 4  # a Gaussian's first size comes from its three nearest neighbours


@dataclass
class Start:
    xyz: np.ndarray  # [N, 3] float64, in the scene's coordinates
    rgb: np.ndarray  # [N, 3] uint8
    path: Path | None = None  # None for random points
    whole_ply: bool = False  # the points are exactly those of the PLY at `path`
    gaussians: RawGaussians | None = None  # of a trained PLY; `xyz` supersedes their positions


def capture_start(capture: Capture, rig: Rig, warnings: list[str]) -> Start:
    """The capture's points, with random ones where it has too few."""
    path = capture.points_path
    if path is None:
        start = Start(np.empty((0, 3)), np.empty((0, 3), np.uint8))
    elif path.suffix.lower() == ".ply":
        start = read_start_ply(path, warnings)
    else:
        _, xyz, rgb = colmap.read_points(path.parent, warnings)
        start = _drop_unusable(Start(xyz, rgb, path), warnings)
    if len(start.xyz) >= _FEWEST_POINTS:
        return start
    extra = blender_points(rig) if capture.synthetic else None
    if extra is None:
        extra = random_points(rig)
        expected = "points3D.bin or points3D.txt" if capture.lists_all_photos else "points"
        lack = (
            f"{path} has {len(start.xyz)} points"
            if path
            else f"No {expected} came with {capture.path}"
        )
        warnings.append(
            f"{lack}. Starting from {len(extra):,} random points, which lowers quality."
        )
    grey = np.full(extra.shape, ply.GREY, np.uint8)
    return Start(np.concatenate([start.xyz, extra]), np.concatenate([start.rgb, grey]))


def read_start_ply(path: Path, warnings: list[str]) -> Start:
    """A point cloud, or a trained model with all its values."""
    xyz, rgb = ply.read_points(path)
    origin = read_ply_origin(path)
    start = Start(xyz + origin, rgb, path, whole_ply=not origin.any())
    if {"f_dc_0", "opacity", "scale_0", "rot_0"} <= _vertex_fields(path):
        start.gaussians, start.whole_ply = ply.read_gaussians(path), False
    return _drop_unusable(start, warnings)


def fitted_gaussians(raw: RawGaussians, xyz: np.ndarray, sh_degree: int) -> RawGaussians:
    """At other positions, with SH bands cut or added as zeros."""
    missing = (sh_degree + 1) ** 2 - 1 - raw.features_rest.shape[1]
    rest = torch.nn.functional.pad(raw.features_rest, (0, 0, 0, missing))
    return raw._replace(xyz=torch.tensor(xyz, device=raw.xyz.device), features_rest=rest)


def _vertex_fields(path: Path) -> set[str]:
    with open(path, "rb") as file:
        header = file.read(ply.MAX_HEADER_BYTES).partition(b"end_header")[0]
    return set(header.decode("latin-1").split())


def _drop_unusable(start: Start, warnings: list[str]) -> Start:
    usable = np.ones(len(start.xyz), bool)
    if not -MAX_MAGNITUDE <= start.xyz.min(initial=0) <= start.xyz.max(initial=0) <= MAX_MAGNITUDE:
        usable = (np.abs(start.xyz) <= MAX_MAGNITUDE).all(axis=1)
    for values in start.gaussians or ():
        usable &= values.isfinite().flatten(1).all(dim=1).numpy()
    if usable.all():
        return start
    dropped = len(usable) - int(usable.sum())
    if not usable.any() and start.gaussians:
        raise UserError(f"{start.path} holds no finite Gaussian.")
    warnings.append(f"{start.path}: dropped {dropped} of {len(usable)} points that are not finite.")
    kept = start.gaussians and start.gaussians.map(lambda values: values[torch.from_numpy(usable)])
    return Start(start.xyz[usable], start.rgb[usable], start.path, gaussians=kept)
