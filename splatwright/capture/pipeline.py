"""The conversion of a capture into a scene: two stages, solving and undistorting.

A stage works in a hidden folder, and its results are moved into place once they are whole. Its mark
arrives last and holds a fingerprint of the capture, so the same command skips what is finished.
"""

import filecmp
import hashlib
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from os.path import relpath
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from tqdm import tqdm

from arguments.convert import ConvertOptions
from diff_gaussian_rasterization.machine import usable_cores
from scene.errors import UserError
from scene.images.budget import within_budget
from scene.images.decoding import open_image
from scene.images.lenses import MODELS, PANORAMA
from scene.readers.conversion import MASKS_FOLDER, REPORT_FILE, caveat_of
from scene.readers.files import DEPTH_SCALES_FILE
from scene.storage.files import MANIFEST_FILE, Manifest, atomic_write, lock_folder, rename
from splatwright.capture.adding import free_prefix, held_part, with_earlier
from splatwright.capture.folders import (
    FEWEST_IMAGES,
    LOCATION_FILE,
    PARTS_FOLDER,
    PICTURE_FILE,
    RESULTS,
    SHRINK_FACTORS,
    Capture,
    find_addition,
    find_capture,
    image_names,
    load_manifest,
)
from splatwright.capture.photo_input import (
    PreparedPhoto,
    exposure_tags,
    prepare_masks,
    prepare_photos,
    save_image,
)
from splatwright.capture.poses import device_for, find_poses, start_device, undistort_parts
from splatwright.capture.report import NOTES_FILE, Notes, write_reports
from splatwright.capture.solver.effort import torch_threads
from splatwright.capture.solver.solve import needs_pycolmap

log = logging.getLogger(__name__)

_SOLUTION = ("images", "masks", "database.db", "pairs.txt", "colmap.log", NOTES_FILE, "sparse")
_PILLOW = Image.core  # type: ignore[attr-defined]
_CLEARED = ".splatwright.cleared"  # in a stage's folder, once the results that it replaces are gone
_MATCHES = "distorted/.splatwright.matches"  # kept until the poses are in place
_ADVICE = "Move it away, or give the scene another folder with --output"


class Stage(NamedTuple):
    run: Callable[[Capture, ConvertOptions, Path], None]  # fills the folder that it is given
    work: str  # that folder, in the scene
    results: tuple[str, ...]  # where in the scene its files go, with the model last
    mark: str  # the file in the scene that says it is finished

    def outputs(self, scene: Path) -> list[Path]:
        return [scene / name for name in self.results]

    def fingerprint(self, scene: Path) -> bytes:
        """The fingerprint of the capture for which the stage finished; empty if it has not.

        That of each --add follows it, after a plus sign.
        """
        return (scene / self.mark).read_bytes() if (scene / self.mark).is_file() else b""


def convert(options: ConvertOptions) -> Path:
    """Make a scene that train.py reads, and return its folder."""
    if options.camera not in MODELS:
        raise UserError(f"--camera must be one of {', '.join(MODELS)}: {options.camera!r}.")
    usual_blocks = _PILLOW.get_blocks_max()
    _PILLOW.set_blocks_max(4 * (options.threads or usable_cores()))  # Pillow reuses its memory.
    try:
        if options.add:
            capture = find_addition(options.add, options.source_path, options.output)
        else:
            capture = find_capture(options.source_path, options.output)
        _check_ready(capture, options)
        with lock_folder(capture.scene, f"Another convert.py is at work in {capture.scene}."):
            _convert(capture, options)
        if caveat := caveat_of(capture.scene):
            log.warning(caveat)
    except OSError as error:
        place = error.filename or options.output or options.source_path
        raise UserError(f"Cannot use {place}: {error.strerror or error}.") from error
    finally:
        _PILLOW.set_blocks_max(usual_blocks)
    return capture.scene


def _check_ready(capture: Capture, options: ConvertOptions) -> None:
    if options.add and (options.overwrite or options.skip_matching):
        raise UserError("--add keeps the poses: leave out --overwrite and --skip_matching.")
    if needs_pycolmap(options.camera, options.mapper) and not find_spec("pycolmap"):
        raise UserError(
            "This --camera or --mapper needs pycolmap: pip install pycolmap. It is built for "
            "Python up to 3.14 on x86-64 Linux and Windows, and on Apple silicon with macOS 14 or "
            "later. Elsewhere, leave the flag out, or convert on another machine."
        )
    if capture.videos and not find_spec("av"):
        raise UserError(f"Reading {capture.videos[0]} needs av: pip install av")
    models = capture.scene / "distorted/sparse"
    if options.skip_matching and not any(models.rglob("cameras.*")):
        raise UserError(f"--skip_matching needs a COLMAP model in {models}.")
    for name in ("colmap_executable", "magick_executable"):
        if getattr(options, name):
            log.info(f"--{name} has no effect: no other program is needed.")


