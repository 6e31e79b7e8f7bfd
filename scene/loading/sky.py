"""Finding the sky in the photos: smooth, blue or bright, open at the top, and above the points."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from scene import backdrop
from scene.geometry import evenly_chosen, rig_of
from scene.images.photos import decode_planes, map_views
from scene.view import View

CLIPPED = 253  # of 255
_FIRST_VIEWS, _MOST_VIEWS = 16, 64  # the first spare a capture without sky the rest
_SIDE = 256  # of the square to which photos are shrunk
_EDGE = 8  # of 255, between neighbouring pixels
_BRIGHT, _BLUE = 200, 40  # of 255: the blue channel of a white sky, and its lead in a blue one
_OUTSHINES = 1.5  # a white sky does so to the rest of its photo, unlike a white room's ceiling
_HORIZON = math.sin(math.radians(-5))  # allows for a hilltop, and for an error in "up"
_SECTORS, _MOST_POINTS, _STRAYS = 72, 8192, 0.03  # for the points' skyline
_LEAST_SHARE = 0.01  # of all pixels


class SkyPixels(NamedTuple):
    views: list[View]  # a sample, shrunk to squares
    photos: np.ndarray  # [V, 3, S, S]
    masks: np.ndarray  # [V, S, S], true in the sky
    points: np.ndarray  # of what stands below it


def find_sky(
    views: Sequence[View], points: np.ndarray, are_random: bool = False, is_forced: bool = False
) -> SkyPixels | None:
    """Return the sky of these training views, if they show one. A forced one has any colour."""
    if any(view.has_alpha for view in views):
        return None
    side = min(_SIDE, *(min(view.pinhole.width, view.pinhole.height) for view in views))
    chosen = [views[index] for index in evenly_chosen(len(views), _MOST_VIEWS)]
    small = [replace(view, size=(side, side), depth=None) for view in chosen]
    axes = backdrop.axes(rig_of([view.pinhole for view in small]).up)
    few = points[:0] if are_random else points[:: len(points) // _MOST_POINTS + 1]
    look = cache(lambda index: _look(small[index], axes, few, is_forced))

    def look_at(indices: list[int]) -> Iterator[np.ndarray]:
        sample = [small[index] for index in indices]
        found = map_views(lambda place: look(indices[place]), sample, None)
        return map(np.array, zip(*found, strict=True))

    for count in (_FIRST_VIEWS, _MOST_VIEWS):
        photos, masks, walls = look_at(evenly_chosen(len(small), count))
        if masks.mean() <= (0 if is_forced else max(_LEAST_SHARE, walls.mean())):
            return None
    return SkyPixels(small, photos, masks, points)


def _look(
    view: View, axes: np.ndarray, points: np.ndarray, is_forced: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the photo, its sky, and its walls: like sky, but down to the ground or under points.

    The rows of `axes` are up and two level directions.
    """
    planes, camera = decode_planes(view, draft=True), view.pinhole
    photo = np.array(planes.color)
    red, green, blue = colors = photo.astype(np.int16)
    usual = np.median(np.append(green[blue < _BRIGHT][::16], 0))
    is_white = (blue >= max(_BRIGHT, min(_OUTSHINES * usual, CLIPPED))) & (blue >= red - _EDGE)
    is_like = is_white | ((blue >= red + _BLUE) & (blue >= green) & (green >= red)) | is_forced
    is_hidden = np.zeros_like(is_like) if planes.mask is None else planes.mask < 255
    is_like &= ~is_hidden
    is_like[1:] &= abs(np.diff(colors, axis=1)).max(0) < _EDGE
    is_like[:, 1:] &= abs(np.diff(colors, axis=2)).max(0) < _EDGE
    is_like = _shrunk(is_like)
    if not (is_hidden.any() or is_like[[0, -1]].any() or is_like[:, [0, -1]].any()):
        return photo, np.zeros_like(is_like), np.zeros_like(is_like)

    x = (np.arange(camera.width) + 0.5 - camera.cx) / camera.fx
    y = (np.arange(camera.height) + 0.5 - camera.cy) / camera.fy
    turn = axes @ view.rotation
    heights, sectors = _bearings(turn @ np.stack(np.broadcast_arrays(x, y[:, None], 1), axis=1))
    # The sky is open: it leaves the frame upwards.
    padded = np.pad(heights, 1, mode="reflect", reflect_type="odd")
    rises = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    rims: tuple[Any, ...] = np.s_[0, :], np.s_[-1, :], np.s_[:, 0], np.s_[:, -1]
    is_top = np.zeros_like(is_like)
    for side, rim in enumerate(rims):
        is_top[rim] |= np.argmax([rise[rim] for rise in rises], axis=0) == side
    if is_hidden.any():  # past a blank border
        is_top |= ~_shrunk(_shrunk(_shrunk(~_spread(is_top, is_hidden))))
    if not (is_open := _spread(is_top, is_like)).any():
        return photo, is_open, is_open
    skyline = _skyline(*_bearings(axes @ (points - view.position).T))
    is_wall = _spread(heights < _HORIZON, is_open) | (is_open & (heights < skyline[sectors]))
    return photo, is_open & ~is_wall, is_wall


def _bearings(rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sine of the elevation, and the sector of the compass, of rays [..., 3, N]."""
    up, east, north = np.moveaxis(rays, -2, 0)
    sectors = (np.arctan2(east, north) / (2 * np.pi) + 1) * _SECTORS
    lengths = np.sqrt(up * up + east * east + north * north)
    return up / lengths.clip(1e-30), sectors.astype(int) % _SECTORS


def _skyline(heights: np.ndarray, sectors: np.ndarray) -> np.ndarray:
    """Return how high the points reach in each sector, but for a few strays."""
    counts = np.bincount(sectors, minlength=_SECTORS)
    strays = 1 + (_STRAYS * counts).astype(int)
    ordered = np.append(heights[np.lexsort((heights, sectors))], -1)
    return np.asarray(ordered[np.where(counts > strays, counts.cumsum() - 1 - strays, -1)])


def _shrunk(mask: np.ndarray) -> np.ndarray:
    """Return the mask without the pixels that have a neighbour outside it."""
    mask = np.pad(mask, 1, mode="edge")
    mask = mask[:-2] & mask[1:-1] & mask[2:]
    return np.asarray(mask[:, :-2] & mask[:, 1:-1] & mask[:, 2:])


def _spread(seeds: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return the parts of the region that hold a seed, by filling rows and columns in turn."""
    reached = seeds & region
    for _ in range(4 * reached.any()):
        runs = np.cumsum(~region | (np.arange(region.shape[1]) == 0)).reshape(region.shape)
        has_seed = np.zeros(runs[-1, -1] + 1, bool)
        has_seed[runs[reached]] = True
        reached, region = (has_seed[runs] & region).T, region.T
    return reached
