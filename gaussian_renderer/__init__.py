"""Images of Gaussians: the original's `render()`, camera paths, video and the viewers."""

import math
from typing import Any

import torch
from torch import Tensor

from diff_gaussian_rasterization import GaussianRasterizationSettings
from diff_gaussian_rasterization.exposure import apply_exposure
from diff_gaussian_rasterization.views import DEFAULT_NEAR
from gaussian_renderer.pipeline import rasterize_model
from scene.gaussian_model import GaussianModel

__all__ = ["GaussianModel", "render"]


def render(
    viewpoint_camera: Any,
    pc: GaussianModel,
    pipe: Any,
    bg_color: Tensor,
    scaling_modifier: float = 1.0,
    separate_sh: bool | Tensor | None = False,
    override_color: Tensor | None = None,
    use_trained_exp: bool = False,
) -> dict[str, Tensor]:
    """Draw `pc` for a Camera or MiniCam, through autograd. `pipe` holds `PipelineParams`' values.

    - render [3, H, W], clamped; depth (inverse) and alpha [1, H, W]
    - viewspace_points [N, 3], whose `.grad` gets the gradient of the centres in NDC units
    - radii, int32 [N]; visibility_filter, the int64 indices [M, 1] of those above zero
    """
    if isinstance(separate_sh, Tensor):  # in the 2023 form the sixth argument is the colour
        override_color, separate_sh = separate_sh, False
    camera = viewpoint_camera
    settings = GaussianRasterizationSettings(
        image_height=camera.image_height,
        image_width=camera.image_width,
        tanfovx=math.tan(camera.FoVx / 2),
        tanfovy=math.tan(camera.FoVy / 2),
        bg=bg_color,
        scale_modifier=scaling_modifier,
        viewmatrix=camera.world_view_transform,
        projmatrix=camera.full_proj_transform,
        sh_degree=pc.active_sh_degree,
        campos=camera.camera_center,
        prefiltered=False,
        debug=False,
        near=getattr(camera, "near", DEFAULT_NEAR),
    )
    centres = torch.zeros_like(pc.get_xyz, requires_grad=True)
    drawn = rasterize_model(pc, settings, pipe, centres, bool(separate_sh), override_color)
    image = drawn.color
    if use_trained_exp:
        exposure = pc.get_exposure_from_name(getattr(camera, "image_name", None))
        image = apply_exposure(image, exposure)
    return {
        "render": image.clamp(0, 1),
        "viewspace_points": centres,
        "visibility_filter": drawn.radii.nonzero(),
        "radii": drawn.radii,
        "depth": drawn.inverse_depth,
        "alpha": drawn.alpha,
    }
