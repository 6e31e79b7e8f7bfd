"""--sky, on the ball under a sky that has no points."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from diff_gaussian_rasterization.fused.factory import make_renderer
from scene import backdrop, edits
from scene.formats.ply import read_gaussians
from scene.formats.splats import load_splats
from scene.formats.spz import read_spz, write_spz
from scene.loading.sky import find_sky
from scene.storage.model_folder import ply_path
from splatwright.commands import export
from tests.support.backends import device_for
from tests.support.loading import load
from tests.support.outdoors import HEIGHT, SKY_RADIUS, WIDTH, camera_at, sky
from tests.support.scenes import make_scene, trace
from tests.support.training import ply_bytes, quick_train

RECIPE = {"preset": "auto", "iterations": 200, "cap_max": 6000, "eval": True, "sh_degree": 0}
ZENITH = camera_at((1, 0, 3), (2, 0, 9))


def write_scene(folder, behind=lambda rays: sky(SKY_RADIUS * rays), ground=0.0):
    """Return the folder of a capture by level cameras, with `behind` above the horizon."""
    scene = make_scene(views=16, width=WIDTH, height=HEIGHT, points=600)
    for photo in scene.photos:
        photo.position = photo.position * [1.5, 1.5, 0]
        camera = camera_at(photo.position)
        photo.rotation = camera.world_to_camera[:, :3].T
        x, y = np.meshgrid(np.arange(WIDTH) + 0.5 - camera.cx, np.arange(HEIGHT) + 0.5 - camera.cy)
        rays = np.stack([x, y, np.full_like(x, camera.fx)], -1) @ photo.rotation.T
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        color, depth = trace(photo.position, rays)
        far = np.where(rays[..., 2:] > 0, behind(rays), ground)
        photo.pixels = np.rint(255 * np.where(np.isinf(depth)[..., None], far, color)).astype("u1")
    return scene.write(folder)


def drawn(raw, camera):
    renderer = make_renderer("cpu", raw, torch.device("cpu"))
    return renderer.render(camera, (0, 0, 0), depth_and_alpha=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    device_for("cpu")  # the reference would take minutes
    folder = tmp_path_factory.mktemp("sky")
    quick_train(write_scene(folder / "scene"), folder / "a", **RECIPE, checkpoint_iterations=[110])
    return folder / "a"


@pytest.mark.parametrize(
    ("color", "ground", "is_found", "is_found_if_forced"),
    [
        ((0.4, 0.6, 0.9), 0, True, True),
        ((0.95, 0.95, 0.95), 0, True, True),
        ((0.9, 0.6, 0.4), 0, False, True),  # a sunset
        ((0.85, 0.85, 0.85), 0.7, False, True),  # a white room
        ((0.95, 0.95, 0.95), 0.95, False, False),  # a studio's white wall
    ],
)
def test_what_counts_as_sky(tmp_path, color, ground, is_found, is_found_if_forced):
    scene = load(write_scene(tmp_path, lambda rays: np.array(color), ground))
    found = [
        find_sky(scene.train_views, scene.points, is_forced=forced) for forced in (False, True)
    ]
    assert [bool(each) for each in found] == [is_found, is_found_if_forced]


def test_there_is_no_sky_under_a_roof_of_points(tmp_path):
    scene = load(write_scene(tmp_path))
    roof = np.random.default_rng(0).uniform([-9, -9, 4], [9, 9, 4], (2000, 3))
    assert find_sky(scene.train_views, np.vstack([scene.points, roof])) is None


def test_the_sky_is_far_and_whole(model):
    raw, camera = read_gaussians(ply_path(model, 200)), camera_at((6, 1, 0))
    assert len(raw.xyz) <= RECIPE["cap_max"] and backdrop.find(raw)[0].sum() == backdrop.COUNT
    assert drawn(raw, camera).inverse_depth[0, :10].mean() < 1 / 40
    overhead = drawn(raw, ZENITH)
    assert overhead.alpha.min() > 0.97
    assert (overhead.color.mean((1, 2)) - torch.tensor([0.55, 0.65, 0.85])).abs().max() < 0.1
    assert np.abs(edits.usual_box(raw)).max() < 6


def test_a_run_with_a_sky_resumes_exactly(model, capsys):
    start = model / "chkpnt110.pth"
    quick_train(model.parent / "scene", model.parent / "b", **RECIPE, start_checkpoint=start)
    assert "% of the photos, held at a distance of" in capsys.readouterr().out
    assert ply_bytes(model) == ply_bytes(model.parent / "b")


def test_training_on_from_the_ply_keeps_the_backdrop(model, tmp_path):
    flags = RECIPE | {"iterations": 80, "init_ply": ply_path(model, 200)}
    quick_train(model.parent / "scene", tmp_path, **flags)
    raw = read_gaussians(ply_path(tmp_path, 80))
    assert backdrop.find(raw)[0].sum() == backdrop.COUNT
    assert np.abs(edits.usual_box(raw)).max() < 6


def test_held_out_pixels_play_no_part(model, tmp_path):
    scene = write_scene(tmp_path / "scene")
    for view in load(scene, eval=True).test_views:
        ImageOps.flip(Image.open(view.photo)).save(view.photo)
    quick_train(scene, tmp_path / "b", **RECIPE)
    assert ply_bytes(model) == ply_bytes(tmp_path / "b")


def test_the_backdrop_of_a_vast_scene_stays_closed_in_an_spz(model, tmp_path):
    raw = read_gaussians(ply_path(model, RECIPE["iterations"]))
    is_ball, is_far = backdrop.find(raw)
    factor = 1000 / raw.scaling[is_ball].max().exp()
    raw = raw._replace(xyz=raw.xyz * factor, scaling=raw.scaling + factor.log())
    write_spz(tmp_path / "a.spz", raw)
    read = read_spz(tmp_path / "a.spz")
    assert np.array_equal(backdrop.find(read)[0], is_ball)
    assert (read.xyz - raw.xyz)[~is_far].abs().max() < 0.01


def test_finishing_keeps_the_backdrop(model, tmp_path, monkeypatch):
    monkeypatch.setattr("splatwright.finishing.budget._ROOM_FOR_SKY", 1)
    flags = "--clean --center --scale 3 --max_gaussians 2000 --retrain_steps 10 --device cpu"
    export.main([str(model), "-o", str(tmp_path / "a.spz"), *flags.split()])
    raw = load_splats(tmp_path / "a.spz")
    assert len(raw.xyz) <= 2000 and backdrop.find(raw)[0].sum() == backdrop.COUNT
    assert np.abs(edits.usual_box(raw).mean(0)).max() < 3
