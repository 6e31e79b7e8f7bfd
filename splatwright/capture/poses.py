"""Hands prepared photos to the solver, and turns its model into a scene's images/ and sparse/."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags

from arguments.convert import ConvertOptions
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.errors import BackendError
from diff_gaussian_rasterization.machine import usable_cores
from scene.errors import UserError
from scene.images.decoding import open_image
from scene.images.lenses import PANORAMA, checked_lens
from scene.readers.conversion import MASKS_FOLDER
from scene.storage.files import write_json
from scene.view import Lens, photo_name
from splatwright.capture.diagnosis import causes_of, explanation
from splatwright.capture.folders import LOCATION_FILE, RESULTS, image_names, natural_order
from splatwright.capture.pairs import suggested_pairs
from splatwright.capture.photo_input import PreparedPhoto
from splatwright.capture.report import Notes, part_folder
from splatwright.capture.solver.colmap_io import read_part, write_part
from splatwright.capture.solver.optics import FISHEYE, FLAT, kind_of
from splatwright.capture.solver.records import LensHint, Part, Photo
from splatwright.capture.solver.solve import Settings, solve, stage
from splatwright.capture.solver.undistort import (
    pinhole_for,
    undistort_images,
    undistorted,
    with_faces,
)
from splatwright.capture.upright import gps_positions, upright

log = logging.getLogger(__name__)

_FILM_DIAGONAL = 43.27  # millimetres
_MILLIMETRES: dict[float, float] = {2: 25.4, 3: 10.0}  # in EXIF's units of resolution


def device_for(options: ConvertOptions) -> torch.device:
    """The GPU that training would use, or else the CPU."""
    with suppress(BackendError):
        return torch.device("cpu") if options.no_gpu else choose().device
    return torch.device("cpu")


def start_device(options: ConvertOptions) -> None:
    """Loads a GPU's context and libraries. It takes a while, so a thread does it early."""
    eye = torch.eye(2, device=device_for(options))
    torch.linalg.cholesky_ex(eye @ eye)


def find_poses(
    prepared: Sequence[PreparedPhoto],
    folder: Path,
    cache: Path,
    options: ConvertOptions,
    notes: Notes,
    held: Part | None,
) -> None:
    """Solves the photos in `folder`/images, and writes the parts and `notes` beside them.

    The photos of `held` keep their poses and lenses, and their part comes first.
    """
    photos, hints = _solvers_input(prepared, folder, held)
    threads, pairs = options.threads or usable_cores(), suggested_pairs(prepared, options.matcher)
    # Added photos get the scene's camera model, unless only the scene's own lens called for it.
    sizes = {(hint.width, hint.height) for hint in hints if not hint.known}
    models = (
        [c.model for c in held.lenses if kind_of(c.model) == FLAT or c.size in sizes]
        if held
        else []
    )
    camera = next((model for model in (*models, options.camera) if model != PANORAMA), "OPENCV")
    settings = Settings(
        device_for(options), threads, camera, options.mapper, pairs, cache, options.vram_budget
    )
    panoramas = f", {count} of 360°" if (count := sum(p.is_panorama for p in photos)) else ""
    log.info(f"Images: {len(photos)}{panoramas}. Cameras: {len(hints)}. Device: {settings.device}.")
    solution = solve(photos, hints, settings, folder)
    if (solution.doubt or not solution.parts) and any(
        hint.width == 2 * hint.height and not hint.known for hint in hints
    ):
        log.warning("If these pictures are 360° panoramas, give --camera EQUIRECTANGULAR.")
    old = set(held.names if held else ())
    parts = sorted(solution.parts, key=lambda part: old.isdisjoint(part.names))
    numbers = {name: number for number, part in enumerate(parts) for name in part.names}
    solution = replace(solution, part=np.array([numbers.get(p.name, -1) for p in photos]))
    causes = causes_of(solution, [photo.path for photo in photos])
    causes_by_name = {photos[index].name: cause for index, cause in causes.items()}
    if not parts or len(parts[0].names) == len(old):
        cache.unlink(missing_ok=True)
        failure = f"Could not place the images of {options.add or options.source_path}."
        raise UserError("\n".join([failure, *explanation(causes_by_name)]))

    fitted = set(parts[0].lenses) - {hint.known for hint in hints}
    if camera == "OPENCV" and any(kind_of(lens.model) == FISHEYE for lens in fitted):
        log.info("The matches show a fisheye lens, so it is fitted as OPENCV_FISHEYE.")
    location, positions = gps_positions(prepared)
    was_in_metres, notes.in_metres = any(notes.in_metres[:1]), []
    notes.is_upright |= not held
    for number, part in enumerate(parts):
        if held and not number:
            in_metres = was_in_metres
            notes.added += [name for name in part.names if name not in old]
        else:  # Added photos have another middle than the one that location.json holds.
            part, in_metres = upright(part, {} if held else positions)
        notes.in_metres.append(in_metres)
        write_part(part, folder / "sparse" / str(number))
    if location and any(notes.in_metres) and not held:
        write_json(folder / LOCATION_FILE, {"version": 1, **location._asdict()}, indent=2)
    lines = (f"{photos[first].name} {photos[second].name}\n" for first, second in solution.pairs)
    (folder / "pairs.txt").write_text("".join(lines), encoding="utf-8")
    notes.not_placed |= causes_by_name
    notes.seconds |= solution.seconds
    notes.mapper, notes.doubt = solution.mapper, solution.doubt
    notes.write(folder)


