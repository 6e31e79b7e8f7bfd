"""nerfstudio's camera-path files."""

from pathlib import Path

import numpy as np

from diff_gaussian_rasterization.views import PinholeView
from gaussian_renderer.json_fields import FieldError, number, numbers, rotation
from scene import viewpoints
from scene.errors import UserError
from scene.readers.json_text import read_json

MAX_SIDE = 16384
MAX_FPS = 1000


def read_camera_path(
    path: Path, like: PinholeView, origin: np.ndarray, transform_path: Path | None = None
) -> tuple[list[PinholeView], float | None]:
    """The views, with the near plane of `like`, and the frame rate if the file gives one.

    Poses are in the dataset's frame, or in the one that nerfstudio's dataparser_transforms.json
    at `transform_path` leads to. `origin` is the point of the dataset at the model's zero.
    """
    turn, shift, scale = _read_transform(transform_path)
    document = read_json(path)
    frames = document.get("camera_path") if isinstance(document, dict) else None
    if not isinstance(frames, list) or not frames:
        raise UserError(f"{path} is not a camera path: it needs a list of frames, 'camera_path'.")
    if str(document.get("camera_type", "perspective")).lower() != "perspective":
        raise UserError(f"{path}: 'camera_type' must be 'perspective'.")
    views: list[PinholeView] = []
    place, fps = "", None
    try:
        width = int(number(document, "render_width", 1, MAX_SIDE))
        height = int(number(document, "render_height", 1, MAX_SIDE))
        if document.get("seconds"):  # as in nerfstudio, the duration overrules 'fps'
            fps = len(frames) / number(
                document, "seconds", len(frames) / MAX_FPS, 100 * len(frames)
            )
        elif "fps" in document:
            fps = number(document, "fps", 0.01, MAX_FPS)
        for frame in frames:
            place = f", frame {len(views)}"
            pose = numbers(frame, "camera_to_world", 16).reshape(4, 4)
            axes = turn.T @ rotation(pose[:3, :3], "camera_to_world") * [1, -1, -1]
            position = turn.T @ (pose[:3, 3] / scale - shift) - origin
            fov_y = np.radians(number(frame, "fov", 0.01, 179))
            lens = viewpoints.with_lens(like, width, height, fov_y)
            views.append(viewpoints.looking(lens, position, axes.T))
    except FieldError as error:
        raise UserError(f"{path}{place}: {error}.") from None
    return views, fps


def _read_transform(path: Path | None) -> tuple[np.ndarray, np.ndarray, float]:
    """nerfstudio's position is scale * (turn @ position + shift)."""
    if path is None:
        return np.eye(3), np.zeros(3), 1.0
    document = read_json(path)
    try:
        matrix = numbers(document, "transform", 12).reshape(3, 4)
        scale = number(document, "scale", 1e-12, 1e12)
        return rotation(matrix[:, :3], "transform"), matrix[:, 3], scale
    except FieldError as error:
        raise UserError(f"{path}: {error}.") from None
