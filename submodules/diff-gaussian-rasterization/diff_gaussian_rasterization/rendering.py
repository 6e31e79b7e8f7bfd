"""`render_gaussians`: everything that the rasterizer can do, with results by name."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from . import core
from .calls import (
    DILATION,
    MIP_RULES,
    Counting,
    GaussianRasterizationSettings,
    RasterInputs,
    RasterOptions,
    SplatRules,
)
from .checks import checked_dilation, checked_setting, checked_settings
from .geometry import exact_product, shortest_axes
from .views import DEFAULT_NEAR

Output = Literal[
    "depth",
    "expected_depth",
    "median_depth",
    "inverse_depth",
    "normals",
    "pixel_counts",
    "screen_gradient",
    "absolute_gradient",
]
_OUTPUTS = {*get_args(Output), "color", "alpha", "radii"}
_NAMES = {"means3D": "means", "dc": "sh[0]", "shs": "sh"}
_RECEIVERS = {"screen_gradient": ("means2D", 3), "absolute_gradient": ("absolute", 2)}


@dataclass(frozen=True)
class RasterCamera:
    """A camera in the original's terms. Its three tensors may require gradients."""

    width: int
    height: int
    tanfovx: float  # the tangent of half the field of view
    tanfovy: float
    viewmatrix: Tensor  # [4, 4]: world to camera, transposed
    projmatrix: Tensor  # [4, 4]: world to clip space, transposed
    campos: Tensor  # [3]
    near: float = DEFAULT_NEAR

    @classmethod
    def pinhole(
        cls,
        world_to_camera: Tensor,
        width: int,
        height: int,
        fx: float,
        fy: float,
        cx: float | None = None,
        cy: float | None = None,
        near: float = DEFAULT_NEAR,
    ) -> RasterCamera:
        """From a [4, 4] or [3, 4] matrix, not transposed, which gets the whole camera's gradient.

        As in COLMAP: x right, y down, z forward, and the first pixel's centre at (0.5, 0.5).
        """
        for name, number in zip(("fx", "fy", "cx", "cy"), (fx, fy, cx, cy)):
            if getattr(number, "requires_grad", False) and torch.is_grad_enabled():
                raise ValueError(f"{name} cannot get a gradient: give a number, or detach it")
        if not (0 < fx < math.inf and 0 < fy < math.inf and width > 0 and height > 0):
            raise ValueError(f"width, height, fx and fy must be positive: {width, height, fx, fy}")
        tanfovx, tanfovy = width / (2 * float(fx)), height / (2 * float(fy))
        axis_x = 0.0 if cx is None else 2 * float(cx) / width - 1
        axis_y = 0.0 if cy is None else 2 * float(cy) / height - 1
        lens = [
            [1 / tanfovx, 0, 0, 0],
            [0, 1 / tanfovy, 0, 0],
            [axis_x, axis_y, 1, 1],
            [0, 0, -near, 0],
        ]
        placed = _placed(world_to_camera, torch.tensor(lens, dtype=torch.float64))
        return cls(width, height, tanfovx, tanfovy, *placed, near)

    @classmethod
    def of(cls, camera: Any) -> RasterCamera:
        """From a `Camera` or `MiniCam`, Splatwright's or the original's."""
        return cls(
            camera.image_width,
            camera.image_height,
            math.tan(camera.FoVx / 2),
            math.tan(camera.FoVy / 2),
            camera.world_view_transform,
            camera.full_proj_transform,
            camera.camera_center,
            getattr(camera, "near", DEFAULT_NEAR),
        )

    def moved_to(self, world_to_camera: Tensor) -> RasterCamera:
        """The same lens at another pose, which is given as for `pinhole`."""
        view, projection = (
            m.detach().reshape(4, 4).double() for m in (self.viewmatrix, self.projmatrix)
        )
        view, projection, position = _placed(
            world_to_camera, torch.linalg.inv_ex(view).inverse @ projection
        )
        return replace(self, viewmatrix=view, projmatrix=projection, campos=position)

    def settings(
        self,
        background: Tensor,
        *,
        scale_modifier: float = 1.0,
        sh_degree: int = 0,
        prefiltered: bool = False,
        debug: bool | None = False,
        antialiasing: bool | None = None,
        backend: str = "auto",
        **of_forks: Any,
    ) -> GaussianRasterizationSettings:
        """This camera's `GaussianRasterizationSettings`."""
        return GaussianRasterizationSettings(
            self.height,
            self.width,
            self.tanfovx,
            self.tanfovy,
            background,
            scale_modifier,
            self.viewmatrix,
            self.projmatrix,
            sh_degree,
            self.campos,
            prefiltered,
            debug,
            antialiasing,
            self.near,
            backend,
            **of_forks,
        )


