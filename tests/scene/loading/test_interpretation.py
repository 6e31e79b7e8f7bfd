"""Lenses, masks, depth maps and points that a scene has, however its program names them."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from diff_gaussian_rasterization.targets import UNKNOWN_DEPTH
from scene.formats.ply_elements import write_points
from scene.images.lenses import project
from scene.view import Lens
from splatwright.capture.depth_scales import write_depth_scales
from tests.support import rooms
from tests.support.exports import DEPTH_WRITERS
from tests.support.loading import (
    assert_same,
    assert_stops,
    assert_warns,
    camera_of,
    load,
    named,
    planes_of,
)
from tests.support.training import ply_bytes, quick_train

KEEP = np.ones((36, 48), bool)
KEEP[10:20, 14:30] = False


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values) if path.suffix == ".npy" else Image.fromarray(values).save(path)


def write_json_scene(scene, folder, each_frame=lambda name: {}, **keys):
    scene.write_images(folder / "images")
    content = scene.transforms() | keys
    for frame, photo in zip(content["frames"], scene.photos, strict=True):
        frame |= each_frame(photo.name)
    (folder / "transforms.json").write_text(json.dumps(content))
    return folder


def says(scene, *words):
    return any(all(str(word) in line for word in words) for line in scene.summary())


@pytest.mark.parametrize(
    ("keys", "radius"),
    [
        ({"k1": 0.1, "k4": 2}, 0.5 * (1 + 0.1 * 0.5**2 + 2 * 0.5**8)),
        ({"distortion_params": [0, 0, 1, 2, 0, 0]}, 0.5 * (1 + 0.5**6 + 2 * 0.5**8)),
        ({"k4": 2, "k5": 0, "k6": 0}, 0.5 / (1 + 2 * 0.5**2)),
        ({"k4": 2, "camera_model": "FULL_OPENCV"}, 0.5 / (1 + 2 * 0.5**2)),
        ({"model": "opencv_fisheye", "k4": 2}, np.arctan(0.5) * (1 + 2 * np.arctan(0.5) ** 8)),
        ({"model": "kannala-brandt4"}, np.arctan(0.5)),
        ({"model": "lego.blend"}, 0.5),
    ],
)
def test_the_lenses_of_transforms_json(tiny, tmp_path, keys, radius):
    lens = load(write_json_scene(tiny, tmp_path, **keys)).train_views[0].lens
    assert project(lens, *np.array([[0.5], [0], [1]]))[0] == pytest.approx(24 + 52.8 * radius)


@pytest.mark.parametrize("case", ["k4_named", "spectacular_fisheye"])
def test_fox_through_other_lenses(data_dir, fox, case):
    scene = load(data_dir / "cases" / case, eval=False)
    for view, expected in zip(scene.train_views, fox.train_views, strict=True):
        error = camera_of(view).original_image - camera_of(expected).original_image
        error = (error * camera_of(view).alpha_mask)[:, 8:-8, 8:-8]
        assert -10 * error.square().mean().log10() > 28


@pytest.mark.parametrize(
    ("size", "focal", "circle", "count"),
    [((160, 160), 1 / np.pi, 80, 5), ((160, 160), 0.27, 76, 5), ((192, 108), 0.46, np.inf, 3)],
)
def test_a_fisheye_keeps_its_rim(tmp_path, size, focal, circle, count):
    fisheye = rooms.lens(*size, focal, "FISHEYE")
    room = rooms.room_scene(fisheye, count=3)
    rows, columns = np.indices(size[::-1]) + 0.5
    radii = np.hypot(columns - size[0] / 2, rows - size[1] / 2)
    for photo in room.photos:
        photo.pixels = np.maximum(photo.pixels, 40) * (radii <= circle)[..., None]
    scene = load(room.write(tmp_path))
    assert (len(scene.test_views), len(scene.train_views)) == (count, 2 * count)
    assert says(scene, f"3 photos are covered by {3 * count} views")
    photo = room.photos[0]
    points = rooms.surface((photo.rotation.T, photo.position), fisheye)[0][radii < circle - 4]
    covered = np.zeros(len(points), bool)
    for view in scene.test_views:
        camera, face = camera_of(view), view.pinhole_lens
        shown = camera.alpha_mask[0].numpy() > 0
        truth = np.maximum(rooms.photograph((view.rotation.T, view.position), face), 40)
        pixels = 255 * camera.original_image.permute(1, 2, 0).numpy()
        assert pixels[shown].min() > 10, "the black beyond the circle is trained on"
        assert np.corrcoef(pixels[shown, 0], truth[shown, 0])[0, 1] > 0.9
        x, y, z = ((points - view.position) @ view.rotation).T
        places = np.column_stack(project(face, x, y, z))
        inside = np.flatnonzero((z > 0) & ((places >= 0) & (places < face.size)).all(axis=1))
        covered[inside] |= shown[tuple(places[inside].astype(int).T[::-1])]
    assert covered.mean() > 0.98
    assert load(tmp_path, resolution=2).test_views[1].size == pytest.approx(
        np.divide(scene.test_views[1].size, 2), abs=1
    )


@pytest.mark.parametrize(("model", "terms"), [("EUCM", (0.6, 1.1)), ("OPENCV_FISHEYE", (0,) * 4)])
def test_rays_from_behind_stay_on_their_side(model, terms):
    angles = np.radians([80, 90, 100])
    u, _ = project(Lens(9, 9, 1, 1, 0, 0, model, terms), np.sin(angles), 0 * angles, np.cos(angles))
    assert 0 < u[0] < u[1] < u[2]


@pytest.mark.parametrize(
    "name",
    [
        "masks/003.png",
        "MASKS/003.png.png",
        "Mask/003_mask.png",
        "images/003_mask.png",
        "images/003.png.mask.png",
        "images/003.png.png",
    ],
)
@pytest.mark.parametrize("layout", ["colmap", "json"])
def test_masks_in_the_scene_are_used(tiny, tmp_path, clean, name, layout):
    tiny.write(tmp_path) if layout == "colmap" else write_json_scene(tiny, tmp_path)
    save(tmp_path / name, KEEP)
    scene = load(tmp_path)
    assert np.array_equal(planes_of(named(scene, "003.png")).mask > 0, KEEP)
    assert says(scene, "Masks: 1 from", (tmp_path / name).parent, "--no_masks")
    assert not named(load(tmp_path, no_masks=True), "003.png").mask


def test_no_masks_declines_listed_masks_and_excludes_the_flag(tiny, tmp_path):
    save(tmp_path / "m.png", KEEP)
    write_json_scene(tiny, tmp_path, lambda _: {"mask_path": "m.png"})
    assert load(tmp_path).train_views[0].mask
    assert not load(tmp_path, no_masks=True).train_views[0].mask
    assert_stops(tmp_path, "--masks and --no_masks", masks="masks", no_masks=True)


def test_other_pictures_are_not_taken_for_masks(tiny, folder, clean):
    save(folder / "images/003.jpg", tiny.photos[3].pixels)
    assert_same(load(folder), clean, warnings=1)  # of a photo without a pose
    save(folder / "masks/003.png", tiny.photos[3].pixels)
    assert_warns(scene := load(folder), "masks are not used", "not black and white")
    assert not named(scene, "003.png").mask


def test_masks_beside_fox(data_dir):
    for view in load(data_dir / "cases/masks_beside").train_views:
        mask = planes_of(view).mask
        assert not mask[:40].any() and mask[40:].all()


@pytest.mark.parametrize("size", [(50, 37), (25, 19)])
def test_masks_of_the_original_photos_are_never_stretched(tiny, folder, size):
    keep = np.tile(np.arange(size[0]) >= size[0] * 0.2, (size[1], 1))
    save(folder / "masks/003.png", keep)
    if size == (25, 19):
        save(folder / "input/003.png", np.zeros((37, 50), np.uint8))
    assert_stops(folder, "masks/003.png", "before undistortion", masks="masks")
    assert_warns(scene := load(folder), "masks are not used", "before undistortion")
    assert not named(scene, "003.png").mask
    tiny.cameras[1] = ("SIMPLE_RADIAL", 50, 37, (52.8, 25, 18.5, 0.6))
    tiny.write_model(folder / "distorted/sparse/0")
    x, y = np.meshgrid((np.arange(48) - 23.5) / 52.8, (np.arange(36) - 17.5) / 52.8)
    columns = 25 + 52.8 * x * (1 + 0.6 * (x * x + y * y))
    assert np.array_equal(planes_of(named(load(folder), "003.png")).mask > 0, columns >= 10)


def stored_depth(photo, unit, dtype):
    """At half the photo's size, with a hole."""
    depth = photo.depth[1::2, 1::2] / unit
    depth[:8] = 0
    return depth.astype(dtype)


