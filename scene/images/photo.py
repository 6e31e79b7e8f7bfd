"""The `ImageSource`s: a photo's files, decoded at the training size, and pixels held in memory."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image
from torch.nn.functional import interpolate

from diff_gaussian_rasterization.targets import TargetLayout
from scene.errors import UserError
from scene.images.decoding import read_mask, read_photo, read_raw_depth
from scene.images.undistortion import Warp

Size = tuple[int, int]
Half = Literal["left", "right"]
_RECIPE_VERSION = 1  # raise it with any change to the decoded bytes, so that caches are rebuilt


class Planes(NamedTuple):
    color: list[np.ndarray]  # three of [H, W]
    alpha: np.ndarray | None = None
    mask: np.ndarray | None = None  # 0 to 255
    inverse_depth: np.ndarray | None = None

    def fill(self, layout: TargetLayout, record: np.ndarray, hidden_half: Half | None) -> None:
        record[layout.alpha_offset : layout.nbytes] = 0
        color, alpha, mask, depth = (
            None if plane is None else plane.numpy()
            for plane in layout.planes(torch.from_numpy(record))
        )
        assert color is not None
        color[0], color[1], color[2] = self.color
        if alpha is not None:
            alpha[:] = self.alpha
        if mask is not None:
            mask[:] = 255 if self.mask is None else self.mask
            if hidden_half:
                middle = layout.width // 2
                mask[:, slice(middle) if hidden_half == "left" else slice(middle, None)] = 0
        if depth is not None:
            depth[:] = self.inverse_depth


class MaskFile(NamedTuple):
    path: Path
    inverted: bool = False  # white hides


class DepthFile(NamedTuple):
    path: Path
    scale: float  # inverse depth = scale * raw value + offset
    offset: float


@dataclass(frozen=True)
class PhotoSource:
    """Resizes as the original does, then undistorts. Hidden pixels are black."""

    path: Path
    size: Size  # after resizing
    has_alpha: bool = False
    turn: Image.Transpose | None = None
    warp: Warp | None = None
    mask: MaskFile | None = None
    depth: DepthFile | None = None
    hidden_half: Half | None = None

    @property
    def layout(self) -> TargetLayout:
        size = self.warp.target.size if self.warp else self.size
        has_mask = self.mask or self.hidden_half or (self.warp and self.warp.leaves_gaps)
        return TargetLayout(*size, self.has_alpha, bool(has_mask), self.depth is not None)

    def for_scoring(self) -> PhotoSource:
        """Without what only the training loss uses."""
        return replace(self, depth=None, hidden_half=None)

    def fingerprint(self) -> str:
        facts: list[object] = [_RECIPE_VERSION, PIL.__version__, self]
        for path in [self.path, *(extra.path for extra in (self.mask, self.depth) if extra)]:
            try:
                status = os.stat(path)
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}.") from None
            facts += [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def decode_into(self, record: np.ndarray) -> None:
        photo = read_photo(self.path)
        if (photo.mode == "RGBA") != self.has_alpha:
            raise UserError(f"{self.path} has changed since the scene was loaded.")
        if self.turn is not None:
            photo = photo.transpose(self.turn)
        keep = None if self.mask is None else read_mask(self.mask.path) ^ self.mask.inverted
        planes = resize_photo(photo, self.size, keep)
        if self.depth:
            depth = resize_depth(read_raw_depth(self.depth.path), self.size)
            planes = planes._replace(inverse_depth=depth * self.depth.scale + self.depth.offset)
        if self.warp:
            planes = _undistort(planes, self.warp)
        planes.fill(self.layout, record, self.hidden_half)


@dataclass(frozen=True)
class HeldSource:
    """Pixels that a caller passed to `Camera`."""

    path: Path
    planes: Planes
    hidden_half: Half | None = None

    @property
    def layout(self) -> TargetLayout:
        color, alpha, mask, depth = self.planes
        has_mask = mask is not None or self.hidden_half is not None
        height, width = color[0].shape
        return TargetLayout(width, height, alpha is not None, has_mask, depth is not None)

    def for_scoring(self) -> HeldSource:
        return HeldSource(self.path, self.planes._replace(inverse_depth=None))

    def fingerprint(self) -> str:
        record = np.empty(self.layout.nbytes, np.uint8)
        self.decode_into(record)
        return hashlib.sha256(repr(self.layout).encode() + record.tobytes()).hexdigest()

    def decode_into(self, record: np.ndarray) -> None:
        self.planes.fill(self.layout, record, self.hidden_half)


def resize_photo(photo: Image.Image, size: Size, keep: np.ndarray | None = None) -> Planes:
    """An RGB or RGBA photo, by Pillow's bicubic filter. What `keep` hides leaves no trace."""
    if keep is None:
        red, green, blue, *alpha = map(np.asarray, _resized(photo, size).split())
        return Planes([red, green, blue], *alpha)
    mask = Image.fromarray(keep * np.uint8(255))
    keep = np.asarray(mask.resize(size, Image.Resampling.BOX)) > 127
    coverage = mask.resize(photo.size, Image.Resampling.NEAREST)
    red_band, green_band, blue_band, *alpha_band = photo.split()
    # Pillow weights colours by the fourth band while it resizes.
    weight = np.min([np.asarray(band) for band in (coverage, *alpha_band)], axis=0)
    weighted = Image.merge("RGBA", [red_band, green_band, blue_band, Image.fromarray(weight)])
    color = [np.asarray(band) * keep for band in _resized(weighted, size).split()[:3]]
    opacity = np.asarray(_resized(alpha_band[0], size)) if alpha_band else None
    return Planes(color, opacity, keep * np.uint8(255))


def resize_depth(depth: np.ndarray, size: Size) -> np.ndarray:
    """Bilinear without antialiasing, like OpenCV in the original; negative values become 0."""
    values = torch.from_numpy(np.nan_to_num(depth.astype(np.float32), posinf=0, neginf=0))
    resized = interpolate(values[None, None], size[::-1], mode="bilinear", align_corners=False)
    return np.asarray(resized[0, 0].clamp(min=0).numpy())


def _resized(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC)


def _undistort(planes: Planes, warp: Warp) -> Planes:
    def to_bytes(values: np.ndarray) -> np.ndarray:
        return np.asarray(values.round().clip(0, 255).astype(np.uint8))

    color, alpha, mask, depth = planes
    keep = warp.seen if warp.leaves_gaps else np.ones_like(warp.seen)
    if mask is not None:
        keep = keep & (warp.sample(mask, "nearest") > 0)
    if weights := [plane for plane in (alpha, mask) if plane is not None]:
        # Transparent and hidden colours must not bleed into their neighbours.
        weight = np.min(weights, axis=0).astype(np.float32)
        total = np.maximum(warp.sample(weight, "bicubic"), 1)
        warped = (warp.sample(plane * weight, "bicubic") / total for plane in color)
    else:
        warped = (warp.sample(plane, "bicubic") for plane in color)
    return Planes(
        [to_bytes(plane) * keep for plane in warped],
        None if alpha is None else to_bytes(warp.sample(alpha, "bicubic")),
        keep * np.uint8(255),
        None if depth is None else warp.sample(depth, "nearest"),
    )
