"""The forward stages alone, with nothing kept for a backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fused.frames import Frame
from ..fused.raw import GEOMETRY_WIDTH, RawGaussians, sh_width, to_rows
from ..fused.state import PIECE_ROWS, GaussianState
from ..views import PinholeView
from .jobs import Recording, SplatBuffers, state_fields
from .records import shots_of
from .stages import Stages
from .structs import DTYPES, Struct, allocate, download, struct, upload


class _FixedModel:
    def __init__(self, raw: RawGaussians, device: torch.device) -> None:
        self.count, self.sh_degree = len(raw.xyz), raw.sh_degree
        self.geometry = torch.empty(self.count, GEOMETRY_WIDTH, device=device)
        self.sh = torch.empty(self.count, 3, sh_width(raw.sh_degree), device=device)
        for start in range(0, self.count, PIECE_ROWS):
            rows = slice(start, start + PIECE_ROWS)
            self.geometry[rows], self.sh[rows] = to_rows(raw, rows, device)


class NativeRenderer:
    def __init__(
        self, stages: Stages, gaussians: RawGaussians | GaussianState, antialiasing: bool = False
    ) -> None:
        device = stages.device
        self._model = (
            gaussians if isinstance(gaussians, GaussianState) else _FixedModel(gaussians, device)
        )
        self._stages = stages
        self._antialiasing = antialiasing
        self._lists = stages.tile_lists()
        self._recording = Recording(stages)
        self._splats = SplatBuffers(0, device, gradients=False)
        self._planes = torch.empty(0, device=device)
        self._step = allocate("Step", 1, device, zero=True)
        self._shot = allocate("Shot", 1, device)
        self._status = allocate("Status", 1, device)

    def render(
        self,
        view: PinholeView,
        background: Sequence[float],
        *,
        sh_degree: int | None = None,
        scale_modifier: float = 1.0,
        depth_and_alpha: bool = False,
    ) -> Frame:
        model = self._model_job(view, background, sh_degree, scale_modifier)
        return self._draw(view, model.out, depth_and_alpha, model)

    def visible_splats(
        self, view: PinholeView, sh_degree: int | None, scale_modifier: float
    ) -> Tensor:
        """This model's part of a picture, as `Splat` rows for `blend`."""
        self._stages.project(self._model_job(view, (0, 0, 0), sh_degree, scale_modifier))
        count = self._model.count
        return self._splats.splats[:count][self._splats.keys[:count] >= 0]

    def blend(
        self, splats: Tensor, view: PinholeView, background: Sequence[float], depth_and_alpha: bool
    ) -> Frame:
        self._aim(view, background)
        keys = splats[:, DTYPES["Splat"].fields["depth"][1] :].contiguous()
        given = struct("Splats", keys=keys, splats=splats, count=len(splats))
        return self._draw(view, given, depth_and_alpha)

    def _aim(self, view: PinholeView, background: Sequence[float]) -> None:
        shot = shots_of([view])
        shot["camera"]["background"] = background
        upload(shot, self._shot)

    def _model_job(
        self,
        view: PinholeView,
        background: Sequence[float],
        sh_degree: int | None,
        scale_modifier: float,
    ) -> Struct:
        self._aim(view, background)
        count = self._model.count
        if self._splats.capacity < count:
            self._splats = SplatBuffers(count, self._stages.device, gradients=False)
        return struct(
            "ModelJob",
            **self._model_fields(),
            out=self._splats.struct(count),
            step=self._step,
            shots=self._shot,
            views=1,
            sh_degree=min(self._model.sh_degree, 3 if sh_degree is None else sh_degree),
            antialiasing=self._antialiasing,
            scale_modifier=scale_modifier,
        )

    def _draw(
        self, view: PinholeView, splats: Struct, depth_and_alpha: bool, model: Struct | None = None
    ) -> Frame:
        """Without a `model` to project, the splats are there already."""
        stages, lists = self._stages, self._lists
        shape = (5 if depth_and_alpha else 3, view.height, view.width)
        if self._planes.shape != shape:
            self._planes = torch.empty(shape, device=stages.device)
        depth, alpha = self._planes[3:] if depth_and_alpha else (None, None)
        frame = struct(
            "FrameJob",
            splats=splats,
            images=struct("Images", color=self._planes, inverse_depth=depth, alpha=alpha),
            shot=self._shot,
            status=self._status,
            max_width=view.width,
            max_height=view.height,
        )

        def run() -> None:
            if model:
                stages.project(model)
            lists.bin(frame)
            lists.blend(frame)

        while True:
            self._status.zero_()
            self._recording.of(run, model or b"", frame, lists.prepare(frame))()
            planes = self._planes.clone()
            status = download("Status", self._status)
            lists.fit(status)
            if not status.overflowed:
                break
        if depth_and_alpha:
            return Frame(*planes.split([3, 1, 1]))
        return Frame(planes, None, None)

    def _model_fields(self) -> dict[str, Any]:
        model = self._model
        if isinstance(model, _FixedModel):
            return {"geometry": model.geometry, "sh": model.sh, "sh_width": model.sh.shape[2]}
        step = np.zeros(1, DTYPES["Step"])
        step["number"] = model.step + 1
        step["coast_before"] = model.schedule.coast[model.step]
        upload(step, self._step)
        return state_fields(model)
