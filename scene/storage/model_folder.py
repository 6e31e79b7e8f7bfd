"""The files of a model folder, and setting an earlier run's results aside."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diff_gaussian_rasterization.views import DEFAULT_NEAR
from scene.errors import UserError
from scene.limits import MAX_MAGNITUDE
from scene.storage.files import rename, write_json
from scene.storage.text import json_array, json_number, read_json

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

EXPOSURE_FILE, RECORD_FILE, OPTIONS_FILE = "exposure.json", "trained_on.json", "options.json"
MAKE_FILE, MADE_MODEL = "make.json", "model"  # side by side
SUMMARY_FILE, TRACE_FILE, EVENTS_PREFIX = "run.json", "trace.json", "events.out.tfevents."
APPEARANCE_FILE = "appearance.json"
ORIGIN_FILE, _ORIGIN_VERSION = "origin.json", 1
SCORES = ("results.json", "per_view.json")
# The results of one iteration each, and the files that they need beside them.
NUMBERED = ("chkpnt*.pth", "point_cloud/iteration_*", "train/ours_*", "test/ours_*", "other/ours_*")
DESCRIPTIONS = (
    *("cfg_args", "cameras.json", "input.ply"),
    *(ORIGIN_FILE, OPTIONS_FILE, RECORD_FILE, EXPOSURE_FILE, APPEARANCE_FILE),
)


def model_folder_at(path: Path) -> Path:
    """Return `path`, or the model folder in it if it is where `make` keeps a capture's work."""
    return path / MADE_MODEL if (path / MAKE_FILE).is_file() else path


def ply_path(model_path: str | Path, iteration: int) -> Path:
    return Path(model_path, "point_cloud", f"iteration_{iteration}", "point_cloud.ply")


def saved_iterations(model_path: str | Path) -> list[int]:
    """The iterations whose PLY is whole, in rising order."""
    files = Path(model_path).glob("point_cloud/iteration_*/point_cloud.ply")
    matches = (re.fullmatch(r"iteration_(0|[1-9][0-9]*)", file.parent.name) for file in files)
    return sorted(int(match[1]) for match in matches if match)


def find_iteration(model_path: str | Path, iteration: int = -1) -> int:
    """Return `iteration`, or for -1 the last one saved. Raise if there is no such save."""
    present = saved_iterations(model_path)
    folder = Path(model_path, "point_cloud").absolute()
    if not present:
        raise UserError(f"No model is saved in {folder}: no iteration_N/point_cloud.ply is there.")
    if iteration != -1 and iteration not in present:
        raise UserError(
            f"Iteration {iteration} is not saved in {folder}. "
            f"The iterations present: {', '.join(map(str, present))}."
        )
    return present[-1] if iteration == -1 else iteration


def numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """Return the iteration and path of each match of a pattern in `NUMBERED`."""
    name = re.escape(Path(pattern).name).replace(r"\*", "([0-9]+)")
    return [
        (int(m[1]), path) for path in folder.glob(pattern) if (m := re.fullmatch(name, path.name))
    ]


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return the content of run.json, which only a finished run has."""
    path = folder / SUMMARY_FILE
    summary = read_json(path) if os.path.isfile(path) else None
    return summary if isinstance(summary, dict) and type(summary.get("iterations")) is int else None


def set_aside(folder: Path, after: int, extras_files: Sequence[str] = ()) -> Path | None:
    """Move the scores, and the results from past an iteration, into a model folder of their own."""
    results = [path for name in NUMBERED for i, path in numbered(folder, name) if i > after]
    # --resume finds a finished run's last save by its summary, so that stays while the save does.
    summary = read_summary(folder)
    ended = (SUMMARY_FILE, TRACE_FILE) if summary and summary["iterations"] > after else ()
    results += [folder / name for name in (*SCORES, *ended) if (folder / name).exists()]
    if not results:
        return None
    aside = next(p for n in itertools.count(1) if not (p := folder / f"earlier_run_{n}").exists())
    if after < 0:
        results += folder.glob(f"{EVENTS_PREFIX}*")
    try:
        aside.mkdir()
        for name in {*DESCRIPTIONS, *extras_files}:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, aside / name)
        for path in results:
            moved = aside / path.relative_to(folder)
            moved.parent.mkdir(exist_ok=True)
            rename(path, moved)
    except OSError as error:
        raise UserError(
            f"{folder} holds an earlier run, which cannot be moved to {aside}: {error.strerror}."
        ) from None
    log.warning(f"{folder} holds the results of an earlier run. They are now in {aside}.")
    return aside


def write_exposures(model_path: str | Path, names: Sequence[str], values: "Tensor") -> None:
    """Write exposure.json from a [3, 4] matrix for each name."""
    path = Path(model_path, EXPOSURE_FILE)
    if not values.isfinite().all():
        raise UserError(f"{path} was not written: an exposure is not finite.")
    write_json(path, dict(zip(names, values.tolist(), strict=True)), indent=2)


def read_exposures(path: str | Path) -> dict[str, "Tensor"]:
    """An exposure.json, as a [3, 4] tensor on the CPU for each image name."""
    import torch

    stored = read_json(Path(path))
    if not isinstance(stored, dict):
        raise UserError(f"{path} must hold a 3 x 4 matrix for each image name.")
    exposures = {}
    for name, rows in stored.items():
        exposures[name] = torch.from_numpy(json_array(str(path), name, rows, (3, 4))).float()
        if not exposures[name].isfinite().all():
            raise UserError(f"{path}: {name} holds a value that is not a finite number.")
    return exposures


class Coordinates(NamedTuple):
    """A position in the scene is the position in the model plus `origin`. Axes and units agree."""

    origin: np.ndarray
    near: float = DEFAULT_NEAR


def read_coordinates(model_path: str | Path) -> Coordinates:
    """Read origin.json. A model without one has the scene's origin and the usual near plane."""
    path = Path(model_path, ORIGIN_FILE)
    if not path.exists():
        return Coordinates(np.zeros(3))
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("version") != _ORIGIN_VERSION:
        raise UserError(f"{path} is damaged, or was written by a later release.")
    origin = json_array(str(path), "origin", stored.get("origin"), (3,))
    near = json_number(str(path), "near", stored.get("near"))
    if not (np.abs(origin).max() <= MAX_MAGNITUDE and 0 < near <= MAX_MAGNITUDE):
        raise UserError(f"{path}: the origin must be finite, and the near plane positive.")
    return Coordinates(origin, near)


def write_coordinates(model_path: str | Path, origin: np.ndarray, near: float) -> None:
    """Write origin.json if the values are not the usual ones, or an earlier run left one."""
    path = Path(model_path, ORIGIN_FILE)
    if origin.any() or near != DEFAULT_NEAR or path.exists():
        write_json(path, {"version": _ORIGIN_VERSION, "origin": origin.tolist(), "near": near})


def read_ply_origin(path: Path) -> np.ndarray:
    """The origin of the model folder that holds this input.ply or point_cloud.ply, if one does."""
    saved = len(path.parents) > 2 and path.parents[1].name == "point_cloud"
    if saved or path.name == "input.ply":
        return read_coordinates(path.parents[2 if saved else 0]).origin
    return np.zeros(3)
