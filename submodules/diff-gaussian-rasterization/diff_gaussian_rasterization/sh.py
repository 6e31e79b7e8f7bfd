"""Real spherical harmonics, in the original's order and signs."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

MAX_SH_DEGREE = 3  # of a model; like the original's, `eval_sh` knows one more
Y0 = 0.28209479177387814

_Array = TypeVar("_Array", Tensor, np.ndarray)


def rgb_to_sh(rgb: _Array) -> _Array:
    """The first coefficient of a colour that looks the same from all sides."""
    return (rgb - 0.5) / Y0


def sh_to_rgb(sh: _Array) -> _Array:
    return sh * Y0 + 0.5


def sh_basis(degree: int, directions: Tensor) -> Tensor:
    """Unit directions [..., 3] to the basis functions [..., (degree + 1) ** 2]."""
    if degree > 4:
        raise ValueError(f"spherical harmonics go up to degree 4, not {degree}")
    x, y, z = directions.unbind(-1)
    terms = [torch.full_like(x, Y0)]
    if degree >= 1:
        terms += [0.4886025119029199 * axis for axis in (-y, z, -x)]
    if degree >= 2:
        xx, yy, zz = x * x, y * y, z * z
        terms += [
            1.0925484305920792 * x * y,
            -1.0925484305920792 * y * z,
            0.31539156525252005 * (2 * zz - xx - yy),
            -1.0925484305920792 * x * z,
            0.5462742152960396 * (xx - yy),
        ]
    if degree >= 3:
        terms += [
            -0.5900435899266435 * y * (3 * xx - yy),
            2.890611442640554 * x * y * z,
            -0.4570457994644658 * y * (4 * zz - xx - yy),
            0.3731763325901154 * z * (2 * zz - 3 * xx - 3 * yy),
            -0.4570457994644658 * x * (4 * zz - xx - yy),
            1.445305721320277 * z * (xx - yy),
            -0.5900435899266435 * x * (xx - 3 * yy),
        ]
    if degree >= 4:
        terms += [
            2.5033429417967046 * x * y * (xx - yy),
            -1.7701307697799304 * y * z * (3 * xx - yy),
            0.9461746957575601 * x * y * (7 * zz - 1),
            -0.6690465435572892 * y * z * (7 * zz - 3),
            0.10578554691520431 * (35 * zz * zz - 30 * zz + 3),
            -0.6690465435572892 * x * z * (7 * zz - 3),
            0.47308734787878004 * (xx - yy) * (7 * zz - 1),
            -1.7701307697799304 * x * z * (xx - 3 * yy),
            0.6258357354491761 * (xx * xx - 6 * xx * yy + yy * yy),
        ]
    return torch.stack(terms, dim=-1)


def eval_sh(deg: int, sh: Tensor, dirs: Tensor) -> Tensor:
    """Coefficients [..., C, K] at unit directions [..., 3] to [..., C], without the offset 0.5."""
    basis = sh_basis(deg, dirs)
    return (sh[..., : basis.shape[-1]] * basis[..., None, :]).sum(-1)


def sh_colors(degree: int, shs: Tensor, means: Tensor, camera_position: Tensor) -> Tensor:
    """The colours [N, 3] that a camera sees of Gaussians with coefficients [N, K, 3]."""
    directions = torch.nn.functional.normalize(means - camera_position, dim=1)
    return (eval_sh(degree, shs.transpose(1, 2), directions) + 0.5).clamp_min(0)