def assert_depth(scene, room):
    camera = camera_of(named(scene, "001.png"))
    expected = 1 / room.photos[1].depth[1::2, 1::2].repeat(2, 0).repeat(2, 1)
    assert np.allclose(camera.invdepthmap[0, 16:], expected[16:], rtol=0.02)
    assert camera.depth_mask[0, 16:].all() and not camera.depth_mask[0, :16].any()
    assert not camera.invdepthmap[0, :16].any()


@pytest.mark.parametrize(
    ("suffix", "unit", "dtype"), [(".png", 0.001, "u2"), (".png", 0.00037, "u2"), (".npy", 1, "f4")]
)
@pytest.mark.parametrize("layout", ["colmap", "folder", "listed"])
def test_depth_in_any_unit_is_used_as_depth(room, tmp_path, layout, suffix, unit, dtype):
    for photo in room.photos:
        save(tmp_path / f"depths/{photo.name[:3]}{suffix}", stored_depth(photo, unit, dtype))
    if layout == "colmap":
        assert "need no scales" in write_depth_scales(room.write(tmp_path), tmp_path / "depths")
    else:
        key = "depth_file_path" if layout == "listed" else "other"
        write_json_scene(room, tmp_path, lambda name: {key: f"depths/{name[:3]}{suffix}"})
    scene = load(tmp_path, depths="" if layout == "listed" else "depths")
    assert_depth(scene, room)
    assert says(scene, "hold depth")


