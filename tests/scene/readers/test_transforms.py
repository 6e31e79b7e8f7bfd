import json

import numpy as np
import pytest
from PIL import Image

from scene.formats.ply_elements import write_points
from tests.support.loading import (
    assert_same,
    assert_stops,
    assert_warns,
    camera_of,
    edit,
    lens_of,
    load,
    named,
    views_of,
)

LENS_KEYS = ["fl_x", "fl_y", "cx", "cy", "w", "h"]


@pytest.fixture
def content(tiny, tmp_path):
    tiny.write_images(tmp_path / "images")
    write_points(tmp_path / "cloud.ply", tiny.points, tiny.colors)
    return {**tiny.transforms(), "ply_file_path": "cloud.ply"}


@pytest.fixture
def save(tmp_path, content):
    def write(encode=lambda text: text.encode()):
        (tmp_path / "transforms.json").write_bytes(encode(json.dumps(content, indent=1)))
        return tmp_path

    return write


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_blender(tiny, tmp_path, clean, suffix):
    for path in tiny.write_blender(tmp_path).glob("*.json"):
        edit(path, '",', f'{suffix}",')
    scene = load(tmp_path)
    assert_same(scene, clean, points=False)
    assert [camera.name for camera in scene.test_views] == ["000", "008"]
    assert scene.points.shape == (100_000, 3) and np.abs(scene.points).max() == pytest.approx(
        1.3, 1e-4
    )
    assert np.allclose(scene.colors, 127 / 255)
    names = [camera.name for camera in load(tmp_path, eval=False).train_views]
    assert names[-3:] == ["011", "000", "008"]


def test_blender_stems_that_collide_get_unique_names(tiny, tmp_path):
    tiny.photos[0].name, tiny.photos[1].name = "test/r_0.png", "train/r_0.png"
    tiny.photos[8].name = tiny.photos[2].name
    names = [camera.name for camera in views_of(load(tiny.write_blender(tmp_path)))]
    assert names[:4] == ["test/r_0", "002 (2)", "train/r_0", "002"]


def test_without_a_test_file_eval_says_how_it_holds_out(tiny, tmp_path):
    (tiny.write_blender(tmp_path) / "transforms_test.json").unlink()
    assert load(tmp_path, eval=False).warnings == []
    scene = load(tmp_path)
    assert [camera.name for camera in scene.test_views] == ["001", "010"]
    assert_warns(scene, "every 8th view")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"// by hand\n{text} /* [ */".encode(),
        lambda text: text.replace("images/", ".\\\\images\\\\").encode(),
        lambda text: text.replace("images/", "C:\\\\Users\\\\me\\\\images\\\\").encode(),
        lambda text: text.replace("images/", "/home/me/scan/Images/").encode(),
        lambda text: json.dumps(json.loads(text, parse_float=str, parse_int=str)).encode(),
    ],
)
def test_one_file_in_any_spelling(save, content, clean, encode):
    content["frames"].reverse()
    assert_same(load(save(encode)), clean, warnings=1)


