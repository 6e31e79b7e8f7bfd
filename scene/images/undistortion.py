"""Resampling a photo from any lens into the pinhole views that are trained on."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch.nn.functional import grid_sample

from scene.images.lenses import PANORAMA, Calibration

# Each face of a panorama's cube: its right, down and forward axes in the panorama's frame.
CUBE_FACES = {
    "front": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "right": ((0, 0, -1), (0, 1, 0), (1, 0, 0)),
    "back": ((-1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "left": ((0, 0, 1), (0, 1, 0), (-1, 0, 0)),
    "up": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "down": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
_BAND_PIXELS = 1 << 16


@dataclass(frozen=True)
class Warp:
    """From a photo of `source`'s size and lens to the pinhole `target` at the same place."""

    source: Calibration
    target: Calibration
    face: str = "front"

    def locate(self, columns: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where target pixels lie on the photo ([..., 2], from -1 to 1), and whether they do."""
        target, source = self.target, self.source
        x, y = (columns + 0.5 - target.cx) / target.fx, (rows + 0.5 - target.cy) / target.fy
        rays = (x * a + y * b + c for a, b, c in zip(*CUBE_FACES[self.face], strict=True))
        places = 2 * np.stack(source.project(*rays), axis=-1) / source.size - 1
        seen = (np.abs(places) <= 1).all(axis=-1) & (np.hypot(x, y) <= _reach(self))
        return np.where(seen[..., None], places, np.nan_to_num(places).clip(-1, 1)), seen

    def sample(self, plane: np.ndarray, mode: Literal["bicubic", "nearest"]) -> np.ndarray:
        """One plane of the photo as the target sees it, in float32."""
        values = torch.from_numpy(plane.astype(np.float32))[None, None]
        grid = torch.from_numpy(_maps(self)[0])[None]
        return grid_sample(values, grid, mode, "border", align_corners=False)[0, 0].numpy()

    @property
    def seen(self) -> np.ndarray:
        """[H, W] bool: the target pixels that the photo covers."""
        return _maps(self)[1]

    @property
    def leaves_gaps(self) -> bool:
        return _leaves_gaps(self)


@functools.lru_cache(maxsize=1024)
def _reach(warp: Warp) -> float:
    """The radius at which a polynomial lens folds back and would show the picture again."""
    source, target = warp.source, warp.target
    if source.model == PANORAMA:
        return np.inf
    corner = np.hypot(
        max(target.cx, target.width - target.cx) / target.fx,
        max(target.cy, target.height - target.cy) / target.fy,
    )
    radii = np.linspace(0, corner, 256)
    u, v = source.project(radii * 0.5**0.5, radii * 0.5**0.5, np.ones_like(radii))
    with np.errstate(invalid="ignore", over="ignore"):
        folds = np.flatnonzero(~(np.diff(u / source.fx + v / source.fy) > 0))
    return float(radii[folds[0]]) if len(folds) else np.inf


@functools.lru_cache(maxsize=1024)
def _leaves_gaps(warp: Warp) -> bool:
    """Gaps begin at the border, so a few points along it tell."""
    along, ends = np.tile(np.linspace(0, 1, 65), 2), np.repeat([0.0, 1.0], 65)
    columns = np.concatenate([along, ends]) * (warp.target.width - 1)
    rows = np.concatenate([ends, along]) * (warp.target.height - 1)
    return not warp.locate(columns, rows)[1].all()


@functools.lru_cache(maxsize=len(CUBE_FACES))
def _maps(warp: Warp) -> tuple[np.ndarray, np.ndarray]:
    width, height = warp.target.size
    places, seen = np.empty((height, width, 2), np.float32), np.empty((height, width), bool)
    step = _BAND_PIXELS // width + 1
    for start in range(0, height, step):
        band = slice(start, start + step)
        places[band], seen[band] = warp.locate(np.arange(width), np.arange(height)[band, None])
    return places, seen
