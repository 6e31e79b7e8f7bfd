import json
import shutil

import numpy as np
import pytest
import torch

from scene.formats.ply import write_gaussians
from scene.formats.ply_elements import read_points, write_points
from scene.loading.gaussians import initial_gaussians
from scene.readers.cameras_json import read_views
from scene.storage.model_folder import read_coordinates
from tests.support.loading import (
    assert_stops,
    assert_warns,
    camera_of,
    load,
    pixels_of_points,
    views_of,
)

GEOREFERENCED = np.array([5e5, 5e6, 100])


def moved(tiny, scale=1.0, shift=0.0):
    tiny.points = scale * tiny.points + shift
    for photo in tiny.photos:
        photo.position = scale * photo.position + shift
    return tiny


def assert_same_picture(scene, clean):
    for camera, expected in zip(views_of(scene), views_of(clean), strict=True):
        matrix = camera_of(camera).world_view_transform.numpy()
        local = scene.points @ matrix[:3, :3] + matrix[3, :3]  # in float32, like the rasterizer
        pixels = local[:, :2] / local[:, 2:] * camera.pinhole.fx + (24, 18)
        assert np.allclose(pixels, pixels_of_points(expected, clean.points), atol=1e-3)
        assert local[:, 2].min() > 5 * camera.pinhole.near


@pytest.mark.parametrize("binary", [False, True])
def test_a_georeferenced_scene_gets_a_saved_origin(tiny, tmp_path, clean, binary):
    scene = load(moved(tiny, shift=GEOREFERENCED).write(tmp_path, binary))
    assert_same_picture(scene, clean)
    assert np.allclose(scene.points + scene.origin, tiny.points, rtol=0, atol=1e-6)
    assert "(500000, 5000000, 101)" in "".join(scene.summary())
    scene.write_inputs(model := tmp_path / "model")
    assert np.array_equal(read_coordinates(model).origin, scene.origin)
    assert np.array_equal(read_points(model / "input.ply")[0], scene.points)
    assert np.allclose(
        read_views(model / "cameras.json")[0].position, scene.test_views[0].pinhole.position
    )
    clean.write_inputs(model)
    assert not read_coordinates(model).origin.any()


def test_a_trained_model_brings_its_own_frame(folder, clean, tmp_path):
    (folder / "sparse/0/points3D.txt").write_text("not read")
    stored = {"version": 1, "origin": [1, 2, 3], "near": 0.01}
    (tmp_path / "origin.json").write_text(json.dumps(stored))
    view = load(folder, trained_model=tmp_path).test_views[0].pinhole
    assert np.allclose(view.position + stored["origin"], clean.test_views[0].pinhole.position)
    assert view.near == 0.01
    (tmp_path / "origin.json").write_text(json.dumps({**stored, "version": 2}))
    assert_stops(folder, "origin.json", "later release", trained_model=tmp_path)


@pytest.mark.parametrize("scale", [1e-4, 0.01, 1000])
def test_tiny_and_huge_scenes_keep_their_units(tiny, tmp_path, clean, scale):
    scene = load(moved(tiny, scale).write(tmp_path))
    assert_same_picture(scene, clean)
    assert scene.extent == pytest.approx(scale * clean.extent)
    assert not scene.origin.any() and (scene.near == 0.2) == (scale > 1)
    scene.write_inputs(tmp_path / "model")
    assert read_coordinates(tmp_path / "model").near == scene.near


@pytest.mark.parametrize("binary", [False, True])
def test_points_that_are_not_finite_are_dropped(tiny, tmp_path, clean, binary):
    tiny.points[:3, 1] = np.nan, np.inf, 1e300
    scene = load(tiny.write(tmp_path, binary))
    assert np.array_equal(scene.points, clean.points[3:])
    assert np.array_equal(scene.colors, clean.colors[3:])
    assert_warns(scene, "points3D", "3 of 300")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("count", [None, 0, 1, 3])
def test_too_few_points_are_joined_by_random_ones(tiny, tmp_path, count, binary):
    surface = tiny.points
    tiny.points, tiny.colors = tiny.points[:count], tiny.colors[:count]
    tiny.write(tmp_path, binary)
    if count is None:
        next(tmp_path.rglob("points3D.*")).unlink()
    scene = load(tmp_path)
    assert_warns(scene, "points3D", "random points")
    distances = torch.cdist(torch.tensor(surface).float(), torch.tensor(scene.points))
    assert distances.min(dim=1).values.max() < 0.8
    assert np.array_equal(scene.points, load(tmp_path).points)


@pytest.mark.parametrize("points", [0, 300])
def test_cameras_at_one_position_get_an_extent(tiny, tmp_path, points):
    for photo in tiny.photos:
        photo.position, photo.rotation = tiny.photos[0].position, tiny.photos[0].rotation
    tiny.points, tiny.colors = tiny.points[:points], tiny.colors[:points]
    scene = load(tiny.write(tmp_path))
    assert 1 < scene.extent < 5
    assert_warns(scene, "baseline")


def test_inverted_poses_stop_even_if_a_few_cameras_see_points(tiny, tmp_path):
    for index, photo in enumerate(tiny.photos):
        position = photo.position + np.array([0, 0, 0.1 * index])
        photo.rotation, photo.position = photo.rotation.T, -photo.rotation.T @ position
    tiny.photos[0].rotation = np.diag([1.0, -1, -1])
    assert_stops(tiny.write(tmp_path), "No point", "were inverted", "pose convention")


def test_cameras_that_look_away(tiny, tmp_path):
    def turn(photos):
        for photo in photos:
            photo.rotation = photo.rotation * [1, -1, -1]
        return tiny.write(tmp_path)

    assert load(turn(tiny.photos[:1])).warnings == []
    assert_warns(load(turn(tiny.photos[1:9])), "75% of the cameras", "pose convention")
    assert_stops(turn(tiny.photos[9:]), "No point is visible", "pose convention")


@pytest.mark.parametrize("degree", [0, 3])
def test_starting_from_a_trained_ply(folder, clean, tmp_path, degree):
    trained = initial_gaussians(clean.points[:99], clean.colors[:99], 1, torch.device("cpu"))
    trained = trained._replace(features_rest=torch.ones(99, 3, 3))
    write_gaussians(tmp_path / "trained.ply", trained)
    scene = load(folder, tmp_path / "trained.ply", sh_degree=degree)
    start = scene.start_gaussians
    assert start.sh_degree == degree and start.features_rest.sum() == (99 * 9 if degree else 0)
    assert torch.equal(start.scaling, trained.scaling) and torch.equal(start.xyz, trained.xyz)
    assert np.allclose(scene.colors, clean.colors[:99])


def test_a_start_in_a_georeferenced_scene_finds_its_place(tiny, tmp_path):
    folder = moved(tiny, shift=GEOREFERENCED).write(tmp_path / "scene")
    first = load(folder)
    first.write_inputs(tmp_path / "model")
    shutil.copy(tmp_path / "model/input.ply", tmp_path / "alone.ply")
    for path in ("model/input.ply", "alone.ply"):
        scene = load(folder, tmp_path / path)
        assert scene.start_gaussians is None
        assert np.allclose(scene.points, first.points, atol=1e-6)


def test_a_start_that_no_camera_sees(tiny, folder, tmp_path):
    write_points(tmp_path / "other.ply", tiny.points + 50 * np.eye(3)[2], tiny.colors)
    assert_stops(folder, "other.ply", "another scene", start_ply=tmp_path / "other.ply")
