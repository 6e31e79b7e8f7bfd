"""The boundary of the autograd API: past it, a back end may trust shapes, dtypes and devices."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .calls import GaussianRasterizationSettings, RasterInputs
from .sh import MAX_SH_DEGREE
from .views import MAX_IMAGE_SIDE

# For each input: the caller's name for it, and its shape after N. "K" is any size.
_INPUTS = {
    "means3D": ("means3D", (3,)),
    "means2D": ("means2D", (3,)),
    "opacities": ("opacities", (1,)),
    "dc": ("dc", (1, 3)),
    "shs": ("shs", ("K", 3)),
    "colors": ("colors_precomp", (3,)),
    "scales": ("scales", (3,)),
    "rotations": ("rotations", (4,)),
    "covariances": ("cov3D_precomp", (6,)),
}
_SETTINGS = {"bg": (3,), "viewmatrix": (4, 4), "projmatrix": (4, 4), "campos": (3,)}


def checked_inputs(inputs: RasterInputs, sh_degree: int, dtype: torch.dtype) -> RasterInputs:
    """Contiguous tensors of `dtype`, with None for those left out. Raises ValueError."""
    given = {name: values for name, values in zip(inputs._fields, inputs) if _is_given(values)}
    given.update(means3D=inputs.means3D, opacities=inputs.opacities)
    if "colors" in given and "shs" not in given:
        given.pop("dc", None)
    if ("colors" in given) == ("shs" in given or "dc" in given):
        raise ValueError("Give exactly one of shs and colors_precomp")
    if given.keys() & {"scales", "rotations", "covariances"} not in (
        {"scales", "rotations"},
        {"covariances"},
    ):
        raise ValueError("Give exactly one of the pair (scales, rotations) and cov3D_precomp")

    ready = {name: _checked_tensor(name, x, inputs.means3D, dtype) for name, x in given.items()}
    if "colors" not in ready:
        if not 0 <= sh_degree <= MAX_SH_DEGREE:
            raise ValueError(f"sh_degree must be from 0 to {MAX_SH_DEGREE}, not {sh_degree}")
        present = sum(ready[name].shape[1] for name in ("dc", "shs") if name in ready)
        if present < (sh_degree + 1) ** 2:
            raise ValueError(
                f"sh_degree {sh_degree} needs {(sh_degree + 1) ** 2} coefficients for each "
                f"Gaussian, but {present} were given"
            )
    return RasterInputs._make(ready.get(name) for name in inputs._fields)


def checked_settings(
    settings: GaussianRasterizationSettings, like: Tensor
) -> GaussianRasterizationSettings:
    """Python numbers, and contiguous tensors of the dtype and on the device of `like`."""
    values = settings._asdict()
    for name, shape in _SETTINGS.items():
        tensor = values[name]
        if not isinstance(tensor, Tensor) or tensor.numel() != math.prod(shape):
            raise ValueError(f"{name} must be a tensor of shape {list(shape)}, not {_kind(tensor)}")
        if tensor.shape != shape:
            tensor = tensor.reshape(shape)
        if tensor.requires_grad or tensor.dtype != like.dtype or tensor.device != like.device:
            tensor = tensor.detach().to(like)
        values[name] = tensor.contiguous()
    for name in ("image_height", "image_width"):
        values[name] = int(values[name])
        if not 0 < values[name] <= MAX_IMAGE_SIDE:
            raise ValueError(f"{name} must be from 1 to {MAX_IMAGE_SIDE}, not {values[name]}")
    for name in ("tanfovx", "tanfovy", "near"):
        values[name] = float(values[name])
        if not 0 < values[name] < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {values[name]}")
    values.update(sh_degree=int(settings.sh_degree), scale_modifier=float(settings.scale_modifier))
    return GaussianRasterizationSettings(**values)


def _is_given(values: object) -> bool:
    """The original's function form marks an absent input by `torch.Tensor([])`."""
    return values is not None and not (isinstance(values, Tensor) and values.shape == (0,))


def _checked_tensor(field: str, values: object, means: Tensor, dtype: torch.dtype) -> Tensor:
    name, tail = _INPUTS[field]
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor, not {_kind(values)}")
    if values.device != means.device:
        raise ValueError(f"{name} is on {values.device}, but means3D is on {means.device}")
    if field == "opacities" and values.dim() == 1:
        values = values[:, None]
    wanted = (means.shape[0] if means.dim() == 2 else "N", *tail)
    shape = values.shape
    if len(shape) != len(wanted) or any(w not in (s, "K") for s, w in zip(shape, wanted)):
        expected = ", ".join(map(str, wanted))
        raise ValueError(f"{name} must have the shape [{expected}], not {list(shape)}")
    return (values if values.dtype == dtype else values.to(dtype)).contiguous()


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__
