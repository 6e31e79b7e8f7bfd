"""Poses, points, lens and photos that do not agree, and many kinds of scene in which they do."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image

from scene.formats.ply_elements import write_points
from scene.formats.splats import save_splats
from scene.geometry import rotation_about, rotation_of
from scene.loading import evidence
from scene.loading.gaussians import initial_gaussians
from scene.loading.reading import Reading
from tests.support.exports import WRITERS
from tests.support.loading import assert_same, assert_stops, assert_warns, load
from tests.support.rooms import lens, room_scene

FLIP, MIRROR = np.array([1, -1, -1]), np.array([1, -1, 1])
Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


def change_poses(scene, change):
    for photo in scene.photos:
        photo.rotation, photo.position = change(photo.rotation, photo.position)
    return scene


def write_json_scene(scene, folder, **keys):
    scene.write_images(folder / "images")
    (folder / "transforms.json").write_text(json.dumps(scene.transforms() | keys))
    return folder


def assert_poses(scene, photos):
    for view, photo in zip(scene.train_views, photos, strict=True):
        assert np.allclose(view.rotation, photo.rotation, atol=1e-5)
        assert np.allclose(view.position, photo.position, atol=1e-5)


def assert_untouched(scene):
    assert scene.record().reading == Reading()


@pytest.mark.parametrize("has_points", [False, True])
@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("have OpenGL's", lambda r, at: (r * FLIP, at)),
        ("inverted, with OpenCV's", lambda r, at: (r.T, -at @ r)),
        ("inverted, with OpenGL's", lambda r, at: ((r * FLIP).T, -at @ (r * FLIP))),
        ("transposed", lambda r, at: (r.T, at)),
        ("PyTorch3D's", lambda r, at: (r * [-1, -1, 1], at)),
        ("left-handed", lambda r, at: (MIRROR[:, None] * r * MIRROR, MIRROR * at)),
    ],
)
def test_a_colmap_model_of_another_convention(
    room, traced_room, tmp_path, words, change, has_points
):
    if not has_points:
        room.points, room.colors = room.points[:0], room.colors[:0]
    scene = load(change_poses(room, change).write(tmp_path), eval=False)
    assert_warns(scene, "fit the photos only if", words)
    assert_poses(scene, traced_room.photos)
    assert not has_points or np.allclose(scene.points, room.points)


def test_world_to_camera_matrices_in_transforms_json(room, traced_room, tmp_path):
    write_json_scene(change_poses(room, lambda r, at: (r.T * FLIP, -at @ r)), tmp_path)
    assert_poses(load(tmp_path, eval=False), traced_room.photos)


@pytest.mark.parametrize("name", ["poses_bounds.npy", "cameras.xml"])
def test_other_programs_layouts_are_checked_too(room, traced_room, tmp_path, name):
    WRITERS[name](change_poses(room, lambda r, at: (r * FLIP, at)), tmp_path)
    scene = load(tmp_path, eval=False)
    assert_warns(scene, "OpenGL's")
    assert_poses(scene, traced_room.photos)


def test_poses_of_other_photos_stop(room, traced_room, tmp_path):
    for photo, index in zip(room.photos, np.random.default_rng(0).permutation(12), strict=True):
        photo.rotation = traced_room.photos[index].rotation
    assert_stops(room.write(tmp_path), "do not fit the photos", "--no_scene_check")
    assert "--no_scene_check" in load(tmp_path, no_scene_check=True).summary()[-1]


@pytest.mark.parametrize(
    ("matrix", "is_grey"),
    [(Z_UP, False), (Z_UP, True), (np.eye(3)[[1, 0, 2]], False), (1000 * np.eye(3), True)],
)
def test_a_cloud_of_another_convention_is_mended(room, traced_room, tmp_path, matrix, is_grey):
    room.points, room.colors = room.points @ matrix.T, room.colors * (not is_grey)
    scene = load(room.write(tmp_path))
    assert_warns(scene, "points3D.txt", "another frame", "read that way")
    assert np.allclose(scene.points, traced_room.points, atol=1e-5)


def test_a_cloud_in_any_other_frame_is_left_out_or_stops(room, tmp_path):
    folder = room.write(tmp_path / "good")
    room.points = 0.6 * room.points @ rotation_about(np.array([0.5, 0.3, 1.0])) + 0.3
    scene = load(room.write(tmp_path / "bad"))
    assert_warns(scene, "points3D.txt", "left out")
    assert scene.points_path is None
    write_points(tmp_path / "scan.ply", room.points, room.colors)
    assert_stops(folder, "scan.ply", "another frame", start_ply=tmp_path / "scan.ply")


def test_a_turned_splat_file_is_turned_back_whole(room, tmp_path):
    raw = initial_gaussians(room.points @ Z_UP.T, room.colors / 255, 0, torch.device("cpu"))
    save_splats(tmp_path / "start.ply", raw)
    start = load(room.write(tmp_path / "scene"), tmp_path / "start.ply").start_gaussians
    assert np.allclose(start.xyz, room.points, atol=1e-5)
    assert np.allclose(rotation_of(start.rotation.numpy()), Z_UP.T, atol=1e-5)


@pytest.mark.parametrize(("k1", "size"), [(-0.12, (134, 100)), (0.25, (128, 96))])
def test_distorted_photos_beside_an_undistorted_model_stop(tmp_path, k1, size):
    room = room_scene(lens(128, 96, model="OPENCV", terms=(k1, 0, 0, 0)))
    assert_untouched(load(room.write(tmp_path)))
    room.cameras[1] = ("PINHOLE", *size, (115.2, 115.2, size[0] / 2, size[1] / 2))
    assert_stops(room.write(tmp_path), "000.png", "distorted otherwise")


def test_photos_of_the_size_of_the_model_before_undistortion_stop(tiny, tmp_path):
    tiny.cameras[1] = ("SIMPLE_RADIAL", 48, 36, (52.8, 24, 18, 0.1))
    tiny.write_model(tmp_path / "distorted/sparse/0")
    tiny.cameras[1] = ("PINHOLE", 47, 35, (52.8, 52.8, 23.5, 17.5))
    assert_stops(tiny.write(tmp_path), "48x36", "47x35", "before undistortion")


def shake(room, random):
    return change_poses(
        room,
        lambda r, at: (r @ rotation_about(random.normal(0, 0.015, 3)), random.normal(at, 0.04)),
    )


def relight(room, random):
    for photo in room.photos:
        noisy = random.normal(photo.pixels * random.uniform(0.5, 1.3, 3), 12)
        photo.pixels = noisy.clip(0, 255).astype(np.uint8)


def add_passers_by(room, random):
    figure = random.integers(256, size=(15, 8, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    for index, photo in enumerate(room.photos):
        photo.pixels[3 * index :][:60, 8 * index :][:, :32] = figure


def repaint(paint):
    def change(room, random):
        for photo in room.photos:
            photo.pixels = paint(photo.pixels, room.photos[0].pixels, random)

    return change


def resize(pixels, *_):
    return np.asarray(Image.fromarray(pixels).resize((120, 90)))


def replace_points(points=None, colors=None):
    def change(room, random):
        room.points = points(room.points, random) if points else room.points
        room.colors = (colors(room.colors, random) if colors else room.colors)[: len(room.points)]

    return change


def scatter(points, random):
    return random.uniform(-3, 3, (500, 3))


def lengthen_focal(room, random):
    room.cameras[1] = ("PINHOLE", 128, 96, (118, 118, 64, 48))


def stand_still(room, random):
    room.photos = [deepcopy(room.photos[0]) for _ in range(4)]
    for index, photo in enumerate(room.photos):
        photo.name = f"{index}.png"


@pytest.mark.parametrize(
    "change",
    [
        lambda *_: None,
        shake,
        relight,
        add_passers_by,
        lengthen_focal,
        stand_still,
        repaint(resize),
        repaint(lambda pixels, *_: np.full_like(pixels, 90)),
        repaint(lambda pixels, _, random: random.integers(256, size=pixels.shape, dtype="u1")),
        repaint(lambda _, first, random: first),
        repaint(lambda pixels, *_: pixels[::8, ::8]),
        replace_points(lambda points, random: random.normal(points, 0.1)),
        replace_points(lambda points, _: points[:60]),
        replace_points(colors=lambda colors, _: 0 * colors),
        replace_points(colors=lambda colors, _: 255 - colors),
        replace_points(scatter),
        replace_points(scatter, lambda colors, _: 0 * colors),
    ],
)
def test_a_good_scene_is_neither_stopped_nor_changed(room, tmp_path, change):
    change(room, np.random.default_rng(0))
    scene = load(room.write(tmp_path), eval=False)
    assert_untouched(scene)
    assert_poses(scene, room.photos)
    assert np.allclose(scene.points, room.points)


def test_what_masks_hide_is_no_evidence(room, tmp_path):
    backdrop = np.random.default_rng(0).integers(256, size=(80, 32, 3), dtype="u1")
    for index, photo in enumerate(room.photos):
        photo.pixels[:, :96] = backdrop.repeat(3, 0).repeat(3, 1)[12 * index :][:96]
    assert_stops(room.write(tmp_path), "do not fit the photos")
    for photo in room.photos:
        Image.fromarray(np.tile(np.arange(128) >= 96, (96, 1))).save(
            tmp_path / f"images/{photo.name}.mask.png"
        )
    assert not load(tmp_path).record().reading.corrections


@pytest.mark.parametrize(
    ("size", "suffix", "decoded"),
    [
        ((128, 96), ".png", 8),
        ((1920, 1440), ".png", 2),
        ((6000, 4500), ".png", 0),
        ((4000, 3000), ".jpg", 6),
    ],
)
def test_large_photos_get_a_shorter_look(room, tmp_path, monkeypatch, size, suffix, decoded):
    for photo in room.photos:
        photo.name = photo.name.replace(".png", suffix)
    room.write(tmp_path)
    Image.new("L", size).save(blank := tmp_path / f"blank{suffix}")
    for photo in room.photos:
        (tmp_path / "images" / photo.name).write_bytes(blank.read_bytes())
    seen, thumbnail_of = [], evidence.thumbnail_of
    monkeypatch.setattr(evidence, "thumbnail_of", lambda v: seen.append(v) or thumbnail_of(v))
    load(tmp_path)
    assert len(seen) == decoded


@pytest.mark.parametrize("name", ["atrium", "bonsai", "castle", "fox", "fox_tiny", "lego", "train"])
def test_real_scenes_pass(data_dir, name):
    scene = load(data_dir / "scenes" / name)
    assert_untouched(scene)
    assert float(scene.summary()[-1].split(" lie ")[1].split()[0]) < 0.2


def test_a_thin_cloud_without_colours_is_kept(data_dir, tmp_path):
    points = load(data_dir / "scenes/train", no_scene_check=True).points[::560]
    write_points(tmp_path / "thin.ply", points, 0 * points)
    assert_untouched(load(data_dir / "scenes/train", tmp_path / "thin.ply"))


def test_a_cloud_turned_within_a_symmetric_courtyard_stops(data_dir, tmp_path):
    castle = load(data_dir / "scenes/castle", no_scene_check=True)
    middle = np.median(castle.points, axis=0)
    turned = (castle.points - middle) * [-1, 1, -1] + middle
    write_points(tmp_path / "turned.ply", turned, 255 * castle.colors)
    assert_stops(data_dir / "scenes/castle", "another frame", start_ply=tmp_path / "turned.ply")


def test_wrong_axes_json(data_dir, fox):
    scene = load(data_dir / "cases/wrong_axes_json", eval=False)
    assert_warns(scene, "OpenCV's camera axes")
    assert_same(scene, fox, points=False, warnings=2)


def test_turned_cloud(data_dir):
    scene = load(data_dir / "cases/turned_cloud_z_up")
    assert_warns(scene, "sparse_pc.ply", "left out")
    assert scene.points_path is None


def test_turned_start(data_dir):
    start = data_dir / "cases/turned_start/lidar.ply"
    assert_stops(data_dir / "scenes/fox_tiny", start, "another frame", start_ply=start)


def test_original_photos(data_dir):
    assert_stops(data_dir / "cases/original_photos_smaller", "not those of", "112x200", "109x194")


def test_held_out_photos_are_no_evidence(room, tmp_path, monkeypatch):
    seen, thumbnail_of = [], evidence.thumbnail_of
    monkeypatch.setattr(evidence, "thumbnail_of", lambda v: seen.append(v) or thumbnail_of(v))
    assert load(room.write(tmp_path), eval=True).test_views
    assert seen and not any(view.held_out for view in seen)
