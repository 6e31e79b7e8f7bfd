"""The scores beside PSNR: of the bare PLY, and with colour and pose fitted to the photo."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fitting import Equations
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from diff_gaussian_rasterization.fused.step import Compared
from diff_gaussian_rasterization.poses import POSE, corrected, pose_sums
from diff_gaussian_rasterization.views import PinholeView
from splatwright.evaluation.scores import psnr, to_levels
from splatwright.evaluation.views import Comparison, Shown

FURTHER_SCORES = ("PSNR_ply", "PSNR_fitted")

_MOST_MOVES, _LEAST_GAIN = 12, 0.02  # in dB
_LEAST_PROMISE = 0.003  # share of the error; a move that would remove less is not worth a render
_DAMPING = 1e-4
_FITTED_ROWS = 256


def further_scores(
    comparison: Comparison,
    renderer: Renderer,
    background: Sequence[float],
    shown: Shown,
) -> dict[str, float]:
    """Return the `FURTHER_SCORES` of a view, whose comparison was made under `shown`."""
    view, _, truth, visible, drawn = comparison
    first = view.pinhole.width - truth.shape[2]  # --train_test_exp scores the right half
    levels = to_levels(truth)[None] / 255

    def score(image: Tensor) -> float:
        image = image.clamp(0, 1) if visible is None else image.clamp(0, 1) * visible
        return float(psnr(to_levels(image)[None] / 255, levels, visible))

    def compared(pinhole: PinholeView, frame: Frame | None = None) -> Compared:
        frame = frame or renderer.render(pinhole, background, depth_and_alpha=True)
        image = shown(view, frame)[..., first:]
        frame = Frame._make(plane[..., first:] for plane in frame if plane is not None)
        scored = replace(pinhole, cx=pinhole.cx - first)
        return Compared(scored, frame, recolored(image, truth, visible), truth, None, visible)

    pinhole = view.pinhole
    latest = compared(pinhole, drawn)
    bare, best = score(latest.frame.color), score(latest.image)
    for _ in range(_MOST_MOVES):
        curvature, pull, error = Equations.of(pose_sums(latest).cpu().double().numpy())
        curvature = curvature[POSE, POSE]
        if not (np.isfinite(curvature).all() and curvature.diagonal().all()):
            break
        step = np.linalg.solve(curvature * (1 + _DAMPING * np.eye(6)), pull[POSE])
        if step @ pull[POSE] < _LEAST_PROMISE * error:
            break
        pinhole = corrected(pinhole, np.r_[step, 0])
        latest, before = compared(pinhole), best
        best = max(best, score(latest.image))
        if best < before + _LEAST_GAIN:
            break
    fitted = max(best, bare, score(comparison.frame.color))
    return dict(zip(FURTHER_SCORES, (bare, fitted), strict=True))


def recolored(image: Tensor, truth: Tensor, visible: Tensor | None) -> Tensor:
    """Return the image under the affine colour map that brings it closest to the photo."""
    image = image.clamp(0, 1)
    # On some of the rows, or the products would be the run's peak of memory on large photos.
    rows = (..., slice(None, None, image.shape[1] // _FITTED_ROWS + 1), slice(None))
    planes = torch.cat([image[rows], torch.ones_like(image[:1][rows]), truth[rows]])
    weighted = planes[:4] if visible is None else planes[:4] * visible[rows]
    matrix, products = np.hsplit(
        (weighted[:, None] * planes).sum((2, 3)).cpu().double().numpy(), [4]
    )
    solution = np.linalg.lstsq(matrix, products, rcond=1e-6)[0]
    *columns, result = image.new_tensor(solution[..., None, None])
    for column, plane in zip(columns, image, strict=True):
        result = result.addcmul(column, plane)
    return result
