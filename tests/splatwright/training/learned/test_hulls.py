"""A plain ball, on which a solver would find no points, hangs in a room."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from diff_gaussian_rasterization.cells import SIDE
from scene.view import View
from splatwright.training.learned.hulls import find_hull
from tests.support import rooms
from tests.support.backends import device_for
from tests.support.ranks import succeed
from tests.support.training import ply_bytes, quick_train

LENS, VIEWS = rooms.lens(SIDE, SIDE), 32
POSES = rooms.orbit(VIEWS, 2 * np.pi / VIEWS)
CENTRE, RADIUS, GREEN = np.array([0.6, -0.4, 0.3]), 0.4, (40, 220, 90)
RUN = {"preset": "fast", "iterations": 700, "cap_max": 6000, "eval": True}


def silhouettes():
    depths = [
        [rooms.surface(pose, LENS, balls)[1] for pose in POSES]
        for balls in ([], [(CENTRE, RADIUS)])
    ]
    return np.less(depths[1], depths[0])


def hull_of(folder, patches, colors=(GREEN,) * VIEWS, poses=POSES):
    views = []
    for index, ((rotation, position), color) in enumerate(zip(poses, colors, strict=True)):
        Image.new("RGB", LENS.size, tuple(color)).save(photo := folder / f"{index}.png")
        views.append(View(photo.name, rotation.T, position, LENS, photo=photo))
    return find_hull(views, patches, patches, 4.0)


def test_the_ball_is_found_with_its_colour_though_some_photos_miss_it(tmp_path):
    patches = silhouettes()
    patches[::8] = False
    hull = hull_of(tmp_path, patches)
    offsets = hull.positions - CENTRE
    assert np.linalg.norm(offsets, axis=1).max() < 1.5 * RADIUS
    assert (np.ptp(offsets, axis=0) > 1.5 * RADIUS).all()
    assert np.allclose(255 * hull.colors, GREEN) and (abs(hull.sizes - 0.06) < 0.03).all()


@pytest.mark.parametrize("photos", [0, 8, 20])
def test_someone_who_lingers_is_not(tmp_path, photos):
    patches = silhouettes()
    patches[photos:] = False
    assert not len(hull_of(tmp_path, patches).positions)


def test_nor_is_a_crowd_of_many_colours(tmp_path):
    colors = np.random.default_rng(0).integers(256, size=(VIEWS, 3)).tolist()
    assert not len(hull_of(tmp_path, silhouettes(), colors).positions)


def test_nor_is_a_sky_whose_depth_no_photo_tells(tmp_path):
    walk = [rooms.looking((x, 0, 0), (x, 1, 0)) for x in np.linspace(-1, 1, VIEWS)]
    patches = np.zeros((VIEWS, SIDE, SIDE), bool)
    patches[:, :20] = True
    assert not len(hull_of(tmp_path, patches, poses=walk).positions)


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    device_for("cpu")  # the reference would take minutes
    scene = rooms.room_scene(LENS, VIEWS, 2 * np.pi / VIEWS)
    scene.photos = [
        replace(photo, pixels=np.where(is_ball[..., None], np.uint8(GREEN), photo.pixels))
        for photo, is_ball in zip(scene.photos, silhouettes(), strict=True)
    ]
    scene.points, scene.colors = scene.points[::2], scene.colors[::2]
    return scene.write(tmp_path_factory.mktemp("room") / "scene")


def test_the_model_gets_the_ball_and_the_run_resumes_exactly(room, tmp_path, capsys):
    flags = RUN | {"checkpoint_iterations": [150]}
    assert quick_train(room, tmp_path / "a", **flags)["test_psnr"] > 27  # 23 without the ball
    printed = capsys.readouterr().out
    assert "Filling in" in printed and "Passers-by: none found" in printed
    quick_train(room, tmp_path / "b", start_checkpoint=tmp_path / "a/chkpnt150.pth", **flags)
    assert ply_bytes(tmp_path / "a") == ply_bytes(tmp_path / "b")


def test_two_ranks_get_it_too(room, tmp_path):
    succeed(2, tmp_path, partial(quick_train, room, tmp_path / "a", batch_size=2, **RUN))
    assert json.loads((tmp_path / "a/run.json").read_text())["test_psnr"] > 27
