"""The solver's stages in order, from prepared photos to checked poses."""

import logging
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from scene.errors import UserError
from scene.images.budget import MemoryBudget
from scene.images.lenses import PANORAMA
from scene.storage.files import atomic_write
from scene.storage.system import in_threads
from scene.view import Lens
from splatwright.capture.colmap_process import run_colmap
from splatwright.capture.solver.checks import FEWEST_PHOTOS, doubt_of, explained, strained_share
from splatwright.capture.solver.colmap_io import read_part, write_database, write_part
from splatwright.capture.solver.effort import Effort, effort_for
from splatwright.capture.solver.features import find_features
from splatwright.capture.solver.graph import (
    Matched,
    adopt,
    first_lenses,
    given_model,
    make_graph,
    make_part,
)
from splatwright.capture.solver.mapper import Mapper
from splatwright.capture.solver.matching import Matches
from splatwright.capture.solver.optics import FITTED_MODELS
from splatwright.capture.solver.pairs import find_matches, groups
from splatwright.capture.solver.reconstruction import Reconstruction
from splatwright.capture.solver.records import LensHint, Part, Photo, Solution
from splatwright.capture.solver.wide import find_fisheyes, from_mercator, other_fisheyes, places_of

log = logging.getLogger(__name__)

_CACHE_VERSION = 2
_STARTS = 3  # solves from different first pairs, at most
_MOST_STRAINED = 0.04  # of the photos


@dataclass(frozen=True)
class Settings:
    device: torch.device
    threads: int
    camera: str = "OPENCV"  # one of COLMAP's models
    mapper: str = "auto"  # or pycolmap's "incremental" or "global", on our matches
    suggested: Sequence[tuple[int, int]] = field(
        default_factory=tuple
    )  # pairs to match in any case
    cache: Path | None = None  # a file that keeps the matches, for a run that is started again
    vram_budget: int | None = None  # bytes; None for what is free


class _Attempt(NamedTuple):
    """A solve from one first guess at the lenses."""

    lenses: list[Lens]
    slots: torch.Tensor
    mapper: Mapper
    models: list[Reconstruction]

    def is_suspect(self) -> bool:
        return bool(self.models) and (
            strained_share(self.models[0]) > _MOST_STRAINED
            or bool(doubt_of(self.models, self.mapper.graph))
        )

    def closeness(self) -> float:
        """The observations of the largest model, each counting less the further it is off."""
        if not self.models:
            return 0
        features, point = (model := self.models[0]).observations()
        errors = model.errors(features, model.points[:, point])
        return float((1 / (1 + (2 * errors) ** 2)).sum())


@contextmanager
def stage(
    title: str, total: int | None, seconds: dict[str, float]
) -> Iterator[Callable[[int], object]]:
    """Shows a bar, gives the function that advances it, and notes the time in `seconds`."""
    start = time.perf_counter()
    with tqdm(desc=title, total=total, unit="") as bar:
        yield lambda count: bar.update(min(count, total - bar.n) if total else count)
        bar.update(total - bar.n if total else 0)
    seconds[title] = time.perf_counter() - start


def needs_pycolmap(camera: str, mapper: str) -> bool:
    return mapper != "auto" or camera not in (*FITTED_MODELS, PANORAMA)


