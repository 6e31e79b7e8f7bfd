"""The affine colour transform that stands for a photo's exposure and white balance."""

from __future__ import annotations

from torch import Tensor


def apply_exposure(image: Tensor, exposure: Tensor) -> Tensor:
    """[3, H, W] under a [3, 4] matrix X: out[j] = sum over k of image[k] * X[k, j], + X[j, 3]."""
    return (exposure[:, :3].T @ image.flatten(1) + exposure[:, 3:]).view_as(image)
