"""What a few small copies of the photos show: their colours, and corners matched between them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scene.errors import UserError
from scene.geometry import evenly_chosen
from scene.images.faces import faces_of
from scene.images.lenses import PANORAMA
from scene.images.photos import decode_planes, decoding_threads
from scene.storage.system import in_threads
from scene.view import Lens, View

_SIDE = 288  # of a thumbnail, at most
_CORNERS, _PATCH_RADIUS = 400, 6
_FEWEST_MATCHES = 16
# The turn between the photos of a pair: enough for parallax, and little enough to match.
_LEAST_TURN, _MOST_TURN = np.radians([5, 30])
# Predicted seconds to decode, so that the same photos are looked at on every machine.
_JPEG_BYTE, _JPEG_PIXEL, _OTHER_PIXEL, _MASK_PIXEL, _THUMBNAIL = 7e-9, 1e-9, 25e-9, 6e-9, 0.015


class Thumbnail(NamedTuple):
    lens: Lens  # without distortion, at the size of the pixels
    pixels: np.ndarray  # [H, W, 3] float32, 0 to 1
    shown: np.ndarray  # [H, W] bool: neither masked nor transparent

    def rays(self, places: np.ndarray) -> np.ndarray:
        """Unit directions in the camera's frame, for [N, 2] columns and rows."""
        on_plane = (places + 0.5 - (self.lens.cx, self.lens.cy)) / (self.lens.fx, self.lens.fy)
        rays = np.column_stack([on_plane, np.ones(len(places))])
        return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))


class Pair(NamedTuple):
    """Two photos, and the rays of their matched corners."""

    first: int  # an index of the views
    second: int
    first_rays: np.ndarray  # [N, 3]
    second_rays: np.ndarray


class Evidence:
    """Thumbnails and matches of a scene's photos. None of it depends on the poses being right."""

    def __init__(self, views: Sequence[View]) -> None:
        self.thumbnails: dict[int, Thumbnail] = {}  # by the index of the view
        self.pairs: list[Pair] = []
        self._views, self._tried = views, set[tuple[int, int]]()
        self._corners: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._seconds = 0.0

    def gather(self, places: int, seconds: float) -> None:
        """Look at pairs in that many places of the capture, within predicted `seconds` in all.

        Photos are decoded side by side, so the first pair may take over twice as much.
        """
        # What is found here may change the model, so held-out photos are not looked at.
        usable = [index for index, view in enumerate(self._views) if not view.held_out]
        pairs, new = [], list[int]()
        for first, second in _likely_pairs([self._views[index] for index in usable], places):
            pair = usable[first], usable[second]
            unseen = [index for index in pair if index not in self.thumbnails and index not in new]
            cost = sum(_seconds_to_decode(self._views[index]) for index in unseen)
            if pair in self._tried or self._seconds + cost > seconds * (1 if self._tried else 2.5):
                continue
            self._tried.add(pair)
            self._seconds += cost
            pairs.append(pair)
            new += unseen
        threads = decoding_threads([self._views[index] for index in new])
        for index, seen in zip(new, in_threads(self._look, new, threads), strict=True):
            if seen:
                self.thumbnails[index], self._corners[index] = seen
        for pair in pairs:
            if set(pair) <= self._corners.keys():
                matched = _matches(*map(self._corners.__getitem__, pair))
                if len(matched[0]) >= _FEWEST_MATCHES:
                    rays = (self.thumbnails[i].rays(at) for i, at in zip(pair, matched))
                    self.pairs.append(Pair(*pair, *rays))

    def _look(self, index: int) -> tuple[Thumbnail, tuple[np.ndarray, np.ndarray]] | None:
        try:
            thumbnail = thumbnail_of(self._views[index])
        except UserError:  # decoding for training reports a damaged photo
            return None
        return thumbnail, _corners(thumbnail)


def thumbnail_of(view: View) -> Thumbnail:
    """The photo at a small size, as a pinhole camera with its pose would have taken it."""
    if view.lens.model == PANORAMA:
        view = replace(view, face=faces_of(view.lens)[0])
    lens = view.pinhole_lens
    share = min(1, _SIDE / max(lens.size))
    width, height = (max(1, round(side * share)) for side in lens.size)
    planes = decode_planes(replace(view, size=(width, height), depth=None), draft=True)
    shown = np.ones((height, width), bool)
    for plane in (planes.alpha, planes.mask):
        shown &= True if plane is None else plane > 127
    pixels = np.dstack(planes.color) * shown[..., None] / np.float32(255)
    return Thumbnail(lens.resized(width, height), pixels, shown)


