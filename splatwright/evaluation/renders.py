"""A folder of renders beside their photos, such as test/ours_30000: writing it and reading it."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from arguments.cfg_args import read_cfg_args
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from diff_gaussian_rasterization.machine import usable_cores
from scene.errors import UserError
from scene.images.decoding import open_image
from scene.images.photos import layout_of
from scene.storage.files import atomic_write, clear_partials, write_json
from scene.storage.system import in_threads
from scene.storage.text import json_number, read_json
from scene.view import View
from splatwright.evaluation.further_scores import FURTHER_SCORES, further_scores
from splatwright.evaluation.pictures import color_picture, depth_picture, is_our_png, write_png
from splatwright.evaluation.saved_model import SavedModel
from splatwright.evaluation.views import Comparison, compare_views

log = logging.getLogger(__name__)

_UNFINISHED_FILE = "UNFINISHED"  # lies in the folder until its last render is written
_SCORES_FILE, _SCORES_VERSION = "further_scores.json", 1
_NUMBERED = "[0-9]" * 5 + ".png"
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}
_DEPTH_LEVELS = 1 << 16


def write_split(
    model: SavedModel, renderer: Renderer, split: str, views: Sequence[View], depth: bool
) -> None:
    """Render the views into the model's "train", "test" or "other" folder."""
    folder, is_own = model.renders_folder / split / f"ours_{model.iteration}", split != "other"
    comparisons = compare_views(
        renderer,
        views,
        model.background,
        shown=model.shown if is_own else None,
        right_half=model.settings.train_test_exp and is_own,
        depth_and_alpha=depth,
        description=f"Rendering {split} views",
    )
    clear_partials(folder, "**/")
    with atomic_write(folder / _UNFINISHED_FILE):
        pass
    for path in filter(is_our_png, (folder / "masks").glob(_NUMBERED)):
        path.unlink()
    scores: dict[str, dict[str, float]] = {name: {} for name in FURTHER_SCORES}

    def scored(comparison: Comparison, index: int) -> Comparison:
        if split == "test" and not comparison.is_hidden:
            for name, score in further_scores(
                comparison, renderer, model.background, model.shown
            ).items():
                scores[name][f"{index:05}.png"] = score
        return comparison

    pictures = _pictures(folder, map(scored, comparisons, itertools.count()))
    list(in_threads(lambda each: write_png(*each), pictures, min(usable_cores(), 16), lead=2))
    if split == "test":
        write_json(folder / _SCORES_FILE, {"version": _SCORES_VERSION, **scores}, indent=1)
    _delete_views_from(folder, len(views))
    (folder / _UNFINISHED_FILE).unlink(missing_ok=True)
    log.info(f"Wrote {len(views)} {split} views to {folder}")


def _pictures(folder: Path, comparisons: Iterable[Comparison]) -> Iterator[tuple[Path, np.ndarray]]:
    """Yield the path and pixels of each file. After the last, write the depth maps' scales."""
    depth_scales = {}
    for index, (_, frame, truth, visible, _) in enumerate(comparisons):
        name = f"{index:05}"
        pictures = {"renders": color_picture(frame), "gt": color_picture(Frame(truth, None, None))}
        if visible is not None:
            pictures["masks"] = (255 * visible).to(torch.uint8)
        if frame.inverse_depth is not None:
            pictures["depth"] = depth_picture(frame)
            # As --depths reads them: inverse depth = level / 65536 * scale.
            step = max(float(frame.inverse_depth.max()), 1e-30) / (_DEPTH_LEVELS - 1)
            levels = (frame.inverse_depth[0] / step).round().clamp(0, _DEPTH_LEVELS - 1)
            yield folder / "inverse_depth" / f"{name}.png", levels.cpu().numpy().astype(np.uint16)
            depth_scales[name] = {"scale": step * _DEPTH_LEVELS, "offset": 0.0}
        for subfolder, picture in pictures.items():
            yield folder / subfolder / f"{name}.png", picture.cpu().numpy()
    if depth_scales:
        write_json(folder / "depth_params.json", depth_scales, indent=1)


