"""TensorBoard's test curve: PSNR and SSIM of a fixed sample of the test views, twenty times a run.

Scoring every test view that often would cost more than a tenth of a short run. So the sample's size
follows from the run's length, and its photos are decoded once and wait in RAM.
"""

from time import perf_counter

from scene.geometry import evenly_chosen
from scene.images.photos import layout_of
from splatwright.training.progress import EventLog
from splatwright.training.report import mean_scores
from splatwright.training.trainer import Trainer, with_pixels

POINTS = 20
TIME_SHARE = 0.025  # of training time; a point that would exceed it is left out
_PLANNED_SHARE = 0.015  # leaves room for what a point costs besides its views
_STEPS_PER_VIEW = {"cuda": 20}  # about what scoring one costs; elsewhere 1
_SHORTEST_INTERVAL = 25  # iterations
_MOST_BYTES = 64 << 20


class Curve:
    """All ranks call `add_point` at each of `iterations`."""

    def __init__(self, trainer: Trainer, events: EventLog) -> None:
        self._trainer, self._events = trainer, events
        views, end = trainer.scene.test_views, trainer.schedule.iterations
        interval = max(-(-end // POINTS), _SHORTEST_INTERVAL)
        self.iterations = [*range(interval, end, interval), end] if views and end > interval else []
        affordable = _PLANNED_SHARE * interval / _STEPS_PER_VIEW.get(trainer.device.type, 1)
        largest = max((layout_of(view.for_scoring()).nbytes for view in views), default=1)
        count = max(1, min(round(affordable / trainer.team.size), _MOST_BYTES // largest))
        # From the middle of each stretch: a capture's first photo is seldom typical.
        sample = [views[i + len(views) // count // 2] for i in evenly_chosen(len(views), count)]
        self._photos = list(with_pixels(sample)) if self.iterations and trainer.team.leads else []
        self._spent: float | None = None  # seconds
        self.latest = ""  # the last point, as the end of a sentence

    def add_point(self, iteration: int, trained_seconds: float) -> None:
        is_over = (self._spent or 0) > TIME_SHARE * trained_seconds
        if self._trainer.team.announce(is_over) and iteration != self.iterations[-1]:
            return
        start = perf_counter()
        if scores := mean_scores(self._trainer, self._photos):
            self._events.scalars(iteration, {f"test/sample - {n}": x for n, x in scores.items()})
            self.latest = f"; PSNR {scores['psnr']:.2f} dB on sample test views at {iteration}"
        # The first point loads kernels, which the run's last report would otherwise have to load.
        self._spent = 0 if self._spent is None else self._spent + perf_counter() - start
