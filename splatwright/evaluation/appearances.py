"""appearance.json: how each training photo looks, and from that how a held-out one will.

A held-out photo gives only its name, its pose and its EXIF, and never a pixel.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.appearance import (
    EXPOSURE,
    LOCAL_TONE,
    OF_PHOTO,
    TERMS,
    TONE,
    VIGNETTING,
    WHITE_BALANCE,
    apply_appearance,
)
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from scene.errors import UserError
from scene.geometry import evenly_chosen
from scene.readers.cameras_json import read_views
from scene.storage.files import write_json
from scene.storage.model_folder import APPEARANCE_FILE
from scene.storage.text import json_array, json_number, read_json
from scene.view import View

_VERSION = 1
GROUPS = (EXPOSURE, WHITE_BALANCE, TONE, LOCAL_TONE)
LOG2_PER_STOP = 0.5  # of sRGB values, under a camera's usual curve

_LARGEST_TERM = 20
_SAME_LENS = 0.05  # focal lengths that differ by less share their vignetting
_TRIAL_VIEWS, _NEAREST, _CLUES = 400, 4, 11
_SPOT = 0.2  # the share of each side that the meter sees, in the middle
_GAMMA, _DARKEST = 2.2, 1e-3  # it works in linear light
_STEADY = 0.03  # a change in exposure between neighbours that is no sign of a jump
_CHANCE = 3.0  # a prediction must explain this many times what its free factors would by luck


class Appearances:
    def __init__(
        self,
        views: Sequence[View],
        rows: np.ndarray,
        stops: np.ndarray,
        held_out: Sequence[View] = (),
        readings: Mapping[str, float] | None = None,
    ) -> None:
        """`rows` [V, TERMS] are the training views' terms, and `stops` their `exif_stops`.

        `held_out` gives other views' poses in the same frame, in case an edit has moved them.
        `readings` are the `meter_readings` of both.
        """
        self._readings = dict(readings or {})
        self._held_out = {view.name: view for view in held_out}
        order = sorted(range(len(views)), key=lambda row: _place(views[row]))
        self._views, self._rows = [views[row] for row in order], rows[order]
        self._indices = {view.name: index for index, view in enumerate(self._views)}
        self._places = [_place(view) for view in self._views]
        known = stops[np.isfinite(stops)]
        self._usual_stops = known.mean() if len(known) else np.nan
        self._stops = stops[order]
        self._length = length_of(views)
        self._poses = pose_keys(self._views, self._length)
        self._own_readings = self._readings_of(self._views)
        self._latest: tuple[View | None, list[float]] = None, []
        self._foreseen: dict[str, np.ndarray] = {}

    def shown(self, view: View, frame: Frame) -> Tensor:
        """Return the frame in the view's appearance. If the photo has alpha, so must the frame."""
        latest, values = self._latest
        if latest is not view:  # fitting a pose shows one view again and again
            self._latest = view, (values := self.values_of(view))
        alpha = frame.alpha if view.has_alpha else None
        return apply_appearance(frame.color, values, alpha)

    def values_of(self, view: View) -> list[float]:
        """Return a training view's terms, or the prediction for any other."""
        if view.name in self._indices:
            values = self._rows[self._indices[view.name]].copy()
        else:
            foreseen = self._foreseen.get(view.name)
            values = self._predicted([view])[0] if foreseen is None else foreseen.copy()
        values[0] += vignetting_offset(self._held_out.get(view.name, view), values)
        return [*map(float, values)]

    def foresee(self, views: Iterable[View]) -> None:
        """Predict for these views together, which costs little more than for one."""
        others = [view for view in views if view.name not in self._indices]
        for start in range(0, len(others), _TRIAL_VIEWS):
            some = others[start : start + _TRIAL_VIEWS]
            self._foreseen.update(zip((v.name for v in some), self._predicted(some), strict=True))

    def _predicted(self, views: Sequence[View]) -> np.ndarray:
        stops = np.nan_to_num(exif_stops(views) - self._usual_stops)
        views = [self._held_out.get(view.name, view) for view in views]
        values, seen = np.zeros((len(views), TERMS)), self._rows[:, OF_PHOTO]
        terms = (self._clues(views, stops) * self._factors).sum(axis=2)
        values[:, OF_PHOTO] = terms.clip(seen.min(axis=0), seen.max(axis=0))
        for view, own in zip(views, values, strict=True):
            alike = (row for row, other in enumerate(self._views) if _is_same_lens(view, other))
            if (row := next(alike, None)) is not None:
                own[VIGNETTING] = self._rows[row, VIGNETTING]
        return values

    @cached_property
    def _relative_stops(self) -> np.ndarray:
        return np.nan_to_num(self._stops - self._usual_stops)

    def _clues(self, views: Sequence[View], stops: np.ndarray) -> np.ndarray:
        """Return [V, 13, 11]: what EXIF and the training views but itself suggest for each view."""
        own = np.array([self._indices.get(view.name, -1) for view in views])[:, None]
        place = np.array([bisect_left(self._places, _place(view)) for view in views])[:, None]
        groups = []
        for apart in (0, 1):
            rows = np.hstack([place - 1 - apart, place + (own >= 0) + apart])
            groups.append((rows % len(self._views), (rows >= 0) & (rows < len(self._views))))
        keys = pose_keys(views, self._length)
        distances = np.square(self._poses).sum(axis=1) - 2 * np.inner(keys, self._poses)
        count = min(_NEAREST + 1, len(self._poses))
        near = np.argpartition(distances, count - 1)[:, :count]
        squares = np.square(self._poses[near] - keys[:, None]).sum(axis=2)
        groups.append((near, (near != own) / (squares + 1e-9)))
        # Exposure may jump. The side on which it is steadier then says more.
        (inner, exists), (outer, _), _ = groups
        unrest = np.abs(self._rows[inner, 0] - self._rows[outer, 0])
        groups.append((inner, exists / (unrest + _STEADY)))

        clues = np.zeros((len(views), OF_PHOTO.stop, _CLUES))
        for column, (rows, weights) in enumerate(groups):
            shares = weights / weights.sum(axis=1, keepdims=True).clip(1e-300)
            clues[..., column] = (shares[..., None] * self._rows[rows, OF_PHOTO]).sum(axis=1)
            # What EXIF says of the step from those views to this one.
            steps = stops[:, None] - self._relative_stops[rows]
            clues[:, 0, len(groups) + column] = (shares * steps).sum(axis=1)
        clues[:, 0, len(groups) + 1] = stops

        # Automatic exposure answers what lies in the picture's middle, a little late. The other
        # terms then follow as they do in the training views.
        before, after = self._own_readings[inner.T]
        here, exposures = self._readings_of(views), self._rows[:, 0]
        metered = np.stack([here, here - (before + after) / 2, before - after], axis=1)
        slopes = exposures @ self._rows[:, OF_PHOTO] / max(exposures @ exposures, 1e-30)
        clues[..., 2 * len(groups) :] = slopes[:, None] * np.nan_to_num(metered)[:, None]
        return clues

    def _readings_of(self, views: Sequence[View]) -> np.ndarray:
        return np.array([self._readings.get(view.name, np.nan) for view in views])

    @cached_property
    def _trials(self) -> tuple[np.ndarray, np.ndarray]:
        """Clues [T, 13, 11] and terms [T, 13] of training views, each predicted from the others."""
        rows = evenly_chosen(len(self._views), _TRIAL_VIEWS)
        clues = self._clues([self._views[row] for row in rows], self._relative_stops[rows])
        return clues, self._rows[rows, OF_PHOTO]

    @cached_property
    def _factors(self) -> np.ndarray:
        """The weight [13, 11] of each clue, as far as the training views bear it out."""
        clues, terms = self._trials
        factors = np.zeros(clues.shape[1:])
        for group in GROUPS:
            given, wanted = clues[:, group].reshape(-1, _CLUES), terms[:, group].ravel()
            best, _, rank, _ = np.linalg.lstsq(given, wanted, rcond=0.01)
            explained, left = np.square(given @ best).sum(), np.square(given @ best - wanted).sum()
            if explained > 0 and len(terms) > 2 * rank:
                luck = _CHANCE * rank * left / (len(terms) - rank)
                factors[group] = max(1 - luck / explained, 0) * best
        return factors

    def describe(self) -> str:
        """Return a line on how much the photos differ, and how well that can be predicted."""
        clues, terms = self._trials
        spreads = [np.sqrt(np.square(self._rows[:, g]).sum(axis=1).mean()) for g in GROUPS]
        exposure, balance, tone, local = (f"{2**spread - 1:.1%}" for spread in spreads)
        missed = np.square((clues * self._factors).sum(axis=2) - terms).sum()
        total = np.square(terms).sum()
        corners = 1 - 2 ** self._rows[:, VIGNETTING].sum(axis=1).min()
        return (
            f"Appearance: photos vary by {exposure} in exposure, {balance} in white balance, "
            f"{tone} in tone and {local} locally. EXIF and other views predict "
            f"{(total - missed) / max(total, 1e-9):.0%} of that. Vignetting: {corners:.0%}."
        )

    def write(self, folder: Path) -> None:
        photos = {
            name: {"terms": row.tolist()} | ({"stops": stops} if np.isfinite(stops) else {})
            for name, row, stops in zip(self._indices, self._rows, self._stops, strict=True)
        }
        content = {"version": _VERSION, "photos": photos, "readings": self._readings}
        write_json(folder / APPEARANCE_FILE, content)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a model folder's file, with the poses in its cameras.json."""
        path, listed = folder / APPEARANCE_FILE, read_views(folder / "cameras.json")
        match content := read_json(path):
            case {"version": version, "photos": dict(photos)} if version == _VERSION:
                views = {v.name: v for v in listed if isinstance(photos.get(v.name), dict)}
                entries = [(f"{path}: {name}", photos[name]) for name in views]
                rows = [json_array(at, "terms", e.get("terms"), (TERMS,)) for at, e in entries]
                stops = [json_number(at, "stops", e.get("stops", np.nan)) for at, e in entries]
                given = content.get("readings", {})
                if views and len(views) == len(photos) and isinstance(given, dict):
                    readings = {name: json_number(str(path), name, x) for name, x in given.items()}
                    if np.abs(np.append(rows, [*readings.values()])).max() < _LARGEST_TERM:
                        return cls(
                            [*views.values()], np.array(rows), np.array(stops), listed, readings
                        )
        raise UserError(f"{path} is damaged, or was written by a later release.")


