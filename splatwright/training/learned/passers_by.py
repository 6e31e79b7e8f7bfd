"""--passers_by: ignore the parts of a photo that the other photos contradict.

The model learns first what most photos agree on. Someone who walks through a few of them is then a
solid patch of large error, where missing detail, foliage and reflections are specks and lines.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from arguments.presets import FEW_VIEWS
from arguments.training import TrainOptions
from diff_gaussian_rasterization.cells import SIDE, CellStep
from diff_gaussian_rasterization.fused.step import StepSettings
from scene.loading.survey import usual_distance
from scene.view import View
from splatwright.training.learned.extra import Extra, checked_tensors
from splatwright.training.learned.hulls import Hull, find_hull
from splatwright.training.schedule import Schedule


class _Limits(NamedTuple):
    """An error counts if it passes both a multiple of the usual one and a share of full white."""

    large: tuple[float, float]
    some: tuple[float, float]
    reach: int  # cells by which a patch extends from its core, through cells with some error
    is_crowded: bool  # so that a view's lower quartile is its usual error, not its median


_SURE = _Limits((6, 0.12), (3, 0.045), 6, False)
_KEEN = _Limits((6, 0.085), (3, 0.03), 12, True)
_KEENEST = _Limits((3, 0.06), (2, 0.03), 12, True)  # in the long run it would cost true detail
_CORE_SIDE, _CORE_SHARE = 5, 0.79  # a patch's core is a square of cells, most with a large error
_LEAST_CORES = 0.006  # share of all cells; clean scenes reach 0.003, by shadows and windows
# Where sure patches cover this share, what they miss would be learned, and so would what keeps any
# weight. So the search is keen, and starts early.
_CROWDED, _CROWD_VISITS, _CROWD_ITERATION = 0.05, 2, 500
_KEENEST_VISITS, _KEENEST_ITERATIONS = 6, 1500

# Before these the scene itself is full of large errors.
_FIRST_VISITS, _FIRST_ITERATION = 4, 200
_WATCHED_VISITS, _WATCHED_ITERATIONS = 12, 2400  # a capture that looks clean so long is left alone
_CARVINGS = 3  # of what stands still, as far apart as the first is from the start
_PERIOD, _VIEWS_A_PERIOD = 100, 400  # iterations between searches, for each so many views
# At first a rare patch keeps a little weight, so that what no other photo shows is still learned.
_TRIAL_WEIGHT, _TRIAL_SHARE = 16, 0.4  # of 255, and of the run
_LATE_TRIAL = 800  # its start with few photos, which hardly contradict each other


class PassersBy(Extra):
    """Its state has a [2, SIDE, SIDE] tensor for each image name: the cells' errors and weights."""

    key = "passers_by"
    step: CellStep | None

    def __init__(
        self, options: TrainOptions, views: list[View], schedule: Schedule, device: torch.device
    ) -> None:
        self._views, self._names = views, [view.name for view in views]
        are_few = len(views) < FEW_VIEWS
        periods = 0.5 if are_few else len(views) // _VIEWS_A_PERIOD + 1
        self._period = schedule.step_of(int(_PERIOD * periods))
        first = max(_FIRST_VISITS * len(views), _FIRST_ITERATION)
        self._first = schedule.step_of(first)
        early = max(_CROWD_VISITS * len(views), _CROWD_ITERATION)
        self._earliest = schedule.step_of(min(early, first))
        self._keenest_end = schedule.step_of(max(_KEENEST_VISITS * len(views), _KEENEST_ITERATIONS))
        self._carvings = range(first, first * _CARVINGS + 1, first)
        watched = schedule.step_of(max(_WATCHED_VISITS * len(views), _WATCHED_ITERATIONS))
        self._last_watched = -(-watched // self._period) * self._period
        self._has_found = False
        self._trial = schedule.step_of(_LATE_TRIAL * are_few), _TRIAL_SHARE * schedule.steps
        is_forced = "passers_by" in options.typed | options.typed_before
        self._least_cores = 0 if is_forced else _LEAST_CORES
        if options.optimization.passers_by:
            pixels = max(view.pinhole.width * view.pinhole.height for view in views)
            self.step = CellStep(len(views), schedule.batch_size, pixels, device)

    def take_points(self, points: np.ndarray) -> None:
        self._points = points

    def missing(self, after: int, iteration: int) -> Hull | None:
        if not self.step or not any(after < due <= iteration for due in self._carvings):
            return None
        cores, doubtful = (
            cells.bool().cpu().numpy() for cells in _errors_by_size(self.step.values, _SURE)
        )
        return find_hull(self._views, cores, doubtful, self._distance)

    @cached_property
    def _distance(self) -> float:
        return usual_distance(self._views, self._points)

    def before_span(self, done: int, last: int) -> int:
        if not self.step:
            return last
        watched = done < self._last_watched
        is_due = done >= self._earliest and done % self._period == 0
        if is_due and (watched or self._has_found):
            found, weight = self._search(self.step.values, done)
            self._has_found = found is not None
            self.step.weights.fill_(255)
            if found is not None:
                self.step.weights.masked_fill_(found, weight)
        self.step.is_resting = not (watched or self._has_found)
        next_search = done - done % self._period + self._period
        return last if self.step.is_resting else min(last, next_search)

    def suited(self, settings: StepSettings) -> StepSettings:
        # Huber's loss would paint in what the patches miss of a figure, where L1 outvotes it.
        return replace(settings, huber_weight=0.0) if self._has_found else settings

    def _search(self, errors: Tensor, done: int) -> tuple[Tensor | None, int]:
        """Return the cells to discount, and their weight."""
        found = find_passers_by(errors, self._least_cores)
        if found is not None and found.float().mean() >= _CROWDED:
            limits = _KEENEST if done < self._keenest_end else _KEEN
            return found | _patches(*_errors_by_size(errors, limits), limits), 0
        is_trial = self._trial[0] <= done < self._trial[1]
        return found if done >= self._first else None, _TRIAL_WEIGHT * is_trial

    def findings(self) -> str | None:
        if not self.step:
            return None
        ignored = (self.step.weights < 255).flatten(1)
        if not ignored.any():
            return "Passers-by: none found, so every pixel counts."
        return (
            f"Passers-by: ignored {ignored.float().mean():.1%} of all pixels, in "
            f"{ignored.any(1).sum()} of {len(ignored)} photos. --no_passers_by keeps them."
        )

    def state(self) -> dict[str, Any]:
        if not self.step:
            return {}
        grids = torch.stack([self.step.values, self.step.weights], dim=1)
        return dict(zip(self._names, grids.cpu(), strict=True))

    def restore(self, state: dict[str, Any]) -> None:
        rows = [row for row, name in enumerate(self._names) if name in state]
        if (step := self.step) and rows:
            saved = torch.stack([state[self._names[row]] for row in rows], dim=1).to(step.values)
            step.values[rows], step.weights[rows] = saved[0], saved[1].to(torch.uint8)
            self._has_found = bool((step.weights < 255).any())

    @staticmethod
    def checked_state(state: Any) -> dict[str, Any]:
        return checked_tensors(state, (2, SIDE, SIDE))


def find_passers_by(errors: Tensor, least_cores: float) -> Tensor | None:
    """Return the cells [views, SIDE, SIDE] of sure patches, or None if the capture looks clean."""
    cores, doubtful = _errors_by_size(errors, _SURE)
    return _patches(cores, doubtful, _SURE) if cores.mean() > least_cores else None


def _errors_by_size(errors: Tensor, limits: _Limits) -> tuple[Tensor, Tensor]:
    """Mark with ones the patches' cores, and the cells with some error."""
    # Cells without error are masked, or are empty background.
    known = errors.where(errors > 0, torch.nan).flatten(1)
    usual = medians = known.nanmedian(1).values
    if limits.is_crowded:
        usual = known.where(known <= medians[:, None], torch.nan).nanmedian(1).values
    usual = usual.fmax(medians.nanmedian())[:, None, None]

    def above(multiple: float, least: float) -> Tensor:
        return (errors > (multiple * usual).clamp(min=least)).float()

    # A core lies within the picture: at its rim, which few photos share, the model is always late.
    density = avg_pool2d(above(*limits.large), _CORE_SIDE, 1, _CORE_SIDE // 2)
    return (density > _CORE_SHARE).float(), above(*limits.some)


def _patches(cores: Tensor, doubtful: Tensor, limits: _Limits) -> Tensor:
    found, solid = _grown(cores, _CORE_SIDE // 2) * doubtful, _grown(_shrunk(doubtful))
    for _ in range(limits.reach):
        found = _grown(found) * solid
    return _shrunk(_grown(found, 2)) > 0  # closes holes, and leaves a margin of one cell


def _grown(cells: Tensor, by: int = 1) -> Tensor:
    return max_pool2d(cells, 2 * by + 1, 1, by)


def _shrunk(cells: Tensor) -> Tensor:
    return -_grown(-cells)
