"""A pinhole camera as plain numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

DEFAULT_NEAR = 0.2
MAX_IMAGE_SIDE = 65535
SLOPE_LIMIT = 1.3  # in half fields of view: the Jacobian of the projection is taken no farther out


@dataclass(frozen=True, eq=False)
class PinholeView:
    """COLMAP's conventions: x right, y down, z forward, the first pixel's centre at (0.5, 0.5)."""

    world_to_camera: np.ndarray  # [3, 4] float64
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    near: float = DEFAULT_NEAR

    @property
    def position(self) -> np.ndarray:
        return np.linalg.solve(self.world_to_camera[:, :3], -self.world_to_camera[:, 3])

    def shrunk(self, factor: int) -> PinholeView:
        """The view whose pixels are this one's whole `factor` x `factor` blocks."""
        return replace(
            self,
            width=self.width // factor,
            height=self.height // factor,
            fx=self.fx / factor,
            fy=self.fy / factor,
            cx=self.cx / factor,
            cy=self.cy / factor,
        )
