"""What is stored: scenes, cameras, images and Gaussians."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scene.gaussian_model import GaussianModel
    from scene.scene import Scene

__all__ = ["GaussianModel", "Scene"]

_HOMES = {"GaussianModel": "scene.gaussian_model", "Scene": "scene.scene"}


def __getattr__(name: str) -> Any:
    # On first use, so that light modules such as scene.errors import without torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
