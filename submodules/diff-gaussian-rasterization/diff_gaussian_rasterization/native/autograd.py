"""The stages wrapped in autograd, for callers with their own loss or loop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..calls import GaussianRasterizationSettings, RasterInputs, RasterOutputs
from .stages import Stages
from .structs import DTYPES, STRUCTS, Struct, struct
from .workspace import borrow

_INPUT_FIELDS = [field for field, _ in STRUCTS["Inputs"]._fields_]  # in `RasterInputs`' order


def rasterize(
    stages: Stages, inputs: RasterInputs, settings: GaussianRasterizationSettings
) -> RasterOutputs:
    """All tensors are contiguous float32 on the stages' device."""
    for_backward = torch.is_grad_enabled() and any(
        values is not None and values.requires_grad for values in inputs
    )
    return RasterOutputs(*_Rasterize.apply(stages, settings, for_backward, *inputs))


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stages: Stages,
        settings: GaussianRasterizationSettings,
        for_backward: bool,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        values = RasterInputs(*inputs)  # type: ignore[arg-type]
        device, count = stages.device, len(values.means3D)
        width, height = int(settings.image_width), int(settings.image_height)
        workspace = borrow(stages, ctx)
        frame = workspace.frame(count, width, height, for_backward)
        radii = torch.empty(count, dtype=torch.int32, device=device)
        job = struct(
            "InputsJob",
            values=_inputs_struct(inputs),
            out=frame.splats,
            radii=radii,
            shot=workspace.shot,
            view_matrix=settings.viewmatrix,
            projection_matrix=settings.projmatrix,
            camera_position=settings.campos,
            background=settings.bg,
            tan_half_fov=(float(settings.tanfovx), float(settings.tanfovy)),
            near_plane=float(settings.near),
            width=width,
            height=height,
            shs_coefficients=0 if values.shs is None else values.shs.shape[1],
            sh_degree=int(settings.sh_degree),
            antialiasing=bool(settings.antialiasing),
            scale_modifier=float(settings.scale_modifier),
        )
        stages.project_inputs(job)
        color, depth, alpha = workspace.draw(frame)

        ctx.workspace, ctx.job, ctx.frame = workspace, job, frame
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(radii)
        ctx.set_materialize_grads(False)
        return color, radii, depth, alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        stages, job, frame, inputs = ctx.workspace.stages, ctx.job, ctx.frame, ctx.saved_tensors
        color, _, depth, alpha = (None if each is None else each.contiguous() for each in upstream)
        if color is None:
            color = inputs[0].new_zeros(3, job.height, job.width)
        sums = inputs[0].new_empty(job.out.count, DTYPES["SplatGradient"].itemsize // 4)
        gradients = [
            torch.empty_like(values) if wanted else None
            for values, wanted in zip(inputs, ctx.needs_input_grad[3:])
        ]
        # One launch for all, since the host bounds this pass.
        torch._foreach_zero_([sums, *(each for each in gradients if each is not None)])
        job.out.gradients = frame.splats.gradients = sums.data_ptr()
        frame.gradients = struct("Images", color=color, inverse_depth=depth, alpha=alpha)
        ctx.workspace.lists.blend_backward(frame)
        job.values, job.gradients = _inputs_struct(inputs), _inputs_struct(gradients)
        stages.project_inputs_backward(job)
        return (None, None, None, *gradients)


def _inputs_struct(tensors: Any) -> Struct:
    return struct("Inputs", **dict(zip(_INPUT_FIELDS, tensors)))