def test_absolute_paths_without_a_suffix(tiny, save, content, clean, tmp_path_factory):
    tiny.write_images(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    for frame, photo in zip(content["frames"], tiny.photos):
        frame["file_path"] = str(elsewhere / photo.name.removesuffix(".png"))
    assert_same(load(save()), clean, warnings=1)


def test_the_file_itself_may_be_named(save, clean):
    path = (save() / "transforms.json").rename(save() / "scan.json")
    assert_same(load(path), clean, warnings=1)


def test_a_frames_values_win(save, content, clean):
    for frame in content["frames"]:
        frame.update({key: content[key] for key in LENS_KEYS})
    content.update(dict.fromkeys(LENS_KEYS, 7), camera_angle_x=0.1)
    assert_same(load(save()), clean, warnings=1)


def test_focal_length_as_degrees_and_scaled_or_short_matrices(save, content, clean):
    content["x_fov"] = np.degrees(2 * np.arctan(24 / content["fl_x"]))
    for key in LENS_KEYS:
        del content[key]
    for frame in content["frames"]:
        frame["transform_matrix"] = (frame["transform_matrix"] * np.array([3, 3, 3, 1]))[
            :3
        ].tolist()
    assert_same(load(save()), clean, warnings=1)


@pytest.mark.parametrize(
    ("keys", "model", "terms"),
    [
        ({"k1": 0.1, "p2": 0.01}, "FULL_OPENCV", (0.1, 0, 0, 0.01)),
        (
            {"distortion_params": [0.1, 0.2, 0.3, 0, 0.01, 0.02]},
            "FULL_OPENCV",
            (0.1, 0.2, 0.01, 0.02, 0.3),
        ),
        ({"is_fisheye": True, "k3": 0.1}, "THIN_PRISM_FISHEYE", (0, 0, 0, 0, 0.1)),
        ({"camera_model": " opencv_fisheye "}, "THIN_PRISM_FISHEYE", ()),
    ],
)
def test_distortion(save, content, keys, model, terms):
    content["frames"][1].update(keys)
    scene = load(save())
    lens = named(scene, "001.png").lens
    assert (lens.model, lens.terms) == (model, terms + (0,) * (8 - len(terms)))
    assert named(scene, "002.png").lens.model == "PINHOLE"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"transform_matrix": np.eye(3).tolist()}, ["frame 2", "transform_matrix", "3x3"]),
        ({"transform_matrix": None}, ["frame 2", "transform_matrix"]),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, ["002.png", "mirrored"]),
        ({"transform_matrix": np.tri(4).tolist()}, ["frame 2", "last row"]),
        ({"file_path": 3}, ["frame 2", "file_path"]),
        ({"fl_x": "n/a"}, ["frame 2", "fl_x"]),
        ({"w": "1,920"}, ["frame 2", "w must be a whole number"]),
        ({"fl_x": 0}, ["frame 2", "focal length 0"]),
        ({"cx": float("nan")}, ["frame 2", "cx"]),
        ({"camera_angle_x": 50}, ["frame 2", "camera_angle_x"]),
        ({"camera_model": "ORTHO"}, ["frame 2", "ORTHO"]),
        ({"mask_path": "gone.png"}, ["mask_path", "gone.png"]),
    ],
)
def test_a_broken_frame(save, content, change, words):
    content["frames"][2].update(change)
    assert_stops(save(), "transforms.json", *words)


def test_no_focal_length_and_broken_json(save, content):
    del content["fl_x"], content["fl_y"]
    assert_stops(save(), "transforms.json", "frame 0", "fl_x", "camera_angle_x")
    broken = save(lambda text: text.replace('"h"', "h").encode())
    assert_stops(broken, "transforms.json, line 5")
    assert_stops(save(lambda text: text[:6].encode()), "line 2", "Unterminated string.")


def test_split_lists(save, content):
    files = [frame["file_path"] for frame in content["frames"]]
    content.update(train_filenames=files[:7], val_filenames=[f"./{files[9]}"])
    scene = load(save())
    assert [camera.name for camera in scene.test_views] == ["009.png"]
    assert len(scene.train_views) == 7
    assert_warns(scene, "4 frames")
    content["test_filenames"] = ["images/other.png"]
    assert_stops(save(), "test_filenames", "other.png")


def test_masks_of_nerfstudio_and_instant_ngp(save, content, tmp_path):
    left = np.tile(np.arange(48) < 10, (36, 1))
    Image.fromarray(left).save(tmp_path / "m.png")
    Image.fromarray(left).save(tmp_path / "images/dynamic_mask_002.png")
    content["frames"][1]["mask_path"] = "m.png"
    scene = load(save())
    assert np.array_equal(camera_of(named(scene, "001.png")).alpha_mask[0], left)
    assert np.array_equal(camera_of(named(scene, "002.png")).alpha_mask[0], ~left)


def test_ignored_keys_are_named(save, content):
    content["ply_file_path"] = "gone.ply"
    content["frames"][0]["depth_file_path"] = "depth.png"
    scene = load(save())
    assert_warns(scene, "ignoring ply_file_path", "gone.ply")
    assert_warns(scene, "depth.png", "missing", "no depth loss")
    assert scene.points_path.name == "cloud.ply"


def test_only_instant_ngp_may_lose_photos(save, content, tmp_path):
    (tmp_path / "images/003.png").unlink()
    assert_stops(save(), tmp_path / "images/003.png", "1 of the 12")
    for frame in content["frames"]:
        frame["sharpness"] = 30
    scene = load(save())
    assert len(views_of(scene)) == 11
    assert_warns(scene, "003.png", "1 of the 12")


def test_a_folder_of_smaller_copies(tiny, save, content, tmp_path):
    for photo in tiny.photos:
        photo.pixels = photo.pixels[::2, ::2]
    tiny.write_images(tmp_path / "images_2")
    camera = load(save(), images="images_2").train_views[0]
    assert lens_of(camera) == pytest.approx((24, 18, 26.4, 26.4, 12, 9))
    del content["w"]
    assert_stops(save(), "needs w and h", images="images_2")
