"""Alpha blending, for a batch of cells at a time: tensors are [cell, pixel, splat]."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .cells import CELL, Batch, CellLists, lowest_power
from .projection import Splats

MAX_ALPHA = 0.99
MIN_TRANSMITTANCE = 0.0001

# Beyond this many pairs of pixel and splat, the backward pass computes the forward pass again.
KEPT_PAIRS = 1 << 27
_PAIRS_AT_ONCE_ON_CPU = 1 << 18  # stays in cache
_PAIRS_AT_ONCE_ELSEWHERE = 1 << 24


class Tally:
    """Sums over the pixels of one view, for each Gaussian."""

    def __init__(self, means: Tensor) -> None:
        self.weight = means.new_zeros(len(means))  # as a share of the pixels
        self.absolute_gradient = means.new_zeros(len(means))  # filled by the backward pass


def blend(splats: Splats, width: int, height: int, tally: Tally | None = None) -> Tensor:
    """[5, H, W]: colour without the background, inverse depth and alpha."""
    lists = CellLists(splats, width, height)
    features = [splats.colors, 1 / splats.depths, torch.ones_like(splats.depths)]
    table = torch.column_stack([splats.centres, splats.conics, splats.opacities, *features])
    draw = _Painter(splats.rows, width, height, lists.columns, tally)
    recompute = table.requires_grad and lists.overlaps * CELL**2 > KEPT_PAIRS
    at_once = _PAIRS_AT_ONCE_ON_CPU if table.is_cpu else _PAIRS_AT_ONCE_ELSEWHERE

    # The empty first entry keeps an image of nothing attached to the graph.
    cells, values = [splats.rows[:0]], [table[:0, None, -5:].expand(0, CELL**2, 5)]
    for batch in lists.batches(at_once // CELL**2):
        if recompute:
            from torch.utils.checkpoint import checkpoint

            pixels, weights = checkpoint(draw, table, batch, use_reentrant=False)
        else:
            pixels, weights = draw(table, batch)
        if tally is not None:
            assert weights is not None
            tally.weight.index_add_(0, splats.rows[batch.splats.flatten()], weights.flatten())
        cells.append(batch.cells)
        values.append(pixels)
    canvas = table.new_zeros(lists.rows * lists.columns, CELL**2, 5)
    canvas = canvas.index_copy(0, torch.cat(cells), torch.cat(values))
    image = canvas.view(lists.rows, lists.columns, CELL, CELL, 5).permute(4, 0, 2, 1, 3)
    return image.reshape(5, lists.rows * CELL, -1)[:, :height, :width].contiguous()


class _Painter:
    def __init__(
        self, rows: Tensor, width: int, height: int, columns: int, tally: Tally | None
    ) -> None:
        self.rows, self.tally = rows, tally
        self.width, self.height, self.columns = width, height, columns

    def __call__(self, table: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The cells' pixels [B, CELL * CELL, 5] and, for a tally, the splats' weights [B, L]."""
        listed = table.index_select(0, batch.splats.flatten()).unflatten(0, batch.splats.shape)
        shape, features = listed.split([6, 5], dim=2)
        u, v, xx, xy, yy, opacity = shape.permute(2, 0, 1).contiguous()[:, :, None, None]
        steps = torch.arange(CELL, device=table.device)
        x = (batch.cells[:, None] % self.columns * CELL + steps)[:, None, :, None]
        y = (batch.cells[:, None] // self.columns * CELL + steps)[:, :, None, None]
        dx, dy = u - x, v - y
        power = torch.addcmul(-0.5 * xx * dx * dx + -0.5 * yy * dy * dy, -xy * dx, dy)

        lowest = lowest_power(opacity).masked_fill(batch.padding[:, None, None], torch.inf)
        drawn = (power >= lowest) & (power <= 0)
        alpha = (opacity * torch.where(drawn, power, -torch.inf).exp()).flatten(1, 2)
        alpha.detach().clamp_(max=MAX_ALPHA)  # as in the original, the gradient ignores the cap
        clear = 1 - alpha
        behind = clear.cumprod(2)
        weights = torch.where(behind >= MIN_TRANSMITTANCE, alpha * behind / clear, 0)

        if self.tally is None:
            return weights @ features, None
        if power.requires_grad:
            terms = [term.detach() for term in (dx, dy, xx, xy, yy)]
            power.register_hook(partial(self._add_absolute_gradient, batch, terms))
        inside = ((x < self.width) & (y < self.height)).flatten(1, 2)
        return weights @ features, (weights.detach() * inside).sum(1) / (self.width * self.height)

    def _add_absolute_gradient(self, batch: Batch, terms: list[Tensor], of_power: Tensor) -> None:
        assert self.tally is not None
        dx, dy, xx, xy, yy = terms
        slopes = (xx * dx + xy * dy).abs() * self.width + (xy * dx + yy * dy).abs() * self.height
        sums = (of_power.abs() * slopes).sum((1, 2)) / 2
        self.tally.absolute_gradient.index_add_(
            0, self.rows[batch.splats.flatten()], sums.flatten()
        )
