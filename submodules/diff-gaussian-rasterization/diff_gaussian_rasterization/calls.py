"""What a differentiable rasterizer call takes and returns, on every back end."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .views import DEFAULT_NEAR


class GaussianRasterizationSettings(NamedTuple):
    """The camera and switches of one call. Matrices are transposed, as in the original."""

    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    bg: Tensor  # [3]
    scale_modifier: float
    viewmatrix: Tensor  # [4, 4]
    projmatrix: Tensor  # [4, 4]; may carry an off-centre principal point
    sh_degree: int
    campos: Tensor  # [3]
    prefiltered: bool
    debug: bool
    antialiasing: bool | None = None  # left out: the 2023 form, with two results
    near: float = DEFAULT_NEAR
    backend: str = "auto"


class RasterInputs(NamedTuple):
    """Activated Gaussians, already checked: one source of colour and one of shape."""

    means3D: Tensor  # [N, 3]
    means2D: Tensor | None  # [N, 3]; only receives the gradient of the centres, in NDC units
    opacities: Tensor  # [N, 1]
    dc: Tensor | None  # [N, 1, 3]; when given, `shs` starts at the second coefficient
    shs: Tensor | None  # [N, K, 3]
    colors: Tensor | None  # [N, 3]
    scales: Tensor | None  # [N, 3]
    rotations: Tensor | None  # [N, 4] as (w, x, y, z), used as given
    covariances: Tensor | None  # [N, 6] as (xx, xy, xz, yy, yz, zz)


class RasterOutputs(NamedTuple):
    color: Tensor  # [3, H, W], background included, not clamped
    radii: Tensor  # [N] int32; 0 where culled
    inverse_depth: Tensor  # [1, H, W]
    alpha: Tensor  # [1, H, W]
