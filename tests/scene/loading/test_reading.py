"""Later commands read a scene as the model's run did."""

import json
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diff_gaussian_rasterization.geometry import covariance_matrices
from scene.formats.ply_elements import write_points
from scene.formats.splats import load_splats
from scene.loading import agreement, interpretation, load_scene
from scene.storage.model_folder import RECORD_FILE, ply_path
from splatwright.commands import render
from splatwright.training.run import train
from tests.support.loading import assert_stops, load, views_of
from tests.support.rooms import lens, room_scene
from tests.support.scenes import make_scene
from tests.support.training import ply_bytes, quick_train

# What release 6882921 wrote for `write_mixed_scene`, with train.py --eval --sh_degree 0
# --iterations 8 --checkpoint_iterations 2 --cap_max 40 --device cpu, and then render.py.
RELEASED_MODEL = Path(__file__).with_name("model_of_6882921.zip")


def write_mixed_scene(folder):
    """A scene with each thing that release 6882921 read otherwise."""
    tiny = make_scene(views=4, width=32, height=24, points=60)
    tiny.write_images(folder / "images")
    content = tiny.transforms()
    lenses = [
        {"camera_model": "OPENCV_FISHEYE", "fl_x": 12, "fl_y": 12},
        {"k1": 0.1, "k4": 0.9},
        {"model": "OPENCV_FISHEYE", "k1": -0.3},
        {"depth_file_path": "depth.png"},
    ]
    content["frames"] = [frame | lens for frame, lens in zip(content["frames"], lenses)]
    (folder / "transforms.json").write_text(json.dumps(content))
    Image.fromarray(np.full((24, 32), 4000, "u2")).save(folder / "depth.png")
    write_points(folder / "cloud.ply", tiny.points, tiny.colors)
    (folder / "masks").mkdir()
    Image.fromarray(np.tile(np.arange(32) > 15, (24, 1))).save(folder / "masks/003.png")
    return folder


def pictures(model):
    paths = [*model.glob("*/ours_8/gt/*.png"), *model.glob("*/ours_8/renders/*.png")]
    return {path.relative_to(model): np.asarray(Image.open(path), int) for path in paths}


def test_a_model_of_the_release_renders_and_resumes_as_it_trained(tmp_path):
    scene, model = write_mixed_scene(tmp_path / "scene"), tmp_path / "model"
    with zipfile.ZipFile(RELEASED_MODEL) as archive:
        archive.extractall(model)
    before, trained = pictures(model), load_splats(ply_path(model, 8))
    for name in before:
        (model / name).unlink()

    def assert_renders_as_before():
        render.main(["-m", str(model), "-s", str(scene), "--device", "cpu"])
        after = pictures(model)
        assert len(before) == 8 and after.keys() == before.keys()
        assert all(np.abs(after[name] - before[name]).max() <= 1 for name in before)

    assert_renders_as_before()
    for path in (ply_path(model, 8), model / "run.json"):
        path.unlink()
    train(model_path=model, source_path=scene, resume=True)
    resumed = load_splats(ply_path(model, 8))
    for values, expected in zip(resumed[:-1], trained[:-1], strict=True):
        assert np.allclose(values, expected, atol=1e-4)
    # A round Gaussian turns by rounding noise, which Adam scales up, so shapes are compared.
    shapes = [
        covariance_matrices(raw.scaling.exp(), raw.rotation / raw.rotation.norm(dim=1)[:, None])
        for raw in (resumed, trained)
    ]
    assert np.allclose(*shapes, rtol=0, atol=1e-4 * float(shapes[1].max()))
    assert_renders_as_before()  # now by the record that resuming wrote

    today = load(scene)
    assert len(views_of(today)) > 4 and len(today.points) == 60
    assert today.train_views[-1].mask and today.train_views[-1].depth
    summary = quick_train(scene, tmp_path / "new", eval=True, init_ply=str(ply_path(model, 8)))
    assert summary["test_views"] == len(today.test_views) > 1


