"""Gaussians as the original stores them, and as the rows that the kernels read."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

# Columns of a geometry row. Column 7 is padding, so that a row is three 16-byte loads.
POSITION = slice(0, 3)
OPACITY = slice(3, 4)
SCALE = slice(4, 7)
ROTATION = slice(8, 12)
GEOMETRY_WIDTH = 12


class RawGaussians(NamedTuple):
    """Values before activation (or their gradients or moments), in the order of `Group`."""

    xyz: Tensor  # [N, 3]
    features_dc: Tensor  # [N, 1, 3]
    features_rest: Tensor  # [N, K - 1, 3]
    opacity: Tensor  # [N, 1], logit
    scaling: Tensor  # [N, 3], logarithm
    rotation: Tensor  # [N, 4], not normalised

    @property
    def sh_degree(self) -> int:
        return round((self.features_rest.shape[1] + 1) ** 0.5) - 1

    def map(self, change: Callable[[Tensor], Tensor]) -> RawGaussians:
        return RawGaussians(*(change(values) for values in self))


def sh_width(sh_degree: int) -> int:
    """Coefficients in a channel of an SH row, padded to whole 16-byte loads."""
    return -(-((sh_degree + 1) ** 2) // 4) * 4


def to_rows(raw: RawGaussians, rows: slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """Some of the Gaussians as geometry [n, 12] and SH [n, 3, sh_width]."""
    part = raw.map(lambda values: values.detach()[rows].to(device, torch.float32))
    padding = torch.zeros_like(part.opacity)
    geometry = torch.cat([part.xyz, part.opacity, part.scaling, padding, part.rotation], dim=1)
    sh = torch.cat([part.features_dc, part.features_rest], dim=1).transpose(1, 2)
    return geometry, torch.nn.functional.pad(sh, (0, sh_width(raw.sh_degree) - sh.shape[2]))


def from_rows(geometry: Tensor, sh: Tensor, sh_degree: int) -> RawGaussians:
    """Views of the rows, in the original's shapes."""
    features = sh[:, :, : (sh_degree + 1) ** 2].transpose(1, 2)
    return RawGaussians(
        geometry[:, POSITION],
        features[:, :1],
        features[:, 1:],
        geometry[:, OPACITY],
        geometry[:, SCALE],
        geometry[:, ROTATION],
    )