def _convert(capture: Capture, options: ConvertOptions) -> None:
    scene, fingerprint = capture.scene, _fingerprint(capture, options)
    manifest = load_manifest(scene)
    for stage in (_SOLVE, _UNDISTORT):
        if (scene / stage.work / Path(stage.mark).name).exists():  # stopped while it moved results
            _publish(stage, scene, manifest)
            if stage is _UNDISTORT and stage.fingerprint(scene) == fingerprint:
                options = replace(options, overwrite=False)  # That has now been done.
    stages = _stages_left(scene, options, fingerprint)
    if not stages:
        log.info(f"{scene} is already converted from this capture, with these options.")
        return
    scales = scene / "sparse/0" / DEPTH_SCALES_FILE
    if Manifest(scales.parent).is_ours(scales):
        manifest.add(scales, scales)
    replaced = [path for stage in reversed(stages) for path in stage.outputs(scene)]
    manifest.check(*replaced, advice=_ADVICE)
    if _SOLVE not in stages:  # The poses stay, so models that were trained on them stay valid.
        fingerprint = _SOLVE.fingerprint(scene)
    elif options.add:
        fingerprint = _SOLVE.fingerprint(scene) + b"+" + fingerprint
    elif not options.overwrite and (old := [path for path in replaced if any(path.glob("*"))]):
        raise UserError(
            f"{old[0]} exists. Replace it with --overwrite, or choose an --output. "
            "A finished scene goes straight to train.py."
        )
    for stage in stages:
        _run(stage, capture, options)
        with atomic_write(scene / stage.work / Path(stage.mark).name) as file:
            file.write(fingerprint)
        _publish(stage, scene, manifest)


def _run(stage: Stage, capture: Capture, options: ConvertOptions) -> None:
    """Run a stage within --vram_budget. What does not fit the GPU is done on the CPU."""
    device = device_for(options)
    threads = options.threads or min(torch.get_num_threads(), usable_cores())
    budget = within_budget(device, options.vram_budget)
    few = torch_threads(1 if device.type == "cuda" else threads)  # which beside a GPU only spin
    with few, budget, suppress(torch.cuda.OutOfMemoryError):
        return stage.run(capture, options, _emptied(capture.scene / stage.work))
    log.warning("The GPU memory that is free or allowed is too little. Going on with the CPU.")
    with torch_threads(threads):
        stage.run(capture, replace(options, no_gpu=True), _emptied(capture.scene / stage.work))


def _stages_left(scene: Path, options: ConvertOptions, fingerprint: bytes) -> list[Stage]:
    """The stages to run. --overwrite repeats a finished conversion, and continues a stopped one."""

    def is_finished(stage: Stage, *folders: str) -> bool:
        is_there = all(any((scene / folder).glob("*")) for folder in folders)
        return is_there and fingerprint in stage.fingerprint(scene).split(b"+")

    if options.skip_matching:
        return [_UNDISTORT]
    if options.overwrite and (scene / _UNDISTORT.mark).exists():
        return [_SOLVE, _UNDISTORT]
    if is_finished(_UNDISTORT, *(RESULTS if options.resize else ("images", "sparse"))):
        return []
    if is_finished(_SOLVE, "distorted/images", "distorted/sparse"):
        log.info("Carrying on with the poses that an earlier run found.")
        return [_UNDISTORT]
    return [_SOLVE, _UNDISTORT]


def _publish(stage: Stage, scene: Path, manifest: Manifest) -> None:
    """Move a stage's results into place. The model leaves first and arrives last, so none mix."""
    work, mark, outputs = scene / stage.work, scene / stage.mark, stage.outputs(scene)
    if not (work / _CLEARED).exists():
        manifest.check(*outputs, advice=_ADVICE)
        for outdated in (_UNDISTORT, stage):
            (scene / outdated.mark).unlink(missing_ok=True)
        if stage is _UNDISTORT:
            (scene / "sparse/0" / MANIFEST_FILE).unlink(missing_ok=True)  # lists the depth scales
        manifest.delete(*reversed(outputs))
        (work / _CLEARED).touch()
    for path in outputs:
        if (work / path.name).exists():
            manifest.check(path, advice=_ADVICE)
            manifest.add(work / path.name, path)
            rename(work / path.name, path)
    (scene / _MATCHES).unlink(missing_ok=True)
    rename(work / mark.name, mark)
    shutil.rmtree(work, ignore_errors=True)


