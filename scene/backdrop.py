"""The backdrop of a model with a sky: equal, opaque balls on a far sphere around the cameras."""

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from diff_gaussian_rasterization.fused.raw import RawGaussians

SPACING = math.radians(4)
WIDTH = 0.8 * SPACING  # a ball's scale, as a share of its distance: together they leave no gap
OPACITY = 0.99
_TOLERANCE = 0.05  # in the logarithm of a scale
_LOWEST = math.sin(math.radians(-6))
COUNT = round(2 * math.pi * (1 - _LOWEST) / SPACING**2)


def axes(up: np.ndarray) -> np.ndarray:
    """Return `up` and two level directions, as rows."""
    return np.vstack([up, np.linalg.svd(up[None])[2][1:]])


def directions(up: np.ndarray) -> np.ndarray:
    """Return unit vectors [N, 3], evenly spread from just below the horizon to the zenith."""
    heights = np.linspace(_LOWEST, 1, COUNT, endpoint=False)[:, None]
    angles = np.arange(COUNT)[:, None] * math.pi * (3 - math.sqrt(5))
    east, north = axes(up)[1:]
    level = np.cos(angles) * east + np.sin(angles) * north
    return np.asarray(heights * up + np.sqrt(1 - heights**2) * level)


def find(raw: "RawGaussians") -> tuple[np.ndarray, np.ndarray]:
    """Return masks [N] of the backdrop, if the model has one, and of all that is nearly as far.

    It is known by its shape alone, so also in a file that was turned, scaled or packed.
    """
    nothing = np.zeros(len(raw.xyz), bool)
    is_opaque = raw.opacity[:, 0] > math.log(0.98 / 0.02)
    is_ball = is_opaque & (raw.scaling.amax(1) - raw.scaling.amin(1) < _TOLERANCE)
    if is_ball.sum() < COUNT // 2:
        return nothing, nothing
    size = float(raw.scaling[is_ball, 0].topk(COUNT // 2).values.median())
    is_ball &= (raw.scaling[:, 0] - size).abs() < _TOLERANCE
    points = raw.xyz[is_ball].double().cpu().numpy()
    points -= (mean := points.mean(0))
    centre = np.linalg.lstsq(2 * points, (points**2).sum(1))[0]
    radius = math.exp(size) / WIDTH
    reach = (raw.xyz - raw.xyz.new_tensor(mean + centre)).norm(dim=1) / radius
    is_ball &= (reach - 1).abs() < 2 * _TOLERANCE
    if is_ball.sum() < max(COUNT // 2, 0.9 * len(points)):
        return nothing, nothing
    return is_ball.cpu().numpy(), (reach > 0.5).cpu().numpy()