@dataclass(frozen=True)
class Rendering:
    """Results that were not asked for are None. Several cameras add a first dimension to each.

    Below, w is a Gaussian's blend weight at a pixel, and z its centre's depth.
    """

    color: Tensor  # [3, H, W], background included, not clamped
    alpha: Tensor  # [1, H, W]: the sum of w
    radii: Tensor  # [N] int32, in pixels; 0 where culled
    features: Tensor | None = None  # [C, H, W]: the sum of w * feature
    depth: Tensor | None = None  # [1, H, W]: the sum of w * z
    expected_depth: Tensor | None = None  # [1, H, W]: that over alpha, or 0
    median_depth: Tensor | None = None  # [1, H, W]: the z that takes transmittance below 1/2, or 0
    inverse_depth: Tensor | None = None  # [1, H, W]: the sum of w / z
    normals: Tensor | None = None  # [3, H, W]: the sum of w * normal, in the camera's coordinates
    pixel_counts: Tensor | None = None  # [N] int32: the pixels in which w is above zero
    _receivers: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def screen_gradient(self) -> Tensor:
        """[N, 2], after the backward pass: that of the projected centres, in NDC units."""
        return self._received("screen_gradient")[..., :2]

    @property
    def absolute_gradient(self) -> Tensor:
        """[N, 2]: like `screen_gradient`, but a sum of the magnitudes of the pixels' parts."""
        return self._received("absolute_gradient")

    def _received(self, name: str) -> Tensor:
        if name not in self._receivers:
            raise ValueError(f"{name} was not among the outputs that were asked for")
        if (gradient := self._receivers[name].grad) is None:
            raise ValueError(f"{name} exists only after a backward pass")
        return gradient


