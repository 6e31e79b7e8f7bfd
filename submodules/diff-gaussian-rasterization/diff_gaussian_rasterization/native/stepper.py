"""The training step on native stages. On CUDA it is one graph replay.

The host uploads a table with a row for each planned step. The stages read the running step's
camera, target and rates from a fixed place, and the last stage copies the next row there.
An `OwnLoss` cuts the graph at each view's loss, and runs between the pieces.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ..fused.adam import Group
from ..fused.state import GaussianState
from ..fused.step import MAX_PLAN_STEPS, StepLosses, StepPlan, StepSetup
from .jobs import Recording, SplatBuffers, state_fields
from .own_loss import LossBuffers, PlannedLoss
from .shots import TargetTable, shots_of
from .stages import Stages
from .structs import DTYPES, STRUCTS, Struct, allocate, download, struct, upload

_OWN_LOSS_PLANES = 24  # for planning memory: about what autograd holds at once for a plain L1


class _Resolution:
    """The views and targets at one shrink factor."""

    def __init__(self, setup: StepSetup, shrink: int) -> None:
        views = [view.shrunk(shrink) for view in setup.views]
        self.shots = shots_of(views)
        self.layouts = [
            replace(old, width=v.width, height=v.height) for old, v in zip(setup.layouts, views)
        ]
        self.targets = TargetTable(self.layouts)
        self.max_width = max(view.width for view in views)
        self.max_height = max(view.height for view in views)
        self.max_pixels = max(view.width * view.height for view in views)


class NativeStepper:
    def __init__(self, stages: Stages, state: GaussianState, setup: StepSetup) -> None:
        self.stages = stages
        self.state = state
        self.setup = setup
        self.lists = stages.tile_lists()
        self._resolutions = {1: _Resolution(setup, 1)}
        self._has_depth = setup.loss is not None or any(each.has_depth for each in setup.layouts)
        self._has_depth_planes = self._has_depth or any(e.needs_depth for e in setup.extras)
        device, batch = stages.device, setup.batch_size
        self._step = allocate("Step", 1, device)
        self._shots = allocate("Shot", batch, device)
        self._planned_steps = allocate("Step", MAX_PLAN_STEPS + 1, device, zero=True)
        self._planned_shots = allocate("Shot", (MAX_PLAN_STEPS + 1) * batch, device, zero=True)
        self._status = allocate("Status", 1, device, zero=True)
        self._losses = torch.zeros(MAX_PLAN_STEPS, 3, device=device)
        self._recordings = [Recording(stages) for _ in range(batch + 1)]
        self.release_scratch()

    def scratch_bytes(self, capacity: int) -> int:
        splats = capacity * self.setup.batch_size * SplatBuffers.bytes_per_splat()
        planes = self._image_planes() + _OWN_LOSS_PLANES * (self.setup.loss is not None)
        images = 4 * planes * self._resolutions[1].max_pixels
        return splats + images + self.lists.nbytes(capacity)

    def release_scratch(self) -> None:
        self._splats: SplatBuffers | None = None
        self._images: Tensor | None = None
        self._shrunk: Tensor | None = None
        self._alpha_gradient: Tensor | None = None
        self._replay: Callable[[], None] = lambda: None  # an `OwnLoss` holds on to the images
        self.lists.release()

    def begin(self, plan: StepPlan) -> None:
        self._prepare(plan)
        assert self._splats is not None
        count, stages = self.state.count, self.stages
        model, advance = self._model_job(plan, count), self._advance_job()
        frames = {
            view: self._frame_job(plan, view, self._splats.struct(count, view * count))
            for view in range(self.setup.batch_size)
        }

        def before(view: int) -> None:
            if view == 0:
                stages.project(model)

        def after(view: int) -> None:
            if view == len(frames) - 1:
                stages.update(model)
                stages.advance(advance)

        self._record_views(plan, frames, before, after, model, advance)

    def step(self) -> None:
        self._replay()

    def finish(self) -> StepLosses:
        return self._hand_out(self._conclude(download("Status", self._status)))

    def _prepare(self, plan: StepPlan) -> None:
        shrink = plan.settings.shrink
        if shrink not in self._resolutions:
            self._resolutions[shrink] = _Resolution(self.setup, shrink)
        self._allocate(shrink)
        self._upload(plan)

    def _record_views(
        self,
        plan: StepPlan,
        frames: dict[int, Struct],
        before: Callable[[int], None],
        after: Callable[[int], None],
        *jobs: Struct,
    ) -> None:
        """Make `_replay` take each of a batch's `frames` forward, through the loss and backward.

        `before` and `after` launch the stages around a view, and `jobs` are what they pass them.
        """
        stages, lists, views = self.stages, self.lists, list(frames)
        key = (*jobs, *frames.values(), lists.prepare(frames[views[0]]))

        def forward(view: int) -> None:
            before(view)
            lists.bin(frames[view])
            lists.blend(frames[view])

        def backward(view: int) -> None:
            lists.blend_backward(frames[view])
            after(view)

        def whole() -> None:
            for view in views:
                forward(view)
                stages.loss(frames[view])
                backward(view)

        def between(ended: int | None, begun: int | None) -> None:
            if ended is not None:
                stages.after_loss(frames[ended])
                backward(ended)
            if begun is not None:
                forward(begun)
                stages.before_loss(frames[begun])
                for gradient in self._image_gradients():
                    gradient.zero_()

        if self.setup.loss is None:
            self._replay = self._recordings[0].of(whole, *key)
            return
        first, *others = (
            recording.of(partial(between, ended, begun), *key)
            for recording, ended, begun in zip(self._recordings, [None, *views], [*views, None])
        )
        layouts = self._resolutions[plan.settings.shrink].layouts
        buffers = self._loss_buffers(frames[views[0]])
        loss = PlannedLoss(self.setup.loss, plan, self.state.step + 1, layouts, buffers)
        rows = iter(range(len(plan.views)))

        def replay() -> None:
            row = next(rows)
            first()
            for view, graph in zip(views, others):
                loss.backpropagate(row, view)
                graph()

        self._replay = replay

    def _image_gradients(self) -> list[Tensor]:
        """The buffers for an `OwnLoss`'s gradients of colour, inverse depth and alpha."""
        assert self._images is not None and self._alpha_gradient is not None
        return [self._images[1], self._images[2, 1], self._alpha_gradient]

    def _loss_buffers(self, frame: Struct) -> LossBuffers:
        assert self._images is not None and self._shrunk is not None
        address = frame.exposed or frame.images.color
        color = next(image for image in self._images if image.data_ptr() == address)
        masks = (extra.weighted_mask for extra in self.setup.extras)
        at = STRUCTS["Status"].l1.offset
        return LossBuffers(
            drawn=[color, self._images[2, 0], self._images[2, 2]],
            gradients=self._image_gradients(),
            shrunk=self._shrunk,
            mask=next((mask for mask in masks if mask is not None), None),
            total=self._status[0, at : at + 4].view(torch.float32),
        )

    def _conclude(self, status: Struct) -> Tensor:
        """Returns each step's L1, SSIM and depth loss over its views, then the extras' sums."""
        self.state.step += status.steps_done
        sums = [extra.sums.flatten(1) for extra in self.setup.extras if extra.sums is not None]
        rows = torch.cat([each[: status.steps_done] for each in (self._losses, *sums)], 1).cpu()
        self._status.zero_()
        if status.overflowed:
            self.release_scratch()  # with the gradients that no update has cleared
            for extra in self.setup.extras:
                extra.gradient.zero_()
        self.lists.fit(status)
        return rows

    def _hand_out(self, rows: Tensor) -> StepLosses:
        """Gives the extras their part of what `_conclude` returned, and returns the mean losses."""
        losses, rest = rows[:, :3], rows[:, 3:]
        for extra in self.setup.extras:
            if extra.sums is not None:
                own, rest = rest.tensor_split([extra.sums[0].numel()], dim=1)
                extra.keep_sums(self._views[: len(rows)], own.unflatten(1, extra.sums.shape[1:]))
        l1, ssim, depth = losses.numpy().T.astype(np.float64) / self.setup.batch_size
        weight = self.setup.ssim_weight if self.setup.loss is None else 0.0
        return StepLosses(l1, depth, (1 - weight) * l1 + weight * (1 - ssim) + depth)

    def _image_planes(self) -> int:
        """Colour and its gradient; inverse depth, its gradient and alpha; the extras' images."""
        return 6 + 3 * (self._has_depth_planes + sum(e.scratch_images for e in self.setup.extras))

    def _allocate(self, shrink: int) -> None:
        device, capacity = self.stages.device, self.state.capacity * self.setup.batch_size
        if self._splats is None or self._splats.capacity < capacity:
            self._splats = None
            self._splats = self._splat_buffers(capacity)
        if self._images is None:
            pixels = self._resolutions[1].max_pixels
            self._images = torch.empty(self._image_planes() // 3, 3, pixels, device=device)
            if self.setup.loss is not None:
                self._alpha_gradient = self._images.new_empty(pixels)
                self._images.zero_()  # behind an overflow, the loss may read what was never drawn
        size = self._resolutions[shrink].targets.largest_target if shrink > 1 else 0
        if self._shrunk is None or len(self._shrunk) < size:
            self._shrunk = torch.empty(size, dtype=torch.uint8, device=device)

    def _splat_buffers(self, capacity: int) -> SplatBuffers:
        return SplatBuffers(capacity, self.stages.device, gradients=True)

    def _upload(self, plan: StepPlan) -> None:
        schedule, settings = self.state.schedule, self.state.schedule.settings
        numbers = self.state.step + 1 + np.arange(len(plan.views))
        steps = np.zeros(len(numbers), DTYPES["Step"])
        steps["number"] = numbers
        steps["step_size"] = schedule.step_size[numbers]
        steps["coast_before"] = schedule.coast[numbers - 1]
        steps["coast"] = schedule.coast[numbers]
        steps["noise"] = plan.settings.position_noise * schedule.rates[numbers, Group.POSITION]
        steps["dropout"] = plan.settings.dropout
        if (members := plan.settings.members) > 1:
            steps["members"], steps["member"] = members, 1 + numbers % members

        resolution = self._resolutions[plan.settings.shrink]
        shots = resolution.shots.take(plan.views)  # indexing would copy field by field
        shots["camera"]["background"] = plan.backgrounds
        shots["depth_weight"] = plan.depth_weights[:, None]
        addresses = plan.targets.data_ptr() + plan.target_offsets.astype(np.int64)
        self._resolutions[1].targets.fill(shots["stored"], plan.views, addresses)
        if plan.settings.shrink > 1:
            assert self._shrunk is not None
            resolution.targets.fill(shots["target"], plan.views, self._shrunk.data_ptr())
        else:
            shots["target"] = shots["stored"]
        for extra in self.setup.extras:
            extra.fill_plan(steps, shots, plan.views, settings)

        self._targets = plan.targets  # the table holds only its address
        self._views = plan.views
        upload(steps, self._planned_steps)
        upload(shots, self._planned_shots)
        upload(steps[:1], self._step)
        upload(shots[:1], self._shots)

    def _betas(self) -> dict[str, Any]:
        beta1, beta2 = self.state.schedule.settings.beta1, self.state.schedule.settings.beta2
        return {"beta1": beta1, "beta2": beta2, "mean_gain": 1 - beta1, "square_gain": 1 - beta2}

    def _model_job(self, plan: StepPlan, gaussians: int) -> Struct:
        """The job of projection and update. `gaussians` counts all ranks', for the penalties."""
        assert self._splats is not None
        state, settings = self.state, plan.settings
        return struct(
            "ModelJob",
            **state_fields(state),
            **self._betas(),
            out=self._splats.struct(state.count),
            step=self._step,
            shots=self._shots,
            status=self._status,
            views=self.setup.batch_size,
            sh_degree=min(plan.sh_degree, state.sh_degree),
            antialiasing=self.setup.antialiasing,
            scale_modifier=1.0,
            statistics_level=settings.statistics,
            sparse=state.schedule.settings.sparse,
            epsilon=state.schedule.settings.epsilon,
            opacity_penalty=settings.opacity_penalty / max(gaussians, 1),
            scale_penalty=settings.scale_penalty / max(3 * gaussians, 1),
            dense_geometry=any(
                (settings.opacity_penalty, settings.scale_penalty, settings.position_noise)
            ),
            seed=self.setup.seed & 0xFFFFFFFF,
        )

    def _frame_job(self, plan: StepPlan, view: int, splats: Struct) -> Struct:
        assert self._images is not None
        ssim_weight = plan.settings.ssim_weight or self.setup.ssim_weight
        color, color_gradient, *others = self._images
        depth, depth_gradient, alpha = others.pop(0) if self._has_depth_planes else (None,) * 3
        if not self._has_depth:
            depth_gradient = None
            if not any(extra.needs_depth for extra in self.setup.extras):
                depth = alpha = None
        resolution = self._resolutions[plan.settings.shrink]
        extra_fields: dict[str, Any] = {}
        for extra in self.setup.extras:
            scratch = [others.pop(0) for _ in range(extra.scratch_images)]
            extra_fields.update(extra.frame_fields(scratch))
        return struct(
            "FrameJob",
            splats=splats,
            images=struct("Images", color=color, inverse_depth=depth, alpha=alpha),
            gradients=struct(
                "Images",
                color=color_gradient,
                inverse_depth=depth_gradient,
                alpha=self._alpha_gradient,
            ),
            shot=self._shots[view],
            status=self._status,
            **extra_fields,
            max_width=resolution.max_width,
            max_height=resolution.max_height,
            for_backward=True,
            statistics_level=plan.settings.statistics,
            shrink=plan.settings.shrink,
            ssim_weight=ssim_weight,
            huber_weight=(1 - ssim_weight) * plan.settings.huber_weight,
        )

    def _advance_job(self) -> Struct:
        extra_fields: dict[str, Any] = {}
        for extra in self.setup.extras:
            extra_fields.update(extra.advance_fields())
        return struct(
            "AdvanceJob",
            **self._betas(),
            step=self._step,
            shots=self._shots,
            planned_steps=self._planned_steps,
            planned_shots=self._planned_shots,
            status=self._status,
            losses=self._losses,
            **extra_fields,
            views=self.setup.batch_size,
        )
