"""From a View to its target: the uint8 pixels that stores keep and the loss reads."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import PIL
from PIL import Image, ImageChops
from tqdm import tqdm

from diff_gaussian_rasterization.machine import usable_cores
from diff_gaussian_rasterization.targets import UNKNOWN_DEPTH, TargetLayout
from scene.errors import UserError
from scene.images.decoding import bands_of, read_mask, read_photo, read_raw_depth
from scene.images.depth import read_metric_depth
from scene.images.lenses import PANORAMA, Warp
from scene.limits import MIB
from scene.storage.system import in_threads
from scene.view import DepthMap, Half, Lens, Mask, Size, View

Result = TypeVar("Result")

_RECIPE_VERSION = 1  # raise it with any change to the decoded bytes, so that caches are rebuilt
_GPU_ALIGNMENT = 256  # that of a fresh allocation
# Each thread holds a file or two open, and a few copies of its image.
_MOST_THREADS = 16
_BYTES_IN_FLIGHT = 256 * MIB


class Planes(NamedTuple):
    """A decoded photo, before `fill` lays it out as a target."""

    color: list[np.ndarray]  # three of [H, W]
    alpha: np.ndarray | None = None
    mask: np.ndarray | None = None  # 0 to 255
    inverse_depth: np.ndarray | None = None

    def fill(self, layout: TargetLayout, target: np.ndarray, hidden_half: Half | None) -> None:
        target[layout.alpha_offset : layout.nbytes] = 0

        def plane(offset: int, dtype: type = np.uint8) -> np.ndarray:
            return np.ndarray((layout.height, layout.width), dtype, target, offset)

        for channel, values in enumerate(self.color):
            plane(channel * layout.pixels)[:] = values
        if layout.has_alpha:
            plane(layout.alpha_offset)[:] = self.alpha
        if layout.has_mask:
            mask, middle = plane(layout.mask_offset), layout.width // 2
            mask[:] = 255 if self.mask is None else self.mask
            if hidden_half:
                mask[:, slice(middle) if hidden_half == "left" else slice(middle, None)] = 0
        if layout.has_depth:
            plane(layout.depth_offset, np.float32)[:] = self.inverse_depth


def layout_of(view: View) -> TargetLayout:
    """The size and planes of the view's target, known without decoding."""
    warp = _warp_of(view)
    ignores = view.mask and not view.mask.isolates
    has_mask = any((ignores, view.hidden_half, view.hidden_rim, warp and warp.leaves_gaps))
    size = view.size or view.pinhole_lens.size
    return TargetLayout(*size, view.has_alpha, has_mask, view.depth is not None)