def render_gaussians(
    camera: RasterCamera | Sequence[RasterCamera],
    *,
    means: Tensor,
    opacities: Tensor,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    covariances: Tensor | None = None,
    sh: Tensor | tuple[Tensor, Tensor] | None = None,
    sh_degree: int | None = None,
    colors: Tensor | None = None,
    features: Tensor | None = None,
    background: Tensor | None = None,
    outputs: Collection[Output] = (),
    features_move_geometry: bool = True,
    kernel_size: float = DILATION,
    antialiasing: bool | Literal["mip"] = False,
    backend: str = "auto",
) -> Rendering:
    """Draw N Gaussians for one camera, or for several of one size, through autograd.

    - `means` [N, 3] and `opacities` [N] or [N, 1], after the sigmoid.
    - The shape: `scales` [N, 3] and unit `rotations` [N, 4] as (w, x, y, z), or `covariances`
      [N, 6] as (xx, xy, xz, yy, yz, zz).
    - The colour: `sh` [N, K, 3] or a pair of [N, 1, 3] and [N, K - 1, 3], up to `sh_degree` (by
      default all); or `colors` [N, 3]; or neither, for black.
    - `features` [N, C] for any C. Without `features_move_geometry`, a loss on their image reaches
      nothing but them.
    - `background` [3], or a row for each camera. Black by default.
    - `outputs` names the other members of `Rendering` that are wanted.
    - `kernel_size` is added to the variances on screen. `antialiasing` lowers opacity to make up
      for it: True as in the original, "mip" as in Mip-Splatting.
    """
    wanted = frozenset([outputs] if isinstance(outputs, str) else outputs)
    if antialiasing not in (False, True, "mip"):
        raise ValueError(f"antialiasing must be False, True or 'mip', not {antialiasing!r}")
    options = _options(wanted, features_move_geometry, float(kernel_size), antialiasing == "mip")
    dc, shs = sh if isinstance(sh, (tuple, list)) else (None, sh)
    if sh_degree is None:
        sh_degree = max(math.isqrt(_coefficients(dc) + _coefficients(shs)) - 1, 0)
    shape = (scales, rotations, covariances)
    inputs = RasterInputs(means, None, opacities, dc, shs, colors, *shape, features)
    inputs = core.checked(inputs, sh_degree, backend, _NAMES)
    means = inputs.means3D
    if "normals" in wanted and inputs.scales is None:
        raise ValueError("normals need scales and rotations, not covariances")

    cameras = _cameras_of(camera)
    batch = () if isinstance(camera, RasterCamera) else (len(cameras),)
    if batch and len({(each.width, each.height) for each in cameras}) > 1:
        raise ValueError("The cameras of one call must have one size")
    if background is None:
        backgrounds = [_black(means.device)] * len(cameras)
    elif batch and getattr(background, "ndim", 1) == 2:
        backgrounds = list(checked_setting("background", background, (*batch, 3), means))
    else:
        backgrounds = [checked_setting("background", background, (3,), means)] * len(cameras)
    receivers = {}
    for name, (_, width) in _RECEIVERS.items():
        if name in wanted:
            receivers[name] = means.new_zeros(*batch, len(means), width, requires_grad=True)
    switches: Any = {"sh_degree": sh_degree, "antialiasing": bool(antialiasing), "backend": backend}
    views = []
    for index, each in enumerate(cameras):
        if receivers:
            own: Any = {_RECEIVERS[n][0]: x[index] if batch else x for n, x in receivers.items()}
            inputs = inputs._replace(**own)
        settings = each.settings(backgrounds[index], **switches)
        views.append(_draw(inputs, settings, options, wanted))
    if batch:
        views[0] = {name: torch.stack([view[name] for view in views]) for name in views[0]}
    return Rendering(**views[0], _receivers=receivers)


def screen_radii(
    camera: RasterCamera | Sequence[RasterCamera],
    *,
    means: Tensor,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    covariances: Tensor | None = None,
    kernel_size: float = DILATION,
    backend: str = "auto",
) -> Tensor:
    """The `radii` of `render_gaussians`, without drawing: above zero for the Gaussians in view."""
    views = [each.settings(each.campos, backend=backend) for each in _cameras_of(camera)]
    inputs = core.checked(
        core.bare_shapes(means, scales, rotations, covariances), 0, backend, _NAMES
    )
    options = RasterOptions(rules=SplatRules(checked_dilation("kernel_size", kernel_size)))
    radii = [core.find_radii(inputs, settings, options) for settings in views]
    return radii[0] if isinstance(camera, RasterCamera) else torch.stack(radii)


@lru_cache(maxsize=16)
def _options(outputs: frozenset[str], steers: bool, kernel_size: float, mip: bool) -> RasterOptions:
    if unknown := outputs - _OUTPUTS:
        raise ValueError(f"outputs cannot hold '{min(unknown)}': choose from {get_args(Output)}")
    rules = MIP_RULES if mip else SplatRules()
    return RasterOptions(
        linear_depth=bool(outputs & {"depth", "expected_depth"}),
        median="median_depth" in outputs,
        counting=Counting() if "pixel_counts" in outputs else None,
        steering=None if steers else 0,
        rules=rules._replace(dilation=checked_dilation("kernel_size", kernel_size)),
    )


def _coefficients(sh: object) -> int:
    return sh.shape[1] if isinstance(sh, Tensor) and sh.ndim == 3 else 0


