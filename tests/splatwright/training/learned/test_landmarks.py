"""A cloud of dots, whose points are exact and whose cameras are not."""

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.poses import TURN, corrected_poses
from scene.readers import read_dataset
from scene.readers.cameras_json import read_views
from splatwright.training.learned import fitted, landmarks, poses
from tests.support.scenes import make_scene
from tests.support.training import ply_bytes, quick_train

VIEWS, WIDTH, HEIGHT = 8, 240, 180
FOCAL = 1.1 * WIDTH


def dots(folder, pixels_off, zoom=1.0):
    """Write the scene. Its cameras share their error, which the photos alone cannot show."""
    scene, rng = make_scene(VIEWS, WIDTH, HEIGHT), np.random.default_rng(0)
    scene.points = rng.uniform(-1.1, 1.1, (250, 3))
    scene.colors = np.full((250, 3), 200, np.uint8)
    errors = (rng.normal(0, 0.4, (VIEWS, 7)) + 0.7) * pixels_off / FOCAL
    for photo, error in zip(scene.photos, errors, strict=True):
        local = (scene.points - photo.position) @ photo.rotation
        x, y = (
            np.exp(-((np.arange(size) + 0.5 - size / 2 - FOCAL * slopes[:, None]) ** 2) / 6)
            for size, slopes in zip((WIDTH, HEIGHT), local[:, :2].T / local[:, 2], strict=True)
        )
        photo.pixels[:] = (200 * y.T @ x).clip(0, 255)[..., None]
        photo.rotation = photo.rotation @ corrected_poses(np.eye(3, 4), error)[:, :3]
    scene.cameras[1] = ("PINHOLE", WIDTH, HEIGHT, [zoom * FOCAL] * 2 + [WIDTH / 2, HEIGHT / 2])
    scene.write(folder)
    return scene.points.astype(np.float32)


def test_the_points_place_the_cameras_and_keep_them_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fitted, "LEAST_ROUND", 1)
    monkeypatch.setattr(fitted, "FIRST_MEASURED", 1)
    monkeypatch.setattr(poses, "PLACING_ROUND", 3)
    # After three epochs the model is a blur that shows no error, so the points do all the work.
    monkeypatch.setattr(poses, "GOOD_POSES", 0)
    monkeypatch.setattr(poses, "ZOOM_GAIN", 0)
    monkeypatch.setattr(poses, "PLACING_NEIGHBOURS", 1)  # these few have no bend in common
    dots(tmp_path / "scene", pixels_off=2, zoom=1.01)
    run = {"preset": "original", "refine_poses": True, "iterations": 60}
    quick_train(tmp_path / "scene", tmp_path / "a", **run, checkpoint_iterations=[28])
    assert "The scene's points hold them" in capsys.readouterr().out
    refined = sorted(read_views(tmp_path / "a/cameras.json"), key=lambda view: view.name)
    for view, true in zip(refined, make_scene(VIEWS).photos, strict=True):
        np.testing.assert_allclose(view.rotation, true.rotation, atol=0.4 / FOCAL)
        assert view.pinhole.fx == pytest.approx(FOCAL, rel=0.002)
    start = tmp_path / "a/chkpnt28.pth"
    quick_train(tmp_path / "scene", tmp_path / "b", **run, start_checkpoint=start)
    assert ply_bytes(tmp_path / "a") == ply_bytes(tmp_path / "b")


def test_points_that_miss_the_spots_place_nothing(tmp_path):
    points = dots(tmp_path, pixels_off=0)
    views, rng = read_dataset(tmp_path, "images").views[:2], np.random.default_rng(1)

    def placed(points):
        return landmarks.place(views, np.float32(points), torch.device("cpu"))[1].tolist()

    assert placed(points) == [True, True]
    assert placed(points + rng.normal(0, 0.03, points.shape)) == [False, False]
    assert placed(rng.uniform(-1, 1, (50_000, 3))) == [False, False]
    assert placed(points[:0]) == placed(points[:1]) == [False, False]


def test_a_dense_subject_does_not_outvote_the_points_around_it(tmp_path):
    points = dots(tmp_path, pixels_off=0)
    view, rng = read_dataset(tmp_path, "images").views[0], np.random.default_rng(1)
    # Each of a third of the dots gets a swarm of points, mostly to its right.
    local = (points[:80, None] - view.position) @ view.rotation
    pixels = np.insert(rng.uniform([-2, -3], [4, 3], (80, 100, 2)), 2, 0, axis=2)
    swarms = (local + pixels * local[..., 2:] / FOCAL) @ view.rotation.T + view.position
    cloud = np.float32([*points, *swarms.reshape(-1, 3)])
    (correction,), (is_placed,) = landmarks.place([view], cloud, torch.device("cpu"))
    assert is_placed and FOCAL * np.abs(correction[TURN]).max() < 0.3