def _delete_views_from(folder: Path, first: int) -> None:
    """Delete what an earlier run with more views left, which would add to this one's scores."""
    for name in {path.name for path in folder.glob(f"*/{_NUMBERED}") if int(path.stem) >= first}:
        paths = [folder / kind / name for kind in ("renders", "gt", "depth", "inverse_depth")]
        is_pair = paths[0].is_file() and paths[1].is_file()  # the original's have no tag
        for path in paths:
            if path.is_file() and (is_pair or is_our_png(path)):
                path.unlink()


def list_renders(folder: Path) -> list[Path]:
    """Return the folder's renders, or raise `UserError` if it is not whole."""
    if (folder / _UNFINISHED_FILE).exists():
        raise UserError(f"{folder} is half written: render.py did not finish. Render it again.")
    renders, truths = (
        {path.name for path in folder.glob(files) if path.suffix.lower() in _IMAGE_SUFFIXES}
        for files in ("renders/[!.]*", "gt/[!.]*")
    )
    if unmatched := sorted(renders ^ truths):
        missing = folder / ("gt" if unmatched[0] in renders else "renders") / unmatched[0]
        raise UserError(f"{missing} is missing ({len(unmatched)} in all). Render the views again.")
    summary = folder.parents[1] / "run.json"  # earlier releases left no mark in a half-done folder
    match read_json(summary) if summary.is_file() and renders else None:
        case {"iterations": last, "test_views": int(count)}:
            if folder.name == f"ours_{last}" and len(renders) < count:
                raise UserError(
                    f"{folder} is half written: {len(renders)} of {count} views. Render it again."
                )
    paths = [folder / "renders" / name for name in sorted(renders)]
    is_old = paths and folder.name.startswith("ours_") and not is_our_png(paths[0])
    if is_old and not (folder / "masks").is_dir() and _has_masked_test_views(folder.parents[1]):
        raise UserError(
            f"{folder} holds no masks, so hidden pixels would count as correct. Render it again."
        )
    return paths


def _has_masked_test_views(model_path: Path) -> bool:
    """Whether a test view has hidden pixels. Without the scene, only --masks is known."""
    try:
        views = SavedModel.in_folder(model_path, -1, {}).scene().test_views
        return any(layout_of(view.for_scoring()).has_mask for view in views)
    except UserError:
        with suppress(UserError):
            return bool(read_cfg_args(model_path, ["source_path"]).masks)
        return False


def read_further_scores(folder: Path, names: Collection[str]) -> dict[str, dict[str, float]]:
    """Return the scores that render.py left for these files, by metric and file name."""
    path = folder / _SCORES_FILE
    if not path.is_file():
        return {}
    stored = read_json(path)
    is_ours = isinstance(stored, dict) and stored.get("version") == _SCORES_VERSION
    if not (is_ours and all(isinstance(stored.get(metric), dict) for metric in FURTHER_SCORES)):
        raise UserError(f"{path} is damaged, or was written by a later release.")
    return {
        metric: {name: json_number(str(path), name, stored[metric][name]) for name in names}
        for metric in FURTHER_SCORES
        if stored[metric].keys() >= set(names)
    }


def read_render(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return a render and its photo as uint8 [H, W, 3], and its mask, if any, as bool [H, W]."""
    truth_path, mask_path = (path.parents[1] / kind / path.name for kind in ("gt", "masks"))
    render, truth = _read_rgb(path), _read_rgb(truth_path)
    if render.shape != truth.shape:
        sizes = [f"{pixels.shape[1]}x{pixels.shape[0]}" for pixels in (render, truth)]
        raise UserError(f"{path} is {sizes[0]} pixels, but {truth_path} is {sizes[1]}.")
    if not mask_path.is_file():
        return render, truth, None
    if (mask := _read_rgb(mask_path)).shape != render.shape:
        raise UserError(f"{mask_path} is not of its render's size. Render the views again.")
    return render, truth, mask[..., 0] > 127


def _read_rgb(path: Path) -> np.ndarray:
    with open_image(path) as image:
        return np.array(image.convert("RGB"))
