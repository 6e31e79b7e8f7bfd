"""For each small square of pixels, the splats that may reach it, nearest first.

The original's rule decides what a splat may touch: every pixel of its 16-pixel tiles. Cells are
smaller than tiles, and leave out what is too faint to be drawn, only to save work.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import BackendError
from .projection import TILE, Splats

CELL = 8
MIN_ALPHA = 1 / 255
MAX_OVERLAPS = 1 << 28


class Batch(NamedTuple):
    """B cells whose lists are padded to one length L."""

    cells: Tensor  # [B]: row * columns + column
    splats: Tensor  # [B, L]
    padding: Tensor  # [B, L] bool


def lowest_power(opacities: Tensor) -> Tensor:
    """The exponent below which a splat's alpha is under `MIN_ALPHA`."""
    return (MIN_ALPHA / opacities.detach().clamp_min(0)).log()


class CellLists:
    def __init__(self, splats: Splats, width: int, height: int) -> None:
        self.columns, self.rows = -(-width // CELL), -(-height // CELL)
        first, spans = _rectangles(splats, self.columns, self.rows)
        counts = spans[:, 0] * spans[:, 1]
        self.overlaps = int(counts.sum())
        if self.overlaps > MAX_OVERLAPS:
            raise BackendError(
                f"The Gaussians overlap {self.overlaps:,} squares of {CELL} x {CELL} pixels; the "
                f"reference back end can list {MAX_OVERLAPS:,}. Lower the resolution."
            )
        splat = torch.repeat_interleave(counts, output_size=self.overlaps)
        place = torch.arange(self.overlaps, device=counts.device)
        place -= (counts.cumsum(0) - counts)[splat]
        across = spans[splat, 0]
        cell = (first[splat, 1] + place // across) * self.columns + first[splat, 0] + place % across
        self._splats = splat[cell.int().argsort(stable=True)]
        self._lengths = torch.bincount(cell, minlength=self.columns * self.rows)
        self._starts = self._lengths.cumsum(0) - self._lengths

    def batches(self, entries: int) -> Iterator[Batch]:
        """Every cell that has splats, in batches of at most `entries` or of one cell."""
        lengths, cells = self._lengths.sort(descending=True, stable=True)
        negated = -lengths.cpu().numpy()
        start = 0
        while start < len(negated) and (longest := -int(negated[start])):
            similar = int(np.searchsorted(negated, -longest / 2))
            end = min(similar, start + max(1, entries // longest))
            slots = torch.arange(longest, device=cells.device)
            padding = slots >= lengths[start:end, None]
            places = (self._starts[cells[start:end], None] + slots).masked_fill(padding, 0)
            yield Batch(cells[start:end], self._splats[places], padding)
            start = end


@torch.no_grad()
def _rectangles(splats: Splats, columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each splat's first cell and its span in cells, both int64 [M, 2]."""
    power = lowest_power(splats.opacities)[:, None]
    reach = (-2 * power * splats.covariances[:, ::2]).sqrt() * 1.01 + 0.01
    is_ellipse = ((splats.conics[:, ::2] > 0) & (splats.covariances[:, ::2] > 0)).all(1)
    reach = torch.where(is_ellipse[:, None] & (power <= 0), reach, torch.inf)
    first = ((splats.centres - reach).ceil() / CELL).floor()
    end = ((splats.centres + reach) / CELL).floor() + 1
    first = first.maximum(splats.first_tile * (TILE // CELL))
    end = end.minimum(splats.end_tile * (TILE // CELL)).minimum(end.new_tensor([columns, rows]))
    return first.long(), (end - first).clamp_min(0).long() * (power <= 0)
