"""A function with the arguments and results of gsplat's `rasterization()`, for pinhole cameras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import core
from .calls import GaussianRasterizationSettings, RasterInputs, RasterOptions, SplatRules
from .checks import checked_dilation, checked_positive, checked_rows, checked_settings
from .geometry import exact_product, strip_symmetric
from .rendering import RasterCamera
from .sh import MAX_SH_DEGREE, sh_colors

_MAX_ALPHA = 0.999
_SIGMAS = {"1.4": 3.0, "1.5": 3.33}
_NAMES = {"means3D": "means", "rotations": "quats", "shs": "colors", "covariances": "covars"}
_RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")
# The options that 1.5 adds, and the values that switch them off.
_LATER_OPTIONS = {
    **dict.fromkeys(["segmented", "with_ut", "with_eval3d"], False),
    **dict.fromkeys(["radial_coeffs", "tangential_coeffs", "thin_prism_coeffs", "ftheta_coeffs"]),
    **dict.fromkeys(["rolling_shutter", "viewmats_rs"]),
}


def rasterization(
    means: Tensor,
    quats: Tensor | None,
    scales: Tensor | None,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,
    render_mode: Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"] = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: Literal["classic", "antialiased"] = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    covars: Tensor | None = None,
    *,
    version: Literal["1.4", "1.5"] = "1.4",
    backend: str = "auto",
    **later_options: Any,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Colours [C, H, W, channels], alphas [C, H, W, 1], and the `meta` of the default strategy.

    `version` is that of the gsplat whose strategy reads it: from 1.5 on, `radii` has two columns.
    `channel_chunk` changes no result, there or here.
    """
    _check_choice("tile_size", tile_size, 16)
    _check_choice("sparse_grad", sparse_grad, False)
    _check_choice("distributed", distributed, False)
    _check_choice("camera_model", camera_model, "pinhole")
    _check_choice("render_mode", render_mode, *_RENDER_MODES)
    _check_choice("rasterize_mode", rasterize_mode, "classic", "antialiased")
    _check_choice("sh_degree", sh_degree, None, 0, 1, 2, 3, 4)
    _check_choice("version", version, *_SIGMAS)
    for name, value in later_options.items():
        if name not in _LATER_OPTIONS:
            raise TypeError(f"rasterization() got an unexpected keyword argument '{name}'")
        if getattr(value, "name", None) != "GLOBAL":  # the shutter that does not roll
            _check_choice(name, value, _LATER_OPTIONS[name])
    near_plane, count = checked_positive("near_plane", near_plane), len(viewmats)
    if not count or viewmats.shape != (count, 4, 4) or Ks.shape != (count, 3, 3):
        raise ValueError(
            "viewmats and Ks must have the shapes [C, 4, 4] and [C, 3, 3], without batch "
            f"dimensions, not {list(viewmats.shape)} and {list(Ks.shape)}"
        )
    if covars is None:
        shape = RasterInputs(means, None, opacities, scales=scales, rotations=quats)
    else:
        upper = strip_symmetric(checked_rows("covars", covars, (3, 3), means, covars.dtype))
        shape = RasterInputs(means, None, opacities, covariances=upper)
    shape = core.checked(shape, 0, backend, _NAMES)
    if shape.rotations is not None:
        shape = shape._replace(rotations=torch.nn.functional.normalize(shape.rotations, dim=1))
    means = shape.means3D
    # A camera is made of many tiny operations, which the host does quicker than it launches them.
    poses = viewmats if viewmats.requires_grad else viewmats.cpu()
    switches: Any = {"antialiasing": rasterize_mode == "antialiased", "backend": backend}
    black, views, lenses = means.new_zeros(3), [], []
    for pose, ((fx, _, cx), (_, fy, cy), _) in zip(poses, Ks.tolist()):
        camera = RasterCamera.pinhole(pose, width, height, fx, fy, cx, cy, near_plane)
        views.append(checked_settings(camera.settings(black, **switches), means))
        lenses.append([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])  # gsplat ignores a skew
    rules = SplatRules(checked_dilation("eps2d", eps2d), least_ratio=0, sigmas=_SIGMAS[version])
    options = RasterOptions(linear_depth=True, rules=rules, max_alpha=_MAX_ALPHA)

    # Packed or not, the centres must be in the graph before anything is drawn.
    poses = poses.to(means.dtype)
    scaled = _scaled_centres(means, exact_product(poses.new_tensor(lenses), poses[:, :3]))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in shape):
        scaled.requires_grad_()  # a strategy reads the centres' gradient even if they are fixed
    radii = _stacked([core.find_radii(shape, view, options) for view in views])
    shown = (radii > max(radius_clip, 0)) & (scaled[..., 2] <= far_plane)
    pairs = shown.nonzero(as_tuple=True) if packed else None
    means2d, centres, pulls = _centres(scaled, shown, pairs, absgrad, (width, height))

    is_shared = not isinstance(colors, Tensor) or colors.dim() == (2 if sh_degree is None else 3)
    if not is_shared and colors.shape[:1] != (count,):
        raise ValueError(f"colors of the shape {list(colors.shape)} do not fit {count} cameras")
    images, alphas = [], []
    for index, view in enumerate(views):
        inputs = shape._replace(
            means2D=centres[index],
            absolute=pulls[index],
            opacities=shape.opacities * shown[index, :, None],
        )
        if render_mode.startswith("RGB"):
            inputs, view = _colored(inputs, view, colors if is_shared else colors[index], sh_degree)
        drawn = core.draw(inputs, view, options)
        planes = []
        if render_mode.startswith("RGB"):
            image = drawn.color if drawn.features is None else drawn.features
            if backgrounds is not None:
                if backgrounds.shape != (count, len(image)):
                    raise ValueError(f"backgrounds must have the shape {[count, len(image)]}")
                image = image + (1 - drawn.alpha) * backgrounds[index, :, None, None]
            planes.append(image)
        if render_mode.endswith("D"):
            is_mean = render_mode.endswith("ED")
            planes.append(drawn.depth / drawn.alpha.clamp_min(1e-10) if is_mean else drawn.depth)
        images.append(torch.cat([plane.permute(1, 2, 0) for plane in planes], dim=2))
        alphas.append(drawn.alpha.view(*drawn.alpha.shape[1:], 1))

    radii = radii[pairs] if pairs else radii * shown
    meta = {
        "camera_ids": pairs[0] if pairs else None,
        "gaussian_ids": pairs[1] if pairs else None,
        "radii": radii if version == "1.4" else torch.stack([radii, radii], dim=-1),
        "means2d": means2d,
        "width": width,
        "height": height,
        "tile_size": tile_size,
        "n_cameras": count,
    }
    return _stacked(images), _stacked(alphas), meta


