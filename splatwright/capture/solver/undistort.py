"""Resamples photos into pinhole views without blank pixels, and panoramas into a cube's faces."""

import math
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import repeat
from os.path import splitext
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from scene.errors import UserError
from scene.images.decoding import open_image, rgba_array
from scene.images.faces import face_axes, faces_of
from scene.images.lenses import PANORAMA, Warp, project
from scene.images.ring import host_block
from scene.readers.conversion import MASKS_FOLDER
from scene.storage.system import in_threads
from scene.view import Lens
from splatwright.capture.photo_input import exposure_tags, remove_metadata, save_image, threads_for
from splatwright.capture.solver.records import Part

_KNOTS = 257  # along each side; the map between them is linear
_MOST_GROWTH = 2
# Of a fisheye's view, from its axis. Beyond it the stretched rim would fill most of the picture.
_WIDEST = math.tan(math.radians(65))
_LEAST_SHOWN = 0.02  # of a face
_BAND_PIXELS = 1 << 16, 1 << 22  # on a CPU, whose cache holds as many, and on a GPU
_ONE_AT_A_TIME = threading.Lock()


@cache
def pinhole_for(lens: Lens) -> Lens:
    """The largest centred view that the photo fills, at the same focal length."""
    if _is_pinhole(lens):
        return replace(lens, model="PINHOLE", terms=())

    def view(width: float, height: float) -> Lens:
        width, height = max(1, int(width)), max(1, int(height))
        return Lens(width, height, lens.fx, lens.fy, width / 2, height / 2)

    def largest(size: Callable[[float], tuple[float, float]]) -> Lens:
        low, high = 0.0, float(_MOST_GROWTH)
        for _ in range(14):
            middle = (low + high) / 2
            gaps = Warp(lens, view(*size(middle))).leaves_gaps
            low, high = (low, middle) if gaps else (middle, high)
        return view(*size(low))

    width = largest(lambda share: (share * lens.width, 1)).width
    height = largest(lambda share: (1, share * lens.height)).height
    if "FISHEYE" in lens.model:
        width, height = (
            min(width, int(2 * _WIDEST * lens.fx)),
            min(height, int(2 * _WIDEST * lens.fy)),
        )
    return largest(lambda share: (min(share, 1) * width, min(share, 1) * height))


def undistorted(part: Part, pinholes: list[Lens] | None = None) -> Part:
    """Each observation keeps its offset from where its point projects."""
    straight = replace(part, lenses=pinholes or list(map(pinhole_for, part.lenses)))
    return replace(straight, seen_at=straight.projections + part.seen_at - part.projections)


def with_faces(part: Part, written: Collection[str]) -> Part:
    """The part with each panorama replaced by those of its faces that were written."""
    if all(lens.model != PANORAMA for lens in part.lenses):
        return part
    views, tracks = list[tuple[str, Lens, np.ndarray, np.ndarray]](), []
    for index, rows in enumerate(part.rows()):
        lens, point, at = part.lenses[index], part.seen_point[rows], part.seen_at[rows]
        for name in filter(written.__contains__, _names(part.names[index], lens)):
            own, turn, seen, xy = lens, np.eye(3), np.ones(len(at), bool), at
            if lens.model == PANORAMA:
                own, turn = faces_of(lens)[0].lens, face_axes(name)
                longitude, latitude = ((at - (lens.cx, lens.cy)) / (lens.fx, lens.fy)).T
                x, y, z = turn @ [np.sin(longitude), np.tan(latitude), np.cos(longitude)]
                seen, xy = np.maximum(abs(x), abs(y)) < z, np.column_stack(project(own, x, y, z))
            tracks.append((np.full(seen.sum(), len(views)), point[seen], xy[seen]))
            views.append((name, own, turn @ part.rotations[index], part.centres[index]))
    names, lenses, rotations, centres = zip(*views, strict=True)
    poses, columns = (np.array(rotations), np.array(centres)), map(np.concatenate, zip(*tracks))
    return Part(list(names), list(lenses), *poses, part.points, part.colors, *columns)


