"""Grows reconstructions in waves. A wave places every photo that sees enough of the points so far,
adjusts all cameras to a thinned set of tracks, and makes the new points.

That is as careful as an incremental mapper, but takes tens of batched steps, not one a photo.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from itertools import compress, islice
from typing import NamedTuple

import torch
from torch import Tensor

from splatwright.capture.solver.arrays import count_by, max_by, runs, sum_by, take, where
from splatwright.capture.solver.bundle import FEWEST_TO_CALIBRATE, Bundle, refit_points
from splatwright.capture.solver.checks import (
    FEWEST_PHOTOS,
    SURE_MATCHES,
    contradicted,
    contradictions,
    explained,
    failed_photos,
    mean_error,
    only_turns,
    pair_agreement,
    photo_errors,
)
from splatwright.capture.solver.effort import Effort
from splatwright.capture.solver.reconstruction import Graph, Reconstruction
from splatwright.capture.solver.resection import FEWEST_POINTS, resect
from splatwright.capture.solver.start import first_pairs
from splatwright.capture.solver.tracks import prune, spread, thinned, triangulate
from splatwright.capture.solver.zooms import (
    fit_focals,
    has_odd_focals,
    with_own_focals,
    with_shared_zooms,
)

_TIGHT, _LOOSE, _DRIFT = 4, 10, 150  # pixels of error: that stay, that are tried, across a loop
_TRIES = 4  # first pairs for a part
_DOUBTFUL = 0.25  # the share of a photo's matches that contradict its pose
_GROWTH = 1.2  # between adjustments of all photos; other waves adjust only their neighbours


class _Adjustment(NamedTuple):
    merged: tuple[int, ...]  # the first thinning that the effort allows is taken
    longest: int  # track
    scale: float  # of the loss, in median errors if `is_relative`, or else in pixels
    tolerance: float
    is_relative: bool = False
    centring: bool = False
    moves_far: bool = False  # the cameras, from the points that they had


class _Gains(NamedTuple):
    """The shares of the error that freer lenses take from a sample of the photos."""

    zooms: float = 0  # a focal length for each photo
    centring: float = 0  # free principal points


_ROUGH = _Adjustment((16,), 12, 1.5, 0.01)
# Even this thins the tracks. The errors of short ones in crowded spots are alike, as from a flaw of
# the lens, and by their number they would bend the model against the long ones.
_EXACT = _Adjustment((1, 4, 16), 32, 1.5, 2e-4, is_relative=True)
_LAST = _EXACT._replace(scale=0.7)  # slow to converge from afar, but real errors have long tails
_TRIAL = _Adjustment((16,), 12, 1.5, 5e-4, is_relative=True, moves_far=True)
_CENTRING = _TRIAL._replace(centring=True)
_SAMPLE = 80  # photos, at most
_LEAST_ZOOM = 0.01  # the spread of the focal lengths
_CLEAR_GAIN = 0.06  # of the error
_ZOOM_GAIN = 0.1
_ZOOM_ROUNDS = 3


@dataclass
class Mapper:
    graph: Graph
    effort: Effort
    generator: torch.Generator
    advance: Callable[[int], object]
    dropped: dict[int, str] = field(default_factory=dict)  # by the checks, and why

    def models(self, given: Reconstruction | None) -> list[Reconstruction]:
        """Grows `given`, if there is one, and then what other reconstructions the photos allow."""
        models = []
        left = self._photos_of(self.graph.pair_matches > 0)
        while model := self._grow(given, left) if given else self._best_start(left):
            # With its loops closed, and all of its points made, it may take more photos.
            model = self._grow(self._close_loops(model), left)
            model = self._placed_again(model, left)
            left &= ~model.placed
            models.append(self.finish(model))
            given = None
        return models

    def _best_start(self, allowed: Tensor) -> Reconstruction | None:
        """A start that stalls early may be a wrong one, so others are tried."""
        best, most = None, FEWEST_PHOTOS - 1
        if allowed.sum() >= FEWEST_PHOTOS:
            for model in islice(first_pairs(self.graph, allowed, self.generator), _TRIES):
                model = self._grow(model, allowed)
                if (count := int(model.placed.sum())) > most:
                    best, most = model, count
                if most >= min(40, 0.8 * int(allowed.sum())):
                    break
        return best

    def _grow(self, model: Reconstruction, allowed: Tensor) -> Reconstruction:
        graph, photos = self.graph, len(allowed)
        matched = count_by(graph.photo, photos)
        needed = torch.full_like(matched, FEWEST_POINTS)
        trusted = graph.pair_matches > 0
        self._add_points(model, model.placed)
        adjusted = 0  # photos at the last adjustment of them all
        while model.points.shape[1]:
            features, point = self._sightings(model, allowed, trusted)
            seen = count_by(graph.photo[features.unique_consecutive()], photos)
            wave = self._next_wave(model, seen * (seen >= needed) / (matched + 100))
            if not len(wave):
                break
            needed[wave] = seen[wave] * 3 // 2
            before = model.placed.clone()
            for some in wave.split(max(1, self.effort.batch // (2048 * self.effort.samples))):
                resect(model, some, features, point, _LOOSE, self.effort.samples, self.generator)
            wrong, matches = by_pair = contradictions(model, model.placed & ~before)
            misled = contradicted(model, by_pair) & ~before
            if misled.any():  # by the pairs that agree with their poses, so they go on without
                lies = misled[graph.pairs].any(0) & (2 * wrong < matches) & trusted
                trusted, model.placed = trusted & ~lies, model.placed & ~misled
                needed[misled & self._photos_of(lies)] = FEWEST_POINTS
            if count := int((new := model.placed & ~before).sum()):
                spread(model, self._matches(model, new), _LOOSE, 2)
                near = self._photos_of(new[graph.pairs].any(0))
                if (placed := int(model.placed.sum())) >= _GROWTH * adjusted:
                    near, adjusted = model.placed, placed
                model = self._adjust(model, near, _ROUGH)
                model.placed &= (self._points_seen(model) >= FEWEST_POINTS) | model.held
                self._add_points(model, new)
                self.advance(count)
        return model

    def _placed_again(self, model: Reconstruction, allowed: Tensor) -> Reconstruction:
        """Places doubtful photos again, now that there are more points to place them by."""
        for _ in range(2):
            error = photo_errors(model)[1]
            doubtful = contradicted(model, contradictions(model, model.placed), _DOUBTFUL)
            doubtful = (doubtful | (error > 2 * error.nanmedian())) & ~model.held
            trial = model.copy()
            trial.placed &= ~doubtful
            if not doubtful.any() or trial.placed.sum() < FEWEST_PHOTOS:
                break
            prune(trial, _TIGHT)
            trial = self._grow(trial, allowed)
            if explained(trial) < 0.5 * explained(model):
                break
            model = trial
        return model

    def _next_wave(self, model: Reconstruction, share: Tensor) -> Tensor:
        """The photos to try, by the share of their matched features that see a point.

        A photo that only a repeated pattern ties to the model has its best matches elsewhere, and
        must wait for those. So photos with a strong tie go first, and those strongly tied to them.
        """
        pairs, counts = self.graph.pairs, self.graph.pair_matches

        def strongest_tie(photos: Tensor) -> Tensor:
            return max_by((counts * photos[pairs.flip(0)]).flatten(), pairs.flatten(), len(share))

        strong = 0.6 * strongest_tie(torch.ones_like(model.placed))
        tied = share * (strongest_tie(model.placed) >= strong)
        first = tied if tied.any() else share
        sure = (first > 0) & (first >= (0.6 * first.max()).clamp_max(0.4))
        beside = strongest_tie(model.placed | sure) >= strong
        share = share * (sure | (beside & (share >= (0.3 * first.max()).clamp_max(0.1))))
        values, wave = share.topk(min(1 + int(model.placed.sum()) // 2, len(share)))
        return wave[values > 0]

    def finish(self, model: Reconstruction) -> Reconstruction:
        """Adjusts exactly, and drops the photos that fail a check."""
        for how in (_EXACT, _LAST):
            self._add_points(model, model.placed)
            spread(model, self._matches(model, model.placed), _TIGHT, 2)
            prune(model, _TIGHT)
            model = self._adjust(model, model.placed, how)
            while failed := failed_photos(model):
                self.dropped |= failed
                model.placed[list(failed)] = False
                prune(model, _TIGHT)
        return model

    def with_depth(self, models: list[Reconstruction], flat: Tensor) -> list[Reconstruction]:
        """Without those that turning on the spot explains."""
        turning = [only_turns(model, flat, self.effort.batch) for model in models]
        for model in compress(models, turning):
            self.dropped |= dict.fromkeys(where(model.placed).tolist(), "turns")
        return [model for model, turns in zip(models, turning, strict=True) if not turns]

    def recalibrated(self, models: list[Reconstruction]) -> list[Reconstruction]:
        """Under a better lens, a model may also take photos from the ones after it."""
        done, taken = [], torch.zeros_like(self.graph.lens, dtype=torch.bool)
        held = reduce(torch.logical_or, (model.held for model in models), taken)
        for model in models:
            if (model.placed & taken).any():
                model.placed &= ~taken
                if model.placed.sum() < FEWEST_PHOTOS:
                    continue
                prune(model, _TIGHT)
                model = self.finish(model)
            done.append(self._recalibrated(model, ~(taken | held | model.placed)))
            taken = taken | done[-1].placed
        return done

    def _recalibrated(self, model: Reconstruction, loose: Tensor) -> Reconstruction:
        """A finished model with freer lenses, if it fits those clearly better.

        A zoom may change with no tag to say so, and a principal point may lie off the middle. Each
        looks much like a move of the camera, so a small gain may be any other flaw's.
        """
        allowed, gains = model.placed | loose, self._gains(model)
        if gains.centring > max(gains.zooms, _CLEAR_GAIN):
            model = self._centred(model, loose)
            gains = self._gains(model)._replace(centring=0)
        first = model
        for turn in range(_ZOOM_ROUNDS):
            is_due = gains.zooms > _ZOOM_GAIN
            if model.placed.sum() < FEWEST_PHOTOS or not (
                is_due or self._has_odd_focals(model, loose & (turn == 0))
            ):
                break
            # If steps of zoom have not done it, the zoom is gradual.
            if not (zoomed := self._zoomed(model, first, allowed, share=not (is_due and turn))):
                break
            model, gains = zoomed, self._gains(zoomed)
        return self._centred(model, loose) if gains.centring > _CLEAR_GAIN else model

    def _centred(self, model: Reconstruction, loose: Tensor) -> Reconstruction:
        trial, errors = model, [mean_error(model)]
        for _ in range(4):  # Centring holds two numbers which `finish` fits, so they take turns.
            trial = self.finish(self._grow(self._adjust(trial, trial.placed, _CENTRING), loose))
            errors.append(mean_error(trial))
            if not errors[-1] < 0.97 * errors[-2]:
                break
        return trial if errors[-1] < (1 - _CLEAR_GAIN) * errors[0] else model

    def _gains(self, model: Reconstruction) -> _Gains:
        if (count := int(model.placed.sum())) < FEWEST_TO_CALIBRATE:
            return _Gains()
        sample, rank, stride = model.copy(), model.placed.cumsum(0), min(1 + count // _SAMPLE, 4)
        sample.placed &= (rank % stride == 0) & (rank <= stride * _SAMPLE)
        prune(sample, _TIGHT)
        if self._points_seen(sample)[sample.placed].median() < 4 * FEWEST_POINTS:
            return _Gains()
        kinds = (sample, _TRIAL), (with_own_focals(sample), _TRIAL), (sample, _CENTRING)
        trials = [self._adjust(start, start.placed, how) for start, how in kinds]
        plain, zoomed, centred = map(mean_error, trials)
        changes = (trials[1].lenses - trials[1].graph.guess)[0, sample.placed]
        return _Gains((1 - zoomed / plain) * bool(changes.std() > _LEAST_ZOOM), 1 - centred / plain)

    def _has_odd_focals(self, model: Reconstruction, loose: Tensor) -> bool:
        """Whether a photo, placed or `loose`, fits its points only under another focal length."""
        own = with_own_focals(model)
        if self._sightings(own, loose, model.graph.pair_matches >= SURE_MATCHES)[0].numel():
            own = self._grow(own, loose)
        return has_odd_focals(own, model.lenses[0, model.graph.lens])

    def _zoomed(
        self, model: Reconstruction, first: Reconstruction, allowed: Tensor, share: bool
    ) -> Reconstruction | None:
        """With a lens for each zoom; see `with_shared_zooms`."""
        # A pose found under a wrong focal length may lead nowhere, so poor fits start anew.
        error, own = photo_errors(model)[1], with_own_focals(model)
        own.placed &= own.held | (error < 1.5 * error.nanquantile(0.25))
        prune(own, _TIGHT)
        own, errors = self._grow(own, allowed), list[float]()
        if own.placed.sum() < FEWEST_PHOTOS or not own.points.numel():
            return None
        while len(errors) < 2 or (len(errors) < 8 and errors[-1] < 0.98 * errors[-2]):
            fit_focals(own)
            refit_points(own, own.seen_by(own.placed), _ROUGH.scale, 3)
            self._add_points(own, own.placed)
            # Anew each time, or the first guess would hold back a long zoom.
            own = self._adjust(with_own_focals(own), own.placed, _TRIAL)
            errors.append(mean_error(own))
        if not (zoomed := with_shared_zooms(own, first, share)):
            return None
        self.dropped |= dict.fromkeys(where(own.placed & ~zoomed.placed).tolist(), "open focal")
        prune(zoomed, _TIGHT)
        return self.finish(zoomed)

    def _close_loops(self, model: Reconstruction) -> Reconstruction:
        """Where waves meet, drift keeps their tracks apart. Joining them must explain more."""
        for _ in range(3):
            joined, possible = pair_agreement(model)
            open_ = (joined < 0.2 * possible) & (possible >= FEWEST_POINTS)
            if not open_.any():
                break
            trial, ends = model.copy(), self._matches(model, model.placed)
            spread(trial, self._ends(open_), _DRIFT, 1)
            chosen = thinned(trial, 16)
            chosen[trial.point[trial.point != model.point]] = True
            for scale in (30, 6):
                bundle = Bundle(trial, trial.placed, chosen, _ROUGH.longest, self.effort.batch)
                trial = bundle.adjust(scale, _ROUGH.tolerance)
                refit_points(trial, torch.ones_like(chosen), scale, 3)
            trial = self._adjust(trial, trial.placed, _ROUGH)
            triangulate(trial, ends, _TIGHT / 2)
            spread(trial, ends, _TIGHT, 3)
            prune(trial, _TIGHT)
            gain = pair_agreement(trial)[0] - joined
            if gain[open_].sum() < 0.1 * possible[open_].sum() or gain.sum() < 0:
                break
            model = trial
        return model

    def _adjust(self, model: Reconstruction, photos: Tensor, how: _Adjustment) -> Reconstruction:
        """Adjusts these photos, then refits and prunes their points."""
        seen, lengths = model.seen_by(photos), model.track_lengths()
        for merged in how.merged:
            chosen = thinned(model, merged, seen)
            if (lengths * chosen).sum() <= self.effort.observations:
                break
        if chosen.any():
            bundle = Bundle(model, photos, chosen, how.longest, self.effort.batch, how.centring)
            scale = max(how.scale * bundle.noise(), 0.02) if how.is_relative else how.scale
            model = bundle.adjust(scale, how.tolerance)
            if how.moves_far:
                refit_points(model, seen, _DRIFT, 3)
            refit_points(model, seen, scale, 2)
            prune(model, _TIGHT, seen)
        return model

    def _add_points(self, model: Reconstruction, photos: Tensor) -> None:
        ends = self._matches(model, photos)
        triangulate(model, ends, _TIGHT / 2)
        spread(model, ends, _TIGHT, 3)

    def _photos_of(self, pairs: Tensor) -> Tensor:
        """[photos] bool, of [pairs] bool."""
        return sum_by(pairs.repeat(2).long(), self.graph.pairs.flatten(), len(self.graph.lens)) > 0

    def _points_seen(self, model: Reconstruction) -> Tensor:
        return count_by(self.graph.photo[model.observations()[0]], len(model.placed))

    def _ends(self, pairs: Tensor) -> Tensor:
        return take(self.graph.ends, runs(self.graph.pair_matches, pairs))

    def _matches(self, model: Reconstruction, photos: Tensor) -> Tensor:
        """Between placed photos, of which one or both are among `photos`."""
        return self._ends(model.placed[self.graph.pairs].all(0) & photos[self.graph.pairs].any(0))

    def _sightings(
        self, model: Reconstruction, allowed: Tensor, trusted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Features of photos that are yet to be placed, in order, and points that they match."""
        pairs = self.graph.pairs
        ends = self._ends(
            trusted & model.placed[pairs].any(0) & (allowed & ~model.placed)[pairs].any(0)
        )
        point, count = model.point[ends.flip(0)].flatten(), model.points.shape[1]
        keys = (ends.flatten() * count + point)[point >= 0].unique()
        return keys // count, keys % count
