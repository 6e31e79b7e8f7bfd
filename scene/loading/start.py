"""What training starts from: a dataset's points, random ones, or a file that the user names."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from scene.errors import UserError
from scene.formats import las, ply_elements, splat_file_at
from scene.geometry import nearest_to_axes
from scene.limits import MAX_MAGNITUDE
from scene.loading.survey import depths_in, extent_of, sightings
from scene.readers.dataset import Dataset
from scene.readers.exports import head_of
from scene.storage.model_folder import read_ply_origin
from scene.view import View

if TYPE_CHECKING:
    from diff_gaussian_rasterization.fused.raw import RawGaussians

RANDOM_POINTS, _BLENDER_CUBE = 100_000, 1.3
_FEWEST_POINTS = 4  # a Gaussian's first size comes from its three nearest neighbours
# COLMAP lists up to 5% of its points twice, and the published recipe starts from them all.
_USUAL_REPEATS, _USUAL_SIZELESS = 0.1, 0.005  # shares of the rows
_CELL_HASH = np.random.PCG64(0).random_raw(3).view(np.int64) | 1


class Start(NamedTuple):
    xyz: np.ndarray  # [N, 3] float64, in the scene's coordinates
    rgb: np.ndarray  # [N, 3] uint8
    path: Path | None = None  # None for random points
    whole_ply: bool = False  # the points are exactly those of the PLY at `path`
    gaussians: "RawGaussians | None" = None  # of a splat file; `xyz` supersedes their positions
    antialiased: bool = False  # as that file says


NO_START = Start(np.empty((0, 3)), np.empty((0, 3), np.uint8))


def dataset_start(dataset: Dataset, warnings: list[str]) -> Start:
    """The scene's own points, if it has any."""
    try:
        if isinstance(dataset.points, Path):
            return read_start(dataset.points, warnings)
        return _cleaned(Start(*dataset.points()[:3]), warnings) if dataset.points else NO_START
    except UserError as error:
        if not dataset.points_are_unlisted:
            raise
        warnings.append(f"{error} Its points are not used.")
        return NO_START


def filled_start(start: Start, dataset: Dataset, warnings: list[str]) -> Start:
    """The start, with random points where it has too few."""
    if len(start.xyz) >= _FEWEST_POINTS:
        return start
    if dataset.is_blender and _surround_origin(dataset.views):  # the original's random cube
        extra = _BLENDER_CUBE * (2 * np.random.RandomState(0).random((RANDOM_POINTS, 3)) - 1)
    else:
        extra = _random_points(dataset.views)
        expected = "points3D.bin or points3D.txt" if dataset.is_colmap else "points"
        lack = f"No {'usable points' if dataset.points else expected} came with {dataset.path}"
        warnings.append(
            f"{f'{start.path} has {len(start.xyz)} points' if start.path else lack}. "
            f"Starting from {len(extra):,} random points, which lowers quality."
        )
    grey = np.full(extra.shape, ply_elements.GREY, np.uint8)
    return Start(np.concatenate([start.xyz, extra]), np.concatenate([start.rgb, grey]))


def read_start(path: Path, warnings: list[str]) -> Start:
    """Read a point cloud, or a splat file of any format with all its values."""
    path, whole_ply, trained, antialiased = splat_file_at(path) or path, False, None, False
    is_ply = path.suffix.lower() == ".ply" or head_of(path).startswith(b"ply")
    if path.suffix.lower() in las.SUFFIXES:
        xyz, rgb = las.read_points(path)
    elif is_ply and not ply_elements.holds_gaussians(path):
        (xyz, rgb), whole_ply = ply_elements.read_points(path), True
    else:
        from diff_gaussian_rasterization.sh import sh_to_rgb
        from scene.formats import ply, splats

        trained = splats.load_splats(path, ".ply" if is_ply else None)
        if not len(trained.xyz):
            raise UserError(f"{path} holds no finite Gaussian.")
        antialiased = ply.is_antialiased(path) if is_ply else splats.is_antialiased(path)
        xyz, colors = trained.xyz.double().numpy(), sh_to_rgb(trained.features_dc[:, 0].numpy())
        rgb = (255 * colors.clip(0, 1)).round().astype(np.uint8)
    origin = read_ply_origin(path)
    start = Start(xyz + origin, rgb, path, whole_ply and not origin.any(), trained, antialiased)
    return _cleaned(start, warnings)


def in_some_frame(start: Start, views: Sequence[View]) -> Start:
    """The start without the points outside every view's frame, which no mask could clear."""
    outside = np.arange(len(start.xyz))
    for view in views:
        outside = outside[np.isnan(depths_in(view, start.xyz[outside]))]
    if start.gaussians or not 0 < len(outside) <= len(start.xyz) - _FEWEST_POINTS:
        return start
    return Start(np.delete(start.xyz, outside, 0), np.delete(start.rgb, outside, 0), start.path)


def placed_in_scene(start: Start, origin: np.ndarray) -> Start:
    """Add `origin` to a model's PLY that was parted from its origin.json: it lies near zero."""
    if len(start.xyz) and origin.any():
        centre = np.median(start.xyz, axis=0)
        if np.linalg.norm(centre) < np.linalg.norm(centre - origin):
            return start._replace(xyz=start.xyz + origin)
    return start


