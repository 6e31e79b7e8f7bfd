"""The first Gaussians of a run: new ones at its points, or those of a trained model."""

import numpy as np
import torch

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.neighbours import mean_squared_neighbour_distance
from diff_gaussian_rasterization.sh import rgb_to_sh

INITIAL_OPACITY = 0.1
MIN_INITIAL_VARIANCE = 1e-7


def initial_gaussians(
    points: np.ndarray,
    colors: np.ndarray,
    sh_degree: int,
    device: torch.device,
    backend: str = "auto",
) -> RawGaussians:
    """A faint ball at each point, as wide as the distance to its neighbours."""
    xyz, rgb = (torch.from_numpy(np.array(a, np.float32, order="C")) for a in (points, colors))
    # The original's floor on the variance holds, unless the whole cloud is too small for it.
    sample, count = xyz[:: len(xyz) // 1024 + 1], len(xyz)
    span = float((sample - sample[:1]).norm(dim=1).max()) if count else 0.0
    floor = min(MIN_INITIAL_VARIANCE, (span / 1000) ** 2) or MIN_INITIAL_VARIANCE
    xyz, rgb = xyz.to(device), rgb.to(device)
    variance = mean_squared_neighbour_distance(xyz, backend).clamp_min(floor)
    return RawGaussians(
        xyz=xyz,
        features_dc=rgb_to_sh(rgb)[:, None],
        features_rest=xyz.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
        opacity=xyz.new_full((count, 1), INITIAL_OPACITY).logit(),
        scaling=(variance.log() / 2)[:, None].repeat(1, 3),
        rotation=xyz.new_tensor([1, 0, 0, 0]).repeat(count, 1),
    )


def fitted_gaussians(raw: RawGaussians, xyz: np.ndarray, sh_degree: int | None) -> RawGaussians:
    """The Gaussians at other positions, with SH bands cut or added as zeros up to `sh_degree`."""
    missing = 0 if sh_degree is None else (sh_degree + 1) ** 2 - 1 - raw.features_rest.shape[1]
    rest = torch.nn.functional.pad(raw.features_rest, (0, 0, 0, missing))
    return raw._replace(xyz=torch.tensor(xyz, device=raw.xyz.device), features_rest=rest)
