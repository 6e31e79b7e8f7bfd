"""Our packages leave the settings of the process that hosts them alone."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from scene.formats.ply_elements import read_points, write_points
from scene.images.decoding import read_header, read_photo
from splatwright.training.run import train
from tests.support.scenes import make_scene

IMPORTS = """
import gc, os, warnings, numpy, plyfile, torch, torch.distributed, tqdm
from PIL import Image

def state():
    return (
        Image.MAX_IMAGE_PIXELS, list(warnings.filters), list(torch.serialization._package_registry),
        torch.serialization.get_safe_globals(), gc.isenabled(), dict(os.environ), numpy.geterr(),
        torch.get_num_threads(), torch.get_rng_state().tolist(),
    )

before = state()
import arguments, gaussian_renderer, scene.scene, simple_knn._C
import splatwright.training.run, splatwright.evaluation.scores
assert state() == before
"""


def test_imports_change_nothing():
    subprocess.run([sys.executable, "-c", IMPORTS], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.bmp", "a.gif", "a.tif", "lzw.tif", "a.avif"])
@pytest.mark.parametrize("limit", [100, 1000])  # at which Pillow refuses, and warns
def test_photos_over_pillows_limit_are_read(tmp_path, monkeypatch, name, limit):
    path, options = tmp_path / name, {"compression": "tiff_lzw"} if "lzw" in name else {}
    Image.new("RGB", (48, 36), "white").save(path, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert read_header(path).size == (48, 36)
        assert all(np.min(photo) > 250 for photo in pool.map(read_photo, [path] * 8))
    assert limit == Image.MAX_IMAGE_PIXELS


def test_reading_from_threads_keeps_the_warning_filters(tmp_path):
    write_points(tmp_path / "a.ply", np.zeros((9, 3)), np.zeros((9, 3)))
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read_points, [tmp_path / "a.ply"] * 200))
    assert warnings.filters == before


def test_training_keeps_torchs_threads(tmp_path):
    make_scene().write(tmp_path / "scene")
    before = torch.get_num_threads()
    paths = {"source_path": str(tmp_path / "scene"), "model_path": str(tmp_path / "model")}
    train(**paths, iterations=1, threads=before + 1, device="cpu", disable_viewer=True)
    assert torch.get_num_threads() == before