@torch.inference_mode()
def solve(
    photos: Sequence[Photo], hints: Sequence[LensHint], settings: Settings, folder: Path
) -> Solution:
    """Places the photos. `folder` gets COLMAP's database.db, and colmap.log if pycolmap runs.

    Photos that come with a pose keep it, and their part keeps its frame.
    """
    seconds: dict[str, float] = {}
    room = MemoryBudget(settings.device, settings.vram_budget).room
    effort, camera = effort_for(len(photos), settings.device, room), settings.camera
    if sum(photo.is_panorama for photo in photos) > len(photos) / 2:
        effort = replace(effort, features=max(effort.features, min(2 * effort.features, 6144)))
    if camera not in FITTED_MODELS:
        camera = "OPENCV_FISHEYE" if "FISHEYE" in camera or camera == "EUCM" else "OPENCV"
    matched = _matched(photos, hints, settings, effort, seconds)
    matches = matched.matches

    with stage("Placing cameras", len(photos), seconds) as advance:

        def place(fisheyes: Mapping[int, float], seed: int = 0) -> _Attempt:
            lenses = first_lenses(photos, hints, replace(matched, fisheyes=fisheyes), camera)
            graph, slots = make_graph(photos, hints, lenses, matched)
            given = given_model(photos, graph)
            mapper = Mapper(
                graph, effort, torch.Generator(settings.device).manual_seed(seed), advance
            )
            models = _ranked(mapper.models(given)) if settings.mapper == "auto" or given else []
            return _Attempt(lenses, slots, mapper, models)

        best = place(matched.fisheyes)
        # A first pair's pose may be a wrong one that fits as well, and then it warps all the rest.
        for seed in range(1, _STARTS):
            if not best.is_suspect():
                break
            again = place(matched.fisheyes, seed)
            worse, best = sorted([again, best], key=_Attempt.closeness)
            if worse.closeness() > 0.98 * best.closeness():  # so the start is not the cause
                break
        if settings.camera == "OPENCV" and best.models:
            others = other_fisheyes(best.models[0], best.lenses, matched.fisheyes)
            best = max([best, *map(place, others)], key=_Attempt.closeness) if others else best
        lenses, slots, mapper, models = best
        # Last, for freer lenses would hide a wrong start, or a wrong kind of lens.
        models = _ranked(mapper.recalibrated(mapper.with_depth(models, matches.flat)))
        trusted = [bool(hint.focal or hint.known) for hint in hints]
        write_database(folder / "database.db", photos, lenses, trusted, matched)
    graph, given = mapper.graph, any(photo.pose for photo in photos)
    name, doubt = "waves", doubt_of(models, graph)
    causes = list(mapper.dropped.values())
    # COLMAP would place such photos, but wrongly.
    is_open = 2 * causes.count("turns") > len(photos) or 10 * causes.count("open focal") > len(
        photos
    )
    may_help = doubt and not is_open and find_spec("pycolmap")

    if not given and (settings.mapper != "auto" or may_help):
        start, kind = time.perf_counter(), settings.mapper.replace("auto", "incremental")
        if settings.mapper == "auto":
            log.info(f"In the quick solve, {doubt}. Trying COLMAP's mapper, which is slower.")
        judge = Mapper(graph, effort, mapper.generator, advance)
        try:
            found = _by_pycolmap({"mapper": kind, "photos": len(photos)}, settings, folder)
        except UserError as failure:
            if not models:
                raise
            log.warning(f"{failure} The quick solve stays.")
            found = []
        theirs = _ranked([judge.finish(adopt(part, photos, graph)) for part in found[:1]])
        theirs = _ranked(judge.recalibrated(judge.with_depth(theirs, matches.flat)))
        if theirs and (not models or explained(theirs[0]) > 1.01 * explained(models[0])):
            for part in found[1:]:  # COLMAP's models overlap, but a photo has one pose.
                model = adopt(part, photos, graph)
                model.placed &= ~torch.stack([other.placed for other in theirs]).any(0)
                theirs += _ranked([judge.finish(model)])
            models, mapper, name = _ranked(theirs), judge, kind
        doubt = doubt_of(models, graph)
        seconds["COLMAP's mapper"] = time.perf_counter() - start

    parts = [make_part(model, slots, photos, lenses, matched) for model in models]
    if parts and camera != settings.camera and not given:
        for number, part in enumerate(parts):
            write_part(part, folder / "colmap" / str(number))
        parts = _by_pycolmap({"camera": settings.camera}, settings, folder)
    placed_in, points, error = _by_photo(photos, parts)
    return Solution(
        parts=parts,
        part=placed_in,
        group=groups(len(photos), matches.pairs).cpu().numpy(),
        features=matched.counts.cpu().numpy(),
        points=points,
        error=error,
        dropped={index: why for index, why in mapper.dropped.items() if placed_in[index] < 0},
        pairs=matches.pairs.T.cpu().numpy(),
        pair_matches=matches.counts.cpu().numpy(),
        pair_flat=matches.flat.cpu().numpy(),
        mapper=name,
        doubt=doubt,
        seconds=seconds,
    )