def length_of(views: Sequence[View]) -> float:
    """Return the cameras' usual distance from their middle."""
    return float(np.linalg.norm(np.std([view.position for view in views], axis=0))) or 1.0


def pose_keys(views: Sequence[View], length: float) -> np.ndarray:
    """Return points [V, 6] that lie close together for views that see much the same."""
    pairs = np.array([(view.position, view.rotation[:, 2]) for view in views])
    return np.hstack([pairs[:, 0] / length, 2 * pairs[:, 1]])


def exif_stops(views: Sequence[View]) -> np.ndarray:
    """Return how much light each photo's settings let in, in stops. NaN where EXIF lacks them."""
    return np.array([view.stops for view in views], float)


def meter_readings(
    renderer: Renderer, views: Iterable[View], background: Sequence[float]
) -> dict[str, float]:
    """Return by name how much brighter than usual, in log2, the model is in each view's middle."""
    lights = {}
    for view in views:
        image = renderer.render(view.pinhole, background).color
        rows, columns = (slice(edge := int(n * (1 - _SPOT) / 2), n - edge) for n in image.shape[1:])
        lights[view.name] = (image[:, rows, columns].clamp(0, 1) ** _GAMMA).mean()
    readings = np.log2(torch.stack([*lights.values()]).nan_to_num().cpu().numpy() + _DARKEST)
    return dict(zip(lights, ((readings - readings.mean()) / _GAMMA).tolist(), strict=True))


