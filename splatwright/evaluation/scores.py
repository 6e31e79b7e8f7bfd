"""PSNR and SSIM, as the original computes them.

`visible` is [H, W] of 0 and 1, not all 0. Only the pixels that it shows are scored.
"""

import torch
from torch import Tensor

from diff_gaussian_rasterization.reference.losses import l2, ssim

__all__ = ["l1", "l2", "mse", "psnr", "ssim", "to_levels"]

# Equal images score 120 dB: infinity would swallow a mean, and JSON has no word for it.
_SMALLEST_ERROR = 1e-12


def l1(first: Tensor, second: Tensor, visible: Tensor | None = None) -> Tensor:
    return _weighted((first - second).abs(), visible).mean()


def mse(first: Tensor, second: Tensor, visible: Tensor | None = None) -> Tensor:
    """Return the mean squared error [B, 1] of two tensors [B, ...]."""
    errors = first - second
    return _weighted(errors * errors, visible).flatten(1).mean(1, keepdim=True)


def psnr(first: Tensor, second: Tensor, visible: Tensor | None = None) -> Tensor:
    """Return the PSNR [B, 1], in dB, of two tensors [B, ...] in 0..1.

    So [3, H, W] gives a value for each channel, whose mean the training reports show, and
    [1, 3, H, W] gives the image's, as in results.json.
    """
    return -10 * mse(first, second, visible).clamp_min(_SMALLEST_ERROR).log10()


def to_levels(image: Tensor) -> Tensor:
    """Return an image in 0..1 as uint8, as its file would hold it."""
    return (255 * image + 0.5).to(torch.uint8)


def _weighted(errors: Tensor, visible: Tensor | None) -> Tensor:
    return errors if visible is None else errors * (visible / visible.mean())
