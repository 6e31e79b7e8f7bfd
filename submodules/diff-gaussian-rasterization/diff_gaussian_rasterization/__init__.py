"""A differentiable rasterizer for 3D Gaussian splats."""

from .calls import GaussianRasterizationSettings
from .errors import BackendError
from .rasterizer import GaussianRasterizer, rasterize_gaussians
from .sparse_adam import SparseGaussianAdam

__all__ = [
    "BackendError",
    "GaussianRasterizationSettings",
    "GaussianRasterizer",
    "SparseGaussianAdam",
    "rasterize_gaussians",
]
