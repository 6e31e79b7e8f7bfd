"""Renders beside their photos, one view at a time, while threads decode the next photos."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from scene.images.photos import decoded, layout_of
from scene.view import View
from splatwright.evaluation.scores import psnr

# Returns a frame's colour as the view's photo would show it. If the photo has alpha, the frame
# needs its own, or the background changes too.
Shown = Callable[[View, Frame], Tensor]


class Comparison(NamedTuple):
    view: View
    frame: Frame  # whose colour is ready for scoring
    truth: Tensor
    visible: Tensor | None = None  # [H, W] of 0 and 1, if the view has a mask
    drawn: Frame | None = None  # as the renderer gave it, if that is kept

    @property
    def is_hidden(self) -> bool:
        return self.visible is not None and not self.visible.any()

    def psnr(self) -> float:
        return float(psnr(self.frame.color[None], self.truth[None], self.visible))


def compare_views(
    renderer: Renderer,
    views: Sequence[View],
    background: Sequence[float],
    *,
    sh_degree: int | None = None,
    shown: Shown | None = None,
    right_half: bool = False,
    depth_and_alpha: bool = False,
    description: str | None = None,
) -> Iterator[Comparison]:
    """Yield each view's render and photo, as float32 [3, H, W] in 0..1 on the renderer's device.

    A photo's alpha blends it over the background, and its mask blackens both images. `right_half`
    keeps the columns that --train_test_exp scores. A `description` brings a progress bar.
    """
    sources = [view.for_scoring() for view in views]
    for pixels, view in zip(decoded(sources, description), views, strict=True):
        in_full = depth_and_alpha or view.has_alpha
        frame = renderer.render(
            view.pinhole, background, sh_degree=sh_degree, depth_and_alpha=in_full
        )
        color = shown(view, frame) if shown else frame.color
        frame = Frame(color, *(frame[1:] if depth_and_alpha else (None, None)))
        yield compare_frame(view, frame, pixels, background, right_half)


def compare_frame(
    view: View, frame: Frame, pixels: np.ndarray, background: Sequence[float], right_half: bool
) -> Comparison:
    """Compare one render with its photo. `pixels` is `view.for_scoring()`, decoded."""
    planes = layout_of(view.for_scoring()).planes(torch.from_numpy(pixels).to(frame.color.device))
    image, truth = frame.color.clamp(0, 1), planes.color / 255
    if planes.alpha is not None:
        behind = truth.new_tensor(list(background))[:, None, None]
        truth = behind.lerp(truth, planes.alpha / 255)
    if planes.mask is not None:
        image, truth = (both * (planes.mask / 255) for both in (image, truth))
    first = image.shape[2] // 2 if right_half else 0
    parts = (image, *frame[1:])
    frame = Frame._make(part if part is None else part[..., first:] for part in parts)
    visible = None if planes.mask is None else planes.mask[:, first:] / 255
    return Comparison(view, frame, truth[..., first:], visible)