def transformed(start: Start, rows: list[float] | None) -> Start:
    """The start turned, mirrored or scaled by a 3 x 3 matrix. Its Gaussians change in place."""
    if not rows:
        return start
    matrix = np.reshape(rows, (3, 3))
    if start.gaussians:
        from scene import edits

        scale = abs(np.linalg.det(matrix)) ** (1 / 3)
        edits.rotate(start.gaussians, matrix / scale)
        start.gaussians.scaling.add_(np.log(scale))
    return start._replace(xyz=start.xyz @ matrix.T, whole_ply=False)


def distinct_rows(xyz: np.ndarray) -> np.ndarray | slice:
    """Each point's first row, if the cloud repeats points more than is usual, and else all rows.

    Copies, even rounded ones, would be each other's nearest neighbours and so get no size.
    """
    if len(xyz) < 2:
        return slice(None)
    # In so thin a sample few copies meet, so it shows how far apart distinct points are.
    picked = np.random.default_rng(0).integers(len(xyz), size=len(xyz) // 64 + 16)
    sample = np.array(xyz[picked].T, np.float64, order="C")
    squares = (np.square(sample - point[:, None]).sum(axis=0) for point in sample.T[:128])
    gaps = np.sqrt([np.partition(row, 3)[3] for row in squares])
    width = float(np.quantile(gaps[gaps > 0], 0.1)) / 150 if (gaps > 0).any() else 1e-9

    def cells(points: np.ndarray, shift: float) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.floor(points / np.float64(width) + shift).astype(np.int64) @ _CELL_HASH

    counts = np.unique(cells(xyz, 0.1), return_counts=True)[1]
    repeats, sizeless = len(xyz) - len(counts), counts[counts >= _FEWEST_POINTS].sum()
    if repeats <= _USUAL_REPEATS * len(xyz) and sizeless <= _USUAL_SIZELESS * len(xyz):
        return slice(None)
    rows = np.arange(len(xyz))
    for shift in (0.1, 0.35, 0.6, 0.85):  # close points share a cell in one of these grids
        rows = rows[np.sort(np.unique(cells(xyz[rows], shift), return_index=True)[1])]
    return rows


def _cleaned(start: Start, warnings: list[str]) -> Start:
    """The start without points that are not finite, and without repeats of plain points."""
    xyz, rgb, path, _, trained, _ = start
    usable = np.ones(len(xyz), bool)
    if not -MAX_MAGNITUDE <= xyz.min(initial=0) <= xyz.max(initial=0) <= MAX_MAGNITUDE:
        usable = (np.abs(xyz) <= MAX_MAGNITUDE).all(axis=1)
    if dropped := len(xyz) - int(usable.sum()):
        if trained and not usable.any():
            raise UserError(f"{path} holds no finite Gaussian.")
        warnings.append(f"{path}: dropped {dropped} of {len(xyz)} points that are not finite.")
        kept = trained and trained.map(lambda values: values[usable])
        start = start._replace(xyz=xyz[usable], rgb=rgb[usable], whole_ply=False, gaussians=kept)
    if trained or isinstance(rows := distinct_rows(start.xyz), slice):
        return start
    warnings.append(f"{path}: dropped {len(start.xyz) - len(rows):,} repeats of points.")
    return Start(start.xyz[rows], start.rgb[rows], path)


def _surround_origin(views: Sequence[View]) -> bool:
    """Whether the cameras stand around the origin and look at it, as in the NeRF scenes."""
    distance = np.median([np.linalg.norm(view.position) for view in views])
    aimed = np.mean([len(depths) for depths in sightings(views, np.zeros((1, 3)))]) > 0.5
    return bool(aimed and 1.5 < distance < 10)


def _random_points(views: Sequence[View]) -> np.ndarray:
    """Points scattered through the views, around the cameras' focus if they have one."""
    rotations, extent = np.array([view.rotation for view in views]), extent_of(views)
    positions, lenses = np.array([v.position for v in views]), [v.pinhole_lens for v in views]
    forward, offsets = rotations[:, :, 2], positions - positions.mean(axis=0)
    nearest, farthest = np.array([0.5, 10]) * (extent or 1)
    if extent and (focus := nearest_to_axes(offsets, forward, least_spread=1e-3)) is not None:
        distances = ((focus - offsets) * forward).sum(axis=1)
        if np.quantile(distances, 0.25) > 0.1 * extent:
            nearest, farthest = np.array([0.5, 2]) * np.median(distances)
    count = int(np.clip(lenses[0].width * lenses[0].height, 1000, RANDOM_POINTS))
    random = np.random.default_rng(0)
    chosen = random.integers(len(views), size=count)
    table = np.array([(*c.size, c.cx, c.cy, c.fx, c.fy) for c in lenses])[chosen]
    on_plane = (random.random((count, 2)) * table[:, :2] - table[:, 2:4]) / table[:, 4:]
    depths = nearest * (farthest / nearest) ** random.random((count, 1))
    local = np.column_stack([on_plane, np.ones(count)]) * depths
    return np.asarray(positions[chosen] + np.einsum("nij,nj->ni", rotations[chosen], local))
