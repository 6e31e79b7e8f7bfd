"""The back end in plain PyTorch: slow, readable, and the judge of the other two."""

from __future__ import annotations

import torch

from ..calls import GaussianRasterizationSettings, RasterInputs, RasterOutputs
from .blending import Tally, blend
from .projection import project


def rasterize(
    inputs: RasterInputs, settings: GaussianRasterizationSettings, tally: Tally | None = None
) -> RasterOutputs:
    """Differentiable by autograd, in the dtype and on the device of `inputs.means3D`."""
    splats = project(inputs, settings)
    image = blend(splats, settings.image_width, settings.image_height, tally)
    color, inverse_depth, alpha = image.split([3, 1, 1])
    color = color + (1 - alpha) * settings.bg.detach().to(color).reshape(3, 1, 1)
    radii = torch.zeros(len(inputs.means3D), dtype=torch.int32, device=color.device)
    radii[splats.rows] = splats.radii.to(torch.int32)
    return RasterOutputs(color, radii, inverse_depth.clone(), alpha.clone())
