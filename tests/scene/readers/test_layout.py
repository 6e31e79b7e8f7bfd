import os
import shutil

import numpy as np
import pytest

from scene.formats.ply_elements import write_points
from tests.support.loading import assert_same, assert_stops, assert_warns, camera_of, load, views_of


def test_the_clean_scene_loads_as_it_was_made(tiny, clean):
    assert [camera.name for camera in clean.test_views] == ["000.png", "008.png"]
    cameras = sorted(views_of(clean), key=lambda camera: camera.name)
    for camera, photo in zip(cameras, tiny.photos, strict=True):
        assert np.allclose(camera.pinhole.position, photo.position)
        assert np.allclose(camera.rotation, photo.rotation)
        assert np.allclose(
            255 * camera_of(camera).original_image.permute(1, 2, 0), photo.pixels, atol=1e-4
        )
    assert np.allclose(clean.points, tiny.points, atol=1e-6)
    assert np.allclose(255 * clean.colors, tiny.colors, atol=1e-4)
    positions = np.array([camera.pinhole.position for camera in clean.train_views])
    farthest = np.linalg.norm(positions - positions.mean(axis=0), axis=1).max()
    assert clean.extent == pytest.approx(1.1 * farthest)
    assert (clean.near, clean.origin.any(), clean.warnings) == (0.2, False, [])


def test_without_eval_every_view_trains(folder):
    scene = load(folder, eval=False)
    assert (len(scene.train_views), scene.test_views) == (12, [])


def test_a_missing_scene_or_bare_photos_name_the_path_and_the_layouts(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_stops("absent", tmp_path / "absent", "sparse/0", "transforms_train.json")
    tiny.write_images(tmp_path / "photos")
    assert_stops("photos", tmp_path / "photos", "sparse/0", "transforms.json", "convert.py")


@pytest.mark.parametrize("part", ["images", "sparse", "sparse/0", "images/000.png"])
def test_a_part_of_a_scene_names_the_scene(folder, part):
    assert_stops(folder / part, f" {folder}", "-s")


def test_folders_in_another_letter_case(folder, clean):
    for name in ("images", "sparse"):
        (folder / name).rename(folder / name.title())
    assert_same(load(folder), clean)


@pytest.mark.parametrize("place", ["sparse", ".", "images", "sparse/1", "colmap/sparse/0"])
def test_the_model_may_lie_elsewhere(tiny, tmp_path, clean, place):
    assert_same(load(tiny.write(tmp_path, model_folder=place)), clean)


def test_model_and_photos_in_one_folder(tiny, tmp_path, clean):
    assert_same(load(tiny.write(tmp_path, model_folder="images") / "images"), clean)


def test_only_smaller_copies_of_the_photos(folder):
    (folder / "images").rename(folder / "images_4")
    assert_stops(folder, "-i images_4")


def test_file_names_in_another_case(folder, clean):
    for path in list((folder / "sparse/0").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    assert_same(load(folder), clean)


def test_the_largest_of_several_models_is_used_and_all_are_named(tiny, tmp_path, clean):
    tiny.write(tmp_path, model_folder="sparse/1")
    tiny.photos = tiny.photos[:2]
    scene = load(tiny.write(tmp_path))
    assert_same(scene, clean, warnings=1)
    assert_warns(scene, "0 has 2 images", "1 has 12 images", f"Using {tmp_path / 'sparse/1'}")


def test_a_model_of_few_of_the_photos_warns(tiny, folder):
    tiny.photos = tiny.photos[:2]
    assert_warns(load(tiny.write(folder), eval=False), "2 of the 12 photos")


def test_nothing_is_written_but_the_model_folder(tiny, tmp_path):
    tiny.photos[0].name = "../../outside.png"
    scene_folder = tiny.write(tmp_path / "a/scene")

    def files():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("*")}

    before = files()
    scene = load(scene_folder)
    assert all(camera_of(camera).original_image.any() for camera in views_of(scene))
    scene.write_inputs(tmp_path / "b/model")
    assert files() == before
    written = {path.name for path in (tmp_path / "b").rglob("*")}
    assert written == {"model", "input.ply", "cameras.json", "trained_on.json"}


def test_a_ply_beside_the_model_is_used_named_and_copied(tiny, folder, tmp_path):
    path = folder / "sparse/0/points3D.ply"
    write_points(path, tiny.points[:50], tiny.colors[:50])
    path.write_bytes(path.read_bytes().replace(b"element", b"comment mine\nelement"))
    os.utime(path, (0, 0))
    scene = load(folder)
    assert len(scene.points) == 50
    assert_warns(scene, path, "stale")
    scene.write_inputs(tmp_path / "model")
    assert (tmp_path / "model/input.ply").read_bytes() == path.read_bytes()


def test_a_model_folder_with_the_photos_is_a_scene(folder, clean, tmp_path):
    clean.write_inputs(tmp_path / "model")
    shutil.copytree(folder / "images", tmp_path / "model/images")
    assert_same(load(tmp_path / "model"), clean, warnings=1)


def test_holding_out_the_only_view_stops(tiny, tmp_path):
    tiny.photos = tiny.photos[:1]
    assert_stops(tiny.write(tmp_path), "--eval")


def test_the_summary_counts_views_cameras_and_points(clean):
    text = "\n".join(clean.summary())
    for fact in ("10 training, 2 test", "12 of 48x36", "Cameras: 1", "Points: 300"):
        assert fact in text