class TargetOffsets:
    """All views' targets laid end to end, each starting at a multiple of `alignment`."""

    def __init__(self, views: Sequence[View], alignment: int = _GPU_ALIGNMENT) -> None:
        self.sizes = np.array([layout_of(view).nbytes for view in views], np.int64)
        self.strides = -(-self.sizes // alignment) * alignment
        self.offsets = np.cumsum(self.strides) - self.strides
        self.nbytes = int(self.strides.sum())

    def span(self, index: int) -> slice:
        start = int(self.offsets[index])
        return slice(start, start + int(self.sizes[index]))


def decode(view: View, target: np.ndarray | None = None) -> np.ndarray:
    """Fill the view's target with its planes."""
    layout = layout_of(view)
    target = np.empty(layout.nbytes, np.uint8) if target is None else target
    decode_planes(view).fill(layout, target, view.hidden_half)
    return target


def decode_planes(view: View, draft: bool = False) -> Planes:
    """The photo resized as the original does, undistorted, and black where hidden.

    A `draft` is quicker and less exact.
    """
    assert view.photo
    warp = _warp_of(view)
    size = warp.source.size if warp else view.size or view.lens.size
    photo = read_photo(view.photo, view.orientation, draft * max(size))
    keep = None if view.mask is None else _read_keep(view.mask, view.lens.resized(*size))
    if keep is not None and view.mask and view.mask.isolates:
        outline = Image.fromarray(keep * np.uint8(255)).resize(photo.size, Image.Resampling.BOX)
        photo, keep = photo.convert("RGBA"), None
        photo.putalpha(ImageChops.darker(photo.getchannel("A"), outline))
    if (photo.mode == "RGBA") != view.has_alpha:
        raise UserError(f"{view.photo} has changed since the scene was loaded.")
    if view.hidden_rim:
        keep = _without_rim(
            np.ones(photo.size[::-1], bool) if keep is None else keep, view.hidden_rim
        )
    planes = resize_photo(photo, size, keep)
    if view.depth:
        planes = planes._replace(inverse_depth=_inverse_depth(view.depth, view.lens.size, size))
    return _undistort(planes, warp) if warp else planes


def _read_keep(mask: Mask, lens: Lens) -> np.ndarray:
    """True where the mask shows the photo. That of a distorted original is warped to `lens`."""
    keep = read_mask(mask.path) ^ mask.inverted
    if not mask.lens:
        return np.asarray(keep)
    return Warp(mask.lens.resized(*keep.shape[::-1]), lens).sample(keep, "nearest") > 0


def _inverse_depth(depth: DepthMap, shape_of: Size, size: Size) -> np.ndarray:
    if not depth.metric:
        return resize_depth(read_raw_depth(depth.path), size) * depth.scale + depth.offset
    # The nearest value, since a blend would put surfaces into holes and across edges.
    distances = Image.fromarray(read_metric_depth(depth, shape_of))
    resized = np.asarray(distances.resize(size, Image.Resampling.NEAREST))
    return np.divide(1, resized, out=np.full_like(resized, UNKNOWN_DEPTH), where=resized > 1e-15)


def decoded(views: Sequence[View], description: str | None = None) -> Iterator[np.ndarray]:
    """Each view's target in turn, with the next few being decoded meanwhile."""
    return map_views(lambda index: decode(views[index]), views, description, lead=1)


def needs_torch(view: View) -> bool:
    """Whether decoding the view imports it."""
    return view.lens.model != "PINHOLE" or bool(view.depth or (view.mask and view.mask.lens))


def map_views(
    work: Callable[[int], Result], views: Sequence[View], description: str | None, lead: int = 4
) -> Iterator[Result]:
    """`work(index)` of each view, in order, from threads. A description shows a progress bar."""
    results = in_threads(work, range(len(views)), decoding_threads(views), lead)
    yield from tqdm(results, description, len(views), False, unit="image", disable=not description)


def decoding_threads(views: Sequence[View]) -> int:
    largest = max((layout_of(view).nbytes for view in views), default=1)
    return min(usable_cores(), _MOST_THREADS, max(2, _BYTES_IN_FLIGHT // largest))


def cache_key(view: View) -> str:
    """A digest that changes whenever `decode` could give other bytes."""
    facts: list[object] = [_RECIPE_VERSION, PIL.__version__, layout_of(view), _warp_of(view)]
    facts += [
        view.photo,
        view.mask,
        view.depth,
        view.orientation,
        view.hidden_half,
        view.hidden_rim,
    ]
    for path in view.files.values():
        try:
            status = os.stat(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        facts += [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _warp_of(view: View) -> Warp | None:
    if view.lens.model == "PINHOLE":
        return None
    width, height = view.size or view.pinhole_lens.size
    size = width, height
    if view.lens.model == PANORAMA:
        size = 4 * width, 2 * width
    elif view.face:
        scale = max(size) / max(view.face.lens.size)
        size = max(1, round(view.lens.width * scale)), max(1, round(view.lens.height * scale))
    return Warp(view.lens.resized(*size), view.pinhole_lens.resized(width, height), view.face)


def resize_photo(photo: Image.Image, size: Size, keep: np.ndarray | None = None) -> Planes:
    """Resize an RGB or RGBA photo by Pillow's bicubic filter. What `keep` hides leaves no trace."""
    if keep is None:
        red, green, blue, *alpha = bands_of(_resized(photo, size))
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
    """Resize bilinearly without antialiasing, as the original does. Negative values become 0."""
    import torch
    from torch.nn.functional import interpolate

    values = torch.from_numpy(np.nan_to_num(depth.astype(np.float32), posinf=0, neginf=0))
    resized = interpolate(values[None, None], size[::-1], mode="bilinear", align_corners=False)
    return np.asarray(resized[0, 0].clamp(min=0).numpy())


def _without_rim(keep: np.ndarray, share: float) -> np.ndarray:
    rim = max(1, round(share * max(keep.shape)))
    keep[:rim] = keep[-rim:] = keep[:, :rim] = keep[:, -rim:] = False
    return keep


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
