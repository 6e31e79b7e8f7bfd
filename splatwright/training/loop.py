"""The training loop: spans of steps, with the events between them.

Within a span the host only queues work. It waits for the device once, at the span's end. A span
ends at the next event, or sooner to keep the bar, Ctrl-C and the viewers alive; where it ends has
no effect on the result. Several ranks run this same loop, and agree on each span.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from arguments.command import command_line
from diff_gaussian_rasterization.fused.frames import Frame
from diff_gaussian_rasterization.fused.step import MAX_PLAN_STEPS
from scene.errors import UserError
from scene.storage.files import lies_in
from scene.storage.model_folder import ply_path
from scene.view import View
from splatwright.console import PLAIN
from splatwright.training.checkpoint import Snapshot, read_checkpoint, write_checkpoint
from splatwright.training.curve import Curve
from splatwright.training.distributed.launch import with_torchrun
from splatwright.training.folder import checkpoint_path, checkpoints
from splatwright.training.interrupts import Interrupted, Interrupts
from splatwright.training.own_code import LiveRun
from splatwright.training.progress import EventLog, Progress
from splatwright.training.report import PsnrFloor, Reporter
from splatwright.training.saver import Saver, finite_part
from splatwright.training.timing import DENSITY, STEPS, Profiler, Timeline
from splatwright.training.trainer import Trainer, TrainingFailed, not_finite
from splatwright.viewer import Ending, RunStatus, ViewedModel, all_views, open_viewers

log = logging.getLogger(__name__)

SPAN_SECONDS = 0.2
_STEPS_BETWEEN_INSPECTIONS = 1000
# Larger images overflow the buffers, which wastes the rest of a span, so their first are short.
_TRIAL_STEPS = 16


class Loop:
    def __init__(self, trainer: Trainer, floor: PsnrFloor, stack: ExitStack) -> None:
        """Open the event log and the viewers, and catch signals, until `stack` closes."""
        options, team, run = trainer.options, trainer.team, trainer.options.run
        self.trainer, self.floor, self.timeline = trainer, floor, Timeline()
        self.folder = Path(options.model.model_path)
        self._tests = sorted(set(run.test_iterations))
        self._saves = sorted({*run.save_iterations, trainer.schedule.iterations})
        self._checkpoints = sorted(set(run.checkpoint_iterations))
        self._checkpointed_step, self._checkpointed_at = trainer.state.step, time.monotonic()
        self._affordable_steps = 1
        self._last_loss = 0.0
        self._fitting_shrink: int | None = None  # at which the buffers have lasted a span

        events = self._log = EventLog(self.folder if team.leads else None, trainer.iteration + 1)
        stack.callback(events.close)
        events.hparams(options.values())
        self._curve = Curve(trainer, events)
        self.reporter = Reporter(trainer, events)
        self.interrupts = stack.enter_context(Interrupts())
        self.saver = stack.enter_context(closing(Saver(trainer)))
        viewed = ViewedModel(
            renderer=trainer.renderer,
            background=trainer.schedule.background,
            views=all_views(trainer.scene),
            title=self.folder.resolve().name,
            source_path=options.model.source_path,
            save=self._save_now,
            stopping=lambda: self.interrupts.signal is not None,
            as_photographed=trainer.scored_image,
        )
        ports = options.viewers
        page_port = ports.viewer_port if ports.viewer and not team.is_sharded else None
        sibr_port = None if team.is_sharded else options.sibr_port
        viewers = open_viewers(viewed, ports.ip, page_port=page_port, sibr_port=sibr_port)
        self.viewers = stack.enter_context(viewers)
        self.profiler = Profiler(trainer, self.timeline) if run.profile else None
        if self.profiler:
            stack.callback(self.profiler.close)
        self.progress = Progress(trainer, events)

    def run(self) -> None:
        trainer = self.trainer
        if trainer.iteration == trainer.schedule.iterations:
            self._report_and_save(trainer.iteration - 1)
        while trainer.iteration < trainer.schedule.iterations:
            wanted = self.serve_viewers()
            wanted_steps = trainer.schedule.step_of(wanted) if wanted else MAX_PLAN_STEPS
            minutes = (time.monotonic() - self._checkpointed_at) / 60
            steps, signals, is_time = trainer.team.gather(
                min(self._affordable_steps, wanted_steps),
                self.interrupts.signal or 0,
                0 < trainer.options.run.checkpoint_minutes <= minutes,
            )
            if signals.any():
                self._stop(int(signals.max()))
            if is_time[0]:
                self._try_checkpoint()
            before = trainer.iteration
            self._span(int(steps.min()))
            self.saver.raise_failure()
            self._events(before)

    def finish(self) -> None:
        """Log the final scores, and delete the automatic checkpoint, of a run that has passed."""
        end, psnr, ssim = self.trainer.iteration, self.reporter.test_psnr, self.reporter.test_ssim
        if psnr is not None and ssim is not None:
            self._log.scalars(end, {"test/final - psnr": psnr, "test/final - ssim": ssim})
        self._delete_automatic_checkpoints(before=end + 1)

    def serve_viewers(self) -> int | None:
        """Draw what the viewers ask for. Return the most iterations that they can wait."""
        trainer, held = self.trainer, self.viewers.paused_seconds
        wanted = self.viewers.serve(
            RunStatus(
                iteration=trainer.iteration,
                iterations=trainer.schedule.iterations,
                loss=self.progress.loss,
                gaussians=trainer.gaussians,
                sh_degree=trainer.sh_degree(trainer.state.step),
            )
        )
        if self.viewers.paused_seconds > held:
            self.timeline.add("held by a viewer", self.viewers.paused_seconds - held)
        return wanted

    def _span(self, most_steps: int) -> None:
        trainer, schedule, done = self.trainer, self.trainer.schedule, self.trainer.state.step
        shrink = trainer.strategy.step_settings(trainer.iteration).shrink
        if shrink != self._fitting_shrink:
            most_steps = min(most_steps, _TRIAL_STEPS)
        events = (*self._tests, *self._saves, *self._checkpoints, *self._curve.iterations)
        events += tuple(trainer.own.next_callback(trainer.iteration))
        event = min(iteration for iteration in events if iteration > trainer.iteration)
        last = trainer.begin_span(min(done + most_steps, schedule.step_of(event)))
        if self.profiler:
            last = self.profiler.begin_span(last)
        with self.timeline.part(STEPS):
            trainer.queue_steps(last - done, self.progress.do_chore)
            self.progress.catch_up()
            losses = trainer.stepper.finish()
        seconds = self.timeline.intervals[-1].seconds
        if self.profiler:
            self.profiler.end_span()
        if trainer.state.step < last:  # a buffer overflowed and grows, so images may have to move
            trainer.reserve(trainer.state.count)
        else:
            self._fitting_shrink = shrink
        if trainer.state.step == done:
            return

        steps = np.arange(done + 1, trainer.state.step + 1)
        iterations = np.minimum(steps * schedule.batch_size, schedule.iterations)
        if not (finite := np.isfinite(losses.total)).all():
            raise not_finite("loss", iterations[finite.argmin()])
        if _is_inspected(done, trainer.state.step):
            trainer.require_finite()
        self.progress.note(iterations, losses, seconds)
        self._last_loss = float(losses.total[-1])
        affordable = SPAN_SECONDS * len(steps) / max(seconds, 1e-9)
        self._affordable_steps = max(1, min(int(affordable), MAX_PLAN_STEPS))

    def _events(self, after: int) -> None:
        """Call back, report, save, control density and checkpoint, as due since that iteration."""
        trainer = self.trainer
        if self._due(trainer.own.next_callback(after), after):
            self._call_back()
        self._report_and_save(after)
        for iteration in self._due(self._curve.iterations, after)[-1:]:
            with self._pause("evaluating"):
                seconds = self.timeline.loop_seconds()
                trainer.within_budget(partial(self._curve.add_point, iteration, seconds))
        due = self._due(self._checkpoints, after)
        # After the last iteration the model is saved, and only a checkpoint has a use for more.
        if due or trainer.iteration < trainer.schedule.iterations:
            check = self.floor.around_reset() if self.floor.is_late_reset(after) else nullcontext()
            with check, self.timeline.part(DENSITY):
                trainer.control_density(after)
                if self.profiler and trainer.device.type == "cuda":
                    torch.cuda.synchronize(trainer.device)  # or the next span would get the time
        for iteration in due:
            self._checkpoint(iteration)

    def _call_back(self) -> None:
        trainer, scene, callback = self.trainer, self.trainer.scene, self.trainer.own.callback
        assert callback is not None
        renderer = cache(trainer.renderer)

        def render(view: View) -> Frame:
            camera, background = trainer.refined(view).pinhole, trainer.schedule.background
            return renderer().render(camera, background, depth_and_alpha=True)

        views = scene.train_views, scene.test_views
        run = LiveRun(
            trainer.iteration, self._last_loss, trainer.state, render, *views, trainer.team.rank
        )
        with self._pause("your callback"):
            self.saver.wait()  # it may read an earlier save
            callback(run)
        trainer.gaussians = int(trainer.team.gather(trainer.state.count).sum())

    def _report_and_save(self, after: int) -> None:
        tests = self._due(self._tests, after)
        is_last = self.trainer.iteration == self.trainer.schedule.iterations
        if tests or self._due(self._saves, after):
            with self._pause("evaluating"):
                self.trainer.within_budget(self.trainer.show_extras_the_model)
        saves = self._due(self._saves, after)
        for iteration in saves:
            with self._pause("saving"):
                self.saver.begin(iteration)
        if tests or is_last:
            with self._pause("evaluating"):
                report = partial(self.reporter.evaluate, tests[-1] if tests else None)
                self.trainer.within_budget(report)
                if is_last:
                    self.floor.judge_end()
        for iteration in saves:
            log.info(f"[ITER {iteration}] Saving Gaussians")
            with self._pause("saving"):
                self.saver.wait_for_extras()
                if is_last:
                    self.saver.wait()

    def _save_now(self) -> Path:
        iteration = self.trainer.iteration
        log.info(f"[ITER {iteration}] Saving Gaussians")
        self.saver.begin(iteration)
        self.saver.wait()
        return ply_path(self.folder, iteration)

    def _checkpoint(self, iteration: int, automatic: bool = False) -> None:
        trainer, state = self.trainer, self.trainer.state
        if automatic and trainer.team.announce(state.step == self._checkpointed_step):
            return
        log.info(f"[ITER {iteration}] Saving Checkpoint")
        with self._pause("saving"):
            self.saver.wait()  # a run that resumes from here does not repeat an earlier save
            snapshot = Snapshot.of_state(
                state,
                active_sh_degree=trainer.sh_degree(state.step),
                iteration=iteration,
                extras={extra.key: extra.state() for extra in trainer.extras},
                batch_size=trainer.schedule.batch_size,
                automatic=automatic,
            )
            path = checkpoint_path(self.folder, iteration)
            snapshot = finite_part(snapshot, trainer)[0].collected(trainer.team, path)
            if not trainer.team.leads:
                return
            write_checkpoint(
                path,
                snapshot,
                state.schedule.rates[state.step].tolist(),
                trainer.scene.extent,
                state.device,
            )
            if automatic:
                self._delete_automatic_checkpoints(before=iteration)
        self._checkpointed_step, self._checkpointed_at = state.step, time.monotonic()

    def _try_checkpoint(self) -> None:
        try:
            self._checkpoint(self.trainer.iteration, automatic=True)
        except TrainingFailed:
            raise
        except UserError as error:  # the PLY is a fifth of the size, and may still fit
            log.warning(f"{error} Training goes on without this automatic checkpoint.")
            self._checkpointed_at = time.monotonic()

    @contextmanager
    def _pause(self, name: str) -> Iterator[None]:
        with self.timeline.part(name), self.trainer.team.busy():
            yield

    def _due(self, iterations: list[int], after: int) -> list[int]:
        reached = self.trainer.iteration
        return [iteration for iteration in iterations if after < iteration <= reached]

    def _delete_automatic_checkpoints(self, before: int) -> None:
        start = self.trainer.options.run.start_checkpoint  # the user named it, so it stays
        for iteration, path in checkpoints(self.folder):
            with suppress(UserError, OSError):
                is_named = start and lies_in(path, Path(start))
                if iteration < before and not is_named and read_checkpoint(path).automatic:
                    path.unlink()

    def _stop(self, signal: int) -> None:
        self.progress.close()
        self._checkpoint(self.trainer.iteration, automatic=True)
        command = command_line("train", "-m", self.folder, "--resume")
        command = with_torchrun(command, self.trainer.team)
        if self.trainer.own.names():
            command = "call train() again as you did, with resume=True"
        stopped = f"Stopped after iteration {self.trainer.iteration}"
        log.warning(f"{stopped}. To continue:\n  {command}", extra=PLAIN)
        state = f"with {self.trainer.gaussians:,} Gaussians{self._curve.latest}"
        self.viewers.ending = Ending(f"{stopped}, {state}. To continue:", command)
        raise Interrupted(128 + signal)


def _is_inspected(before: int, after: int) -> bool:
    """Whether to look for NaNs: often at first, when a bad rate shows, and then seldom."""
    period = _STEPS_BETWEEN_INSPECTIONS
    return after.bit_length() > before.bit_length() or after // period > before // period
