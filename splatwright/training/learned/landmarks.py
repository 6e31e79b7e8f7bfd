"""Placing cameras by the scene's points, which a solver triangulated from spots in the photos.

The photos alone leave model and cameras free to bend together by about a pixel. The points hold
the input's frame to a quarter of that. Most come without tracks, so each is paired with every spot
near its projection: false pairs scatter evenly, and true ones agree on one correction. A spot
among many points counts for less, or the subject's dense points would outvote all the others.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, max_pool2d, pad
from torch.nn.utils.rnn import pad_sequence

from diff_gaussian_rasterization.poses import POSE, UNKNOWNS, ZOOM
from diff_gaussian_rasterization.views import PinholeView
from scene.images.photos import decoded, layout_of
from scene.view import View

_MOST_PIXELS, _MOST_POINTS, _MOST_PAIRS, _VIEWS_AT_ONCE = 2_500_000, 500_000, 16_384, 32
_LUMA = (0.3, 0.59, 0.11)
_PIXELS_A_SPOT = 200  # only the strongest spots are kept
# All in pixels.
_BLURS = (1.2, 1.6, 2.1, 2.8, 3.7)  # spots are the peaks of their differences
_REACH = 4  # from a projection to its spot
_TOLERANCES = (0.8,) * 4 + (0.5,) * 8 + (0.3,) * 8  # of a fit's steps
_AGREEING, _RING = 0.6, (1.2, 2.0)  # the ring shows how many pairs agree by chance

_MANY_PARTNERS = 16  # a spot with more is left out, unless most have
_PIECE = 256  # pairs
_ZOOMS = np.linspace(-0.012, 0.012, 17)
_OVERSTEP = 1.8  # false pairs hold a step back
_LEAST_AGREEING = (1.7, 40)  # times as many as by chance, and so many more


def place(
    views: Sequence[View], points: np.ndarray, device: torch.device, with_zoom: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each view's correction [V, 7], and whether the points agree on it [V].

    The views must be right to a few pixels already.
    """
    places = torch.from_numpy(points[:: len(points) // _MOST_POINTS + 1]).to(device)

    def pairs_of(view: View, pixels: np.ndarray) -> Tensor:
        color = layout_of(view).planes(torch.from_numpy(pixels).to(device)).color
        luma = (color * places.new_tensor(_LUMA)[:, None, None]).sum(dim=0, keepdim=True)
        shrink = int(np.ceil(np.sqrt(luma.numel() / _MOST_PIXELS)))
        return _pairs(view.pinhole.shrunk(shrink), places, _spots(avg_pool2d(luma, shrink)))

    views = [view.for_scoring() for view in views]
    pairs, parts = map(pairs_of, views, decoded(views)), []
    while some := list(islice(pairs, _VIEWS_AT_ONCE)):
        parts.append(_placed(pad_sequence(some, batch_first=True), with_zoom))
    corrections, is_placed = map(np.concatenate, zip(*parts, strict=True))
    return corrections, is_placed


def _spots(luma: Tensor) -> Tensor:
    """Return the places [K, 2] of bright and dark spots in [1, H, W], from strong to weak."""
    reach, levels = int(3 * _BLURS[-1]), len(_BLURS)
    taps = torch.arange(-reach, reach + 1, device=luma.device)
    kernels = (-0.5 * (taps / luma.new_tensor(_BLURS)[:, None]) ** 2).softmax(dim=1)
    blurred = pad(luma, [reach] * 4, "replicate").expand(levels, -1, -1)
    blurred = conv2d(blurred, kernels[:, None, None, :], groups=levels)
    blurred = conv2d(blurred, kernels[:, None, :, None], groups=levels)
    strength = blurred.diff(dim=0).abs()
    strongest, level = strength.max(dim=0)
    is_peak = (strongest == max_pool2d(strongest[None], 3, 1, 1)[0]) & (strongest > 0.5)
    y, x = is_peak[1:-1, 1:-1].nonzero().T
    near = torch.arange(3, device=luma.device)
    around = strength[level[y + 1, x + 1], y + near[:, None, None], x + near[:, None]]  # [3, 3, K]
    peak = around[1, 1]
    gx, gy = (around[1, 2] - around[1, 0]) / 2, (around[2, 1] - around[0, 1]) / 2
    xx, yy = around[1, 2] + around[1, 0] - 2 * peak, around[2, 1] + around[0, 1] - 2 * peak
    xy = (around[0, 0] + around[2, 2] - around[0, 2] - around[2, 0]) / 4
    det = xx * yy - xy * xy
    spots = torch.stack([x - (yy * gx - xy * gy) / det, y - (xx * gy - xy * gx) / det], 1) + 1.5
    rows = (12 * det > (xx + yy) ** 2).nonzero()[:, 0]  # along an edge, a peak has no place
    return spots[rows[(-peak[rows]).argsort(stable=True)[: luma.numel() // _PIXELS_A_SPOT]]]


def _pairs(camera: PinholeView, points: Tensor, spots: Tensor) -> Tensor:
    """Return [P, 2, 9]: a paired point's move with a correction, way to its spot, and weight."""
    size, focal, middle = spots.new_tensor(
        [[camera.width, camera.height], [camera.fx, camera.fy], [camera.cx, camera.cy]]
    )
    matrix = spots.new_tensor(camera.world_to_camera)
    local = (points[:, None] * matrix[:, :3]).sum(dim=2) + matrix[:, 3]
    pixels = local[:, :2] / local[:, 2:] * focal + middle
    is_seen = ((pixels >= 0) & (pixels < size)).all(dim=1) & (local[:, 2] > camera.near)
    seen = is_seen.nonzero()[:, 0]

    side = camera.width + 2 * _REACH  # of a picture with a margin, which holds the points' rows
    owners = seen.new_full(((camera.height + 2 * _REACH) * side,), -1)
    x, y = pixels[seen].long().T + _REACH
    owners.scatter_reduce_(0, y * side + x, seen, "amax")
    x, y = spots.clamp(min=0).minimum(size - 1).long().T
    near = torch.arange(2 * _REACH + 1, device=spots.device)
    rows = owners[(y * side + x)[:, None] + (near[:, None] * side + near).flatten()]
    counts = (rows >= 0).sum(dim=1, keepdim=True)
    most = torch.cat([counts[:, 0], counts.new_zeros(1)]).median().clamp(min=_MANY_PARTNERS)
    partners, places = ((rows >= 0) & (counts <= most)).nonzero()[:_MOST_PAIRS].T
    rows = rows[partners, places]

    q = 1 / local[rows, 2]
    x, y, zero = local[rows, 0] * q, local[rows, 1] * q, torch.zeros_like(q)
    across = torch.stack([q, zero, -x * q, -x * y, 1 + x * x, -y, x], dim=1)
    down = torch.stack([zero, q, -y * q, -1 - y * y, x * y, x, y], dim=1)
    flows = torch.stack([across, down], dim=1) * focal[:, None]
    ways, shares = spots[partners] - pixels[rows], (counts[partners] ** -0.75).expand(-1, 2)
    return torch.cat([flows, torch.stack([ways, shares], dim=2)], dim=2)


def _placed(pairs: Tensor, with_zoom: bool) -> tuple[np.ndarray, np.ndarray]:
    """Fit views from their pairs [V, P, 2, 9], which are padded with zeros."""
    pairs = pad(pairs, [0, 0, 0, 0, 0, _PIECE - pairs.shape[1] % _PIECE])
    pairs, shares = pairs[..., :-1].contiguous(), pairs[..., :1, -1]
    count, is_pair = len(pairs), pairs[..., 0, 4] > 0

    def squared_misses(candidates: np.ndarray) -> Tensor:
        """Return [V, P, C] for corrections [V, C, 7]."""
        factors = pairs.new_tensor(np.insert(-candidates, UNKNOWNS, 1, axis=2))
        misses = (pairs.flatten(1, 2) @ factors.mT).unflatten(1, (-1, 2))
        return misses.square().sum(dim=2).where(is_pair[..., None], torch.inf)

    def best_of(candidates: np.ndarray) -> np.ndarray:
        parts = np.array_split(candidates, 9, axis=1)  # to save memory
        agreeing = (shares * (squared_misses(part) < _AGREEING**2) for part in parts)
        votes = torch.cat([each.sum(dim=1) for each in agreeing], 1)
        best: np.ndarray = candidates[np.arange(count), votes.cpu().numpy().argmax(axis=1)]
        return best

    # A fit reaches about a pixel, so it starts from the best of some turns and zooms.
    focal = pairs[:, 0, 0, 4].cpu().numpy().clip(1)[:, None, None]  # roughly
    grid = np.arange(-_REACH + 1, _REACH - 0.5, 0.75)
    corrections = best_of(np.array([[0, 0, 0, y, x, 0, 0] for y in grid for x in grid]) / focal)
    if with_zoom:
        corrections = best_of(corrections[:, None] + np.outer(_ZOOMS, np.eye(UNKNOWNS)[ZOOM]))
    pieces = pairs.view(-1, 2 * _PIECE, UNKNOWNS + 1)  # so that a GPU has many products to share
    for tolerance in _TOLERANCES:
        weights = shares * (squared_misses(corrections[:, None]) / (-2 * tolerance**2)).exp()
        products = (pairs * weights[..., None]).view_as(pieces).mT @ pieces
        sums = products.unflatten(0, (count, -1)).sum(dim=1).cpu().double().numpy()
        pull = sums[:, :-1, -1:] - sums[:, :-1, :-1] @ corrections[..., None]
        curvature = sums[:, :-1, :-1] + (1e-4 * sums[:, :-1, :-1] + 1e-9) * np.eye(UNKNOWNS)
        pull[:, ZOOM] *= with_zoom
        curvature[:, ZOOM, POSE] *= with_zoom
        corrections += _OVERSTEP * np.linalg.solve(curvature, pull)[..., 0]
    is_within = squared_misses(corrections[:, None]) < pairs.new_tensor([_AGREEING, *_RING]) ** 2
    agreeing, inner, outer = is_within.sum(dim=1).cpu().numpy().T
    by_chance = (outer - inner) * _AGREEING**2 / (_RING[1] ** 2 - _RING[0] ** 2)
    return corrections, agreeing > np.polyval(_LEAST_AGREEING, by_chance)
