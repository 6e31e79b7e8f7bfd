"""The stages wrapped in autograd, for callers with their own loss or loop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..calls import (
    MAX_ALPHA,
    PLAIN,
    Counting,
    GaussianRasterizationSettings,
    RasterInputs,
    RasterOptions,
    RasterOutputs,
)
from .stages import Stages
from .structs import CONSTANTS, addresses, copy_of, struct
from .workspace import Workspace, borrow

# The inputs before these two are the fields of the struct `Inputs`, in their order.
_FEATURES, _ABSOLUTE = map(RasterInputs._fields.index, ("features", "absolute"))
_NO_CHANNELS = struct("Channels")


def rasterize(
    stages: Stages,
    inputs: RasterInputs,
    settings: GaussianRasterizationSettings,
    options: RasterOptions = PLAIN,
) -> RasterOutputs:
    """All tensors are contiguous float32 on the stages' device."""
    background, learning = settings.bg, torch.is_grad_enabled()
    if learning and background.requires_grad:
        drawn = rasterize(
            stages, inputs, settings._replace(bg=torch.zeros_like(background)), options
        )
        return drawn._replace(color=drawn.color + (1 - drawn.alpha) * background[:, None, None])
    call = (stages, inputs, settings, options, learning)
    camera = (settings.viewmatrix, settings.projmatrix, settings.campos)
    return RasterOutputs._make(_Rasterize.apply(*inputs, *camera, call))


def find_radii(
    stages: Stages,
    inputs: RasterInputs,
    settings: GaussianRasterizationSettings,
    options: RasterOptions,
) -> Tensor:
    holder = torch.empty(0)  # keeps the workspace until this returns
    return _project(borrow(stages, holder), inputs, settings, options, False)


class _Rasterize(torch.autograd.Function):
    """Takes the inputs and the camera's three tensors for autograd to see, and then the call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        stages, inputs, settings, options, learning = arguments[-1]
        for_backward = learning and True in ctx.needs_input_grad
        is_pulled = for_backward and inputs.absolute is not None
        asks_more = options.median or options.counting or options.max_alpha != MAX_ALPHA
        is_general = inputs.features is not None or is_pulled or asks_more
        workspace = ctx.workspace = borrow(stages, ctx)
        # The general blend needs no notes for its backward pass.
        radii = _project(workspace, inputs, settings, options, for_backward and not is_general)

        features = median = counts = None
        channels = _NO_CHANNELS
        if is_general:
            size = (settings.image_height, settings.image_width)
            counting = options.counting or Counting()
            count = 0 if inputs.features is None else inputs.features.shape[1]
            features = None if inputs.features is None else inputs.features.new_empty(count, *size)
            median = radii.new_full(size, -1) if options.median else None
            counts = torch.zeros_like(radii) if options.counting else None
            steering = count if options.steering is None else min(options.steering, count)
            channels = struct(
                "Channels",
                general=True,
                features=inputs.features,
                image=features,
                median=median,
                counts=counts,
                count=count,
                steering=steering if for_backward and _moves_shapes(ctx) else 0,
                max_alpha=options.max_alpha,
                counted_before=counting.before,
                counted_after=counting.after,
            )
        workspace.frame.channels = channels
        color, depth, alpha = workspace.draw(keep=for_backward)

        kept = features.clone() if features is not None and channels.steering else None
        ctx.save_for_backward(*inputs, kept)
        ctx.set_materialize_grads(False)
        return color, radii, depth, alpha, features, median, counts

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        # Only create_graph leaves gradients enabled, and so has a use for the slower wrapper.
        backward = once_differentiable(_backward) if torch.is_grad_enabled() else _backward
        return backward(ctx, *upstream)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    workspace, (*inputs, kept), wanted = ctx.workspace, ctx.saved_tensors, ctx.needs_input_grad
    job, means = workspace.job, inputs[0]
    color, _, depth, alpha, features = [x if x is None else x.contiguous() for x in upstream[:5]]
    if color is None:
        color = means.new_zeros(3, job.height, job.width)
    of_features = torch.zeros_like(inputs[_FEATURES]) if wanted[_FEATURES] else None
    of_absolute = torch.zeros_like(inputs[_ABSOLUTE]) if wanted[_ABSOLUTE] else None

    sums = workspace.take_sums()
    frame = copy_of(workspace.frame)
    job.out.gradients = frame.splats.gradients = sums.data_ptr()
    frame.gradients = addresses("Images", (color, depth, alpha))
    if (channels := frame.channels).general:
        channels.features, channels.image = _address(inputs[_FEATURES]), _address(kept)
        channels.image_gradient, channels.absolute = map(_address, (features, of_absolute))
        channels.feature_gradients = _address(of_features)
        if features is None:
            channels.count = channels.steering = 0
    workspace.lists.blend_backward(frame)

    del inputs[_FEATURES:]
    gradients = [torch.empty_like(x) if is_wanted else None for x, is_wanted in zip(inputs, wanted)]
    shares = None
    if True in wanted[_ABSOLUTE + 1 :]:
        shares = means.new_zeros(CONSTANTS["CAMERA_GRADIENTS"], len(means))
    job.values, job.gradients = addresses("Inputs", inputs), addresses("Inputs", gradients)
    job.camera_gradients = _address(shares)
    workspace.stages.project_inputs_backward(job)
    workspace.return_sums(sums)
    of_camera = (None,) * 3 if shares is None else _camera_gradients(shares.sum(1))
    return (*gradients, of_features, of_absolute, *of_camera, None)


def _project(
    workspace: Workspace,
    inputs: RasterInputs,
    settings: GaussianRasterizationSettings,
    options: RasterOptions,
    noting: bool,
) -> Tensor:
    """Fill in the workspace's job, run it, and return the radii."""
    job, count = workspace.job, inputs.means3D.shape[0]
    workspace.prepare(count, settings.image_width, settings.image_height, noting)
    radii = torch.empty(count, dtype=torch.int32, device=workspace.stages.device)
    job.values = addresses("Inputs", inputs[:_FEATURES])
    job.radii = radii.data_ptr()
    job.view_matrix = settings.viewmatrix.data_ptr()
    job.projection_matrix = settings.projmatrix.data_ptr()
    job.camera_position = settings.campos.data_ptr()
    job.background = settings.bg.data_ptr()
    job.tan_half_fov = (settings.tanfovx, settings.tanfovy)
    job.near_plane = settings.near
    job.shs_coefficients = 0 if inputs.shs is None else inputs.shs.shape[1]
    job.sh_degree = settings.sh_degree
    job.antialiasing = bool(settings.antialiasing)
    job.scale_modifier = settings.scale_modifier
    job.rules = options.rules
    job.linear_depth = options.linear_depth
    workspace.stages.project_inputs(job)
    return radii


def _moves_shapes(ctx: Any) -> bool:
    """Whether anything but colours and features wants a gradient."""
    wanted = dict(zip((*RasterInputs._fields, "view", "projection"), ctx.needs_input_grad))
    return any(wanted[name] for name in wanted.keys() - {"dc", "shs", "colors", "features"})


def _camera_gradients(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the rows of a `Camera` to the settings' matrices and position."""
    view, clip, position = sums.split([12, 12, 3])
    unused = sums.new_zeros(4)
    rows = torch.cat([view, unused, clip[:8], unused, clip[8:]]).view(2, 4, 4)
    return rows[0].T, rows[1].T, position


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