def _seconds_to_decode(view: View) -> float:
    assert view.photo and view.photo_size
    pixels = view.photo_size[0] * view.photo_size[1]
    seconds = _THUMBNAIL + pixels * _MASK_PIXEL * bool(view.mask)
    if view.photo.suffix.lower() in (".jpg", ".jpeg"):  # which decodes at an eighth of its size
        return seconds + view.photo.stat().st_size * _JPEG_BYTE + pixels * _JPEG_PIXEL
    return seconds + pixels * _OTHER_PIXEL


def _likely_pairs(views: Sequence[View], places: int) -> Iterator[tuple[int, int]]:
    """Pairs of views that probably overlap. The angle between two is alike in all conventions."""
    rotations = np.array([view.rotation for view in views]).reshape(-1, 9)
    positions = np.array([view.position for view in views])
    anchors = evenly_chosen(len(views) - 1, places)
    for first in anchors[::2] + anchors[1::2]:  # the budget may end early
        turns = np.arccos(((rotations @ rotations[first] - 1) / 2).clip(-1, 1))
        following = turns[first + 1 : first + 6]
        if following[0] < _MOST_TURN:  # the photos are in the order of their taking
            steps = np.abs(following - _LEAST_TURN * 1.5) + (following < _LEAST_TURN)
            yield first, first + 1 + int(steps.argmin())
            continue
        distances = np.linalg.norm(positions - positions[first], axis=1)
        remoteness = turns + distances / max(distances.max(), 1e-30)
        remoteness[first] = np.inf
        yield first, int(remoteness.argmin())
        yield first, first + 1  # in case the poses belong to other photos


def _corners(thumbnail: Thumbnail) -> tuple[np.ndarray, np.ndarray]:
    """The strongest corners' columns and rows, and their patches with mean 0 and length 1."""
    margin = _PATCH_RADIUS + 1
    if min(thumbnail.shown.shape) <= 4 * margin:
        return np.empty((0, 2), int), np.empty((0, 1))
    grey = thumbnail.pixels @ np.full(3, 1 / 3, np.float32)
    down, right = np.gradient(grey)
    xx, xy, yy = (_of_neighbours(np.add, p) for p in (right * right, right * down, down * down))
    strength = (xx + yy) / 2 - np.sqrt((xx - yy) ** 2 / 4 + xy**2)  # the smaller eigenvalue
    is_peak = (strength == _of_neighbours(np.maximum, strength)) & (strength > 1e-4)
    rows, columns = np.nonzero(is_peak[margin:-margin, margin:-margin])
    best = np.argsort(-strength[rows + margin, columns + margin])[:_CORNERS]
    rows, columns = rows[best] + margin, columns[best] + margin
    steps = np.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1, 2)
    around = rows[:, None, None] + steps[:, None], columns[:, None, None] + steps
    patches = _of_neighbours(np.add, grey)[around].reshape(-1, len(steps) ** 2)
    patches -= patches.mean(axis=1, keepdims=True)
    patches /= np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6
    whole = thumbnail.shown[around].all(axis=(1, 2))  # an outline is no part of a surface
    return np.column_stack([columns, rows])[whole], patches[whole]


def _of_neighbours(combine: np.ufunc, plane: np.ndarray) -> np.ndarray:
    """The sum or maximum of each pixel's 3 x 3 neighbourhood."""
    padded = np.pad(plane, 1)
    rows = combine(combine(padded[:-2], padded[1:-1]), padded[2:])
    return np.asarray(combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))


def _matches(
    first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The places of corners that are each other's clear best match, and move like those nearby."""
    if min(len(first[0]), len(second[0])) < _FEWEST_MATCHES:
        return first[0][:0], second[0][:0]
    unlike = 1 - first[1] @ second[1].T
    best, (least, runner_up) = unlike.argmin(axis=1), np.partition(unlike, 1)[:, :2].T
    mutual = unlike.argmin(axis=0)[best] == np.arange(len(best))
    good = mutual & (least < 0.3) & (least < 0.7 * runner_up)
    start, end = first[0][good], second[0][best[good]]
    # What stands still may be a watermark, or the room around a turntable.
    moves = np.abs(end - start).max(axis=1, initial=0) > 1
    start, end = start[moves], end[moves]
    gaps = np.linalg.norm(start[:, None] - start, axis=2)
    slips = np.linalg.norm((end - start)[:, None] - (end - start), axis=2)
    nearest = np.argsort(gaps, axis=1)[:, 1:9]
    is_alike = np.take_along_axis(slips < 2 + 0.2 * np.minimum(gaps, 40), nearest, axis=1)
    return start[is_alike.sum(axis=1) >= 3], end[is_alike.sum(axis=1) >= 3]
