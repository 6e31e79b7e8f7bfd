"""The boundary of the autograd API: past it, a back end may trust shapes, dtypes and devices."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from .calls import GaussianRasterizationSettings, RasterInputs
from .sh import MAX_SH_DEGREE
from .views import MAX_IMAGE_SIDE

# Each input's shape after N. A letter is any size.
_SHAPES = {
    "means3D": (3,),
    "means2D": (3,),
    "opacities": (1,),
    "dc": (1, 3),
    "shs": ("K", 3),
    "colors": (3,),
    "scales": (3,),
    "rotations": (4,),
    "covariances": (6,),
    "features": ("C",),
    "absolute": (2,),
}
# The kinds of the latest inputs that passed as they were. A loop's calls are all of a few kinds.
_passed: list[object] = []


def checked_inputs(
    inputs: RasterInputs, sh_degree: int, dtype: torch.dtype, names: Mapping[str, str]
) -> RasterInputs:
    """Contiguous tensors of `dtype`, with None for those left out.

    Raises ValueError, in which `names` stand for the fields that the caller knows by others.
    """
    kinds = [
        (x.shape, x.dtype, x.device, x.is_contiguous()) if isinstance(x, Tensor) else type(x)
        for x in inputs
    ]
    if (kind := (kinds, sh_degree, dtype)) in _passed:
        return inputs
    ready = _converted(inputs, sh_degree, dtype, names)
    if all(map(operator.is_, ready, inputs)):
        _passed[:] = kind, *_passed[:7]
    return ready


def _converted(
    inputs: RasterInputs, sh_degree: int, dtype: torch.dtype, names: Mapping[str, str]
) -> RasterInputs:
    def name(field: str) -> str:
        return names.get(field, field)

    given = {field: values for field, values in zip(inputs._fields, inputs) if is_given(values)}
    given.update(means3D=inputs.means3D, opacities=inputs.opacities)
    if "colors" in given:
        given.pop("dc", None)
        if "shs" in given:
            raise ValueError(f"Give exactly one of {name('shs')} and {name('colors')}")
    if given.keys() & {"scales", "rotations", "covariances"} not in (
        {"scales", "rotations"},
        {"covariances"},
    ):
        raise ValueError(
            f"Give exactly one of the pair (scales, {name('rotations')}) and {name('covariances')}"
        )
    means = inputs.means3D
    if getattr(inputs.opacities, "shape", None) in (means.shape[:1], (1, *means.shape[:1], 1)):
        given["opacities"] = inputs.opacities.reshape(-1, 1)

    ready = {
        field: checked_rows(name(field), values, _SHAPES[field], means, dtype)
        for field, values in given.items()
    }
    if "dc" in ready or "shs" in ready:
        if not 0 <= sh_degree <= MAX_SH_DEGREE:
            raise ValueError(f"sh_degree must be from 0 to {MAX_SH_DEGREE}, not {sh_degree}")
        present = sum(ready[field].shape[1] for field in ("dc", "shs") if field in ready)
        if present < (sh_degree + 1) ** 2:
            raise ValueError(
                f"sh_degree {sh_degree} needs {(sh_degree + 1) ** 2} coefficients for each "
                f"Gaussian, but {present} were given"
            )
    return RasterInputs._make(map(ready.get, inputs._fields))


def checked_settings(
    settings: GaussianRasterizationSettings, like: Tensor
) -> GaussianRasterizationSettings:
    """Python numbers, and contiguous tensors of the dtype and on the device of `like`."""
    return GaussianRasterizationSettings(
        _checked_side("image_height", settings.image_height),
        _checked_side("image_width", settings.image_width),
        checked_positive("tanfovx", settings.tanfovx),
        checked_positive("tanfovy", settings.tanfovy),
        checked_setting("bg", settings.bg, (3,), like),
        float(settings.scale_modifier),
        checked_setting("viewmatrix", settings.viewmatrix, (4, 4), like),
        checked_setting("projmatrix", settings.projmatrix, (4, 4), like),
        int(settings.sh_degree),
        checked_setting("campos", settings.campos, (3,), like),
        settings.prefiltered,
        settings.debug,
        settings.antialiasing,
        checked_positive("near", settings.near),
        *settings[14:],
    )


def _checked_side(name: str, pixels: int) -> int:
    if not 0 < (pixels := int(pixels)) <= MAX_IMAGE_SIDE:
        raise ValueError(f"{name} must be from 1 to {MAX_IMAGE_SIDE}, not {pixels}")
    return pixels


def checked_positive(name: str, number: float) -> float:
    if not 0 < (number := float(number)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {number}")
    return number


def checked_setting(name: str, tensor: object, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Any tensor of as many values will do, as in the original."""
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        if not isinstance(tensor, Tensor) or tensor.numel() != math.prod(shape):
            raise ValueError(f"{name} must be a tensor of shape {list(shape)}, not {_kind(tensor)}")
        tensor = tensor.reshape(shape)
    if tensor.dtype != like.dtype or tensor.device != like.device:
        tensor = tensor.to(like)
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def checked_rows(
    name: str, values: object, tail: tuple[object, ...], means: Tensor, dtype: torch.dtype
) -> Tensor:
    """A row of the shape `tail` for each of the `means`, on their device."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor, not {_kind(values)}")
    if values.device != means.device:
        raise ValueError(f"{name} is on {values.device}, but the means are on {means.device}")
    wanted = (means.shape[0] if means.dim() == 2 else "N", *tail)
    shape = values.shape
    if shape != wanted and (
        len(shape) != len(wanted) or any(w not in (s, "K", "C") for s, w in zip(shape, wanted))
    ):
        expected = ", ".join(map(str, wanted))
        raise ValueError(f"{name} must have the shape [{expected}], not {list(shape)}")
    return (values if values.dtype == dtype else values.to(dtype)).contiguous()


def checked_dilation(name: str, dilation: float) -> float:
    if not 0 <= float(dilation) < math.inf:
        raise ValueError(f"{name} must be zero or more, and finite, not {dilation}")
    return float(dilation)


def is_given(values: object) -> bool:
    """The original's function form marks an absent input by `torch.Tensor([])`."""
    return values is not None and not (isinstance(values, Tensor) and values.shape == (0,))


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__