def undistort_images(
    lenses: Mapping[str, Lens],
    images: Path,
    masks: Path,
    scene: Path,
    device: torch.device,
    threads: int,
    advance: Callable[[int], object],
) -> None:
    """Writes the views of each named image into `scene`, and those of its mask if it has one.

    A pinhole's image keeps its pixels. A face that its mask hides is left out.
    """

    own, by_lens = threading.local(), dict[Lens, list[str]]()
    for name, lens in lenses.items():
        by_lens.setdefault(lens, []).append(name)

    def jobs() -> Iterator[tuple[str, Tensor | None]]:
        for lens, names in by_lens.items():
            yield from zip(names, repeat(_grids(lens, device)))

    def convert(name: str, grids: Tensor | None) -> None:
        lens, photo, mask = lenses[name], images / name, masks / f"{name}.png"
        names, folders = _names(name, lens), [scene / "images", scene / MASKS_FOLDER]
        for folder in folders[: 1 + mask.exists()]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open_image(photo) as image:
            if image.size != lens.size:
                sizes = (" x ".join(map(str, size)) for size in (image.size, lens.size))
                raise UserError("{} has {} pixels, but its camera has {}.".format(photo, *sizes))
            if grids is not None:
                tags = exposure_tags(image.getexif())
                size = max(4 * image.width * image.height, 2 * grids.numel())
                if len(getattr(own, "room", ())) < size:  # Fresh pages cost more than copies do.
                    own.room = host_block(size, device).numpy()
                pixels, mode = (
                    rgba_array(image, own.room),
                    "RGBA" if image.mode == "RGBA" else "RGBX",
                )
        if grids is None:
            shutil.copyfile(photo, folders[0] / name)
            remove_metadata(folders[0] / name)
            if mask.exists():
                shutil.copyfile(mask, folders[1] / f"{name}.png")
            return
        keeps: Sequence[Image.Image | None] = [None] * len(names)
        if mask.exists():
            with open_image(mask) as image:
                keeps = _resampled(np.array(image.convert("L"))[..., None], "L", grids)
        for view, picture, keep in zip(
            names, _resampled(pixels, mode, grids, own.room), keeps, strict=True
        ):
            if keep:
                if view != name and np.asarray(keep).mean() < 255 * _LEAST_SHOWN:
                    continue
                save_image(keep, folders[1] / f"{view}.png")
            save_image(picture, folders[0] / view, tags)

    largest = sorted(lenses, key=lambda name: math.prod(lenses[name].size))[-1:]
    threads = threads_for([images / name for name in largest], threads)
    for _ in in_threads(lambda job: convert(*job), jobs(), threads, 2):
        advance(1)
    if device.type == "cuda" and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def _names(name: str, lens: Lens) -> list[str]:
    """The names of a photo's views."""
    stem, suffix = splitext(name)
    is_split = lens.model == PANORAMA
    return [f"{stem}#{face.name}{suffix}" for face in faces_of(lens)] if is_split else [name]


def _resampled(
    pixels: np.ndarray, mode: str, grids: Tensor, room: np.ndarray | None = None
) -> list[Image.Image]:
    """The views of [H, W, 4] pixels, as RGBA or RGBX, or of [H, W, 1] pixels as L.

    They lie in `room` if it is given, which may be where the pixels were.
    """
    rows, channels = grids.flatten(0, 1), len(mode.removesuffix("X"))
    step = _BAND_PIXELS[grids.is_cuda] // rows.shape[1] + 1
    # A GPU needs no threads to be quick, and each would take its own memory there.
    with _ONE_AT_A_TIME if grids.is_cuda else nullcontext():
        source = torch.from_numpy(pixels).to(grids.device)
        planes = source[None, ..., :channels].permute(0, 3, 1, 2).float()
        result = torch.from_numpy(np.ndarray((*rows.shape[:2], len(mode)), np.uint8, room))
        views = torch.empty_like(result, device=grids.device) if grids.is_cuda else result
        for grid, band in zip(rows.split(step), views.split(step), strict=True):
            values = grid_sample(planes, grid[None], "bicubic", "border", False)[0]
            for channel, plane in enumerate(values.add_(0.5).clamp_(0, 255).byte()):
                band[..., channel] = plane
        arrays = np.split(result.copy_(views).numpy(), len(grids))
    return [Image.frombuffer(mode, a.shape[1::-1], a, "raw", mode, 0, 1) for a in arrays]


def _is_pinhole(lens: Lens) -> bool:
    return not any(lens.terms) and "FISHEYE" not in lens.model and lens.model != PANORAMA


def _grids(lens: Lens, device: torch.device) -> Tensor | None:
    """[views, H, W, 2]: where the pixels of a photo's views lie on it, from -1 to 1."""
    if _is_pinhole(lens):
        return None
    if lens.model == PANORAMA:
        side = (faces := faces_of(lens))[0].lens.width
        steps = (torch.arange(side, device=device) + 0.5) * (2 / side) - 1
        axes = steps.new_tensor([face.axes for face in faces]).permute(1, 2, 0)[..., None, None]
        x, y, z = axes[0] * steps + axes[1] * steps[:, None] + axes[2]
        return torch.stack([x.atan2(z), 2 * y.atan2(x.hypot(z))], -1) / torch.pi
    view = pinhole_for(lens)
    columns, rows = (np.linspace(0, side - 1, _KNOTS) for side in view.size)
    knots = torch.from_numpy(Warp(lens, view).locate(columns, rows[:, None])[0]).float().to(device)
    grid = interpolate(knots.permute(2, 0, 1)[None], view.size[::-1], None, "bilinear", True)
    return grid.permute(0, 2, 3, 1).contiguous()
