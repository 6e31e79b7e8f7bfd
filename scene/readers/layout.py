"""Which reader a folder needs, and where its model and photos lie."""

import os
from pathlib import Path

from scene.errors import UserError
from scene.readers import colmap
from scene.readers.cameras_json import read_cameras_json
from scene.readers.description import Capture
from scene.readers.finder import FileFinder, subfolder
from scene.readers.transforms import read_transforms

DEFAULT_IMAGES = "images"
_TRANSFORMS = ("transforms_train.json", "transforms.json")
_LAYOUTS = (
    "a COLMAP model (cameras, images and points3D, .bin or .txt) in sparse/0, in sparse or beside "
    "the photos, transforms_train.json, transforms.json and cameras.json"
)


def read_capture(source: Path, images: str = DEFAULT_IMAGES) -> Capture:
    """`source` is a scene's folder, or a transforms file of any name."""
    try:
        found = find_description(source)
        if not found:
            raise UserError(_no_scene(source))
        if found[0].name == "cameras.json":
            return read_cameras_json(found[0], found[0].parent / images)
        if found[0].is_file():
            return _use_photo_folder(read_transforms(found[0]), images)
        capture = _largest_model(found, subfolder(source, images))
        if images == DEFAULT_IMAGES:
            capture.photo_folder = _photo_folder(capture, source)
        return capture
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or source}: {error.strerror}.") from None


def find_description(source: Path) -> list[Path]:
    """One JSON file, or the folders of COLMAP models; nothing if `source` is not a scene."""
    if source.is_file():
        return [source] if source.suffix.lower() == ".json" else []
    if models := _models_in(subfolder(source, "sparse")):
        return models
    for name in _TRANSFORMS:
        if path := FileFinder(source).find(name):
            return [path]
    for folder in (source, source / DEFAULT_IMAGES):
        if colmap.holds_model(folder):
            return [folder]
    if (source / "cameras.json").exists():
        return [source / "cameras.json"]
    return _models_in(source / "colmap" / "sparse")


def _models_in(sparse: Path) -> list[Path]:
    children = sorted(sparse.iterdir()) if sparse.is_dir() else []
    return [folder for folder in [*children, sparse] if colmap.holds_model(folder)]


def _largest_model(folders: list[Path], photo_folder: Path) -> Capture:
    """COLMAP leaves several models when a capture falls into parts, the first not the largest."""
    captures, notes = [], []
    for folder in folders:
        try:
            captures.append(colmap.read_model(folder, photo_folder))
            notes.append(f"{folder} has {len(captures[-1].shots)} images")
        except UserError:
            if folder == folders[0]:
                raise
            notes.append(f"{folder} cannot be read")
    # Only numbered models compete: a copy under another name may be from before undistortion.
    rivals = [c for c in captures if c is captures[0] or c.path.parent.name.isdigit()]
    largest = max(rivals, key=lambda capture: len(capture.shots))
    if len(folders) > 1:
        largest.warnings.append(
            f"There are several COLMAP models: {', '.join(notes)}. Using {largest.path.parent}."
        )
    return largest


def _photo_folder(capture: Capture, source: Path) -> Path:
    samples = [shot.file for shot in capture.shots[:: len(capture.shots) // 8 + 1]]
    for folder in (capture.photo_folder, source, capture.path.parent):
        if any(map(FileFinder(folder).find_any_type, samples)):
            return folder
    if capture.path.parent == source and (scene := _enclosing_scene(source)):
        raise UserError(
            f"{source} holds a model but no photos. The scene is {scene}: pass it to -s."
        )
    if not capture.photo_folder.exists() and (other := min(source.glob("images_*"), default=None)):
        raise UserError(f"{capture.photo_folder} is missing. To use {other}, add -i {other.name}.")
    return capture.photo_folder


def _use_photo_folder(capture: Capture, images: str) -> Capture:
    """--images stands in for the folder images/ of each listed path."""
    if images != DEFAULT_IMAGES:
        listed = [shot for shot in capture.shots if shot.file.startswith(f"{DEFAULT_IMAGES}/")]
        if not listed:
            capture.warnings.append(
                f"--images has no effect: {capture.path} names its own folders."
            )
        for shot in listed:
            # Raises unless the file states the size that its focal lengths in pixels belong to.
            small, large = (shot.intrinsics.for_photo(side, side) for side in (1, 2))
            if small.width != large.width and small.fx == large.fx:
                raise UserError(f"--images needs w and h beside fl_x in {capture.path}.")
            shot.file = images + shot.file.removeprefix(DEFAULT_IMAGES)
    return capture


def _enclosing_scene(source: Path) -> Path | None:
    readable = [folder for folder in source.parents[:2] if os.access(folder, os.R_OK | os.X_OK)]
    return next(filter(find_description, readable), None)


def _no_scene(source: Path) -> str:
    if not source.exists():
        return f"The scene {source} does not exist. -s names a folder with one of: {_LAYOUTS}."
    if scene := _enclosing_scene(source):
        return f"{source} is not a scene, but {scene} is: pass that to -s."
    return (
        f"{source} holds no camera poses. Looked for {_LAYOUTS}. "
        "convert.py works out the poses of photos or a video."
    )