def lens_kinds(views: Sequence[View]) -> np.ndarray:
    """Number the views' lenses from 0. Calibrations of one lens that differ a little count once."""
    firsts: list[View] = []
    kinds = []
    for view in views:
        kind = next(
            (i for i, first in enumerate(firsts) if _is_same_lens(view, first)), len(firsts)
        )
        firsts += [view] * (kind == len(firsts))
        kinds.append(kind)
    return np.array(kinds)


def vignetting_offset(view: View, values: np.ndarray) -> float:
    """Return what must be added to the exposure to give the vignetting a mean gain of 1."""
    if not values[VIGNETTING].any():
        return 0.0
    sides = np.square(view.pinhole_lens.size)
    places, weights = _QUADRATURE
    squared = np.add.outer(sides[0] * places**2, sides[1] * places**2) / sides.sum()
    gains = np.exp2(np.polyval([*values[VIGNETTING][::-1], 0], squared))
    return float(-np.log2(weights @ gains @ weights / weights.sum() ** 2))


_QUADRATURE = np.polynomial.legendre.leggauss(12)


def _is_same_lens(first: View, second: View) -> bool:
    one, other = first.lens, second.lens
    return one.size == other.size and abs(one.fx - other.fx) <= _SAME_LENS * one.fx


def _place(view: View) -> tuple[str, tuple[str, ...], str]:
    """Return a key that sorts views as they were taken: frame9 comes before frame10."""
    return view.face_name, _padded(view.name), view.name


@lru_cache(1 << 15)
def _padded(name: str) -> tuple[str, ...]:
    return tuple(part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name))