def _matched(
    photos: Sequence[Photo],
    hints: Sequence[LensHint],
    settings: Settings,
    effort: Effort,
    seconds: dict[str, float],
) -> Matched:
    """Finds and matches the features, unless the cache has them."""
    cache, device = settings.cache, settings.device
    key = _fingerprint(photos, hints, settings, effort) if cache else ""
    if cache and cache.exists():
        with suppress(Exception):  # A damaged file raises many types, and is only a cache.
            stored = torch.load(cache, device, weights_only=True)
            if stored["key"] == key:
                log.info("Carrying on with the matches of the conversion that was stopped.")
                return Matched(**stored["features"], matches=Matches(**stored["matches"]))
    with stage("Finding features", len(photos), seconds) as advance:
        features = find_features(photos, effort, device, settings.threads, advance)
        from_mercator(features.keypoints, photos, hints)
    with stage("Matching pairs", None, seconds) as advance:
        generator = torch.Generator(device).manual_seed(0)
        places = places_of(features.keypoints, photos, hints, {})
        matches = find_matches(features, places, settings.suggested, effort, generator, advance)
        may_bend = settings.camera == "OPENCV" or "FISHEYE" in settings.camera
        fisheyes = find_fisheyes(places, matches, photos, hints) if may_bend else {}
        if fisheyes:  # Their rims did not fit a pinhole's epipolar lines.
            places = places_of(features.keypoints, photos, hints, fisheyes)
            matches = find_matches(features, places, settings.suggested, effort, generator, advance)
        kept = {name: getattr(features, name) for name in ("counts", "keypoints", "colors")}
        kept["fisheyes"] = fisheyes
        if cache:
            with atomic_write(cache) as file:
                torch.save({"key": key, "features": kept, "matches": vars(matches)}, file)
    return Matched(**kept, matches=matches)


def _fingerprint(
    photos: Sequence[Photo], hints: Sequence[LensHint], settings: Settings, effort: Effort
) -> str:
    """A digest of all that the matches depend on. Each run writes the photos anew."""
    files = [path for photo in photos for path in (photo.path, photo.mask) if path]
    sums = list(in_threads(lambda path: zlib.crc32(path.read_bytes()), files, settings.threads))
    digest = zlib.crc32(repr((sums, hints, settings.suggested)).encode())
    return f"version {_CACHE_VERSION} {effort} {settings.camera} {digest}"


def _ranked(models: list[Reconstruction]) -> list[Reconstruction]:
    """Those that are large enough to keep, the largest first."""
    kept = (model for model in models if model.placed.sum() >= FEWEST_PHOTOS)
    return sorted(kept, key=lambda model: -int(model.placed.sum()))


def _by_pycolmap(job: dict[str, object], settings: Settings, folder: Path) -> list[Part]:
    """Runs a job of worker.py, and reads the models that it leaves."""
    run_colmap(job | {"threads": settings.threads}, folder)
    parts = [read_part(path.parent) for path in folder.glob("colmap/*/images.bin")]
    shutil.rmtree(folder / "colmap", ignore_errors=True)
    return sorted(parts, key=lambda part: -len(part.names))


def _by_photo(photos: Sequence[Photo], parts: Sequence[Part]) -> tuple[np.ndarray, ...]:
    """Each photo's part, number of points and mean error."""
    number = {photo.name: index for index, photo in enumerate(photos)}
    placed_in, points, error = (np.full(len(photos), value) for value in (-1, 0, np.nan))
    for index, part in enumerate(parts):
        own = [number[name] for name in part.names]
        placed_in[own], points[own] = index, np.bincount(part.seen_by, minlength=len(own))
        error[own] = np.bincount(part.seen_by, part.errors, len(own)) / points[own].clip(1)
    return placed_in, points, error
