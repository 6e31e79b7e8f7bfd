"""The space just ahead of the cameras' path, in the gaps where no photo was taken.

A surface that photos show only from afar trains into a deep haze, since no photo tells its depth
closely. Each photo clears the haze from before its own camera, but between two cameras it stays,
and fogs the whole view. Whoever walked from the one to the other had a clear view there too.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.views import PinholeView
from scene.geometry import looking, quaternion_of, rotation_of
from scene.view import View
from splatwright.training.density.rows import transformed

_NEIGHBOURS = 8  # cameras that may be next on the path
_LEAST_ALIGNMENT = 0.5  # cosine between the directions of two such cameras
_MOST_STATIONS, _MOST_POINTS = 160, 1 << 15
_PAIRS_AT_ONCE = 1 << 22
_CELLS_A_SIDE = 48
_STRAY_POINTS = 2  # before a station, which do not count as a surface
_MARGIN = 1.2  # widens a station's field of view

# Shares of the distance from which the scene is usually seen.
_STRIDE = 0.03  # between stations
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 0.5
_FREE_DEPTH = 0.1
_SETBACK = 0.01  # the path is not quite straight

_FREE_SHARE = 0.4  # of the way to the nearest surface
_LARGEST_SCALE = 0.14  # of a Gaussian's distance; a larger one may reach a view from beside it


class FreeSpace:
    """Stations along each gap, each with a short frustum that holds none of the scene's points."""

    def __init__(self, views: Sequence[View], points: np.ndarray, distance: float) -> None:
        """`distance` is that from which the scene is usually seen."""
        self._stride, self._setback = _STRIDE * distance, _SETBACK * distance
        gaps = [
            _stations(views[first], views[second], int(length / self._stride) + 2)
            for length, first, second in sorted(_links(views), reverse=True)
            if _SHORTEST_GAP < length / distance < _LONGEST_GAP
        ]
        self.gaps = sum(total <= _MOST_STATIONS for total in accumulate(map(len, gaps)))
        if not self.gaps:
            return
        stations = [station for gap in gaps[: self.gaps] for station in gap]

        def tensor(values: object) -> Tensor:
            return torch.tensor(np.array(values), dtype=torch.float32, device="cpu")

        self._positions = tensor([station.position for station in stations])
        self._poses = tensor([station.world_to_camera for station in stations]).transpose(0, 1)
        self._slopes = tensor(list(map(_slopes, stations))).T
        cloud = np.array(points[:: len(points) // _MOST_POINTS + 1].T, np.float32, order="C")
        nearest = map(partial(self._nearest, cloud, _FREE_DEPTH / _FREE_SHARE * distance), stations)
        self._depths = _FREE_SHARE * tensor(list(nearest))
        corners = (self._depths * self._slopes + self._stride).square().sum(0) + self._depths**2
        self._reach = float(corners.max().sqrt())
        self._distances: _DistanceGrid | None = None  # made on the Gaussians' device

    def fog(self, positions: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows near the path, whether each is in the free space, and its largest scale.

        `sizes` are the Gaussians' largest scales now.
        """
        if self._distances is None:
            for name in ("_positions", "_poses", "_slopes", "_depths"):
                setattr(self, name, getattr(self, name).to(positions.device))
            self._distances = _DistanceGrid(self._positions, 2 * self._reach)
        distances = self._distances.at_least(positions)
        rows = (distances < (sizes / _LARGEST_SCALE).clamp_(min=self._reach)).nonzero()[:, 0]
        is_inside, clearances = [], []
        for piece in positions[rows].split(_PAIRS_AT_ONCE // len(self._positions)):
            x, y, z = self._in_stations(piece)
            is_framed = self._in_frustum(x, y, z, self._slopes) & (z > -self._setback)
            is_inside.append((is_framed & (z < self._depths)).any(1))
            is_ahead = z > -self._stride
            clearances.append((x * x + y * y + z * z).where(is_ahead, torch.inf).amin(1).sqrt())
        return rows, torch.cat(is_inside), _LARGEST_SCALE * torch.cat(clearances)

    def _nearest(self, cloud: np.ndarray, limit: float, station: PinholeView) -> float:
        """Return the depth, up to `limit`, of the nearest surface in a station's frustum."""
        turn, shift = np.hsplit(station.world_to_camera.astype(np.float32), [3])
        z = turn[2] @ cloud + shift[2]
        x, y, z = turn @ cloud[:, (z > self._setback) & (z < limit)] + shift
        depths = np.sort(z[self._in_frustum(x, y, z, _slopes(station))])
        return float(depths[_STRAY_POINTS]) if len(depths) > _STRAY_POINTS else limit

    def _in_stations(self, positions: Tensor) -> Tensor:
        """Return x, y and z [3, positions, stations] in each station's own axes."""
        return transformed(self._poses[:, None], positions[:, None])

    def _in_frustum(self, x: Any, y: Any, z: Any, slopes: Any) -> Any:
        """Takes tensors, or NumPy's arrays."""
        (across, down), padding = slopes, self._stride / 2  # so that neighbours' frusta meet
        return (abs(x) < across * z + padding) & (abs(y) < down * z + padding)


class _DistanceGrid:
    """The distance from each cell of a box around some points to the nearest of them."""

    def __init__(self, points: Tensor, margin: float) -> None:
        self._low = points.amin(0) - margin
        self._cell = (points.amax(0) + margin - self._low) / _CELLS_A_SIDE
        middles = torch.arange(0.5, _CELLS_A_SIDE, device=points.device)[:, None, None]
        gaps = ((self._low + middles * self._cell - points).abs() - self._cell / 2).clamp(min=0)
        x, y, z = (gaps * gaps).unbind(2)
        slabs = [(some[:, None, None] + y[:, None] + z).amin(3) for some in x.split(4)]
        self._distances = torch.cat(slabs).sqrt()

    def at_least(self, positions: Tensor) -> Tensor:
        """Return a lower bound on each position's distance from the points."""
        cells = (positions - self._low).div_(self._cell).nan_to_num_().clamp_(0, _CELLS_A_SIDE - 1)
        return self._distances[cells.long().unbind(1)]


def _slopes(station: PinholeView) -> tuple[float, float]:
    return _MARGIN / 2 * station.width / station.fx, _MARGIN / 2 * station.height / station.fy


def _links(views: Sequence[View]) -> list[tuple[float, int, int]]:
    """Return the distance and indices of cameras that face alike and have none between them."""
    positions = torch.from_numpy(np.array([view.position for view in views], float))
    forward = torch.from_numpy(np.array([view.rotation[:, 2] for view in views], float))
    everyone = torch.arange(len(views), device="cpu")
    links: list[tuple[float, int, int]] = []
    for rows in everyone.split(_PAIRS_AT_ONCE // len(views) + 1):
        distances = torch.cdist(positions[rows], positions)
        distances[forward[rows] @ forward.T < _LEAST_ALIGNMENT] = torch.inf
        distances[rows - rows[0], rows] = torch.inf
        lengths, near = distances.topk(min(_NEIGHBOURS, len(views)), largest=False)
        detours = torch.cdist(positions[near], positions[near]).maximum(lengths[:, None])
        is_link = (detours.amin(2) >= lengths) & lengths.isfinite()
        first, second = rows[:, None].expand_as(near)[is_link], near[is_link]
        links += zip(lengths[is_link].tolist(), first.tolist(), second.tolist(), strict=True)
    return list({frozenset(link[1:]): link for link in links}.values())


def _stations(first: View, second: View, count: int) -> list[PinholeView]:
    """Return cameras at even steps strictly between two views."""
    start, end = quaternion_of(first.rotation), quaternion_of(second.rotation)
    end = end if start @ end > 0 else -end
    return [
        looking(
            first.pinhole,
            first.position + share * (second.position - first.position),
            rotation_of(start + share * (end - start)).T,
        )
        for share in np.arange(1, count - 1) / (count - 1)
    ]
