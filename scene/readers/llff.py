"""LLFF's poses_bounds.npy: a row for each photo, in the order of their names."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scene.errors import UserError
from scene.formats.ply_elements import GREY
from scene.images.depth import read_array
from scene.images.lenses import checked_lens
from scene.limits import MAX_MAGNITUDE, MAX_VIEWS, check_limit
from scene.readers.dataset import (
    DEFAULT_IMAGES,
    HOLD_OUT_EVERY,
    Dataset,
    Points,
    check_pose_numbers,
)
from scene.readers.exports import find_cloud, photos_in, posed_views
from scene.readers.files import FileFinder, NoPhotos, subfolder

_MOST_POINTS = 100_000


def find(source: Path) -> Path | None:
    return FileFinder(source).find("poses_bounds.npy")


def read(path: Path, source: Path, images: str) -> Dataset:
    """Every eighth view is a test view, as in the papers that use this format."""
    table = read_array(path)
    if table.ndim != 2 or table.shape[1] not in (15, 17) or not len(table):
        raise UserError(f"{path} has the shape {table.shape}, not a row of 17 numbers a photo.")
    check_limit(path, "the number of cameras", len(table), MAX_VIEWS)
    folder = subfolder(source, images)
    if images == DEFAULT_IMAGES and not folder.exists():  # often only smaller copies are shared
        folder = min(source.glob("images_[0-9]*"), key=lambda p: (len(p.name), p), default=source)
    photos = photos_in(folder)
    if len(photos) != len(table):
        raise (UserError if photos else NoPhotos)(
            f"{path} has {len(table)} poses, but {folder} holds {len(photos)} photos. Poses go to "
            "photos by their order alone, so the numbers must agree."
        )
    table = np.array(table, np.float64)
    check_pose_numbers(path, [photo.name for photo in photos], table[:, :15])
    down, right, back, centre, sizes = table[:, :15].reshape(-1, 3, 5).transpose(2, 0, 1)
    lenses = [
        checked_lens(f"{path}: row {row}", "SIMPLE_PINHOLE", round(w), round(h), [f, w / 2, h / 2])
        for row, (h, w, f) in enumerate(sizes.tolist())
    ]
    views = posed_views(path, photos, np.dstack([right, down, -back, centre]), lenses)
    views = [replace(view, held_out=i % HOLD_OUT_EVERY == 0) for i, view in enumerate(views)]
    dataset = Dataset(path, views)
    dataset.points = find_cloud(path, dataset.warnings)
    bounds = table[:, 15:]
    if not dataset.points and bounds.size and ((bounds > 1e-9) & (bounds < MAX_MAGNITUDE)).all():
        dataset.points = partial(_points_within, dataset, bounds)
    return dataset


def _points_within(dataset: Dataset, bounds: np.ndarray) -> Points:
    """Random points in each view, between its near and far bounds and even in inverse depth."""
    views = dataset.views  # with any correction of their poses
    random, lens = np.random.default_rng(0), views[0].lens
    count = min(_MOST_POINTS, max(1000, lens.width * lens.height)) // len(views) + 1
    clouds = []
    for view, (near, far) in zip(views, bounds, strict=True):
        u, v, share = random.random((3, count))
        lens = view.lens
        x, y = (u * lens.width - lens.cx) / lens.fx, (v * lens.height - lens.cy) / lens.fy
        local = np.array([x, y, np.ones(count)]) / (share / near + (1 - share) / far)
        clouds.append(view.position + (view.rotation @ local).T)
    xyz = np.concatenate(clouds)
    return Points(xyz, np.full(xyz.shape, GREY, np.uint8))
