"""The space just ahead of each camera, well short of anything that the solver found there.

Nothing tells the depth of a plain surface, such as the table under an object. Its Gaussians drift
towards the cameras, where each can mimic one photo's shading, and fog the views beside that one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scene.view import View
from splatwright.training.density.rows import lengths, transformed

_CAMERAS_A_ROUND = 8  # They take turns, since fog needs many rounds to gather.
_MOST_POINTS, _PAIRS_AT_ONCE = 1 << 15, 1 << 21
_MARGIN = 1.2  # widens a field of view
_STRAY_POINTS = 2  # before a camera, which do not count as a surface
_FREE_SHARE = 0.5  # of the way to the nearest surface, and at most of the usual distance
# A plain subject may have no points either. But many cameras frame it, or they do from all around.
_MANY_CAMERAS = 1 / 3
_ALL_AROUND = 0.85  # the length of the mean of their directions, at most
# A Gaussian that is large beside its distance smears over a view whose side it passes.
_LARGEST_SCALE = 0.4  # of its distance from the nearest camera
_LEAST_GIANT = 0.08  # of the usual distance


class NearSpace:
    def __init__(self, views: Sequence[View], points: np.ndarray, distance: float) -> None:
        """`distance` is that from which the scene is usually seen."""
        self._distance = distance
        # [3, views, 4], scaled so that a camera frames what has |x| and |y| below z.
        frames = np.stack([_frame(view) for view in views], 1)
        cloud = points[:: len(points) // _MOST_POINTS + 1]
        self._tensors = [
            torch.tensor(np.array(values), dtype=torch.float32, device="cpu")
            for values in (frames, [view.position for view in views], cloud)
        ]

    def fog(self, positions: Tensor, turn: int) -> Tensor:
        """Mark [N] the positions that lie before one of the cameras whose turn it is."""
        self._tensors = [tensor.to(positions.device) for tensor in self._tensors]
        frames, centres, cloud = self._tensors
        turns = -(-len(centres) // _CAMERAS_A_ROUND)
        due = frames[:, turn % turns :: turns]
        nearest = _depths(due, cloud).topk(min(_STRAY_POINTS + 1, len(cloud)), 0, False).values[-1]
        # A camera that sees no points says nothing of what is near.
        reach = _FREE_SHARE * nearest.nan_to_num(posinf=0).clamp(max=self._distance)
        pieces = positions.split(_PAIRS_AT_ONCE // _CAMERAS_A_ROUND)
        is_fog = torch.cat([(_depths(due, piece) < reach).any(1) for piece in pieces])
        if len(suspects := is_fog.nonzero()[:, 0]):
            for rows in suspects.split(_PAIRS_AT_ONCE // len(centres) + 1):
                is_fog[rows] = ~_is_subject(positions[rows], frames, centres)
        return is_fog

    def giants(self, positions: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows whose `sizes` may be too large, and the largest scale of each."""
        centres, least = self._tensors[1].to(positions.device), _LEAST_GIANT * self._distance
        rows = (sizes > least).nonzero()[:, 0]
        pieces = positions[rows].split(_PAIRS_AT_ONCE // len(centres) + 1)
        distances = torch.cat([lengths(piece[:, None] - centres).amin(1) for piece in pieces])
        return rows, (_LARGEST_SCALE * distances).clamp_(min=least)


def _frame(view: View) -> np.ndarray:
    camera = view.pinhole
    half = np.array([[camera.width / 2], [camera.height / 2]])
    lens = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy]]) - half * [0, 0, 1]
    return np.vstack([lens / (_MARGIN * half), [0, 0, 1]]) @ camera.world_to_camera


def _depths(frames: Tensor, positions: Tensor) -> Tensor:
    """Return [positions, cameras], infinite where the camera does not frame the position."""
    x, y, z = transformed(frames[:, None], positions[:, None])
    return z.where(torch.maximum(x.abs_(), y.abs_()) < z, torch.inf)


def _is_subject(positions: Tensor, frames: Tensor, centres: Tensor) -> Tensor:
    is_framed = _depths(frames, positions).isfinite()
    rays, cameras = positions[:, None] - centres, is_framed.sum(1)
    rays *= (is_framed / lengths(rays).clamp(min=1e-30))[..., None]
    is_surrounded = lengths(rays.sum(1)) < _ALL_AROUND * cameras
    return is_surrounded | (cameras > _MANY_CAMERAS * len(centres))
