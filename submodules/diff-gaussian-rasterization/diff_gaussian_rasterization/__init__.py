"""A differentiable rasterizer for 3D Gaussian splats.

Its names load at their first use, so that light modules such as `views` import without torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "BackendError": "errors",
    "GaussianRasterizationSettings": "calls",
    "GaussianRasterizer": "rasterizer",
    "RasterCamera": "rendering",
    "Rendering": "rendering",
    "SparseGaussianAdam": "sparse_adam",
    "rasterization": "gsplat_form",
    "rasterize_gaussians": "rasterizer",
    "render_gaussians": "rendering",
    "screen_radii": "rendering",
    "use_form": "forms",
}

if TYPE_CHECKING:
    from .calls import GaussianRasterizationSettings as GaussianRasterizationSettings
    from .errors import BackendError as BackendError
    from .forms import use_form as use_form
    from .gsplat_form import rasterization as rasterization
    from .rasterizer import GaussianRasterizer as GaussianRasterizer
    from .rasterizer import rasterize_gaussians as rasterize_gaussians
    from .rendering import RasterCamera as RasterCamera
    from .rendering import Rendering as Rendering
    from .rendering import render_gaussians as render_gaussians
    from .rendering import screen_radii as screen_radii
    from .sparse_adam import SparseGaussianAdam as SparseGaussianAdam
else:

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})

    def __getattr__(name: str) -> object:
        """A chosen form hides `SparseGaussianAdam`, as its own rasterizer lacks that name."""
        is_known = name in _HOMES
        if name in ("__all__", "SparseGaussianAdam"):
            from .forms import chosen_form, would_fail_if_accelerated

            if name == "__all__":
                return [n for n in _HOMES if n != "SparseGaussianAdam" or not chosen_form()]
            is_known = not (chosen_form() or would_fail_if_accelerated(sys._getframe(1).f_code))
        if is_known:
            return getattr(import_module(f".{_HOMES[name]}", __name__), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
