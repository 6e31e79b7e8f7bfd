"""A View: one posed photo, as readers return it and the stores, trainer and viewer take it."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from diff_gaussian_rasterization.views import DEFAULT_NEAR, PinholeView

Size = tuple[int, int]  # width and height
Half = Literal["left", "right"]
# convert.py writes the faces of a panorama NAME.jpg as NAME#front.jpg and so on.
FACE_MARK = re.compile(r"#(front|right|back|left|up|down)(?=\.\w+$)")


def photo_name(name: str) -> str:
    """The name of the photo that an image is a face of, or else its own."""
    return FACE_MARK.sub("", name)


def same_aspect(first: Size, second: Size) -> bool:
    """Whether two sizes have one shape, allowing for each side's rounding to whole pixels."""
    slack = max(0.01, sum(1 / side for side in min(first, second)))
    return abs(math.log(first[0] * second[1] / (first[1] * second[0]))) <= slack


def is_reduction(small: Size, large: Size) -> bool:
    """Whether `small` is `large` divided by a whole number, and rounded either way."""
    divisor = max(1, round(large[0] / small[0]))
    return all(abs(whole / divisor - side) < 1 for side, whole in zip(small, large, strict=True))


@dataclass(frozen=True)
class Lens:
    """Intrinsics in pixels, with the first pixel's centre at (0.5, 0.5)."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    model: str = "PINHOLE"  # see scene/images/lenses.py
    terms: tuple[float, ...] = ()  # of the model's distortion

    @property
    def size(self) -> Size:
        return self.width, self.height

    def resized(self, width: int, height: int) -> Self:
        """The same lens for a photo that was resized."""
        if (width, height) == self.size:
            return self
        x, y = width / self.width, height / self.height
        scaled = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return type(self)(width, height, *scaled, self.model, self.terms)


class Mask(NamedTuple):
    path: Path
    inverted: bool = False  # white hides a pixel, not black
    isolates: bool = False  # what it hides is transparent, and not ignored
    lens: Lens | None = None  # of the photo before undistortion, if the mask is that photo's


class Face(NamedTuple):
    """One of the pinhole views that share a panorama or a fisheye's photo."""

    name: str
    axes: tuple[tuple[float, ...], ...]  # its right, down and forward, in the photo's frame
    lens: Lens  # at the scale of the size that the scene states
    circle: float = math.inf  # the radius that the lens lights, as a share of the longer side


class DepthMap(NamedTuple):
    path: Path
    scale: float  # inverse depth = scale * stored value + offset
    offset: float
    metric: bool = False  # depth = scale * stored value, in the scene's units; 0 is unknown
    confidence: Path | None = None  # a map of the same size that is 0 where the depth is a guess


@dataclass(frozen=True, eq=False)
class View:
    """A posed photo. It holds no pixels: `scene.images.photos` decodes them.

    A reader gives the pose in the scene's coordinates; `load_scene` moves it into the model's.
    """

    name: str  # unique in the scene
    rotation: np.ndarray  # [3, 3], camera to world, with x right, y down and z forward
    position: np.ndarray  # [3]
    lens: Lens  # that took the photo, at the size that the scene states
    photo: Path | None = None
    mask: Mask | None = None
    depth: DepthMap | None = None
    held_out: bool = False
    camera_id: int = 0
    hidden_rim: float = 0.0  # the photo's blank border, as a share of its longer side

    # Set by `load_scene`.
    size: Size | None = None  # to decode and render at (default: the lens's)
    photo_size: Size | None = None  # as stored, or as `orientation` turns it
    near: float = DEFAULT_NEAR
    has_alpha: bool = False
    orientation: int = 1  # EXIF's, where the lens belongs to the turned photo
    stops: float | None = None  # the light that EXIF's settings let in, in log2
    face: Face | None = None  # `rotation` is then the face's
    hidden_half: Half | None = None  # which --train_test_exp keeps from the loss
    zoom: float | None = None  # if training refined the camera: its factor on the focal length

    @property
    def face_name(self) -> str:
        """Which face it is, whether loading or convert.py cut it; "" for a whole photo."""
        mark = FACE_MARK.search(self.name)
        return self.face.name if self.face else mark[1] if mark else ""

    @property
    def pinhole_lens(self) -> Lens:
        """The lens without distortion, at the size that the scene states."""
        if self.face:
            return self.face.lens
        is_pinhole = self.lens.model == "PINHOLE"
        return self.lens if is_pinhole else replace(self.lens, model="PINHOLE", terms=())

    @cached_property
    def pinhole(self) -> PinholeView:
        """The camera that the rasterizer takes."""
        lens = self.pinhole_lens.resized(*self.size) if self.size else self.pinhole_lens
        matrix = np.empty((3, 4))
        matrix[:, :3], matrix[:, 3] = self.rotation.T, (0.0 - self.position) @ self.rotation
        zoom = self.zoom or 1
        return PinholeView(
            matrix, *lens.size, lens.fx * zoom, lens.fy * zoom, lens.cx, lens.cy, self.near
        )

    @property
    def files(self) -> dict[str, Path]:
        """The photo, mask and depth map that it has, by the option that names their folder."""
        mask, depth = (part.path if part else None for part in (self.mask, self.depth))
        paths = {"images": self.photo, "masks": mask, "depths": depth}
        return {option: path for option, path in paths.items() if path}

    def for_scoring(self) -> Self:
        """The view without what only the training loss uses."""
        return replace(self, depth=None, hidden_half=None)