def test_instant_ngps_depth_needs_no_evidence(room, tmp_path):
    for photo in room.photos:
        save(tmp_path / "d" / photo.name, stored_depth(photo, 0.0005, "u2"))
        photo.pixels[:] = 0
    write_json_scene(room, tmp_path, lambda n: {"depth_path": f"d/{n}"}, integer_depth_scale=0.0005)
    assert_depth(load(tmp_path), room)


@pytest.mark.parametrize(
    ("words", "suffix", "make"),
    [
        ("coloured", ".png", lambda z, _: np.dstack([500 / z, 20 * z, 0 * z]).astype("u1")),
        ("no one unit", ".png", lambda z, i: (z * 500 * (1 + i)).clip(0, 65535).astype("u2")),
        ("only from PNG", ".npy", lambda z, _: 1 / z),
    ],
)
def test_maps_that_are_neither_kind_stop(room, tmp_path, words, suffix, make):
    for index, photo in enumerate(room.photos):
        save(tmp_path / f"depths/{photo.name[:3]}{suffix}", make(photo.depth, index))
    assert_stops(room.write(tmp_path), words, depths="depths")


def test_listed_inverse_depth_is_left_out(room, tmp_path):
    for photo in room.photos:
        save(tmp_path / "d" / photo.name, (60000 / photo.depth).astype("u2"))
    scene = load(write_json_scene(room, tmp_path, lambda name: {"depth_file_path": f"d/{name}"}))
    assert_warns(scene, "not used as depth")
    assert not any(view.depth for view in scene.train_views)


