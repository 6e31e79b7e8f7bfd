"""Finds out why photos were not placed, and says so in plain words."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ImageFilter

from scene.geometry import evenly_chosen
from scene.images.decoding import read_photo
from splatwright.capture.solver.records import Solution

# Each cause by its name in convert.json, with what it means and its cure.
CAUSES = {
    "unreadable": "the file cannot be read",
    "no detail": "too dark, bare, blurred or masked to show any detail",
    "blur": "blurred. Move more slowly, or use a shorter shutter",
    "separate part": "in a separate part that does not join the scene. Add photos that lead from "
    "one to the other, with --add",
    "no overlap": "no overlap with the rest here. Add photos in between, with --add",
    "turning on the spot": "the camera seems to have turned on the spot, which gives no depth. "
    "Take a step between photos",
    "little overlap": "too little overlap for a sure pose. Add photos in between, with --add",
    "unknown lens": "another lens or zoom than the rest, whose focal length a flat subject does "
    "not show. Keep to one zoom, or add photos with this one from an angle, with --add",
    "misfit": "no pose fits. Something moved, a pattern repeats, or the zoom changed",
    "unknown": "not in the model",
}
_FEWEST_FEATURES = 30
_BLURRED = 0.6  # of the sharpness that the capture's photos usually have
_SHOWN = 10  # names for each cause


def causes_of(solution: Solution, paths: Sequence[Path]) -> dict[int, str]:
    """The cause for each photo that is not in the first part, by its index."""
    placed = solution.part == 0

    @cache
    def usual_sharpness() -> float:
        usual = np.flatnonzero(placed if placed.any() else ~placed)
        return float(np.median([_sharpness(paths[usual[i]]) for i in evenly_chosen(len(usual), 7)]))

    def cause(index: int) -> str:
        if solution.part[index] > 0:
            return "separate part"
        if solution.dropped.get(index) == "turns":
            return "turning on the spot"
        if solution.dropped.get(index) == "open focal":  # A digital zoom would pass for blur.
            return "unknown lens"
        if solution.features[index] < _FEWEST_FEATURES:
            return "no detail"
        if _sharpness(paths[index]) < _BLURRED * usual_sharpness():
            return "blur"
        if solution.dropped.get(index) in ("large error", "disagrees"):
            return "misfit"
        own = (solution.pairs == index).any(1)
        if not own.any() or (placed.any() and solution.group[index] not in solution.group[placed]):
            return "no overlap"
        # One homography fits a photo and its match if the camera only turned between them.
        matches = solution.pair_matches[own]
        is_flat = matches[solution.pair_flat[own]].sum() > 0.8 * matches.sum()
        is_close = matches.max() > 0.15 * solution.features[index]  # a sliver is flat in any case
        return "turning on the spot" if is_flat and is_close else "little overlap"

    return {index: cause(index) for index in np.flatnonzero(~placed).tolist()}


def explanation(causes: Mapping[str, str]) -> list[str]:
    """A line for each cause, with the names of its photos."""
    lines = []
    for cause, meaning in CAUSES.items():
        if names := [name for name in causes if causes[name] == cause]:
            more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
            lines.append(f"Not placed: {', '.join(names[:_SHOWN])}{more}: {meaning}.")
    return lines


def _sharpness(path: Path) -> float:
    """Fine detail as a share of coarse detail, which neither contrast nor exposure changes."""
    grey = read_photo(path, least_side=800).convert("L")
    grey.thumbnail((800, 800))
    fine, coarse = (
        np.std(np.asarray(grey, np.float32) - np.asarray(grey.filter(ImageFilter.GaussianBlur(r))))
        for r in (1, 4)
    )
    return float(fine / max(coarse, 1e-6))
