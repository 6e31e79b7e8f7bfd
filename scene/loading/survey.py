"""Measuring views against points: the extent, what is in sight, the origin and the near plane."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from diff_gaussian_rasterization.views import DEFAULT_NEAR
from scene.errors import UserError
from scene.images.lenses import project
from scene.readers.dataset import Dataset
from scene.storage.model_folder import Coordinates
from scene.view import Lens, View

_SAMPLED_VIEWS = 64
_CELLS = 12  # along a photo's longer side, in each of which the nearest point hides far ones
_SAMPLED_POINTS = 1 << 12, 1 << 18  # the larger for a view that sees none of the smaller
# This many scene sizes from zero, float32 rounds away the last steps of the position schedule.
_FAR_FROM_ZERO = 100


def extent_of(views: Sequence[View]) -> float:
    """The original's extent; 0 if the positions differ by no more than rounding."""
    positions = np.array([view.position for view in views])
    radius = float(np.linalg.norm(positions - positions.mean(axis=0), axis=1).max())
    return 1.1 * radius if radius > 1e-12 * np.abs(positions).max() else 0.0


def sightings(views: Sequence[View], points: np.ndarray) -> list[np.ndarray]:
    """For each of a sample of the views, the depths of the sampled points that it sees."""
    few, many = (points[:: len(points) // count + 1] for count in _SAMPLED_POINTS)
    shuffled = [views[index] for index in np.random.default_rng(0).permutation(len(views))]
    depths = [
        seen if len(seen := _depths(view, few)) else _depths(view, many)
        for view in shuffled[:_SAMPLED_VIEWS]
    ]
    if not any(map(len, depths)):
        depths += [_depths(view, few) for view in shuffled[_SAMPLED_VIEWS:]]
    return depths


def usual_distance(views: Sequence[View], points: np.ndarray) -> float:
    """The median depth of all `sightings`."""
    return float(np.median(np.concatenate(sightings(views, points))))


def visible_depths(dataset: Dataset, points: np.ndarray, source: Path | None) -> np.ndarray:
    """The depths of all `sightings`. Warns or raises if there are so few that poses seem wrong.

    `source` is the points' file, and None for random points.
    """
    depths = sightings(dataset.views, points)
    blind = float(np.mean([not len(seen) for seen in depths]))
    advice = (
        "Check the pose convention (COLMAP stores world to camera; transforms.json camera to "
        "world, looking down -z), and that poses and points share their coordinates."
    )
    if mistake := source and _better_convention(dataset.views, points):
        advice = f"The cameras would see far more if their poses were {mistake}. {advice}"
    share = "any" if blind == 1 else f"{blind:.0%}"
    problem = f"No point is visible to {share} of the cameras in {dataset.path}. {advice}"
    if blind == 1 or (mistake and blind > 0.1):
        raise UserError(problem)
    if source and blind > 0.5:
        dataset.warnings.append(problem)
    elif mistake:
        dataset.warnings.append(f"Few points of {source} are in view. {advice}")
    return np.concatenate(depths)


def choose_coordinates(views: Sequence[View], depths: np.ndarray) -> Coordinates:
    """The scene's own origin and the original's near plane, unless they would lose detail."""
    typical = float(np.median(depths))
    too_small = typical < 1 or np.mean(depths <= DEFAULT_NEAR) > 0.05
    near = min(DEFAULT_NEAR, float(f"{typical / 20:.2g}")) if too_small else DEFAULT_NEAR
    centre, size = np.mean([v.position for v in views], axis=0), max(extent_of(views), typical)
    if np.abs(centre).max() <= _FAR_FROM_ZERO * size:
        return Coordinates(np.zeros(3), near)
    return Coordinates(centre.round(-int(np.floor(np.log10(size)))) + 0.0, near)


def nearest_in_sight(
    rotation: np.ndarray, position: np.ndarray, lens: Lens, points: np.ndarray, slack: float = 1.3
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, places [N, 2] and depths of the points in a photo that others do not hide.

    A point is hidden if it is over `slack` times as far as the nearest in its part of the photo.
    """
    x, y, z = ((points - position) @ rotation).T
    places = np.column_stack(project(lens, x, y, z))
    rows = np.flatnonzero((z > 0) & ((places >= 0) & (places < lens.size)).all(axis=1))
    cells = (places[rows] * _CELLS / max(lens.size)).astype(int) @ (1, _CELLS)
    nearest = np.full(_CELLS * (_CELLS + 1) + 1, np.inf)
    np.minimum.at(nearest, cells, z[rows])
    rows = rows[z[rows] <= slack * nearest[cells]]
    return rows, places[rows], z[rows]


def _better_convention(views: Sequence[View], points: np.ndarray) -> str | None:
    """The change of pose convention, if any, that shows nearly every view ten times the points."""
    few = points[:: len(points) // _SAMPLED_POINTS[0] + 1]
    views = views[:: len(views) // _SAMPLED_VIEWS + 1]
    inverted = (replace(v, rotation=v.rotation.T, position=-v.position @ v.rotation) for v in views)
    turned = (replace(v, rotation=v.rotation * [1, -1, -1]) for v in views)
    usual = np.median([len(_depths(view, few)) for view in views])
    if 10 * usual >= len(few):
        return None
    for name, changed in (("inverted", inverted), ("turned to face the other way", turned)):
        seen = np.array([len(_depths(view, few)) for view in changed])
        if np.median(seen) > 10 * usual and np.mean(seen > 0) > 0.9:
            return name
    return None


def _depths(view: View, points: np.ndarray) -> np.ndarray:
    depths = depths_in(view, points)
    return np.asarray(depths[depths > 0])


def depths_in(view: View, points: np.ndarray) -> np.ndarray:
    """Each point's depth in the view, or NaN outside its frame."""
    lens = view.pinhole_lens
    x, y, z = view.rotation.T @ np.subtract(points.T, view.position[:, None], order="C")
    u, v = project(lens, x, y, z)
    return np.where(
        (z > 0) & (u >= 0) & (u <= lens.width) & (v >= 0) & (v <= lens.height), z, np.nan
    )
