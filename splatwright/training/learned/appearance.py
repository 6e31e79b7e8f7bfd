"""--appearance: each photo's exposure, white balance and tone, and each lens's vignetting.

The photos' terms have a mean of zero and the vignetting a mean gain of 1, so the Gaussians alone
show the scene in its average appearance.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from arguments.training import TrainOptions
from diff_gaussian_rasterization.appearance import (
    EXPOSURE,
    OF_PHOTO,
    TERMS,
    TONE,
    VIGNETTING,
    WHITE_BALANCE,
    AppearanceStep,
)
from diff_gaussian_rasterization.fitting import Equations
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from scene.storage.model_folder import APPEARANCE_FILE
from scene.view import View
from splatwright.evaluation.appearances import (
    GROUPS,
    LOG2_PER_STOP,
    Appearances,
    exif_stops,
    lens_kinds,
    meter_readings,
    vignetting_offset,
)
from splatwright.training.learned.fitted import MOST_NEIGHBOURS, Fitted, believed, solved
from splatwright.training.schedule import Schedule

DOUBTS = (0.06, 0.012, 0.03, 0.08)  # by group; see `believed`
VIGNETTING_DOUBT = 0.012  # after 1,000 images; it grows, since a sharper model shows more bias
DOUBTED_IMAGES = 30_000  # a longer run's doubt grows more slowly, or it would erase real vignetting
DAMPING = 0.01  # of a step, as a share of the exposure's curvature
LONGEST_STEP, LARGEST_VALUE = 0.5, 3.0
LEAST_VALUE = 0.01  # below it, the step is spared the work
VIGNETTING_DECAY = 0.08  # each round: the Gaussians would follow it anywhere, and the PLY lacks it
# The share that `_give_back` takes each round, and of the mean of how many views.
EXPOSURE_GIVEN, TONE_GIVEN = (0.15, 32), (0.7, 12)
FEW_VIEWS, FEW_VIEWS_GIVEN = (60, 120), 0.5  # from wholly so to not at all, and exposure's share
DRIFTING = 0.5  # the correlation between neighbours from which exposure counts as drifting
# A camera whose exposure drifts by this spread adjusts its tones too. These values then apply.
AUTOMATIC, AUTOMATIC_DOUBTS, AUTOMATIC_TONE_GIVEN = 0.06, (0.06, 0.006, 0.01, 0.04), 0.2
METERED = 0.03  # the spread of exposures from which the light meter is worth its renders


class Appearance(Fitted):
    """A view's first value is its exposure plus the offset that normalises its vignetting."""

    key, files, unknowns = "appearance", (APPEARANCE_FILE,), TERMS

    def __init__(
        self, options: TrainOptions, views: list[View], schedule: Schedule, device: torch.device
    ) -> None:
        super().__init__(views, schedule, device)
        self._shown: Appearances | None = None
        self._readings: dict[str, float] = {}
        if not options.model.appearance:
            return
        self.step = AppearanceStep(len(views), device)
        self._kinds, self._stops = lens_kinds(views), exif_stops(views)
        self._firsts = np.unique(self._kinds, return_index=True)[1]
        self._seeds = np.zeros((len(views), OF_PHOTO.stop))
        if (known := np.isfinite(self._stops)).any():
            stops = self._stops[known] - np.median(self._stops[known])
            stops = stops.clip(-LARGEST_VALUE, LARGEST_VALUE)
            self._seeds[known, 0] = LOG2_PER_STOP * (stops - stops.mean())
        self.step.values.numpy()[:, OF_PHOTO] = self._seeds

    def solve(self, values: np.ndarray, equations: Equations, images: int) -> None:
        curvature, pull, error = equations
        scale = np.where(curvature[:, :1, :1] > 0, curvature[:, :1, :1], 1)
        own = curvature[:, OF_PHOTO, OF_PHOTO] + DAMPING * scale * np.eye(OF_PHOTO.stop)
        photos = self._of_photos(values) - self._seeds
        # Terms that the picture leaves open, as around an object on black, are drawn to zero.
        prior = DAMPING * scale[:, 0] * photos * (np.arange(OF_PHOTO.stop) >= TONE.start)
        photos += solved(own, pull[:, OF_PHOTO] - prior).clip(-LONGEST_STEP, LONGEST_STEP)
        photos -= photos.mean(axis=0)
        exposures = photos[:, EXPOSURE] + self._seeds[:, EXPOSURE]
        automatic = min(exposures.std() / AUTOMATIC, 1) ** 2 * self._drift(exposures)
        automatic *= np.interp(len(photos), FEW_VIEWS, (0, 1))
        doubts = (1 - automatic) * np.array(DOUBTS) + automatic * np.array(AUTOMATIC_DOUBTS)
        photos = believed(photos, own, error, GROUPS, doubts)
        self._give_back(photos, TONE_GIVEN[0] + automatic * (AUTOMATIC_TONE_GIVEN - TONE_GIVEN[0]))
        photos = photos.clip(-LARGEST_VALUE, LARGEST_VALUE) * (np.abs(photos).max() > LEAST_VALUE)
        values[:, OF_PHOTO] = self._seeds + photos - photos.mean(axis=0)

        # What a photo's exposure could do as well is left to that, as by the Schur complement.
        coupling = curvature[:, VIGNETTING, EXPOSURE] / scale
        firmness = curvature[:, VIGNETTING, VIGNETTING] - coupling * coupling.mT * scale
        firmness += DAMPING / 10 * scale * np.eye(2)
        pull = pull[:, VIGNETTING] - coupling[..., 0] * pull[:, EXPOSURE]
        pace = min(DOUBTED_IMAGES / self._schedule.iterations, 1)
        doubt = VIGNETTING_DOUBT * np.sqrt(max(pace * images / 1000, 1))
        for kind, first in enumerate(self._firsts):
            rows = self._kinds == kind
            joint, left = firmness[rows].sum(axis=0)[None], error[rows].sum()[None]
            terms = (1 - VIGNETTING_DECAY) * values[first, VIGNETTING]
            terms = terms + solved(joint, pull[rows].sum(axis=0)[None])
            terms = believed(terms, joint, left, [slice(2)], [doubt])[0]
            # No lens brightens its corners, and the faces of a panorama have none.
            is_real = terms.sum() < -LEAST_VALUE and not self._views[first].face_name
            values[rows, VIGNETTING] = is_real * terms.clip(-LARGEST_VALUE, LARGEST_VALUE)
        values[:, 0] += self._offsets(values)
        self._shown = None

    def is_busy(self) -> bool:
        assert self.step
        return bool((self.step.values.numpy() - np.pad(self._seeds, [(0, 0), (0, 2)])).any())

    def _drift(self, terms: np.ndarray) -> float:
        """Return 0 for terms [V, n] that are each photo's own, up to 1 for those that drift."""
        products = (terms[:, None] * terms[self._nearest(3)[:, 1:]]).sum() / 2
        return float(np.clip(products / max(np.square(terms).sum(), 1e-30) / DRIFTING, 0, 1))

    def _give_back(self, photos: np.ndarray, tone_share: float) -> None:
        """Leave to the Gaussians some of what nearby views share.

        Either could show it, and the PLY keeps only theirs. Exposure and white balance stay with
        the photos if they drift from one to the next, as a camera's automatic settings do. But few
        photos have a side of the scene each, so the Gaussians can show all that they share.
        """
        for group in GROUPS:
            part, share, count = photos[:, group], tone_share, TONE_GIVEN[1]
            if group in (EXPOSURE, WHITE_BALANCE):
                share, count = EXPOSURE_GIVEN
                few = float(np.interp(len(part), FEW_VIEWS, (1, 0)))
                share += few * (FEW_VIEWS_GIVEN - share)
                share *= np.sqrt(1 - self._drift(part + self._seeds[:, group]))
                shared = part[self._nearest(3)[:, 1:]].sum(axis=1) / 2
                likeness = (part * shared).sum() / max(np.square(shared).sum(), 1e-30)
                part -= few * np.clip(likeness, 0, 1) * shared
            # A plain mean overshoots on some patterns, which then grow from round to round.
            near = self._nearest(MOST_NEIGHBOURS)
            weights = np.exp(-2 * np.arange(near.shape[1]) / count)
            part -= share * np.average(part[near], axis=1, weights=weights)

    def _offsets(self, values: np.ndarray) -> np.ndarray:
        offsets = [vignetting_offset(self._views[row], values[row]) for row in self._firsts]
        return np.array(offsets)[self._kinds]

    def _of_photos(self, values: np.ndarray) -> np.ndarray:
        photos = values[:, OF_PHOTO].copy()
        photos[:, 0] -= self._offsets(values)
        return photos

    def _appearances(self) -> Appearances:
        assert self.step
        if self._shown is None:
            values = self.step.values.numpy()
            rows = np.hstack([self._of_photos(values), values[:, VIGNETTING]])
            self._shown = Appearances(self._views, rows, self._stops, readings=self._readings)
        return self._shown

    def take_model(self, renderer: Renderer, views: Iterable[View]) -> None:
        if self.step:
            views, self._readings, self._shown = list(views), {}, None
            if self._of_photos(self.step.values.numpy())[:, 0].std() > METERED:
                with suppress(torch.cuda.OutOfMemoryError):  # which must not cost the save
                    self._readings = meter_readings(renderer, views, self._schedule.background)
            self._appearances().foresee(views)

    def scored_image(self, view: View, frame: Frame) -> torch.Tensor:
        return self._appearances().shown(view, frame) if self.step else frame.color

    def write(self, folder: Path) -> None:
        if self.step:
            self._appearances().write(folder)

    @staticmethod
    def read(folder: Path) -> dict[str, Any]:
        return {"saved": folder} if (folder / APPEARANCE_FILE).is_file() else {}

    def restore(self, state: dict[str, Any]) -> None:
        if "saved" not in state:
            super().restore(state)
        elif self.step:
            saved = Appearances.read(state["saved"])
            self.step.values[:] = self.step.values.new_tensor([*map(saved.values_of, self._views)])

    def findings(self) -> str | None:
        return self._appearances().describe() if self.step else None