def _solvers_input(
    prepared: Sequence[PreparedPhoto], folder: Path, held: Part | None
) -> tuple[list[Photo], list[LensHint]]:
    known = dict(zip(held.names, held.lenses)) if held else {}
    poses = dict(zip(held.names, zip(held.rotations, held.centres))) if held else {}
    # A new photo from a camera that the scene knows gets its calibration, unless its zoom varied.
    fits = {(photo.lens, known[photo.name]) for photo in prepared if photo.name in known}
    counts = Counter(camera for camera, _ in fits)
    calibrated = {camera: lens for camera, lens in fits if counts[camera] == 1}
    photos, hints, numbers = [], list[LensHint](), dict[object, int]()
    for photo in prepared:
        path, mask = folder / "images" / photo.name, folder / "masks" / f"{photo.name}.png"
        lens = known.get(photo.name) or (
            _panorama_lens(path) if photo.sphere else calibrated.get(photo.lens)
        )
        number = numbers.setdefault(lens or photo.lens, len(numbers))
        if number == len(hints):
            hints.append(replace(_lens_hint(path), known=lens))
        pose, is_panorama = poses.get(photo.name), lens is not None and lens.model == PANORAMA
        photos.append(
            Photo(photo.name, path, number, mask if mask.exists() else None, pose, is_panorama)
        )
    return photos, hints


def undistort_parts(
    scene: Path, images: Path, folder: Path, options: ConvertOptions, is_grown: bool
) -> list[Part]:
    """Writes each of the scene's distorted models under `folder`, as a scene for pinhole cameras.

    The largest comes first. In a scene that --add has grown, the first stays first, and the views
    that it had keep their files.
    """
    models, masks = scene / "distorted/sparse", scene / "distorted/masks"
    folders = {path.parent for path in models.rglob("cameras.*")}
    parts = list(map(read_part, sorted(folders, key=natural_order)))
    if not is_grown:
        parts.sort(key=lambda part: -len(part.names))
    for name in (name for part in parts for name in part.names):
        if Path(name).anchor or ".." in Path(name).parts:
            raise UserError(f"The image name {name!r} in {models} leads out of the scene.")
        if not (images / name).is_file():
            raise UserError(f"{images / name} is in the model, but does not exist.")
    machine = device_for(options), options.threads or usable_cores()
    with stage("Undistorting", sum(len(part.names) for part in parts), {}) as advance:
        for number, part in enumerate(parts):
            target = part_folder(folder, number)
            kept = _keep_views(part, scene, target) if is_grown and not number else {}
            done = set(map(photo_name, kept))
            lenses = {n: lens for n, lens in zip(part.names, part.lenses) if n not in done}
            undistort_images(lenses, images, masks, target, *machine, advance)
            views = with_faces(part, set(image_names(target / "images")))
            pinholes = [kept.get(n) or pinhole_for(c) for n, c in zip(views.names, views.lenses)]
            write_part(undistorted(views, pinholes), target / "sparse/0")
    return parts


def _keep_views(part: Part, scene: Path, target: Path) -> dict[str, Lens]:
    """Copies the files of the views that the scene has at `part`'s poses. Returns their lenses.

    Another device or release would undistort them to other pixels, which a model's record refuses.
    """
    if not any(scene.glob("sparse/0/cameras.*")):
        return {}
    old, centres, kept = read_part(scene / "sparse/0"), dict(zip(part.names, part.centres)), {}
    for name, lens, centre in zip(old.names, old.lenses, old.centres, strict=True):
        has_stayed = np.allclose(centres.get(photo_name(name), np.nan), centre)
        if has_stayed and (scene / "images" / name).is_file():
            kept[name] = lens
            for file in (
                *(f"{size}/{name}" for size in RESULTS[:-1]),
                f"{MASKS_FOLDER}/{name}.png",
            ):
                if (scene / file).is_file():
                    (target / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(scene / file, target / file)
    return kept


def _panorama_lens(path: Path) -> Lens:
    with open_image(path) as image:
        return checked_lens(path, PANORAMA, *image.size, image.size)


def _lens_hint(path: Path) -> LensHint:
    """The photo's size, and its focal length if EXIF gives a likely one."""
    with open_image(path) as image:
        size, details = image.size, image.getexif().get_ifd(ExifTags.IFD.Exif)

    def tag(name: str) -> float:
        return float(details.get(ExifTags.Base[name], 0))

    per_millimetre = tag("FocalPlaneXResolution") / _MILLIMETRES.get(
        tag("FocalPlaneResolutionUnit"), 25.4
    )
    focals = (
        tag("FocalLengthIn35mmFilm") * math.hypot(*size) / _FILM_DIAGONAL,
        tag("FocalLength") * per_millimetre,
    )
    return LensHint(*size, next((f for f in focals if 0.2 < f / max(size) < 30), None))
