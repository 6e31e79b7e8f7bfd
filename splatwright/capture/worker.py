"""The child process that runs pycolmap. It reads one job as a line of JSON from standard input.

pycolmap brings its own OpenMP and zlib, which clash with torch's and Pillow's, and it aborts on
some inputs. Its log goes to the parent, with our own lines, which start with `@`, among it.
"""

import json
import os
import sys
import threading
import zlib  # noqa: F401 (the system's must load before pycolmap's own)
from pathlib import Path
from typing import Any

import pycolmap

Job = dict[str, Any]

_DATABASE = "database.db"


def tell(kind: str, *values: object) -> None:
    print(f"\n@{json.dumps([kind, *values])}", flush=True)


def place_cameras(job: Job) -> None:
    """Runs one of COLMAP's mappers on the database's matches, and writes its models to colmap/."""
    shared = {"num_threads": job["threads"], "random_seed": 0}
    places = (_DATABASE, ".", "colmap")
    tell("stage", "COLMAP's mapper", job["photos"] if job["mapper"] == "incremental" else None)
    pycolmap.geometric_verification(_DATABASE, {"num_threads": job["threads"]})
    if job["mapper"] == "global":
        pycolmap.calibrate_view_graph(_DATABASE)
        pycolmap.global_mapping(*places, shared)
    else:
        tuning = {"ba_global_function_tolerance": 1e-6, "min_model_size": min(10, job["photos"])}
        pycolmap.incremental_mapping(
            *places,
            shared | tuning | {"extract_colors": False},
            initial_image_pair_callback=lambda: tell("advance", 2),
            next_image_callback=lambda: tell("advance", 1),
        )


def change_camera(job: Job) -> None:
    """Gives the models in colmap/ another camera model, and adjusts them to it."""
    tell("stage", f"Fitting {job['camera']}", None)
    for folder in Path("colmap").iterdir():
        model = pycolmap.Reconstruction(folder)
        for number, old in model.cameras.items():
            if old.model.name == "EQUIRECTANGULAR":
                continue
            lens = job["camera"], old.mean_focal_length(), old.width, old.height
            new = pycolmap.Camera.create_from_model_name(number, *lens)
            new.principal_point_x, new.principal_point_y = (
                old.principal_point_x,
                old.principal_point_y,
            )
            old.model, old.params = new.model, new.params
        pycolmap.bundle_adjustment(model)
        model.write(folder)


def _end_with_parent() -> None:
    """Standard input closes when the parent dies, however it dies."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    if os.name != "nt":  # where a blocked read of standard input also blocks loading DLLs
        threading.Thread(target=_end_with_parent, daemon=True).start()
    pycolmap.logging.logtostderr = True
    (place_cameras if "mapper" in job else change_camera)(job)


if __name__ == "__main__":
    main()
