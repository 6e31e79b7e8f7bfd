"""What COLMAP's binary and text files have in common."""

from typing import NamedTuple

import numpy as np


class ImageRecord(NamedTuple):
    name: str
    camera_id: int
    pose: tuple[float, ...]  # world to camera: quaternion (w, x, y, z), then translation
    keypoints: np.ndarray | None = None  # of KEYPOINT; read only on request


class Points(NamedTuple):
    ids: np.ndarray  # [N] int64
    xyz: np.ndarray  # [N, 3] float64
    rgb: np.ndarray  # [N, 3] uint8


KEYPOINT = np.dtype([("xy", "<f8", 2), ("point_id", "<i8")])  # the id is -1 without a point
