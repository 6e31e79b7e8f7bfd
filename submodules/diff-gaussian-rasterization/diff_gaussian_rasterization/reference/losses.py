"""The original's image losses, for [C, H, W] or [B, C, H, W] in any floating dtype."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import conv2d

SSIM_SIGMA = 1.5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2


def l1(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs().mean()


def l2(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().mean()


def ssim(
    first: Tensor,
    second: Tensor,
    window_size: int = 11,
    size_average: bool = True,
    visible: Tensor | None = None,
) -> Tensor:
    """The mean SSIM under a Gaussian window with zero padding; each image's if not averaged.

    With `visible`, [H, W] of 0 and 1, the other pixels enter neither a window nor the mean.
    """
    offsets = torch.arange(window_size, dtype=first.dtype, device=first.device) - window_size // 2
    window = (offsets * offsets / (-2 * SSIM_SIGMA**2)).exp()
    window /= window.sum()
    products = [first, second, first * first + second * second, first * second]
    planes = torch.cat(products, dim=-3)
    if visible is None:
        planes = _blur(planes, window)
    else:
        weight = 1 - _blur(1 - visible[None], window)
        planes = _blur(planes * visible, window) / weight.clamp_min(1e-3)
    mean_x, mean_y, squares, cross = planes.chunk(4, dim=-3)
    mean_cross, mean_squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    brightness = (2 * mean_cross + SSIM_C1) / (mean_squares + SSIM_C1)
    structure = (2 * (cross - mean_cross) + SSIM_C2) / (squares - mean_squares + SSIM_C2)
    similarity = brightness * structure
    if visible is not None:
        similarity = similarity.where(visible > 0, 0) / visible.mean()
    return similarity.mean() if size_average else similarity.mean((-3, -2, -1))


def _blur(planes: Tensor, window: Tensor) -> Tensor:
    channels, reach = planes.shape[-3], len(window) // 2
    across = window.repeat(channels, 1, 1, 1)
    # Channels-last input would go to cuDNN, which may round it to TF32.
    planes = conv2d(planes.contiguous(), across, padding=(0, reach), groups=channels)
    return conv2d(planes, across.view(channels, 1, -1, 1), padding=(reach, 0), groups=channels)