def _fingerprint(capture: Capture, options: ConvertOptions) -> bytes:
    """A digest of the files and options that the poses depend on."""
    files = [
        (
            Path(relpath(path, capture.folder)).as_posix(),
            path.stat().st_size,
            path.stat().st_mtime_ns,
        )
        for path in capture.files
        if path.exists()
    ]
    chosen = options.camera, options.matcher, options.mapper, options.frames, options.max_size
    return f"version 1 {hashlib.sha256(ascii((files, chosen)).encode()).hexdigest()}".encode()


def _solve(capture: Capture, options: ConvertOptions, folder: Path) -> None:
    """Prepare the photos, match them and find their poses."""
    scene, notes = capture.scene, Notes()
    held = held_part(scene) if options.add else None
    if held:
        earlier = Notes.read(scene / "distorted")
        unreadable = {name: why for name, why in earlier.not_placed.items() if why == "unreadable"}
        notes = Notes(unreadable, earlier.added, earlier.in_metres, earlier.is_upright)
    with notes.timing("Reading"), ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(start_device, options)
        photos = _prepare(capture, options, folder)
    for path in sorted(set(capture.photos) - {photo.source for photo in photos}):
        notes.not_placed[path.relative_to(capture.folder).as_posix()] = "unreadable"
    if held:
        photos = with_earlier(photos, scene, folder)
    find_poses(photos, folder, scene / _MATCHES, options, notes, held)


def _undistort(capture: Capture, options: ConvertOptions, folder: Path) -> None:
    """Write the models, and their photos, as pinhole cameras would have taken them."""
    scene, threads = capture.scene, options.threads or usable_cores()
    images, notes = scene / "distorted/images", Notes.read(scene / "distorted")
    offered = image_names(images)
    if not images.is_dir():
        images = capture.folder
        offered = [photo.relative_to(images).as_posix() for photo in capture.photos]
    with notes.timing("Undistorting"):
        parts = undistort_parts(scene, images, folder, options, bool(notes.added))

    def shrink(name: str) -> None:
        with open_image(folder / "images" / name) as image:
            image.load()
            tags = exposure_tags(image.getexif())
        for factor in SHRINK_FACTORS:
            width, height = (max(1, int(side / factor + 0.5)) for side in image.size)
            path = folder / f"images_{factor}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():  # as it does for a view that --add keeps
                save_image(image.resize((width, height), Image.Resampling.LANCZOS), path, tags)

    if options.resize or any(folder.glob("images_*")):
        with notes.timing("Resizing"), ThreadPoolExecutor(min(threads, 8)) as pool:
            names = image_names(folder / "images")
            list(tqdm(pool.map(shrink, names), "Resizing", len(names), unit="image"))
    _keep_depth_scales(scene / "sparse/0", folder / "sparse/0")
    write_reports(parts, offered, notes, folder)


_SOLVE = Stage(
    _solve,
    "distorted/.solving",
    (LOCATION_FILE, *(f"distorted/{name}" for name in _SOLUTION)),
    "distorted/.splatwright.solved",
)
_UNDISTORT = Stage(
    _undistort,
    "distorted/.undistorting",
    (REPORT_FILE, PICTURE_FILE, PARTS_FOLDER, MASKS_FOLDER, *RESULTS),
    ".splatwright.converted",
)


def _keep_depth_scales(old: Path, new: Path) -> None:
    """Copy make_depth_scale.py's file to the new model, if that is the one it was fitted to."""
    if not (old / DEPTH_SCALES_FILE).exists():
        return
    parts = ["cameras.bin", "images.bin", "points3D.bin"]
    if filecmp.cmpfiles(old, new, parts, shallow=False)[0] == parts:
        with atomic_write(new / DEPTH_SCALES_FILE, Manifest(new)) as file:
            file.write((old / DEPTH_SCALES_FILE).read_bytes())
    else:
        log.warning(f"{old / DEPTH_SCALES_FILE} no longer fits: run make_depth_scale.py again.")


def _prepare(capture: Capture, options: ConvertOptions, folder: Path) -> list[PreparedPhoto]:
    """Write the photos or frames to `folder`/images, and their masks to `folder`/masks."""
    prefix, fewest = (free_prefix(capture.scene), 1) if options.add else ("", FEWEST_IMAGES)
    target, threads = folder / "images" / prefix, options.threads or usable_cores()
    how = (
        options.max_size,
        threads,
        None if options.camera == "OPENCV" else options.camera == PANORAMA,
    )
    if capture.videos:
        from splatwright.capture.video_input import extract_frames

        photos = extract_frames(capture.videos, target, options.frames, *how, device_for(options))
    else:
        photos = prepare_photos(capture.photos, capture.folder, target, *how)
    photos = [replace(photo, name=prefix + photo.name) for photo in photos]
    prepare_masks(photos, capture.masks, folder, threads)
    if len(photos) < fewest:
        source = capture.videos[0] if capture.videos else capture.folder
        raise UserError(f"{source} gives {len(photos)} usable views; {fewest} are needed.")
    return photos


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