def test_corrections_are_repeated_without_judging_again(room, tmp_path, monkeypatch, capsys):
    truth = [photo.rotation for photo in room.photos]
    write_points(tmp_path / "start.ply", room.points[::3] * [1, -1, -1], room.colors[::3])
    room.points = 1000 * room.points
    for photo in room.photos:
        photo.rotation = photo.rotation * [1, -1, -1]
    scene, model = room.write(tmp_path / "scene"), tmp_path / "model"
    (scene / "depths").mkdir()
    for photo in room.photos:
        Image.fromarray((700 * photo.depth).astype("u2")).save(scene / "depths" / photo.name)
    flags = {"depths": "depths", "init_ply": str(tmp_path / "start.ply"), "resolution": 4}

    quick_train(scene, model, dry_run=True, **flags)
    said = "".join(capsys.readouterr())
    for words in ("OpenGL's", "(0.001 x, 0.001 y", "(x, -y, -z)", "hold depth", "matched corners"):
        assert words in said
    assert not model.exists()

    quick_train(scene, model, checkpoint_iterations=[2], **flags)
    expected = ply_bytes(model)
    monkeypatch.delattr(agreement.Judge, "__init__")
    for path in (ply_path(model, 4), model / "run.json"):
        path.unlink()
    train(model_path=model, resume=True)
    assert ply_bytes(model) == expected
    again = load(scene, trained_model=model, eval=False)
    assert np.allclose([view.rotation for view in again.train_views], truth)


def test_masks_that_came_after_the_run_are_not_its_masks(folder, tmp_path):
    load(folder).write_inputs(tmp_path / "plain")
    (folder / "Masks").mkdir()
    Image.new("1", (48, 36)).save(folder / "Masks/000.png")
    load(folder).write_inputs(tmp_path / "masked")
    assert not load(folder, trained_model=tmp_path / "plain").test_views[0].mask
    assert load(folder, trained_model=tmp_path / "masked").test_views[0].mask
    assert not load(folder, trained_model=tmp_path / "masked", no_masks=True).test_views[0].mask
    (folder / "Masks/000.png").unlink()
    assert_stops(folder, "another mask", trained_model=tmp_path / "masked")


def test_a_fisheyes_faces_are_those_of_the_run(tmp_path, monkeypatch):
    room = room_scene(lens(64, 64, 0.3, "FISHEYE"), count=3)
    for photo in room.photos:
        photo.pixels = photo.pixels * (np.hypot(*np.indices((64, 64)) - 31.5) < 30)[..., None]
    scene = room.write(tmp_path / "scene")
    quick_train(scene, tmp_path / "model", eval=True)
    faces = [view.face for view in load(scene).test_views]
    assert len(faces) == 5 and 0.4 < faces[0].circle < 30 / 64
    monkeypatch.delattr(interpretation, "image_circle")
    assert [view.face for view in load(scene, trained_model=tmp_path / "model").test_views] == faces
    render.main(["-m", str(tmp_path / "model"), "--skip_train", "--device", "cpu"])
    assert len(list(tmp_path.glob("model/test/ours_4/renders/*.png"))) == 5


def test_points_that_came_after_the_run_are_not_its_start(tmp_path):
    scene = write_mixed_scene(tmp_path / "scene")
    (scene / "cloud.ply").rename(tmp_path / "cloud.ply")
    first = load(scene)
    first.write_inputs(tmp_path / "model")
    (tmp_path / "cloud.ply").rename(scene / "cloud.ply")
    args = Namespace(source_path=scene, eval=True)
    resumed = load_scene(args, earlier_run=(tmp_path / "model", "resume"))
    assert np.array_equal(resumed.points, first.points) and len(load(scene).points) == 60


@pytest.mark.parametrize(
    "damage",
    [{"poses": "x"}, {"points_matrix": [0] * 9}, {"depth_scale": "1"}, {"masks": 1}, {"more": 1}],
)
def test_a_damaged_reading_is_named(folder, tmp_path, damage):
    load(folder).write_inputs(tmp_path)
    record = json.loads((tmp_path / RECORD_FILE).read_text())
    (tmp_path / RECORD_FILE).write_text(
        json.dumps(record | {"reading": record["reading"] | damage})
    )
    assert_stops(folder, RECORD_FILE, "damaged", trained_model=tmp_path)
