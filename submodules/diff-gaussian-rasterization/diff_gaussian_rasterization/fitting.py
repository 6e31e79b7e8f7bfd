"""Extras that are fitted by least squares, with a few unknowns for each view.

A step adds up its view's normal equations, and leaves the values alone. Between spans their owner
solves the equations of all views at once. That needs no learning rate, converges in a few visits
where Adam needs hundreds, and can hold a constraint over all views exactly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .fused.adam import AdamSettings
from .fused.step import StepExtra
from .native.structs import CONSTANTS

USUAL_RESIDUAL = 0.08  # as in constants.h


class Equations(NamedTuple):
    """With J the image's derivatives, r the photo less the image, and W the pixels' weights."""

    curvature: np.ndarray  # [..., n, n]: J'WJ
    pull: np.ndarray  # [..., n]: J'Wr
    error: np.ndarray  # [...]: r'Wr

    @classmethod
    def of(cls, sums: np.ndarray) -> Equations:
        """Unpack the lower triangles of [J r]'W[J r]."""
        size = int(np.sqrt(2 * sums.shape[-1]))
        rows, columns = np.tril_indices(size)
        full = np.empty((*sums.shape[:-1], size, size))
        full[..., rows, columns] = full[..., columns, rows] = sums
        return cls(full[..., :-1, :-1], full[..., -1, :-1], full[..., -1, -1])


class FittedStep(StepExtra):
    """`values` has a row for each view, and lies on the host: each `Shot` gets its own copy."""

    sums_field: str  # of the `Shot`
    is_measuring = True  # in the next plan

    def __init__(self, views: int, unknowns: int, device: torch.device) -> None:
        super().__init__(torch.zeros(views, unknowns, dtype=torch.float64, device="cpu"))
        self.gradient = torch.zeros(0, device=device)
        # Of the steps that took effect since the owner last cleared them.
        self.totals = self.values.new_zeros(views, (unknowns + 1) * (unknowns + 2) // 2)

    def fill_plan(
        self, steps: np.ndarray, shots: np.ndarray, views: np.ndarray, adam: AdamSettings
    ) -> None:
        self.sums = None
        if self.is_measuring:
            self.sums = self.gradient.new_zeros(*views.shape, self.totals.shape[1])
            places = np.arange(views.size).reshape(views.shape)
            shots[self.sums_field] = self.sums.data_ptr() + 4 * self.totals.shape[1] * places

    def keep_sums(self, views: np.ndarray, sums: Tensor) -> None:
        # One after another, so that the totals do not depend on where spans end.
        np.add.at(self.totals.numpy(), views.ravel(), sums.flatten(0, 1).double().numpy())


def measured(height: int, shift: int = 0) -> slice:
    """Return the rows that enter the equations, or those `shift` below them."""
    stride = max(height // CONSTANTS["MEASURED_ROWS"], 2)
    return slice(stride // 2 + shift, height - 1 + shift, stride)


def sums_of(derivatives: Tensor, image: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """Return the packed equations of [3, H, W] images, given [n, 3, measured rows, W - 2]."""
    inner = (..., measured(image.shape[1]), slice(1, -1))
    residuals = truth[inner] - image[inner].clamp(0, 1)
    weights = (image[inner] <= 1) / (1 + (residuals * residuals).mean(0) / USUAL_RESIDUAL**2)
    if mask is not None:
        weights = weights * mask[inner]
    rows = torch.cat([derivatives, residuals[None]])
    pairs = enumerate(rows * weights, start=1)
    return torch.cat([(rows[:count] * weighted).sum((1, 2, 3)) for count, weighted in pairs])
