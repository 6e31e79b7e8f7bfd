"""--sky: find the sky in the photos, and keep it far away.

Nothing in a smooth sky tells its depth, so left alone it is painted by blobs among the rooftops.
Instead it gets two shells of ordinary Gaussians. The outer one, the backdrop, covers the whole sky
and never changes: it would learn the colours of whatever stands before it. The inner one starts
where photos show sky, and trains like the rest of the model. Near Gaussians in the sky are removed.

The shells come halfway through densification. A sky that is there from the start gives roofs worse
edges: on one outdoor scene that cost 1 dB.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import POSITION, SCALE, RawGaussians
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.sh import rgb_to_sh
from scene import backdrop
from scene.geometry import evenly_chosen, intrinsics_of, rig_of
from scene.images.photos import decode_planes, map_views
from scene.view import View
from splatwright.training.density import rows
from splatwright.training.density.rows import Reserve
from splatwright.training.distributed.team import Team

_FIRST_VIEWS, _MOST_VIEWS = 16, 64  # the first spare a capture without sky the rest
_SIDE = 256  # of the square to which photos are shrunk
_EDGE = 8  # of 255, between neighbouring pixels
_BRIGHT, _BLUE = 200, 40  # of 255: the blue channel of a white sky, and its lead in a blue one
_OUTSHINES = 1.5  # a white sky does so to the rest of its photo, unlike a white room's ceiling
_HORIZON = math.sin(math.radians(-5))  # allows for a hilltop, and for an error in "up"
_SECTORS, _MOST_POINTS, _STRAYS = 72, 8192, 0.03  # for the points' skyline
_LEAST_SHARE = 0.01  # of all pixels

_CLIPPED, _GLARE = 253, 330  # a clipped sky is brighter than white, and must stay white if dimmed
_DISTANCE = 10  # of the inner shell, in sizes of the scene
_BEYOND = 1.3  # the backdrop's distance, as a multiple of that
_NEAR = 0.5  # likewise: what is nearer may not paint the sky
_PHOTOS_TO_REMOVE = 2  # in which a Gaussian lies in the sky
_TURNS_BETWEEN_CLEARINGS = 8
_PAIRS_AT_ONCE = 1 << 22
_FROZEN = 1e8  # as Adam's second moment, which gradients never come near


class Sky:
    """The sky's pixels in a sample of the training views, and the shells that they colour."""

    def __init__(
        self, views: list[View], photos: np.ndarray, masks: np.ndarray, points: np.ndarray
    ) -> None:
        """`photos` [V, 3, S, S] and `masks` [V, S, S] are those of the shrunk `views`."""
        self.share = float(masks.mean())
        positions = np.array([view.position for view in views])
        centre = positions.mean(0)
        distances = np.linalg.norm(points - centre, axis=1)
        usual, farthest = np.quantile(distances, [0.5, 0.995]).tolist()
        size = max(usual, float(np.linalg.norm(positions - centre, axis=1).max()))
        self.distance = min(max(_DISTANCE * size, farthest), 4 * _DISTANCE * size)

        shown = np.asarray(masks.any((1, 2)))
        self._centre, self._masks = _tensor(centre), torch.from_numpy(masks[shown])
        cameras = [view.pinhole for view, has_sky in zip(views, shown, strict=True) if has_sky]
        lenses = intrinsics_of(cameras)
        self._matrices = _tensor(lenses @ np.array([c.world_to_camera for c in cameras]))
        self._frozen: GaussianState | None = None

        up = rig_of([view.pinhole for view in views]).up
        self._directions = directions = _tensor(backdrop.directions(up))
        pixels, is_sky = self._in_photos(self._centre + self.distance * directions)
        samples = _tensor(photos[shown]).flatten(2).gather(2, pixels[:, None].expand(-1, 3, -1))
        samples = samples.where(samples < _CLIPPED, _GLARE)
        counts = is_sky.sum(0)
        self._is_seen = seen = counts > 0
        colors = ((samples * is_sky[:, None]).sum(0) / counts / 255).T[seen]
        # Where no photo shows it, the sky blends the nearest parts that one does.
        gaps = (1 - directions @ directions[seen].T).clamp(min=backdrop.SPACING**2 / 8)
        weights = counts[seen] / gaps**2
        self._colors = weights @ colors / weights.sum(1, keepdim=True)

    @property
    def count(self) -> int:
        """The Gaussians of both shells, at the start."""
        return backdrop.COUNT + int(self._is_seen.sum())

    def hold(
        self, state: GaussianState, turn: int, cap: int | None, reserve: Reserve, team: Team
    ) -> None:
        """Lay both shells at turn 0. Every few turns, clear the sky and lay the backdrop afresh."""
        for name in ("_centre", "_masks", "_matrices"):
            setattr(self, name, getattr(self, name).to(state.device))
        positions = state.current_geometry(POSITION)
        reach = (positions - self._centre).norm(dim=1) / self.distance
        if turn == 0:  # what the backdrop would hide is drawn in
            shares = 1 / reach.clamp(min=1)[:, None]
            everyone = slice(0, state.count)
            state.shift_geometry(POSITION, everyone, (shares - 1) * (positions - self._centre))
            state.shift_geometry(SCALE, everyone, shares.log())
            reach.clamp_(max=1)
        is_backdrop = reach > (1 + _BEYOND) / 2
        if turn % _TURNS_BETWEEN_CLEARINGS:  # without statistics, it neither fades nor splits
            state.statistics[: state.count] *= ~is_backdrop[:, None]
            return
        pieces = positions.split(_PAIRS_AT_ONCE // len(self._masks))
        photos = torch.cat([self._in_photos(piece)[1].sum(0) for piece in pieces])
        rows.remove(state, is_backdrop | ((reach < _NEAR) & (photos >= _PHOTOS_TO_REMOVE)))

        def shard(shell: RawGaussians, square: float) -> GaussianState:
            own = shell.map(lambda values: values[team.rank :: team.size])
            moments = own.map(torch.zeros_like), own.map(lambda v: torch.full_like(v, square))
            return GaussianState.from_raw(own, state.schedule, state.device, state.step, moments)

        if turn == 0:
            inner = self._shell(1, state.sh_degree).map(lambda values: values[self._is_seen])
            rows.add(state, shard(inner, 0), cap, reserve, team)
        self._frozen = self._frozen or shard(self._shell(_BEYOND, state.sh_degree), _FROZEN)
        self._frozen.last_update.fill_(state.step)
        rows.add(state, self._frozen, cap, reserve, team)

    def _shell(self, reach: float, sh_degree: int) -> RawGaussians:
        count, distance = len(self._directions), reach * self.distance
        return RawGaussians(
            xyz=self._centre.cpu() + distance * self._directions,
            features_dc=rgb_to_sh(self._colors)[:, None],
            features_rest=self._colors.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
            opacity=self._colors.new_full((count, 1), backdrop.OPACITY).logit(),
            scaling=self._colors.new_full((count, 3), math.log(backdrop.WIDTH * distance)),
            rotation=self._colors.new_tensor([1, 0, 0, 0]).repeat(count, 1),
        )

    def _in_photos(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixel [V, N] of each position in each photo, and whether it is sky there."""
        side = self._masks.shape[1]
        x, y, z = rows.transformed(self._matrices[:, :, None], positions).unbind(1)
        x, y = x / z, y / z
        is_framed = (z > 0) & (x.minimum(y) >= 0) & (x.maximum(y) < side)
        pixels = (y.floor_() * side + x.floor_()).where(is_framed, 0).long()
        return pixels, is_framed & self._masks.flatten(1).gather(1, pixels)


def find_sky(
    views: Sequence[View], points: np.ndarray, are_random: bool = False, is_forced: bool = False
) -> Sky | None:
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
    sky = Sky(small, photos, masks, points)
    return sky if sky.count > backdrop.COUNT else None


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
    is_white = (blue >= max(_BRIGHT, min(_OUTSHINES * usual, _CLIPPED))) & (blue >= red - _EDGE)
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


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")
