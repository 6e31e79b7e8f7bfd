"""The Gaussians that training starts from."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.neighbours import mean_squared_neighbour_distance
from diff_gaussian_rasterization.sh import rgb_to_sh

INITIAL_OPACITY = 0.1
MIN_INITIAL_VARIANCE = 1e-7


class BasicPointCloud(NamedTuple):
    points: np.ndarray  # [N, 3]
    colors: np.ndarray  # [N, 3], from 0 to 1
    normals: np.ndarray | None = None  # unused


def initial_gaussians(
    points: np.ndarray | Tensor,
    colors: np.ndarray | Tensor,
    sh_degree: int,
    device: torch.device,
    backend: str = "auto",
) -> RawGaussians:
    """A faint ball at each point, as wide as the distance to its neighbours."""
    xyz, rgb = _copy(points, device), _copy(colors, device)
    count = len(xyz)
    variance = mean_squared_neighbour_distance(xyz, backend).clamp_min(_least_variance(points))
    return RawGaussians(
        xyz=xyz,
        features_dc=rgb_to_sh(rgb)[:, None],
        features_rest=xyz.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
        opacity=xyz.new_full((count, 1), INITIAL_OPACITY).logit(),
        scaling=(variance.log() / 2)[:, None].repeat(1, 3),
        rotation=xyz.new_tensor([1, 0, 0, 0]).repeat(count, 1),
    )


def _least_variance(points: np.ndarray | Tensor) -> float:
    """The original's floor, unless the whole cloud is too small for it."""
    sample = _copy(points[:: len(points) // 1024 + 1], torch.device("cpu"))
    span = float((sample - sample[:1]).norm(dim=1).max()) if len(sample) else 0.0
    return min(MIN_INITIAL_VARIANCE, (span / 1000) ** 2) or MIN_INITIAL_VARIANCE


def _copy(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to(device, torch.float32, copy=True).contiguous()
    return torch.from_numpy(np.array(values, np.float32, order="C")).to(device)
