"""Checking that a scene's poses, points, lens and photos agree, and finding what would mend them.

Each check takes a quick glance. Only if that shows a fault does it look at more photos, and only
if those show it too does anything happen. docs/scenes.md has the thresholds' measurements.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from scene.errors import UserError
from scene.loading.evidence import Evidence, Pair, Thumbnail
from scene.loading.masks import Originals
from scene.loading.reading import CONVENTIONS, converted_poses
from scene.loading.survey import nearest_in_sight
from scene.readers.dataset import Dataset
from scene.view import is_reduction

_Finding = TypeVar("_Finding")

OVERRIDE = "--no_scene_check trains all the same."
# Places in the capture to look at, and seconds to decode them all.
_GLANCE, _CLOSER_LOOKS = (4, 0.18), ((8, 0.3), (16, 8.0))
_SAMPLED_POINTS, _FEWEST_POINTS = 8000, 30
_FEWEST_PAIRS, _FEWEST_PHOTOS = 3, 6
# Degrees by which matched corners miss each other.
_NOISY, _HOPELESS = 0.7, 4.0
# Correlations of the points' colours with the photos'.
_LIKE_COLORS, _CLEARLY_LIKE_COLORS = 0.3, 0.6
# Shares of its depth by which the cloud misses a matched corner.
_ON_SURFACE, _OFF_SURFACE, _FAR_OFF_SURFACE = 0.015, 0.04, 0.12
_LEAST_PARALLAX = np.radians(3)

# Every exchange of axes, turns before mirrors, and the usual units of length.
_AXES = [
    np.eye(3)[list(order)] * signs
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]
_FRAMES = sorted(_AXES[1:], key=lambda axes: -np.linalg.det(axes))
_FRAMES += [unit * np.eye(3) for unit in (0.001, 0.01, 0.3048, 100, 1000)]


class Triangulated(NamedTuple):
    errors: np.ndarray  # [N] degrees from the second ray to the nearest point of the first
    parallaxes: np.ndarray  # [N] radians
    points: np.ndarray  # [N, 3] in the scene's coordinates

    @property
    def error(self) -> float:
        """The error of a typical match. Half of them may be false, or on things that move."""
        return float(np.quantile(self.errors, 0.4))


class Fit(NamedTuple):
    """How well a cloud agrees with the photos. NaN stands for no evidence."""

    likeness: float  # the correlation of colours
    gap: float  # between the cloud and the matched corners, as a share of their depth

    @property
    def is_good(self) -> bool:
        if self.gap > _FAR_OFF_SURFACE:
            return self.likeness > 0.5
        return self.likeness > _LIKE_COLORS or self.gap <= _OFF_SURFACE

    @property
    def is_excellent(self) -> bool:
        if np.isnan(self.gap):
            return self.likeness > _CLEARLY_LIKE_COLORS
        is_close = self.gap < _ON_SURFACE and not self.likeness < _LIKE_COLORS / 2
        return is_close or (self.gap < _OFF_SURFACE and self.likeness > _CLEARLY_LIKE_COLORS)


class _Samples(NamedTuple):
    thumbnail: Thumbnail
    places: np.ndarray  # [N, 2] where points lie in it
    colors: np.ndarray  # [N, 3] those points' own


class Judge:
    """The checks of one dataset. They go by the poses that its views have when each is made."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._evidence = dataset, Evidence(dataset.views)
        self._evidence.gather(*_GLANCE)

    def describe(self) -> str:
        errors = [matches.error for _, matches in self._triangulated()]
        if not errors:
            return "Check: no corners were matched between photos, so the poses are taken on trust"
        return (
            f"Check: in {len(errors)} pairs of photos, matched corners lie {np.median(errors):.2f} "
            "degrees from where the poses put them"
        )

    def pose_convention(self) -> str:
        """The key in `CONVENTIONS` of the one that the photos call for, or "" for the layout's."""
        return self._confirmed(self._better_convention) or ""

    def require_fitting_poses(self) -> None:
        def miss(is_final: bool) -> float | None:
            errors = [matches.error for _, matches in self._triangulated()]
            is_enough = len(errors) > _FEWEST_PAIRS * is_final
            is_hopeless = is_enough and all(
                np.quantile(errors, [0.2, 0.5]) > (_NOISY * 2, _HOPELESS)
            )
            return float(np.median(errors)) if is_hopeless else None

        if error := self._confirmed(miss):
            raise UserError(
                f"The poses in {self._dataset.path} do not fit the photos: matched corners lie "
                f"{error:.0f} degrees from where they should, and no usual pose convention does "
                "better. The poses may belong to other photos or another order, or a quaternion or "
                f"the focal length may be wrong. {OVERRIDE}"
            )

    def cloud_frame(self, xyz: np.ndarray, rgb: np.ndarray) -> np.ndarray | None:
        """The matrix that brings a cloud into the cameras' frame, or zeros if none does.

        It is None if the cloud needs none, or the photos do not tell.
        """
        xyz, colors = _sample(xyz, rgb)

        def find(is_final: bool) -> list[np.ndarray]:
            pairs = self._triangulated()
            stated = self._fit(xyz, colors, pairs)
            # In a symmetric room a turned cloud lies on the walls, and only its colours tell.
            is_settled = stated.is_good and not stated.likeness < _LIKE_COLORS / 2
            is_thin = is_final and len(self._evidence.thumbnails) < _FEWEST_PHOTOS
            if is_settled or is_thin or not _is_measured(xyz, colors):
                return []
            is_off = stated.gap > _OFF_SURFACE and not stated.is_good
            if is_off and not is_final:
                return [np.zeros((3, 3))]
            step, ranked = 1 if is_final else len(xyz) // 1000 + 1, []
            for index, frame in enumerate(self._likely_frames(xyz, colors)):
                fit = self._fit(xyz[::step] @ frame.T, colors[::step], pairs)
                if fit.is_excellent and (not stated.is_good or fit.likeness > _CLEARLY_LIKE_COLORS):
                    rank = np.nan_to_num(fit.gap) - np.nan_to_num(fit.likeness)
                    ranked.append((rank, index, frame))
            if ranked:
                return [min(ranked)[2]]
            # A turn about its own middle shows the fault, but the exact middle is anyone's guess.
            if stated.likeness < _LIKE_COLORS / 2 and not is_off:
                middle = np.median(xyz, axis=0)
                frames = self._likely_frames(xyz - middle, colors, middle)
                turned = ((xyz[::step] - middle) @ frame.T + middle for frame in frames)
                fits = (self._fit(points, colors[::step], []) for points in turned)
                is_off = any(fit.likeness > 1.5 * _LIKE_COLORS for fit in fits)
            return [np.zeros((3, 3))] * (is_off and len(pairs) >= _FEWEST_PAIRS)

        found = self._confirmed(find) if len(xyz) >= _FEWEST_POINTS else None
        return found[0] if found else None

    def surface_points(self, xyz: np.ndarray, rgb: np.ndarray) -> np.ndarray:
        """Points on the scene's surfaces: a cloud's if it was measured, else matched corners."""
        xyz, colors = _sample(xyz, rgb)
        if len(xyz) >= _FEWEST_POINTS and _is_measured(xyz, colors):
            return xyz
        sound = [m.points[_is_sound(m)] for _, m in self._triangulated()]
        return np.concatenate([np.empty((0, 3)), *sound])

    def require_fitting_lens(self, xyz: np.ndarray, rgb: np.ndarray, originals: Originals) -> None:
        """Stop if the points' colours lie in the photos where another distortion would put them."""
        xyz, colors = _sample(xyz, rgb)
        views = self._dataset.views
        odd = [
            v
            for v in views
            if v.photo_size and not is_reduction(*sorted((v.photo_size, v.lens.size)))
        ]
        view = (odd or views)[0]
        assert view.photo_size
        original = originals.size_of(view) if odd and view.lens.model == "PINHOLE" else None

        def is_bent(is_final: bool) -> bool:
            samples = [
                self._color_samples(index, xyz, colors) for index in self._evidence.thumbnails
            ]
            usable = [
                sample for sample in samples if sample and _likeness(*sample) > _LIKE_COLORS / 2
            ]
            if not self._evidence.pairs or len(usable) < (_FEWEST_PHOTOS if is_final else 1):
                return False
            # At the camera's own size, a focal length that is a little off is mere noise.
            gains = _least_misfits(usable, not odd, False) - _least_misfits(usable, True, True)
            return bool(gains.mean() > (0.02 if odd else 0.08) and np.mean(gains > 0) > 0.8)

        is_original = original == view.photo_size and view.name in originals.lenses
        if is_original or self._confirmed(is_bent):
            sizes = " It is {}x{}, and its camera {}x{}.".format(*view.photo_size, *view.lens.size)
            raise UserError(
                f"{view.photo} and the photos beside it are not those of the camera in "
                f"{self._dataset.path}: they are distorted otherwise.{sizes * bool(odd)} The "
                "original photos need the model from before undistortion, and an undistorted "
                f"model needs the undistorted photos. {OVERRIDE}"
            )

    def _confirmed(self, find: Callable[[bool], _Finding]) -> _Finding | None:
        """What `find` makes of many photos, if it finds anything in the few at hand."""
        for look in _CLOSER_LOOKS:
            if not find(False):
                return None
            self._evidence.gather(*look)
        return find(True)

    def _triangulated(self, convention: str = "") -> list[tuple[Pair, Triangulated]]:
        results = []
        for pair in self._evidence.pairs:
            views = [self._dataset.views[index] for index in (pair.first, pair.second)]
            poses = np.array([v.rotation for v in views]), np.array([v.position for v in views])
            if convention:
                poses = converted_poses(self._dataset, views, convention)
            results.append((pair, _triangulate(pair, *poses)))
        return results

    def _better_convention(self, is_final: bool) -> str:
        def errors(convention: str) -> np.ndarray:
            return np.array([matches.error for _, matches in self._triangulated(convention)])

        stated = errors("")
        if len(stated) < (_FEWEST_PAIRS if is_final else 1) or np.quantile(stated, 0.75) < _NOISY:
            return ""
        # Pairs that move along an axis fit several conventions, so the worse ones decide.
        misses = {key: np.quantile(errors(key), 0.75) for key in CONVENTIONS}
        least = min(misses.values())
        if 5 * least > np.quantile(stated, 0.75) or least > _HOPELESS / 3:
            return ""
        return next(key for key, miss in misses.items() if miss <= 1.5 * least + 0.02)

    def _likely_frames(
        self, xyz: np.ndarray, colors: np.ndarray, shift: np.ndarray | float = 0.0
    ) -> list[np.ndarray]:
        """Those of `_FRAMES` in which some points' colours resemble a few photos', if they vary."""
        if not _vary(colors):
            return _FRAMES
        step, indices = len(xyz) // 1000 + 1, list(self._evidence.thumbnails)
        indices = indices[:: len(indices) // 3 + 1]

        def is_likely(frame: np.ndarray) -> bool:
            turned = xyz[::step] @ frame.T + shift
            samples = (self._color_samples(index, turned, colors[::step]) for index in indices)
            return any(_likeness(*sample) > _LIKE_COLORS for sample in samples if sample)

        return list(filter(is_likely, _FRAMES))

    def _color_samples(self, index: int, xyz: np.ndarray, colors: np.ndarray) -> _Samples | None:
        thumbnail, view = self._evidence.thumbnails[index], self._dataset.views[index]
        rows, places, _ = nearest_in_sight(view.rotation, view.position, thumbnail.lens, xyz)
        shown = np.flatnonzero(thumbnail.shown[tuple(places.astype(int).T[::-1])])
        shown = shown[:: len(shown) // 400 + 1]
        is_enough = len(shown) >= _FEWEST_POINTS
        return _Samples(thumbnail, places[shown], colors[rows[shown]]) if is_enough else None

    def _fit(
        self, xyz: np.ndarray, colors: np.ndarray, pairs: list[tuple[Pair, Triangulated]]
    ) -> Fit:
        likenesses, gaps = [], []
        if _vary(colors):
            samples = (self._color_samples(i, xyz, colors) for i in self._evidence.thumbnails)
            likenesses = [_likeness(*sample) for sample in samples if sample]
        for pair, matches in pairs:
            view, lens = self._dataset.views[pair.first], self._evidence.thumbnails[pair.first].lens
            sound = _is_sound(matches)
            _, places, depths = nearest_in_sight(view.rotation, view.position, lens, xyz, np.inf)
            local = (matches.points[sound] - view.position) @ view.rotation
            corners = local[:, :2] / local[:, 2:] * (lens.fx, lens.fy) + (lens.cx, lens.cy)
            is_near = _squared_distances(corners, places) < (0.03 * max(lens.size)) ** 2
            corner, point = np.nonzero(is_near)
            misses = np.full(len(corners), np.inf)
            np.minimum.at(misses, corner, np.abs(np.log(depths[point] / local[corner, 2])))
            # A lone point near a corner may well lie on another surface.
            misses[np.bincount(corner, minlength=len(corners)) < 3] = np.inf
            # Noise in the poses moves the corners in depth.
            misses -= 2 * np.radians(max(matches.error - 0.1, 0)) / matches.parallaxes[sound]
            if np.isfinite(misses).sum() >= 8:
                gaps.append(np.median(misses[np.isfinite(misses)]))
        gaps *= 2 * len(gaps) >= len(pairs)  # or else the cloud is too thin or partial to tell
        return Fit(
            *(float(np.median(values)) if values else np.nan for values in (likenesses, gaps))
        )


def _sample(xyz: np.ndarray, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    step = len(xyz) // _SAMPLED_POINTS + 1
    return np.array(xyz[::step], np.float64), rgb[::step] / np.float32(255)


def _vary(colors: np.ndarray) -> bool:
    return bool(colors.std(axis=0).max() > 0.02)


def _triangulate(pair: Pair, rotations: np.ndarray, positions: np.ndarray) -> Triangulated:
    """Find on each first ray, in front of both cameras, the point nearest to the second ray."""
    first, second = pair.first_rays @ rotations[0].T, pair.second_rays @ rotations[1].T
    baseline = positions[0] - positions[1]
    along = first @ baseline
    across = baseline - along[:, None] * first
    offset = np.linalg.norm(across, axis=1)
    across /= np.maximum(offset, 1e-300)[:, None]
    # The second camera sees that ray as an arc, from its direction to the first camera.
    parallaxes = np.arctan2((second * across).sum(axis=1), (second * first).sum(axis=1))
    parallaxes = parallaxes.clip(0, np.minimum(np.arctan2(offset, along), 1))
    nearest = first * np.cos(parallaxes)[:, None] + across * np.sin(parallaxes)[:, None]
    distances = offset / np.tan(np.maximum(parallaxes, 1e-9)) - along
    errors = np.degrees(np.linalg.norm(nearest - second, axis=1))
    return Triangulated(errors, parallaxes, positions[0] + distances[:, None] * first)


def _is_sound(matches: Triangulated) -> np.ndarray:
    """Which matches give a depth that can be relied on."""
    has_parallax = (matches.parallaxes > _LEAST_PARALLAX) & (matches.parallaxes < 0.7)
    return np.asarray(has_parallax & (matches.errors < _NOISY) & (matches.error < _NOISY))


def _is_measured(xyz: np.ndarray, colors: np.ndarray) -> bool:
    """Whether a cloud is of something: neighbours share their colour, or a surface.

    A cloud of random points is a fair start, and agrees with no photo.
    """
    points = xyz - np.median(xyz, axis=0)
    near = _squared_distances(points[:: len(xyz) // 200 + 1], points).argpartition(9)[:, :10]
    if _vary(colors) and colors[near].var(axis=1).mean() < 0.7 * colors.var(axis=0).mean():
        return True
    spreads = np.linalg.svdvals(xyz[near] - xyz[near].mean(axis=1, keepdims=True))
    return bool(np.median(spreads[:, 2] / np.maximum(spreads[:, 0], 1e-300)) < 0.35)


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[M, N], from each of the first points to each of the second."""
    squares = -2 * first @ second.T
    squares += np.square(first).sum(axis=1, keepdims=True)
    squares += np.square(second).sum(axis=1)
    return np.asarray(squares)


def _colors_at(thumbnail: Thumbnail, places: np.ndarray) -> np.ndarray:
    """[K, N, 2] places to their colours [K, N, 3], less the mean of each N."""
    width, height = thumbnail.lens.size
    x, y = np.ascontiguousarray(np.moveaxis(places - 0.5, 2, 0), np.float32)
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = np.floor(x), np.floor(y)
    first = (top * width + left).astype(int)
    # Past the last column or row the weight is 0, so any pixel will do.
    around = np.stack([first, first + 1, first + width, first + width + 1])
    taken = thumbnail.pixels.reshape(-1, 3).take(around, axis=0, mode="clip")
    a, b, c, d = np.ascontiguousarray(np.moveaxis(taken, 3, 1))
    upper, lower = a + (x - left) * (b - a), c + (x - left) * (d - c)
    colors = upper + (y - top) * (lower - upper)
    return np.moveaxis(colors - colors.mean(axis=2, keepdims=True), 0, 2)


def _likeness(thumbnail: Thumbnail, places: np.ndarray, colors: np.ndarray) -> float:
    """The correlation of points' colours with the photo's at their places."""
    seen, own = _colors_at(thumbnail, places[None])[0], colors - colors.mean(axis=0)
    return float((seen * own).sum() / (np.linalg.norm(seen) * np.linalg.norm(own) + 1e-9))


def _least_misfits(samples: list[_Samples], may_zoom: bool, may_bend: bool) -> np.ndarray:
    """Each photo's misfit of colours, under the radial change of the lens that suits all best."""
    steps = np.arange(-2, 3)
    grid = np.array(list(itertools.product(steps if may_zoom else [0], steps if may_bend else [0])))
    best = np.zeros(2)
    for fineness in (1, 0.4, 0.15):
        changes = best + grid * [0.02, 0.06] * fineness
        misfits = []
        for thumbnail, places, colors in samples:
            lens = thumbnail.lens
            offsets = places - (lens.cx, lens.cy)
            squares = 4 * (offsets**2).sum(axis=1) / (lens.width**2 + lens.height**2)
            # The bend leaves a typical radius in place, so that it is no zoom as well.
            growth = changes[:, :1] + changes[:, 1:] * (squares - 0.4)
            seen = _colors_at(thumbnail, places + growth[..., None] * offsets)
            # The logarithm heeds the many points that fit, not those at outlines or hidden.
            misses = np.abs(seen - (colors - colors.mean(axis=0))).mean(axis=2)
            misfits.append(np.log(0.01 + misses).mean(axis=1))
        chosen = np.mean(misfits, axis=0).argmin()
        best = changes[chosen]
    return np.array(misfits)[:, chosen]
