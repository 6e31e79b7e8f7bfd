"""An order in which points that are close in space are mostly close in memory."""

from __future__ import annotations

import torch
from torch import Tensor

_LAST_CELL = (1 << 21) - 1  # so many that a far outlier does not merge all other cells
_FIRST_CODE = -1 << 62  # torch 2.1.0 corrupts memory when it sorts keys that begin with 0x7F
_CPU_PIECE_ROWS = 1 << 16
_SPREADS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def morton_order(points: Tensor) -> Tensor:
    """Indices that sort points [N >= 1, 3] along a Z-order curve through their bounding cube."""
    points = points.nan_to_num(0.0, 0.0, 0.0)
    low = points.amin(0)
    scale = _LAST_CELL / (points.amax(0) - low).amax().clamp_min(1e-30)
    # A CPU is quicker on pieces that stay in its cache, and a GPU with few launches.
    pieces = points.split(_CPU_PIECE_ROWS if points.is_cpu else len(points))
    return torch.cat([_codes(piece, low, scale) for piece in pieces]).argsort(stable=True)


def _codes(points: Tensor, low: Tensor, scale: Tensor) -> Tensor:
    codes = torch.full([len(points)], _FIRST_CODE, dtype=torch.int64, device=points.device)
    for axis in range(3):
        cells = ((points[:, axis] - low[axis]) * scale).long().clamp_(0, _LAST_CELL)
        for shift, mask in _SPREADS:
            cells = (cells | (cells << shift)) & mask
        codes += cells << axis
    return codes
