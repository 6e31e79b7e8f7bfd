"""The model in training, and how a span of steps moves it."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from diff_gaussian_rasterization.fused.factory import make_renderer, make_stepper
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from diff_gaussian_rasterization.fused.raw import SCALE, unpack_sh
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.fused.step import Stepper, StepPlan, StepSetup
from diff_gaussian_rasterization.native.sharded import ShardedStepper
from diff_gaussian_rasterization.native.stages import load_stages
from scene.errors import UserError
from scene.geometry import evenly_chosen
from scene.images.order import Order, ViewOrder
from scene.images.photos import decoded, layout_of
from scene.images.store import ImageStore
from scene.loading.gaussians import initial_gaussians
from scene.view import View
from splatwright.training.checkpoint import Snapshot
from splatwright.training.density.rows import add
from splatwright.training.distributed.shards import MOST_IMBALANCE, OwnViews, rebalance, whole_model
from splatwright.training.distributed.team import DistributedTeam
from splatwright.training.inputs import Inputs
from splatwright.training.learned import EXTRAS
from splatwright.training.schedule import Schedule

log = logging.getLogger(__name__)

_HEAD_START = 2  # steps to queue before the host turns to anything else
_CHECKED_VIEWS = 4
_KEPT_BYTES = 64 << 20  # of test photos; more are decoded anew for each report
_SAMPLED_ROWS = 512
_MOST_LOST_SHARE = 0.1  # fewer than this are only left out of saved files


class TrainingFailed(UserError):
    """The options and the scene have led to a model that cannot be trained further."""


def not_finite(what: str, iteration: int) -> TrainingFailed:
    return TrainingFailed(
        f"The {what} is not finite at iteration {iteration}. Earlier saves are intact. "
        "The usual cause is a learning rate that is too high."
    )


class Trainer:
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        """Decode the images while the Gaussians and the kernels come up. `stack` closes them."""
        self.options, self.team, self.scene = inputs.options, inputs.team, inputs.capture.scene
        self.backend, self.device, self.strategy = inputs.backend, inputs.device, inputs.strategy
        self.own, self._budget = inputs.own, inputs.budget
        recipe, team, views = self.options.optimization, self.team, self.scene.train_views
        self.schedule = Schedule(recipe, self.scene.extent, self.options.model.white_background)
        self.order = ViewOrder(len(views), recipe.seed)
        self.is_pretrained = inputs.start is not None
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(self._make_stepper, inputs)
            own = OwnViews(self.order, team, recipe.batch_size) if team.is_sharded else self.order
            self.images = stack.enter_context(_image_store(inputs, own))
            # Training views that show whether the run got worse, with their pixels.
            checked = [views[i] for i in evenly_chosen(len(views), _CHECKED_VIEWS)] * team.leads
            self.checked_photos = list(with_pixels(checked))
            # A damaged test photo is to stop the run now, not at its first report.
            tests = self.scene.test_views * team.leads
            is_small = sum(layout_of(view.for_scoring()).nbytes for view in tests) <= _KEPT_BYTES
            self._test_photos = deque(with_pixels(tests), maxlen=None if is_small else 0)
            self.stepper = made.result()
        inputs.start = None  # frees its memory
        cap = recipe.cap_max
        most_rows = cap and min(int(MOST_IMBALANCE * cap / team.size) + 1, cap)
        prefix = f"in the shard of rank {team.rank}: " if team.size > 1 else ""
        is_viewed = self.options.viewers.viewer or self.options.sibr_port is not None
        is_viewed |= self.own.callback is not None  # which may render too
        self._grow = inputs.budget.reserver(self.stepper, self.images, most_rows, prefix, is_viewed)
        self.gaussians = int(team.gather(self.state.count).sum())  # of all ranks

    def _make_stepper(self, inputs: Inputs) -> Stepper:
        options, scene, team, device = self.options, self.scene, self.team, self.device
        for loading in inputs.warmed:
            loading.result()
        if (start := inputs.start) is None:
            degree = options.model.sh_degree
            raw = initial_gaussians(scene.points, scene.colors, degree, device, self.backend)
            start = Snapshot(self.strategy.prepare(raw), active_sh_degree=0)
        self.extras = [kind(options, scene.train_views, self.schedule, device) for kind in EXTRAS]
        for extra in self.extras:
            extra.take_points(scene.points)
            extra.restore(start.extras.get(extra.key, {}))
        setup = StepSetup(
            views=[view.pinhole for view in scene.train_views],
            layouts=[layout_of(view) for view in scene.train_views],
            batch_size=self.schedule.batch_size,
            ssim_weight=options.optimization.lambda_dssim,
            antialiasing=options.pipeline.antialiasing,
            extras=[extra.step for extra in self.extras if extra.step],
            seed=options.optimization.seed,
            loss=self.own.step_loss(scene.train_views, self.schedule),
        )
        state = start.shard(team).to_state(self.schedule, device)
        self._sh_head_start = start.active_sh_degree - self.schedule.sh_raises(state.step)
        if isinstance(team, DistributedTeam):
            stages = load_stages(self.backend, device)
            exchange = team.exchange_for_step
            return ShardedStepper(stages, state, setup, team.rank, team.size, exchange)
        return make_stepper(self.backend, state, setup)

    @property
    def state(self) -> GaussianState:
        return self.stepper.state

    @property
    def iteration(self) -> int:
        """The last iteration that is done."""
        return self.schedule.iteration_of(self.state.step)

    def sh_degree(self, step: int) -> int:
        return min(self._sh_head_start + self.schedule.sh_raises(step), self.state.sh_degree)

    def renderer(self) -> Renderer:
        """Return a renderer of this rank's Gaussians, as they are at each call."""
        antialiasing = self.options.pipeline.antialiasing
        return make_renderer(self.backend, self.state, self.device, antialiasing)

    def show_extras_the_model(self) -> None:
        """All ranks call it."""
        self.stepper.release_scratch()
        views = self.scene.train_views + self.scene.test_views
        with whole_model(self.renderer(), self.team) as renderer:
            for extra in self.extras:
                if renderer and self.scene.test_views:
                    extra.take_model(renderer, map(self.refined, views))

    def test_photos(self) -> Iterable[tuple[View, np.ndarray]]:
        return self._test_photos or with_pixels(self.scene.test_views)

    def refined(self, view: View) -> View:
        """Return the view with its camera as the extras have refined it."""
        for extra in self.extras:
            view = extra.refined(view)
        return view

    def scored_image(self, view: View, frame: Frame) -> torch.Tensor:
        """Return the frame's colour under the extras, as it is scored against the view's photo."""
        for extra in self.extras:
            frame = frame._replace(color=extra.scored_image(view, frame))
        return frame.color

    def reserve(self, wanted: int) -> int:
        """Grow the state for `wanted` Gaussians, and return how many of them fit."""
        with self.team.busy():  # it may have to move the images to the disk
            return self._grow(wanted)

    def within_budget(self, work: Callable[[], object]) -> None:
        """Do work that takes much memory, and that can be repeated."""
        if self.team.is_sharded:  # one rank cannot repeat it alone
            work()
        else:
            self._budget.attempt(work, self.stepper.release_scratch)

    def begin_span(self, last: int) -> int:
        """Let the extras act. Return the last step, up to `last`, with the next one's settings."""
        schedule, done = self.schedule, self.state.step
        if self.sh_degree(done + 1) < self.state.sh_degree:
            last = min(last, schedule.last_step_before_sh_raise(done + 1))
        if (event := self.strategy.next_event(self.iteration)) is not None:
            last = min(last, schedule.step_of(event))
        for extra in self.extras:
            last = extra.before_span(done, last)
        return last

    def queue_steps(self, steps: int, chore: Callable[[], None]) -> None:
        """Queue steps, with a small `chore` after each. `stepper.finish` must follow."""
        stepper, images = self.stepper, self.images
        batch = self.schedule.batch_size // self.team.size
        position = self.state.step * batch
        images.seek(position)
        with np.errstate(over="ignore"):  # `require_finite` reports what an absurd rate does
            self.within_budget(partial(stepper.begin, self._plan(steps)))
        for index in range(steps):
            images.acquire(position, batch)
            stepper.step()
            images.release(position, batch)
            position += batch
            if index >= _HEAD_START:
                chore()

    def control_density(self, after: int) -> None:
        """Let the strategy act on each of its events that has come since that iteration."""
        event = self.strategy.next_event(after)
        while event is not None and event <= self.iteration:
            self.stepper.release_scratch()  # makes room for the round's temporaries
            self.strategy.act(self.state, event, self.reserve)
            self._add_missing(event)
            self.gaussians = rebalance(self.state, self.reserve, self.team)
            if self.gaussians == 0:
                raise TrainingFailed(
                    f"Pruning removed every Gaussian at iteration {event}. Check that the poses "
                    "fit the photos, that the background is right (-w), and the learning rates."
                )
            event = self.strategy.next_event(event)

    def _add_missing(self, iteration: int) -> None:
        state, team, rounds = self.state, self.team, self.strategy.rounds
        if iteration not in rounds:
            return
        previous = rounds[index - 1] if (index := rounds.index(iteration)) else 0
        for extra in self.extras:
            hull = extra.missing(previous, iteration)
            if hull and team.gather(len(hull.positions)).any():
                own = hull.gaussians(state.sh_degree).map(lambda v: v[team.rank :: team.size])
                new = GaussianState.from_raw(own, state.schedule, state.device, state.step)
                add(state, new, self.options.optimization.cap_max, self.reserve, team)
                log.info(f"[ITER {iteration}] Filling in what the photos show, but the points lack")

    def require_finite(self) -> None:
        """Fail if many Gaussians are not finite. They are not drawn, so the loss hides them."""
        state = self.state
        rows = slice(0, state.count, state.count // _SAMPLED_ROWS + 1)
        sizes, sh = state.geometry[rows, SCALE].exp(), unpack_sh(state.sh[rows]).flatten(1)
        values = torch.cat([state.geometry[rows], sizes, state.color[rows], sh], dim=1)
        # In NumPy, since torch would wake all its threads for this, which can take 50 ms.
        lost = ~np.isfinite(values.cpu().numpy()).all(axis=1)
        lost_rows, sampled = self.team.gather(int(lost.sum()), len(lost)).sum(axis=1)
        if lost_rows > _MOST_LOST_SHARE * sampled:
            raise not_finite("model", self.iteration)

    def _plan(self, steps: int) -> StepPlan:
        schedule, done = self.schedule, self.state.step
        first, count = done * schedule.batch_size, steps * schedule.batch_size
        offsets = self.images.offsets(first // self.team.size, count // self.team.size)
        settings = self.strategy.step_settings(self.iteration)
        for extra in self.extras:
            settings = extra.suited(settings)
        return StepPlan(
            views=self.order.views(first, count).reshape(steps, -1),
            targets=self.images.pool,
            target_offsets=np.tile(offsets.reshape(steps, -1), self.team.size),
            backgrounds=schedule.backgrounds(done, steps),
            depth_weights=schedule.depth_weights[done : done + steps],
            sh_degree=self.sh_degree(done + 1),
            settings=settings,
        )


def _image_store(inputs: Inputs, order: Order) -> ImageStore:
    placement, helper = inputs.placement, inputs.head_start
    targets = helper.targets(placement.planner.table) if helper and placement.holder else None
    if helper:
        helper.close()
    return ImageStore(placement, order, inputs.team.leads, targets)


def with_pixels(views: list[View]) -> Iterator[tuple[View, np.ndarray]]:
    """Yield each view with its photo, decoded for scoring."""
    return zip(views, decoded([view.for_scoring() for view in views]), strict=True)