@cache
def _black(device: torch.device) -> Tensor:
    """Made once, since the host bounds a call."""
    with torch.inference_mode(False):
        return torch.tensor([0.0, 0.0, 0.0], dtype=torch.float32, device=device)


def _placed(world_to_camera: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three tensors of a `RasterCamera`. `lens` is camera to clip space, transposed."""
    if not isinstance(world_to_camera, Tensor) or world_to_camera.shape not in ((4, 4), (3, 4)):
        raise ValueError("world_to_camera must be a tensor of shape [4, 4] or [3, 4]")
    pose = world_to_camera[:3].to(torch.promote_types(world_to_camera.dtype, torch.float32))
    view = torch.stack([*pose, torch.eye(4, dtype=pose.dtype, device=pose.device)[3]], dim=1)
    position = -exact_product(torch.linalg.inv_ex(pose[:, :3]).inverse, pose[:, 3:])[:, 0]
    return view, exact_product(view, lens.to(view)), position


def _cameras_of(camera: RasterCamera | Sequence[RasterCamera]) -> Sequence[RasterCamera]:
    if isinstance(camera, RasterCamera):
        return [camera]
    cameras = camera if isinstance(camera, Sequence) else []
    if not cameras or not all(isinstance(each, RasterCamera) for each in cameras):
        raise ValueError(
            "camera must be a RasterCamera, or a list of one or more. RasterCamera.of() makes one "
            "of a scene's camera"
        )
    return cameras


def _draw(
    inputs: RasterInputs,
    settings: GaussianRasterizationSettings,
    options: RasterOptions,
    outputs: Collection[str],
) -> dict[str, Tensor]:
    """One camera's results by name. What the core does not blend itself travels as features."""
    means, columns = inputs.means3D, {}
    if "normals" in outputs:
        columns["normals"] = _normals(inputs, checked_settings(settings, means))
    if "inverse_depth" in outputs and options.linear_depth:
        depths = core.depths_of(means.nan_to_num(0, 0, 0), settings)
        columns["inverse_depth"] = 1 / depths.clamp_min(settings.near)[:, None]
    if options.steering == 0:
        options = options._replace(steering=sum(x.shape[1] for x in columns.values()))
    if inputs.features is not None:
        columns["features"] = inputs.features
    parts = list(columns.values())
    if parts:
        inputs = inputs._replace(features=torch.cat(parts, 1) if len(parts) > 1 else parts[0])

    drawn = core.draw(inputs, settings, options)
    results = {"color": drawn.color, "alpha": drawn.alpha, "radii": drawn.radii}
    if drawn.features is not None:
        images = [drawn.features]
        if len(parts) > 1:
            images = [x.clone() for x in drawn.features.split([x.shape[1] for x in parts])]
        results.update(zip(columns, images))
    if (name := "depth" if options.linear_depth else "inverse_depth") in outputs:
        results[name] = drawn.depth
    if "expected_depth" in outputs:
        results["expected_depth"] = drawn.depth / drawn.alpha.masked_fill(drawn.alpha == 0, 1)
    if options.median:
        results["median_depth"] = core.median_depth(drawn, means, settings, otherwise=0.0)
    if drawn.counts is not None:
        results["pixel_counts"] = drawn.counts
    return results


def _normals(inputs: RasterInputs, settings: GaussianRasterizationSettings) -> Tensor:
    """[N, 3] in the camera's coordinates: each Gaussian's shortest axis, turned to the camera."""
    assert inputs.scales is not None and inputs.rotations is not None
    # A culled Gaussian's NaN must not reach the camera's gradient.
    axes = shortest_axes(inputs.scales, inputs.rotations.nan_to_num(0, 0, 0))
    with torch.no_grad():
        faces_away = ((inputs.means3D - settings.campos) * axes).sum(1, keepdim=True) > 0
    return exact_product(torch.where(faces_away, -axes, axes), settings.viewmatrix[:3, :3])