def _stacked(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts) if len(parts) > 1 else parts[0][None]


def _check_choice(name: str, value: object, *served: object) -> None:
    if isinstance(value, Tensor) or value not in served:
        choices = " or ".join(map(repr, served))
        raise ValueError(f"rasterization() does not serve {name}={value!r}, only {choices}")


def _colored(
    inputs: RasterInputs, view: GaussianRasterizationSettings, colors: Tensor, sh_degree: int | None
) -> tuple[RasterInputs, GaussianRasterizationSettings]:
    means = inputs.means3D
    tail = ("C",) if sh_degree is None else ("K", 3)
    colors = checked_rows("colors", colors, tail, means, means.dtype)
    if sh_degree is not None:
        if colors.shape[1] < (sh_degree + 1) ** 2:
            raise ValueError(f"colors has too few coefficients for sh_degree {sh_degree}")
        if sh_degree <= MAX_SH_DEGREE:
            return inputs._replace(shs=colors), view._replace(sh_degree=sh_degree)
        colors = sh_colors(sh_degree, colors, means, view.campos).contiguous()
    if colors.shape[1] == 3:
        return inputs._replace(colors=colors), view
    return inputs._replace(features=colors), view


def _scaled_centres(means: Tensor, to_pixels: Tensor) -> Tensor:
    """[C, N, 3]: each centre's pixel coordinates times its depth, and that depth."""
    *axes, scaled = to_pixels.to(means.device)[:, None].unbind(-1)
    finite = means.nan_to_num(0, 0, 0)  # a culled NaN must not reach the cameras' gradient
    for axis, values in zip(axes, finite.split(1, dim=1)):
        scaled = scaled.addcmul(values, axis)
    return scaled


class _Twins(torch.autograd.Function):
    """Two copies of a tensor, of which the second's gradient is taken from the first's."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return values.clone(), values.clone()

    @staticmethod
    def backward(ctx: Any, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return first
        # If nothing is left, as is usual, the operations before this one have no work.
        return None if first.is_set_to(second) else first - second


def _centres(
    scaled: Tensor,
    shown: Tensor,
    pairs: tuple[Tensor, ...] | None,
    absgrad: bool,
    size: tuple[int, int],
) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor | None]]:
    """`meta["means2d"]`, and the core's `means2D` and `absolute` for each camera, which feed it.

    `pairs` are the indices of `shown`, if the first is to be packed.
    """
    origin, pixels_per_ndc = scaled.new_tensor([0, 0, 1, size[0] / 2, size[1] / 2]).split(3)
    kept = scaled[pairs] if pairs else scaled.where(shown[..., None], origin)
    pixels, depths = kept.split(2, dim=-1)
    # The core takes the centres' gradient to the means itself, so on this way it has to cancel.
    means2d, twin = _Twins.apply(pixels / depths)
    centres = (means2d + twin) / pixels_per_ndc
    if pairs:
        centres = scaled.new_zeros(*shown.shape, 2).index_put(pairs, centres)
    pulls: Sequence[Tensor | None] = [None] * len(shown)
    if absgrad:
        receiver = scaled.new_zeros(*shown.shape, 2, requires_grad=True)

        def set_absgrad(gradient: Tensor) -> None:
            means2d.absgrad = (gradient[pairs] if pairs else gradient) / pixels_per_ndc

        receiver.register_hook(set_absgrad)
        pulls = receiver.unbind()
    return means2d, torch.nn.functional.pad(centres, (0, 1)).unbind(), pulls
