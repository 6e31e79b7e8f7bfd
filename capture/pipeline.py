"""The conversion's steps in order. A scene's images/ and sparse/ change only once all is done."""

import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from capture.colmap import Solution, run_colmap
from capture.folders import FEWEST_IMAGES, RESULTS, SHRINK_FACTORS, Capture, find_capture
from capture.options import ConvertOptions
from capture.pairs import choose_matcher, image_pairs
from capture.photos import JPEG_QUALITY, Shot, prepare_photos, save_image
from scene.errors import UserError
from scene.images.lenses import MODELS
from scene.system import available_ram, usable_cores

_FEATURE_THREAD_BYTES = 3 << 29


def convert(options: ConvertOptions) -> Path:
    """Makes a scene that train.py reads, and returns its folder."""
    if options.camera not in MODELS:
        raise UserError(f"--camera must be one of {', '.join(MODELS)}: {options.camera!r}.")
    try:
        capture = find_capture(options.source_path, options.output)
        _check_ready(capture, options)
        _convert(capture, options)
    except OSError as error:
        place = error.filename or options.output or options.source_path
        raise UserError(f"Cannot use {place}: {error.strerror or error}.") from error
    return capture.scene


def _check_ready(capture: Capture, options: ConvertOptions) -> None:
    for package in ("pycolmap", "av") if capture.videos else ("pycolmap",):
        if not find_spec(package):
            raise UserError(f"Converting this capture needs {package}: pip install {package}")
    work = capture.scene / "distorted"
    if options.skip_matching and not any((work / "sparse").rglob("cameras.*")):
        raise UserError(f"--skip_matching needs a COLMAP model in {work / 'sparse'}.")
    # Undistorting again keeps the poses, so models that were trained on them stay valid.
    replaced = () if options.skip_matching else (*RESULTS, "distorted/sparse")
    for path in (capture.scene / name for name in replaced):
        if not options.overwrite and path.exists() and any(path.iterdir()):
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose an --output.")
    for name in ("colmap_executable", "magick_executable"):
        if getattr(options, name):
            print(f"--{name} has no effect: pycolmap and Pillow do that work.")
    for note in capture.notes:
        print(note)


def _convert(capture: Capture, options: ConvertOptions) -> None:
    work = capture.scene / "distorted"
    scratch, prepared = work / "scratch", work / "images"
    threads = options.threads or usable_cores()
    job: dict[str, Any] = {
        "lenses": [],
        "images": prepared if prepared.is_dir() or not options.skip_matching else capture.folder,
        "models": work / "sparse",
        "scratch": scratch,
        "threads": threads,
        "feature_threads": max(1, min(threads, available_ram() // _FEATURE_THREAD_BYTES)),
        "jpeg_quality": JPEG_QUALITY,
    }
    _remove(scratch)
    scratch.mkdir(parents=True)
    offered: list[str] = []
    if not options.skip_matching:
        for path in (prepared, work / "sparse", work / "colmap.log", *work.glob("database.db*")):
            _remove(path)
        shots = _prepare(capture, options, prepared, threads)
        job |= _matching_job(shots, bool(capture.videos), options, work)
        offered = [shot.name for shot in shots]
    solution = run_colmap(job, work / "colmap.log")
    if len(solution.names) < FEWEST_IMAGES:
        _remove(work / "sparse")
        raise UserError(
            f"COLMAP could not place the images of {capture.folder}. They need texture, sharpness "
            "and wide overlap, and the camera has to move between them, not only turn."
        )
    for name in solution.names:
        if not (scratch / "images" / name).is_file():
            raise UserError(f"COLMAP did not write {name}. Is the disk full? See {work}/colmap.log")
    if options.resize:
        _write_smaller_copies(scratch, solution.names, threads)
    _move_results(scratch, capture.scene)
    _report(solution, offered, work)


def _prepare(capture: Capture, options: ConvertOptions, target: Path, threads: int) -> list[Shot]:
    if capture.videos:
        from capture.video import extract_frames

        shots = extract_frames(capture.videos, target, options.frames, options.max_size, threads)
    else:
        shots = prepare_photos(capture.photos, capture.folder, target, options.max_size, threads)
    if len(shots) < FEWEST_IMAGES:
        source = capture.videos[0] if capture.videos else capture.folder
        raise UserError(f"{source} gives {len(shots)} usable views; {FEWEST_IMAGES} are needed.")
    return shots


def _matching_job(
    shots: list[Shot], from_video: bool, options: ConvertOptions, work: Path
) -> dict[str, Any]:
    matcher = choose_matcher(shots, from_video) if options.matcher == "auto" else options.matcher
    pairs = image_pairs(shots, matcher)
    lines = (f"{shots[first].name} {shots[second].name}\n" for first, second in pairs)
    (work / "pairs.txt").write_text("".join(lines), encoding="utf-8")
    lenses = defaultdict(list)
    for shot in shots:
        lenses[shot.lens].append(shot.name)
    print(f"Images: {len(shots)}. Cameras: {len(lenses)}. Matching: {matcher}, {len(pairs)} pairs.")
    return {
        "lenses": list(lenses.values()),
        "pairs": work / "pairs.txt",
        "pair_count": len(pairs),
        "database": work / "database.db",
        "camera": options.camera,
        "mapper": options.mapper,
        "gpu": not options.no_gpu,
    }


def _write_smaller_copies(folder: Path, names: list[str], threads: int) -> None:
    def shrink(name: str) -> None:
        with Image.open(folder / "images" / name) as image:
            for factor in SHRINK_FACTORS:
                width, height = (max(1, int(side / factor + 0.5)) for side in image.size)
                path = folder / f"images_{factor}" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                save_image(image.resize((width, height), Image.Resampling.LANCZOS), path)

    with ThreadPoolExecutor(min(threads, 8)) as pool:
        list(tqdm(pool.map(shrink, names), "Resizing", len(names), unit="image"))


def _move_results(scratch: Path, scene: Path) -> None:
    """The model leaves first and arrives last, so that a scene never mixes two conversions."""
    (scratch / "sparse").rename(scratch / "model")
    (scratch / "sparse").mkdir()
    (scratch / "model").rename(scratch / "sparse" / "0")
    for name in reversed(RESULTS):
        _remove(scene / name)
    for name in RESULTS:
        if (scratch / name).exists():
            (scratch / name).rename(scene / name)
    _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _report(solution: Solution, offered: list[str], work: Path) -> None:
    placed = set(solution.names)
    print(
        f"Placed {len(placed)}{f' of {len(offered)}' if offered else ''} images, with "
        f"{solution.points:,} points and a mean error of {solution.error_pixels:.2f} pixels."
    )
    if solution.smaller_models:
        sizes = ", ".join(map(str, solution.smaller_models))
        print(f"That is the largest model. The others, in {work / 'sparse'}, have {sizes} images.")
    if missing := [name for name in offered if name not in placed]:
        print(f"Not placed: {', '.join(missing[:10])}{', ...' if len(missing) > 10 else ''}")
    if len(missing) > len(offered) / 5:
        print("Warning: much of the capture is left out. More overlap or more pairs may join it.")
