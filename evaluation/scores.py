"""PSNR and SSIM, as the original computes them."""

from torch import Tensor

from diff_gaussian_rasterization.reference.losses import l1, l2, ssim

__all__ = ["l1", "l2", "mse", "psnr", "ssim"]

# Equal images score 120 dB: infinity would swallow a mean, and JSON has no word for it.
_SMALLEST_ERROR = 1e-12


def mse(first: Tensor, second: Tensor) -> Tensor:
    """[B, ...] to [B, 1]."""
    return (first - second).square().flatten(1).mean(1, keepdim=True)


def psnr(first: Tensor, second: Tensor) -> Tensor:
    """[B, ...] in 0..1 to [B, 1] in dB.

    So [3, H, W] gives a value for each channel, whose mean the training reports show, and
    [1, 3, H, W] gives the image's, as in results.json.
    """
    return -10 * mse(first, second).clamp_min(_SMALLEST_ERROR).log10()