@pytest.mark.parametrize("name", DEPTH_WRITERS)
def test_a_phones_depth_is_trained_with(tiny, tmp_path, name):
    DEPTH_WRITERS[name](tiny, tmp_path)
    depth = planes_of(load(tmp_path, eval=False).train_views[0]).inverse_depth.numpy()
    known = depth != np.float32(UNKNOWN_DEPTH)
    assert 0.1 < known.mean() < 0.9
    assert np.median(np.abs(depth[known] - 1 / tiny.photos[0].depth[known])) < 0.01


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_depth_is_trained_with_but_not_where_it_is_unknown(tiny, tmp_path, backend):
    def trained(name, level, **flags):
        save(tmp_path / "depth.png", np.full((36, 48), level, "u2"))
        flags |= {"backend": backend, "iterations": 2, "cap_max": 50}
        quick_train(tmp_path / "scene", tmp_path / name, **flags)
        return ply_bytes(tmp_path / name)

    write_json_scene(tiny, tmp_path / "scene", lambda _: {"depth_file_path": "../depth.png"})
    without = trained("without", 4000, depth_l1_weight_init=0, depth_l1_weight_final=0)
    assert trained("unknown", 0) == without != trained("known", 4000)


def test_fox_in_millimetres_and_as_inverse_depth(data_dir, tmp_path):
    metric = load(data_dir / "cases/depth_millimetres", depths="depths").train_views[0]
    assert metric.depth.metric and metric.depth.scale == 0.001
    folder = shutil.copytree(
        data_dir / "cases/depth_inverse_control", tmp_path / "fox", copy_function=shutil.copyfile
    )
    (folder / "sparse/0").chmod(0o755)
    assert "25 of 25" in write_depth_scales(folder, folder / "depths")
    inverse = load(folder, depths="depths").train_views[0]
    assert not inverse.depth.metric
    ratios = camera_of(metric).invdepthmap / camera_of(inverse).invdepthmap
    assert torch.median((ratios - 1).abs()) < 0.05


@pytest.mark.parametrize(
    ("keys", "to_colmap"),
    [
        ({}, lambda xyz: xyz[:, [1, 0, 2]] * [1, 1, -1]),
        (
            {"applied_transform": [[1, 0, 0, 1], [0, 0, 1, 0], [0, -1, 0, 0]], "applied_scale": 2},
            lambda xyz: (xyz / 2 - [1, 0, 0])[:, [0, 2, 1]] * [1, -1, 1],
        ),
    ],
)
def test_an_old_nerfstudio_scene_has_its_points_in_colmap(tiny, tmp_path, clean, keys, to_colmap):
    write_json_scene(tiny, tmp_path, **keys)
    tiny.points = to_colmap(tiny.points)
    tiny.write_model(tmp_path / "colmap/sparse/0", binary=True)
    scene = load(tmp_path)
    assert np.allclose(scene.points, clean.points, atol=1e-6)
    assert np.array_equal(scene.colors, clean.colors)


def test_a_lone_ply_is_the_start_unless_it_cannot_be(tiny, tmp_path, clean):
    write_points(write_json_scene(tiny, tmp_path) / "Scan 1.PLY", tiny.points, tiny.colors)
    assert np.array_equal(load(tmp_path).points, clean.points)
    write_points(tmp_path / "Scan 1.PLY", tiny.points + 50 * np.eye(3)[2], tiny.colors)
    assert_warns(load(tmp_path), "Scan 1.PLY", "left out")
    (tmp_path / "Scan 1.PLY").write_bytes(b"ply\n")
    assert_warns(load(tmp_path), "Scan 1.PLY", "not used")
    write_points(tmp_path / "sparse_pc.ply", tiny.points, tiny.colors)
    assert np.array_equal(load(tmp_path).points, clean.points)


@pytest.mark.parametrize("case", ["nerfstudio_2023_stated", "unnamed_cloud_init"])
def test_foxs_points_are_found(data_dir, fox, case):
    scene = load(data_dir / "cases" / case, eval=False)
    turn = [[0, 1, 0], [1, 0, 0], [0, 0, -1]] if "2023" in case else np.eye(3)
    assert np.allclose(scene.points, fox.points @ turn, atol=1e-5) and not scene.warnings
    assert np.allclose(scene.train_views[3].position, fox.train_views[3].position @ turn)
