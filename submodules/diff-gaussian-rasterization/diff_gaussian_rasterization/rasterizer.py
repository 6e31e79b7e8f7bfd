"""The autograd API, in the call forms of the original's 2023, 2024 and accelerated rasterizers."""

from __future__ import annotations

import warnings
from functools import cache, partial, wraps
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor, nn

from .backends import choose
from .calls import GaussianRasterizationSettings, RasterInputs, RasterOutputs
from .checks import checked_inputs, checked_settings

_Rasterize = Callable[[RasterInputs, GaussianRasterizationSettings], RasterOutputs]
_Forward = TypeVar("_Forward", bound=Callable[..., tuple[Tensor, ...]])


def _taking_dc_by_position(forward: _Forward) -> _Forward:
    @wraps(forward)
    def adapted(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
        required, optional = arguments[:4], arguments[4:]  # `self` is the first
        if "dc" not in keywords and _starts_with_dc(optional, keywords):
            return forward(*required, *optional[1:], dc=optional[0], **keywords)
        return forward(*arguments, **keywords)

    return cast(_Forward, adapted)


def _starts_with_dc(optional: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """The accelerated form has `dc` before `shs`. Each sign of it is an error in the others."""
    if len(optional) < 2:
        return bool(optional) and "shs" in keywords
    if len(optional) == 6 or getattr(optional[1], "ndim", 0) == 3:
        return True
    if len(optional) == 2:
        return "colors_precomp" in keywords
    return all(values is None or getattr(values, "shape", ()) == (0,) for values in optional[:2])


class GaussianRasterizer(nn.Module):
    def __init__(self, raster_settings: GaussianRasterizationSettings) -> None:
        super().__init__()
        self.raster_settings = raster_settings

    def markVisible(self, positions: Tensor) -> Tensor:
        """[N, 3] to bool [N]: beyond the near plane."""
        return _beyond_near_plane(positions, self.raster_settings)

    @_taking_dc_by_position
    def forward(
        self,
        means3D: Tensor,
        means2D: Tensor | None,
        opacities: Tensor,
        shs: Tensor | None = None,
        colors_precomp: Tensor | None = None,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
        *,
        dc: Tensor | None = None,
        return_alpha: bool = False,
    ) -> tuple[Tensor, ...]:
        """Colour [3, H, W] and radii [N]; then inverse depth [1, H, W] if the settings name
        `antialiasing`; then alpha [1, H, W] if asked for. `RasterInputs` gives the shapes.
        """
        inputs = RasterInputs(
            means3D, means2D, opacities, dc, shs, colors_precomp, scales, rotations, cov3D_precomp
        )
        outputs = rasterize(inputs, self.raster_settings)
        results = outputs[: 2 if self.raster_settings.antialiasing is None else 3]
        return (*results, outputs.alpha) if return_alpha else results


def rasterize_gaussians(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """(means3D, means2D, [dc,] sh, colors_precomp, opacities, scales, rotations, cov3Ds_precomp,
    raster_settings), with None or empty tensors for absent inputs.
    """
    if len(arguments) + len(keywords) == 10 and "dc" not in keywords and len(arguments) > 2:
        arguments, keywords["dc"] = arguments[:2] + arguments[3:], arguments[2]
    return _function_form(*arguments, **keywords)


def rasterize(inputs: RasterInputs, settings: GaussianRasterizationSettings) -> RasterOutputs:
    """Check a call and run it on the back end that serves the device of `inputs.means3D`."""
    means = inputs.means3D
    if not isinstance(means, Tensor):
        raise ValueError(f"means3D must be a tensor, not {type(means).__name__}")
    backend, run = _back_end(settings.backend, means.device)
    is_double = backend == "reference" and means.dtype == torch.float64
    inputs = checked_inputs(inputs, settings.sh_degree, means.dtype if is_double else torch.float32)
    settings = checked_settings(settings, inputs.means3D)
    if settings.prefiltered and not _beyond_near_plane(means, settings).all():
        raise ValueError("prefiltered is set, but a Gaussian is not beyond the near plane")
    if not settings.debug:
        return run(inputs, settings)
    inputs = RasterInputs._make(map(_checked_after_backward, inputs))
    outputs = run(inputs, settings)
    _wait_for_errors(outputs.color)
    return outputs


def _function_form(
    means3D: Tensor,
    means2D: Tensor | None,
    sh: Tensor | None,
    colors_precomp: Tensor | None,
    opacities: Tensor,
    scales: Tensor | None,
    rotations: Tensor | None,
    cov3Ds_precomp: Tensor | None,
    raster_settings: GaussianRasterizationSettings,
    *,
    dc: Tensor | None = None,
) -> tuple[Tensor, ...]:
    given = (means3D, means2D, opacities, sh, colors_precomp, scales, rotations, cov3Ds_precomp)
    return GaussianRasterizer(raster_settings).forward(*given, dc=dc)


@cache
def _back_end(backend: str, device: torch.device) -> tuple[str, _Rasterize]:
    choice = choose(backend, device)
    for warning in choice.warnings:
        warnings.warn(f"diff_gaussian_rasterization: {warning}", RuntimeWarning, stacklevel=1)
    if choice.backend == "reference":
        from . import reference

        return choice.backend, reference.rasterize
    from .native import autograd
    from .native.stages import load_stages

    return choice.backend, partial(autograd.rasterize, load_stages(choice.backend, choice.device))


@torch.no_grad()
def _beyond_near_plane(positions: Tensor, settings: GaussianRasterizationSettings) -> Tensor:
    forward = settings.viewmatrix.to(positions)[:, 2]
    return (positions * forward[:3]).sum(1) + forward[3] > settings.near


def _wait_for_errors(values: Tensor) -> None:
    """A GPU reports a kernel's fault only when the host next waits for it."""
    if values.is_cuda:
        torch.cuda.synchronize(values.device)


def _checked_after_backward(values: Tensor | None) -> Tensor | None:
    if values is None or not (values.requires_grad and torch.is_grad_enabled()):
        return values
    alias = values.view_as(values)  # so that the hook lasts for this call only
    alias.register_hook(lambda _: _wait_for_errors(values))
    return alias
