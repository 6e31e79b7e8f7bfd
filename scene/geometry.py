"""What a set of cameras says about its scene (where up is, what they look at), and new views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from diff_gaussian_rasterization.views import PinholeView


class Rig(NamedTuple):
    """The up direction of a set of cameras, the point they look at, and their distance from it."""

    up: np.ndarray  # unit
    focus: np.ndarray  # the point that the cameras look at
    distance: float  # a typical camera's from the focus


def intrinsics_of(cameras: Sequence[PinholeView]) -> np.ndarray:
    """The matrices [cameras, 3, 3] from a camera's own axes to its pixels."""
    return np.array([[[c.fx, 0, c.cx], [0, c.fy, c.cy], [0, 0, 1]] for c in cameras])


def rig_of(cameras: Sequence[PinholeView]) -> Rig:
    positions = np.array([camera.position for camera in cameras])
    right, down, forward = np.array([camera.world_to_camera[:, :3] for camera in cameras]).swapaxes(
        0, 1
    )
    focus = _focus(positions, forward)
    distance = float(np.median(np.linalg.norm(positions - focus, axis=1)))
    return Rig(up_of(right, down, forward), focus, distance)


def looking(camera: PinholeView, position: np.ndarray, rotation: np.ndarray) -> PinholeView:
    """`camera`'s lens at a new pose. The rows of `rotation` are right, down and forward."""
    return replace(camera, world_to_camera=np.column_stack([rotation, -rotation @ position]))


def looking_at(
    camera: PinholeView, position: np.ndarray, target: np.ndarray, up: np.ndarray
) -> PinholeView:
    forward = _unit(target - position)
    right = _unit(np.cross(forward, up))
    return looking(camera, position, np.array([right, np.cross(forward, right), forward]))


def with_lens(camera: PinholeView, width: int, height: int, fov_y: float) -> PinholeView:
    """`camera`'s pose with square pixels and a centred principal point. `fov_y` is in radians."""
    focal = height / (2 * np.tan(fov_y / 2))
    return replace(
        camera, width=width, height=height, fx=focal, fy=focal, cx=width / 2, cy=height / 2
    )


def resized(camera: PinholeView, width: int, height: int) -> PinholeView:
    """The same camera for a picture of another size."""
    x, y = width / camera.width, height / camera.height
    lens = {"fx": x * camera.fx, "fy": y * camera.fy, "cx": x * camera.cx, "cy": y * camera.cy}
    return replace(camera, width=width, height=height, **lens)  # type: ignore[arg-type]


def fov_y_of(camera: PinholeView) -> float:
    return float(2 * np.arctan(camera.height / (2 * camera.fy)))


def level_direction(up: np.ndarray) -> np.ndarray:
    """Some unit direction at right angles to `up`: towards +z, unless that is nearly vertical."""
    axis = np.eye(3)[2 if abs(up[2]) < 0.9 else 1]
    return _unit(axis - (axis @ up) * up)


def quaternion_of(rotation: np.ndarray) -> np.ndarray:
    """The unit quaternion (w, x, y, z) nearest to a 3 x 3 matrix."""
    trace, skew = np.trace(rotation), (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    symmetric = rotation + rotation.T - trace * np.eye(3)
    form = np.block([[np.array([[trace]]), skew[None]], [skew[:, None], symmetric]])
    return np.linalg.eigh(form).eigenvectors[:, -1]


def rotation_of(quaternion: np.ndarray) -> np.ndarray:
    """The matrices [..., 3, 3] of quaternions (w, v) [..., 4]: I + 2w[v] + 2[v]^2."""
    unit = (quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True))[..., None, :]
    cross = np.cross(np.eye(3), unit[..., 1:])
    return np.asarray(np.eye(3) + 2 * unit[..., :1] * cross + 2 * cross @ cross)


def rotation_about(axis_angle: np.ndarray) -> np.ndarray:
    """[..., 3] to [..., 3, 3]: the rotation about each vector, by its length in radians."""
    half = np.linalg.norm(axis_angle, axis=-1, keepdims=True) / 2
    return rotation_of(np.concatenate([np.cos(half), axis_angle / 2 * np.sinc(half / np.pi)], -1))


def evenly_chosen(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, spread over all of them."""
    return [index * count // min(count, most) for index in range(min(count, most))]


def nearest_to_axes(
    positions: np.ndarray, forward: np.ndarray, least_spread: float
) -> np.ndarray | None:
    """The point nearest to all the cameras' optical axes; None if they are nearly parallel."""
    across = np.eye(3) - forward[:, :, None] * forward[:, None, :]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] < least_spread:
        return None
    return np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, positions))


def up_of(right: np.ndarray, down: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """The direction at right angles to the pictures' rows, as people keep a camera level."""
    heading, some = forward.mean(axis=0), down[evenly_chosen(len(down), 100)]
    if np.linalg.norm(heading) > 0.95 and (some @ some.T < -0.5).mean() > 0.05:
        return _unit(-heading)  # Only a camera that looks straight down turns on its head.
    guess = -down.mean(axis=0)
    if np.linalg.norm(guess) < 0.2:  # the tops point every way, as when a drone looks down
        guess = -heading
    if np.linalg.norm(guess) < 0.2:
        return _unit(-down[0])
    return _unit(np.linalg.solve(right.T @ right / len(right) + 0.01 * np.eye(3), guess))


def _focus(positions: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """The point that the cameras look at, or one ahead of them if they do not converge."""
    spread = float(np.linalg.norm(positions - positions.mean(axis=0), axis=1).max())
    reach = 2 * spread if spread > 1e-9 * (1 + np.abs(positions).max()) else 1.0
    focus = nearest_to_axes(positions, forward, least_spread=0.003)
    if focus is not None and np.median(((focus - positions) * forward).sum(axis=1)) > 0.05 * reach:
        return focus
    heading = forward.mean(axis=0)
    heading = heading if np.linalg.norm(heading) > 0.2 else forward[0]
    return positions.mean(axis=0) + reach * _unit(heading)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
