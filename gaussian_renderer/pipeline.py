"""A GaussianModel through the autograd rasterizer, as the pipeline flags ask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diff_gaussian_rasterization.calls import (
    GaussianRasterizationSettings,
    RasterInputs,
    RasterOutputs,
)
from diff_gaussian_rasterization.fused.frames import Frame
from diff_gaussian_rasterization.rasterizer import rasterize
from diff_gaussian_rasterization.reference.renderer import as_frame, view_settings
from diff_gaussian_rasterization.sh import sh_colors
from diff_gaussian_rasterization.views import PinholeView
from scene.gaussian_model import GaussianModel

# The flags that only this path honours.
PYTORCH_PATH_FLAGS = ("convert_SHs_python", "compute_cov3D_python", "debug")


def rasterize_model(
    model: GaussianModel,
    settings: GaussianRasterizationSettings,
    pipe: Any,
    centres: Tensor | None = None,
    separate_sh: bool = True,
    colors: Tensor | None = None,
) -> RasterOutputs:
    """`pipe` overrides the switches of `settings`. A flag that it lacks is off."""
    settings = settings._replace(
        debug=getattr(pipe, "debug", False),
        antialiasing=getattr(pipe, "antialiasing", False),
        backend=getattr(pipe, "backend", "auto"),
    )
    means = model.get_xyz
    dc = shs = scales = rotations = covariances = None
    if getattr(pipe, "compute_cov3D_python", False):
        covariances = model.get_covariance(settings.scale_modifier)
    else:
        scales, rotations = model.get_scaling, model.get_rotation
    if colors is None:
        if getattr(pipe, "convert_SHs_python", False):
            position = settings.campos.to(means)
            colors = sh_colors(settings.sh_degree, model.get_features, means, position)
        elif separate_sh:
            dc, shs = model.get_features_dc, model.get_features_rest
        else:
            shs = model.get_features
    appearance = (model.get_opacity, dc, shs, colors)
    inputs = RasterInputs(means, centres, *appearance, scales, rotations, covariances)
    return rasterize(inputs, settings)


class PipelineRenderer:
    """A `Renderer` on the path of `render()`."""

    def __init__(self, model: GaussianModel, pipe: Any) -> None:
        self._model, self._pipe = model, pipe

    @torch.no_grad()
    def render(
        self,
        view: PinholeView,
        background: Sequence[float],
        *,
        sh_degree: int | None = None,
        scale_modifier: float = 1.0,
        depth_and_alpha: bool = False,
    ) -> Frame:
        degree = self._model.active_sh_degree if sh_degree is None else sh_degree
        settings = view_settings(view, background, degree, self._model.get_xyz)
        settings = settings._replace(scale_modifier=scale_modifier)
        return as_frame(rasterize_model(self._model, settings, self._pipe), depth_and_alpha)
