"""Stands a solved part upright, with up along -y. GPS also gives metres, x east and z north."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scene.geometry import level_direction, up_of
from scene.images.lenses import PANORAMA
from splatwright.capture.photo_input import PreparedPhoto
from splatwright.capture.solver.records import Part

_RADIUS, _ECCENTRICITY_SQUARED = 6_378_137, 6.69438e-3  # of WGS 84
_FEWEST_FIXES = 5
_LEAST_SPREAD = 5  # metres; a receiver that stands still drifts that far
_SPREAD_PER_ERROR = 10
_WIDE_SPREAD, _WIDE_SPREAD_PER_ERROR = 40, 3  # No drift explains so many metres.


class Location(NamedTuple):
    """Where on Earth the origin of a scene in metres lies."""

    latitude: float
    longitude: float
    altitude: float | None


class _Similarity(NamedTuple):
    scale: float
    rotation: np.ndarray
    shift: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * points @ self.rotation.T + self.shift)


def gps_positions(photos: Sequence[PreparedPhoto]) -> tuple[Location | None, dict[str, np.ndarray]]:
    """The middle of the photos' fixes, and each in metres east, down (or NaN) and north of it."""
    if not (located := [photo for photo in photos if photo.gps]):
        return None, {}
    degrees = np.array([photo.gps for photo in located])
    offsets = (degrees - degrees[0] + 180) % 360 - 180
    middle = np.median(offsets, axis=0)
    latitude, longitude = ((degrees[0] + middle + 180) % 360 - 180).tolist()
    heights = np.array([photo.altitude for photo in located], float)
    altitude = None if np.isnan(heights).all() else float(np.nanmedian(heights))
    squash = 1 - _ECCENTRICITY_SQUARED * math.sin(math.radians(latitude)) ** 2
    north, east = np.radians(offsets - middle).T * _RADIUS / math.sqrt(squash)
    north *= (1 - _ECCENTRICITY_SQUARED) / squash
    metres = np.stack([east * np.cos(np.radians(degrees[:, 0])), (altitude or 0) - heights, north])
    names = (photo.name for photo in located)
    return Location(latitude, longitude, altitude), dict(zip(names, metres.T, strict=True))


def upright(part: Part, positions: dict[str, np.ndarray]) -> tuple[Part, bool]:
    """The part in its new frame, and whether that is the frame of the `gps_positions`."""
    fixes = np.array([positions.get(name, np.full(3, np.nan)) for name in part.names])
    if whole := _fit(part.centres, fixes):
        return _moved(part, whole), True
    up = _up(part)
    ahead = level_direction(up)
    rotation = np.array([np.cross(ahead, up), -up, ahead])
    scale = _usual_scale(part, rotation)
    part = _moved(part, _Similarity(scale, rotation, -scale * rotation @ part.centres.mean(0)))
    # A straight path, or one without sure altitudes, still gives scale and heading.
    if not (level := _fit(part.centres[:, ::2], fixes[:, ::2])):
        return part, False
    rotation, shift = np.eye(3), np.zeros(3)
    rotation[::2, ::2], shift[::2] = level.rotation, level.shift
    drops = fixes[:, 1] - level.scale * part.centres[:, 1]
    shift[1] = 0 if np.isnan(drops).all() else np.nanmedian(drops)
    return _moved(part, _Similarity(level.scale, rotation, shift)), True


def _usual_scale(part: Part, rotation: np.ndarray) -> float:
    """COLMAP's: the middle 80% of the cameras fill a box whose diagonal is 10.

    It matters to trainers, whose near plane at 0.2 keeps floaters off the lens. On a long path that
    plane would cut the subject, so the points stay a median of 2 away.
    """
    low, high = np.percentile(part.centres @ rotation.T, [10, 90], axis=0)
    size = max(np.linalg.norm(high - low), np.ptp(part.centres, axis=0).max() / 4)
    sights = part.points[part.seen_point[::7]] - part.centres[part.seen_by[::7]]
    return float(max(10 / size, 2 / np.median(np.linalg.norm(sights, axis=1))))


def _moved(part: Part, move: _Similarity) -> Part:
    rotations = part.rotations @ move.rotation.T
    return replace(part, rotations=rotations, centres=move(part.centres), points=move(part.points))


def _up(part: Part) -> np.ndarray:
    """Up by the way the camera was held: level, unless it looks straight down."""
    right, down, forward = part.rotations.swapaxes(0, 1)
    if any(spheres := [lens.model == PANORAMA for lens in part.lenses]):
        up = -down[spheres].mean(0)  # Their cameras level them.
        return np.asarray(up / np.linalg.norm(up))
    heading = forward.mean(0)
    if np.linalg.norm(heading) > 0.95:
        # All look one way. Were it at a wall, nobody would rise by as much as the wall is away.
        depth = np.median((part.points[part.seen_point] - part.centres[part.seen_by]) @ heading)
        if np.ptp(part.centres @ down.mean(0)) > depth:
            return np.asarray(-heading / np.linalg.norm(heading))
    return up_of(right, down, forward)


def _fit(centres: np.ndarray, fixes: np.ndarray) -> _Similarity | None:
    """The similarity onto the fixes, in two or three dimensions, if they spread enough for it."""
    known = np.isfinite(fixes).all(1)
    if known.sum() < max(_FEWEST_FIXES, len(fixes) / 4):
        return None
    centres, fixes = centres[known], fixes[known]
    errors = np.linalg.norm(fixes - np.median(fixes, axis=0), axis=1)
    for _ in range(5):  # Each round leaves out the wild fixes of the last.
        kept = errors <= 3 * np.median(errors)
        source, target = (each[kept] - each[kept].mean(0) for each in (centres, fixes))
        left, strengths, right = np.linalg.svd(target.T @ source)
        if np.linalg.det(left @ right) < 0:
            left[:, -1], strengths[-1] = -left[:, -1], -strengths[-1]
        scale, rotation = strengths.sum() / max((source**2).sum(), 1e-30), left @ right
        move = _Similarity(scale, rotation, (fixes - scale * centres @ rotation.T)[kept].mean(0))
        errors = np.linalg.norm(move(centres) - fixes, axis=1)
    # A rotation is fixed by one direction less than there are dimensions.
    spread = 2 * np.linalg.svd(move.scale * source, compute_uv=False)[-2] / math.sqrt(len(source))
    is_wide = spread > _WIDE_SPREAD and len(rotation) == 2  # Rough fixes must not tilt the scene.
    least = np.median(errors) * (_WIDE_SPREAD_PER_ERROR if is_wide else _SPREAD_PER_ERROR)
    return move if spread > max(_LEAST_SPREAD, least) else None
