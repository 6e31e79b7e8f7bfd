"""Things that stand still, but that the model lacks: the visual hulls of the photos' error patches.

A solver finds no points on a plain thing, and no Gaussian may lie near enough to grow into it. It
then looks like a passer-by, except that nearly every photo of its place shows it.

All this is in NumPy: it is rare and small, and torch would wake all its threads for it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.sh import rgb_to_sh
from scene.geometry import evenly_chosen, intrinsics_of
from scene.images.photos import decode_planes, map_views
from scene.view import View

_FEWEST_RAYS, _MOST_RAYS, _RAYS_A_CORE = 32, 512, 16  # a core of the mean photo
_STRAY_POINTS = 24  # that may pass by chance
# Multiples of the distance from which the scene is usually seen. The last stands for the sky's.
_DEPTHS = np.append(np.geomspace(0.05, 4, 63), 100).astype(np.float32)
_DEEPEST = 2.5  # a hull's far depth over its near one; more, and the photos do not tell its place
_LEAST_PHOTOS, _LEAST_SHARE = 12, 0.75  # that show it, and their share of those that frame it
_VIEWS_AT_ONCE = 16
_UNLUCKY = 3  # photos by which a point may trail that share, and still be tried in the next ones
_MOST_PHOTOS = 48  # that are read for its colour
_SAME_COLOR = 0.1  # of full brightness
_OPACITY = 0.5


class Hull(NamedTuple):
    positions: np.ndarray  # [N, 3]
    sizes: np.ndarray  # [N], of the cell in which each was found
    colors: np.ndarray  # [N, 3], from 0 to 1

    def gaussians(self, sh_degree: int) -> RawGaussians:
        xyz, sizes, colors = (torch.from_numpy(values).float() for values in self)
        return RawGaussians(
            xyz=xyz,
            features_dc=rgb_to_sh(colors)[:, None],
            features_rest=xyz.new_zeros(len(xyz), (sh_degree + 1) ** 2 - 1, 3),
            opacity=xyz.new_full((len(xyz), 1), _OPACITY).logit(),
            scaling=sizes.log()[:, None].repeat(1, 3),
            rotation=xyz.new_tensor([1, 0, 0, 0]).repeat(len(xyz), 1),
        )


def find_hull(views: list[View], cores: np.ndarray, patches: np.ndarray, distance: float) -> Hull:
    """Return points on the rays through `cores` that lie in the `patches` of nearly every photo.

    Both mark cells [views, side, side].
    """
    side = cores.shape[1]
    small = [replace(view, size=(side, side), depth=None) for view in views]
    cameras = [view.pinhole for view in small]
    lenses = intrinsics_of(cameras)
    matrices = lenses @ np.array([c.world_to_camera for c in cameras])

    cells = np.argwhere(cores)
    count = min(_FEWEST_RAYS + _RAYS_A_CORE * len(cells) // len(views), _MOST_RAYS)
    sources, y, x = cells[np.random.default_rng(0).permutation(len(cells))[:count]].T
    pixels = np.stack([x + 0.5, y + 0.5, np.ones(len(x))], 1)[..., None]
    rays = np.linalg.solve(matrices[sources, :, :3], pixels).swapaxes(1, 2)
    centres, depths = np.array([view.position for view in views]), distance * _DEPTHS
    points = centres[sources, None] + rays * depths[:, None]
    sizes = depths / lenses[sources, :1, 0]

    is_inside = _agreed(matrices, patches, points.reshape(-1, 3)).reshape(sizes.shape)
    nearest = np.where(is_inside, _DEPTHS, np.inf).min(1)
    farthest = np.where(is_inside, _DEPTHS, 0).max(1)
    is_inside[farthest >= (_DEEPEST * nearest).clip(max=_DEPTHS[-1])] = False
    is_inside &= is_inside.sum() > _STRAY_POINTS
    points, sizes = points[is_inside], sizes[is_inside]
    colors = _colors(small, matrices, patches, points) if len(points) else points
    is_still = np.isfinite(colors[:, 0])
    is_still &= is_still.sum() > _STRAY_POINTS
    return Hull(points[is_still], sizes[is_still], colors[is_still])


def _agreed(matrices: np.ndarray, patches: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Mark the points that lie in a patch of nearly every photo that frames them."""
    left, (framed, shown) = np.arange(len(points)), np.zeros((2, len(points)), int)
    turns = -(-len(matrices) // _VIEWS_AT_ONCE)
    for turn in range(turns):
        _, is_framed, is_shown = _looked_up(
            matrices[turn::turns], patches[turn::turns], points[left]
        )
        framed[left] += is_framed.sum(0)
        shown[left] += is_shown.sum(0)
        left = left[shown[left] + _UNLUCKY >= _LEAST_SHARE * framed[left]]
    return np.asarray(shown >= (_LEAST_SHARE * framed).clip(min=_LEAST_PHOTOS))


def _colors(
    views: list[View], matrices: np.ndarray, patches: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return the points' colours, or NaN where the photos disagree, as they do on a crowd."""
    showing = [
        i for i in range(len(views)) if _looked_up(matrices[[i]], patches[[i]], points)[2].any()
    ]
    chosen = [showing[index] for index in evenly_chosen(len(showing), _MOST_PHOTOS)]
    sample = [views[index] for index in chosen]
    photos = map_views(lambda index: decode_planes(sample[index], draft=True).color, sample, None)
    cells, _, is_shown = _looked_up(matrices[chosen], patches[chosen], points)
    samples = np.take_along_axis(np.reshape([*photos], (len(chosen), 3, -1)), cells[:, None], 2)
    seen = np.ma.masked_array(samples / 255, np.broadcast_to(~is_shown[:, None], samples.shape))
    colors = np.ma.median(seen, 0)
    is_same = np.ma.median(abs(seen - colors).mean(1), 0).filled(np.inf) < _SAME_COLOR
    return np.where(is_same, colors.data, np.nan).T


def _looked_up(
    matrices: np.ndarray, patches: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return [views, points] thrice: the cell, and whether it is framed, and in a patch."""
    side, matrices = patches.shape[1], matrices.astype(np.float32)
    x, y, z = (matrices[..., :3] @ points.T.astype(np.float32) + matrices[..., 3:]).swapaxes(0, 1)
    is_framed = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < side * z)
    z = np.where(is_framed, z, np.inf)
    cells = ((y / z).astype(int) * side + (x / z).astype(int)).clip(max=side * side - 1)
    is_patch = np.take_along_axis(patches.reshape(len(patches), -1), cells, 1)
    return cells, is_framed, is_framed & is_patch
