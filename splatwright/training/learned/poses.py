"""--refine_poses: corrections to each photo's pose, and to each lens's focal length.

The model must stay in the input's frame, where the held-out cameras still are. So the corrections
have no common shift, turn or scale, and in the end they give up their slight bending of the scene.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from arguments.training import TrainOptions
from diff_gaussian_rasterization.fitting import Equations
from diff_gaussian_rasterization.poses import (
    POSE,
    SHIFT,
    TURN,
    UNKNOWNS,
    ZOOM,
    PoseStep,
    corrected_poses,
)
from scene.geometry import evenly_chosen, quaternion_of
from scene.readers.cameras_json import read_refined
from scene.view import View
from splatwright.training.learned import landmarks
from splatwright.training.learned.fitted import Fitted, believed, solved
from splatwright.training.schedule import Schedule

UNTIL = 0.6  # share of the run; the Gaussians then settle under fixed cameras
# See `believed`. It grows after this many images, as a sharper model shows up even good poses.
DOUBT, DOUBT_GROWS_AFTER = 0.025, 1000
GAIN = 0.7  # the blur of a render from bad poses makes a whole step too long
ZOOM_GAIN = 1.5  # the Gaussians hide most of a wrong focal length, so a whole step is too short
# The prior: errors are about this many radians, and a picture is worth so many independent pixels.
USUAL_ERROR, SAMPLES = 0.01, 100
ZOOM_PRIOR = 0.3  # its share for the focal length, which many pictures have in common
DAMPING = 0.001  # of a step, as a share of each unknown's curvature
LONGEST_STEP = 0.02  # as a share of the focal length
LEAST_VIEWS = 5  # of a lens whose focal length is refined: for one view, it acts like a shift
# A blurred model asks for most of this even of a true lens: a share, and pixels at the rim.
LEAST_ZOOM = (0.0018, 0.7)
# In pixels. If the median correction is below the first, only those above the second are kept.
GOOD_POSES, STRAY_POSE = 0.4, 1.0
PLACING_ROUND, PLACING_NEIGHBOURS = 10, 32  # by that round, cameras are right to a pixel or two
PLACED_VIEWS = 256  # or half of all views
TRIAL_VIEWS, LEAST_PLACED = 16, 0.5  # the points are trusted if they place this share of so many
OUTLIER = 3.0  # times the median correction: such a camera has no say in the frame
# In pixels: how far a good solver's poses bend away from those that the photos fit best.
USUAL_BEND, BEND_NEIGHBOURS = 0.7, 64


class Poses(Fitted):
    key, unknowns = "poses", UNKNOWNS

    def __init__(
        self, options: TrainOptions, views: list[View], schedule: Schedule, device: torch.device
    ) -> None:
        super().__init__(views, schedule, device)
        self._last = int(UNTIL * schedule.iterations / self._round) * self._round  # image
        self._placing = min(PLACING_ROUND * self._round, self._last)
        self._is_learned = options.optimization.refine_poses
        self._lenses = {view.lens: row for row, view in enumerate(views)}  # with one of its views
        self._lens_rows = np.array([self._lenses[view.lens] for view in views])
        sharing = np.bincount(self._lens_rows, [not view.face_name for view in views])
        self._has_zoom = sharing[self._lens_rows] >= LEAST_VIEWS
        radii = np.array([max(view.pinhole.width, view.pinhole.height) / 2 for view in views])
        self._least_zooms = np.maximum(LEAST_ZOOM[0], LEAST_ZOOM[1] / radii)
        self._rotations = np.array([view.rotation for view in views])
        self._positions = np.array([view.position for view in views])
        self._points = np.empty((0, 3), np.float32)
        self._is_placed = False  # by the points, for good
        if self._is_learned:
            self.step = PoseStep(len(views), device)

    def take_points(self, points: np.ndarray) -> None:
        self._points = points

    def before_span(self, done: int, last: int) -> int:
        if not self.step:
            return last
        end = self._schedule.step_of(self._last) if self._is_learned else -1
        if done <= end and not self._is_placed:
            last = super().before_span(done, last)
        self.step.is_measuring &= done < end and not self._is_placed
        return last

    def is_measured(self, start: int) -> bool:
        return super().is_measured(start) or start + self._round in (self._last, self._placing)

    def is_busy(self) -> bool:
        assert self.step
        return bool(self.step.values.any())

    def solve(self, values: np.ndarray, equations: Equations, images: int) -> None:
        curvature, pull, error = equations
        # Without a prior, cameras wander off to suit a model that is still a blur.
        prior = error / (SAMPLES * USUAL_ERROR**2) + 1e-12
        rows = self._lens_rows
        firmness = np.bincount(rows, curvature[:, ZOOM, ZOOM] + ZOOM_PRIOR * prior).clip(1e-30)
        zooms = np.bincount(rows, pull[:, ZOOM] - ZOOM_PRIOR * prior * values[:, ZOOM]) / firmness
        zooms = self._has_zoom * zooms.clip(-LONGEST_STEP, LONGEST_STEP)[rows]
        values[:, ZOOM] += ZOOM_GAIN * zooms

        diagonal = curvature.diagonal(axis1=1, axis2=2) + 1e-12
        nearness = diagonal[:, :2].sum(axis=1) / diagonal[:, 3:5].sum(axis=1)  # squared
        priors = np.repeat(np.c_[prior * nearness, prior], 3, axis=1)
        own = curvature[:, POSE, POSE] + (priors + DAMPING * diagonal[:, POSE])[:, None] * np.eye(6)
        pull = pull[:, POSE] - curvature[:, POSE, ZOOM] * zooms[:, None] - priors * values[:, POSE]
        steps = GAIN * solved(own, pull)
        steps /= np.maximum(_flows(steps, own) / LONGEST_STEP, 1)[:, None]
        poses = self._in_the_inputs_frame(values[:, POSE] + steps)
        doubt = DOUBT * max(images / DOUBT_GROWS_AFTER, 1)
        poses = believed(poses, own, error, [POSE], [doubt])
        values[:, POSE] = self._in_the_inputs_frame(poses)
        if images < self._placing:
            return
        values[np.abs(values[:, ZOOM]) < self._least_zooms, ZOOM] = 0
        pixels = self._pixels(values[:, POSE], own)
        are_good = np.median(pixels) < GOOD_POSES
        if are_good:
            values[pixels < STRAY_POSE, POSE] = 0
        if images == self._placing and (values[:, ZOOM].any() or not are_good):
            are_trusted = self._zoom_by_points(values)
            if are_trusted and not are_good:
                self._place_by_points(values, own)
        if images == self._last and not (are_good or self._is_placed):
            values[:, POSE] = self._in_the_inputs_frame(self._unbent(values[:, POSE], own))

    def _pixels(self, poses: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        return _flows(poses, curvature) * np.array([view.pinhole.fx for view in self._views])

    def _zoom_by_points(self, values: np.ndarray) -> bool:
        """Take the focal lengths from the scene's points, and return whether those are trusted."""
        rows = evenly_chosen(len(values), TRIAL_VIEWS)
        views = [_corrected(self._views[row], values[row]) for row in rows]
        moves, is_placed = landmarks.place(views, self._points, self._device, with_zoom=True)
        if is_placed.mean() < LEAST_PLACED:
            return False
        for lens in self._lenses.values():
            zooms = moves[is_placed & (self._lens_rows[rows] == lens), ZOOM]
            if len(zooms) >= LEAST_VIEWS and self._has_zoom[lens]:
                zoom = values[lens, ZOOM] + np.median(zooms)
                values[self._lens_rows == lens, ZOOM] = zoom * (
                    abs(zoom) >= self._least_zooms[lens]
                )
        return True

    def _place_by_points(self, values: np.ndarray, curvature: np.ndarray) -> None:
        """Put the cameras where the points say, unless that is just where the input had them."""
        rows = evenly_chosen(len(values), max(len(values) // 2, PLACED_VIEWS))
        views = [_corrected(self._views[row], values[row]) for row in rows]
        moves, is_placed = np.zeros_like(values), np.zeros(len(values))
        moves[rows], is_placed[rows] = landmarks.place(views, self._points, self._device)
        # A bend is smooth, so nearby views steady a view's move, or stand in for it.
        near = self._nearest(PLACING_NEIGHBOURS)
        weights = is_placed[near] / np.arange(1, near.shape[1] + 1) ** 2
        weights /= weights.sum(axis=1, keepdims=True).clip(1e-30)
        placed = values + (weights[..., None] * moves[near]).sum(axis=1)
        if np.median(self._pixels(placed[:, POSE], curvature)) > USUAL_BEND:
            values[:], self._is_placed = placed, True

    def _in_the_inputs_frame(self, poses: np.ndarray) -> np.ndarray:
        """Return corrections [V, 6] less the similarity that they share."""
        shifts, turns = (poses.reshape(-1, 2, 3) @ self._rotations.mT).swapaxes(0, 1)
        sizes = np.linalg.norm(turns - np.median(turns, axis=0), axis=1)
        usual = sizes <= OUTLIER * np.median(sizes)
        arms = self._positions - self._positions[usual].mean(axis=0)
        turn = turns[usual].mean(axis=0)
        growth = (arms * shifts)[usual].sum() / max(np.square(arms[usual]).sum(), 1e-30)
        shifts = shifts - shifts[usual].mean(axis=0) - np.cross(turn, arms) - growth * arms
        return (np.stack([shifts, turns - turn], axis=1) @ self._rotations).reshape(-1, 6)

    def _unbent(self, poses: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Return the corrections less what nearby views share, as far as that is a usual bend.

        Such a bend is the input's own: its held-out cameras have it too. The share that goes is
        Wiener's, so errors that are much larger stay corrected.
        """
        shared = poses[self._nearest(BEND_NEIGHBOURS)[:, : max(len(poses) // 4, 8)]].mean(axis=1)
        pixels = _flows(shared, curvature) * [view.pinhole_lens.fx for view in self._views]
        share: float = USUAL_BEND**2 / max(np.square(pixels).mean(), USUAL_BEND**2)
        return poses - share * shared

    def refined(self, view: View) -> View:
        if not self.step or (view.lens not in self._lenses):
            return view
        values = self.step.values.numpy()
        if view.name in self._rows:
            return _corrected(view, values[self._rows[view.name]])
        return _corrected(view, values[self._lenses[view.lens]] * np.eye(UNKNOWNS)[ZOOM])

    def state(self) -> dict[str, Any]:
        return super().state() | {"is_placed": self._is_placed} if self.step else {}

    @classmethod
    def checked_state(cls, state: Any) -> dict[str, Any]:
        checked = super().checked_state(state)
        return checked and checked | {"is_placed": state.get("is_placed") is True}

    @staticmethod
    def read(folder: Path) -> dict[str, Any]:
        refined = read_refined(folder)
        return {"saved": refined} if refined else {}

    def restore(self, state: dict[str, Any]) -> None:
        """The Gaussians fit the refined cameras, so those stay even if no more is learned."""
        if not state:
            return
        self.step = self.step or PoseStep(len(self._views), self._device)
        values = self.step.values.numpy()
        if "saved" not in state:
            super().restore(state)
            self._is_placed = state["is_placed"]
            for row in (self._rows[name] for name in state["names"] if name in self._rows):
                values[self._lens_rows[row], ZOOM] = values[row, ZOOM]
            values[:, ZOOM] = values[self._lens_rows, ZOOM]  # new views of a known lens too
            return
        for view, own in zip(self._views, values, strict=True):
            if saved := state["saved"].get(view.name):
                real, *axis = quaternion_of(saved.rotation.T @ view.rotation)
                own[SHIFT] = (view.position - saved.position) @ view.rotation
                own[TURN] = 2 * np.divide(axis, real * (1 + np.dot(axis, axis) / 3))
                own[ZOOM] = np.log(saved.zoom / (view.zoom or 1))

    def findings(self) -> str | None:
        if not self.step:
            return None
        values = self.step.values.numpy()
        angles = np.degrees(np.linalg.norm(values[:, TURN], axis=1))
        zoom = np.expm1(max(values[:, ZOOM], key=abs))
        return (
            f"Cameras: turned by {np.median(angles):.3f} degrees (median; at most "
            f"{angles.max():.3f}), and the focal length changed by {zoom:+.2%}."
            + " The scene's points hold them in its frame."
            * self._is_placed
        )


def _corrected(view: View, correction: np.ndarray) -> View:
    if correction.any():
        view = replace(view, zoom=float(np.exp(correction[ZOOM])) * (view.zoom or 1))
    if correction[POSE].any():
        pose = corrected_poses(view.pinhole.world_to_camera, correction)
        view = replace(view, rotation=pose[:, :3].T, position=-pose[:, 3] @ pose[:, :3])
    return view


def _flows(poses: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return how far each correction moves its picture's details, in focal lengths."""
    squares = np.einsum("vi,vij,vj->v", poses, curvature, poses).clip(0)
    flows: np.ndarray = np.sqrt(2 * squares / (curvature[:, 3, 3] + curvature[:, 4, 4]))
    return flows
