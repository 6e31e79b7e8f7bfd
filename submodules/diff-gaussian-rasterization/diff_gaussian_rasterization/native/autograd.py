"""The stages wrapped in autograd, for callers with their own loss or loop."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..calls import GaussianRasterizationSettings, RasterInputs, RasterOutputs
from .jobs import SplatBuffers
from .stages import Stages, TileLists
from .structs import STRUCTS, Struct, allocate, download, struct

_INPUT_FIELDS = [field for field, _ in STRUCTS["Inputs"]._fields_]  # in `RasterInputs`' order

# Each call has lists of its own, which its backward pass needs. They start as large as recent
# calls needed, so that a call is seldom repeated for lack of room.
_recent_needs: WeakKeyDictionary[Stages, Struct] = WeakKeyDictionary()
_NEED_DECAY = 0.99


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
        color, depth, alpha = (
            torch.empty(planes, height, width, dtype=torch.float32, device=device)
            for planes in (3, 1, 1)
        )
        radii = torch.empty(count, dtype=torch.int32, device=device)
        splats = SplatBuffers(count, device, gradients=False)
        shot, status = allocate("Shot", 1, device), allocate("Status", 1, device)
        job = struct(
            "InputsJob",
            values=_inputs_struct(inputs),
            out=splats.struct(count),
            radii=radii,
            shot=shot,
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
        frame = struct(
            "FrameJob",
            splats=job.out,
            images=struct("Images", color=color, inverse_depth=depth, alpha=alpha),
            shot=shot,
            status=status,
            max_width=width,
            max_height=height,
            for_backward=for_backward,
        )
        stages.project_inputs(job)
        lists = _draw(stages, frame, status)

        ctx.stages, ctx.job, ctx.frame, ctx.lists = stages, job, frame, lists
        ctx.buffers = (splats, shot, status)
        # Copies, because the original lets its callers change the images in place.
        ctx.images = [image.clone() for image in (color, depth, alpha)] if for_backward else None
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(radii)
        ctx.set_materialize_grads(False)
        return color, radii, depth, alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        stages, job, frame, inputs = ctx.stages, ctx.job, ctx.frame, ctx.saved_tensors
        color, _, depth, alpha = (None if each is None else each.contiguous() for each in upstream)
        if color is None:
            color = torch.zeros_like(ctx.images[0])
        sums = allocate("SplatGradient", job.out.count, stages.device, zero=True)
        job.out.gradients = frame.splats.gradients = sums.data_ptr()
        frame.images = struct(
            "Images", **dict(zip(("color", "inverse_depth", "alpha"), ctx.images))
        )
        frame.gradients = struct("Images", color=color, inverse_depth=depth, alpha=alpha)
        ctx.lists.blend_backward(frame)

        gradients = [
            torch.zeros_like(values) if wanted else None
            for values, wanted in zip(inputs, ctx.needs_input_grad[3:])
        ]
        job.values, job.gradients = _inputs_struct(inputs), _inputs_struct(gradients)
        stages.project_inputs_backward(job)
        return (None, None, None, *gradients)


def _inputs_struct(tensors: Any) -> Struct:
    return struct("Inputs", **dict(zip(_INPUT_FIELDS, tensors)))


def _draw(stages: Stages, frame: Struct, status_buffer: Tensor) -> TileLists:
    lists = stages.tile_lists()
    recent = _recent_needs.setdefault(stages, struct("Status"))
    lists.fit(recent)
    while True:
        status_buffer.zero_()
        lists.prepare(frame)
        lists.bin(frame)
        lists.blend(frame)
        status = download("Status", status_buffer)
        if not status.overflowed:
            break
        lists.fit(status)
    recent.pairs_needed = max(status.pairs_needed, int(_NEED_DECAY * recent.pairs_needed))
    recent.segments_needed = max(status.segments_needed, int(_NEED_DECAY * recent.segments_needed))
    return lists
