"""Appearance and pose refinement in whole runs, and the scores that they bring."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from arguments.training import resolve
from diff_gaussian_rasterization.appearance import TERMS, apply_appearance
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fitting import Equations
from diff_gaussian_rasterization.poses import corrected_poses
from scene.errors import UserError
from scene.images.decoding import read_header
from scene.readers import read_dataset
from scene.readers.cameras_json import read_views
from splatwright.commands import metrics, render
from splatwright.evaluation.appearances import Appearances, exif_stops
from splatwright.evaluation.saved_model import SavedModel
from splatwright.training.learned import fitted, poses
from splatwright.training.learned.appearance import Appearance
from splatwright.training.schedule import Schedule
from tests.support.ranks import succeed
from tests.support.scenes import make_scene
from tests.support.training import ply_bytes, quick_train

VIEWS = 25
HELD_OUT = np.arange(VIEWS) % 8 == 0
STOPS = np.random.default_rng(0).uniform(-1, 1, VIEWS)
BOTH = {"preset": "original", "appearance": True, "refine_poses": True, "eval": True}
SHORT = BOTH | {"iterations": 140}
LONG = BOTH | {"preset": "fast", "iterations": 1500, "cap_max": 800}


@pytest.fixture
def short_rounds(monkeypatch):
    shorten_rounds(monkeypatch)


def shorten_rounds(patch):
    patch.setattr(fitted, "LEAST_ROUND", 1)
    patch.setattr(fitted, "FIRST_MEASURED", 1)


def exif_of(stops):
    exif = Image.Exif()
    tags = ExifTags.Base
    settings = {tags.ExposureTime: 2**stops / 100, tags.ISOSpeedRatings: 200, tags.FNumber: 4.0}
    exif[ExifTags.IFD.Exif] = settings
    return exif


def change_photos(scene, change):
    """`change(index, pixels)` returns the new pixels, and the EXIF."""
    for index, path in enumerate(sorted((scene / "images").iterdir())):
        with Image.open(path) as image:
            pixels, exif = change(index, np.asarray(image, float))
        Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(path, exif=exif)


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """Each photo has its own exposure, which EXIF tells, and the training poses are off."""
    folder, scene = tmp_path_factory.mktemp("flawed"), make_scene(VIEWS, points=600)
    errors = np.random.default_rng(1).normal(0, 0.025, (VIEWS, 7)) * ~HELD_OUT[:, None]
    for photo, turn in zip(
        scene.photos, corrected_poses(np.eye(3, 4)[None].repeat(VIEWS, 0), errors), strict=True
    ):
        photo.rotation = photo.rotation @ turn[:, :3]
    scene.write(folder)
    change_photos(folder, lambda i, pixels: (0.7 * pixels * 2 ** (STOPS[i] / 2), exif_of(STOPS[i])))
    return folder


@pytest.fixture(scope="module")
def trained(flawed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(poses, "LEAST_ZOOM", (0, 0))  # so that the focal length changes too
        summary = quick_train(flawed, folder, **LONG)
    return folder, summary


def terms_in(folder):
    photos = json.loads((folder / "appearance.json").read_text())["photos"]
    return np.array([photo["terms"] for photo in photos.values()])


def cameras_in(folder):
    return sorted(read_views(folder / "cameras.json"), key=lambda view: view.name)


def renders_in(folder):
    render.main(["-m", str(folder), "--device", "cpu", "--skip_train"])
    return [path.read_bytes() for path in sorted(folder.glob("test/*/renders/*"))]


def test_exposures_are_found_with_a_mean_of_zero_and_predicted_from_exif(trained):
    folder, summary = trained
    terms = terms_in(folder)
    assert np.abs(terms[:, :13].mean(axis=0)).max() < 1e-12
    stops = STOPS[~HELD_OUT]
    np.testing.assert_allclose(terms[:, 0], (stops - stops.mean()) / 2, atol=0.06)
    assert summary["test_psnr_ply"] + 1 < summary["test_psnr"] <= summary["test_psnr_fitted"]


def test_exposures_are_found_without_exif(flawed, tmp_path, monkeypatch):
    monkeypatch.setattr("scene.images.decoding._stops", lambda _: None)
    quick_train(flawed, tmp_path, **LONG | {"iterations": 700})
    assert np.corrcoef(terms_in(tmp_path)[:, 0], STOPS[~HELD_OUT])[0, 1] > 0.9


def test_poses_come_closer_to_the_truth_and_keep_the_inputs_frame(trained, flawed):
    given, refined = read_dataset(flawed, "images").views, cameras_in(trained[0])
    true = np.array([photo.rotation for photo in make_scene(VIEWS).photos])
    before, after = (np.array([view.rotation for view in each]) for each in (given, refined))
    assert np.linalg.norm(after - true) < 0.8 * np.linalg.norm(before - true)
    assert np.allclose(after[HELD_OUT], before[HELD_OUT], atol=1e-12)
    shifts = np.array(
        [new.position - old.position for old, new in zip(given, refined, strict=True)]
    )
    assert np.linalg.norm(shifts.mean(axis=0)) < 0.1 * np.linalg.norm(shifts, axis=1).mean()
    assert len({view.zoom for view in refined}) == 1  # held-out views share the lens


def test_a_clean_capture_is_left_as_it_is(tmp_path):
    quick_train(make_scene(VIEWS, points=600).write(tmp_path / "scene"), tmp_path / "model", **LONG)
    assert np.abs(terms_in(tmp_path / "model")).max() < 0.03
    for photo, view in zip(make_scene(VIEWS).photos, cameras_in(tmp_path / "model"), strict=True):
        np.testing.assert_allclose(view.rotation, photo.rotation, atol=1e-9)
        assert (view.zoom or 1) == 1


def test_later_commands_use_the_refined_cameras_and_give_the_same_scores(trained):
    folder, summary = trained
    scene = SavedModel.in_folder(folder, -1, {}).scene()  # which checks the record
    loaded = {view.name: view.pinhole for view in scene.train_views + scene.test_views}
    for view in cameras_in(folder):
        assert view.zoom != 1 and loaded[view.name].fx == pytest.approx(view.pinhole.fx)
        np.testing.assert_allclose(loaded[view.name].world_to_camera, view.pinhole.world_to_camera)
    renders_in(folder)
    metrics.main(["-m", str(folder), "--skip_lpips", "--device", "cpu"])
    (results,) = json.loads((folder / "results.json").read_text()).values()
    for name in ("PSNR", "PSNR_ply", "PSNR_fitted"):
        assert results[name] == pytest.approx(summary[f"test_{name.lower()}"], abs=0.01)


@pytest.mark.usefixtures("short_rounds")
def test_no_pixel_of_a_held_out_photo_reaches_its_render(flawed, tmp_path):
    other = shutil.copytree(flawed, tmp_path / "other")
    change_photos(
        other, lambda i, pixels: (255 - pixels if HELD_OUT[i] else pixels, exif_of(STOPS[i]))
    )
    scores = [
        quick_train(scene, tmp_path / name, **SHORT)["test_psnr"]
        for scene, name in ((flawed, "a"), (other, "b"))
    ]
    assert scores[0] > scores[1] + 3
    assert renders_in(tmp_path / "a") == renders_in(tmp_path / "b") != []


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.usefixtures("short_rounds")
def test_a_run_resumes_exactly_within_a_round_and_at_its_end(flawed, tmp_path, batch_size):
    flags = SHORT | {"batch_size": batch_size}
    quick_train(flawed, tmp_path / "whole", **flags, checkpoint_iterations=[42, 50])
    for iteration in (42, 50):
        start = tmp_path / f"whole/chkpnt{iteration}.pth"
        quick_train(flawed, tmp_path / str(iteration), **flags, start_checkpoint=start)
        assert ply_bytes(tmp_path / str(iteration)) == ply_bytes(tmp_path / "whole")
        for name in ("cameras.json", "appearance.json"):
            assert len({(tmp_path / f / name).read_text() for f in ("whole", str(iteration))}) == 1


def test_a_finished_run_goes_on_from_its_own_files(trained, flawed, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "copy")
    quick_train(flawed, folder, preset="fast", resume=True, iterations=1501, refine_poses=False)
    np.testing.assert_allclose(terms_in(folder), terms_in(trained[0]), atol=1e-9)
    for old, new in zip(cameras_in(trained[0]), cameras_in(folder), strict=True):
        matrices = (view.pinhole.world_to_camera for view in (old, new))
        np.testing.assert_allclose(*matrices, atol=1e-5)
        assert old.zoom == pytest.approx(new.zoom)


def train_with_short_rounds(scene, folder):
    shorten_rounds(pytest.MonkeyPatch())
    quick_train(scene, folder, **SHORT, batch_size=2)


@pytest.mark.usefixtures("short_rounds")
def test_two_ranks_learn_what_one_does(flawed, tmp_path):
    quick_train(flawed, tmp_path / "one", **SHORT, batch_size=2)
    succeed(2, tmp_path, train_with_short_rounds, flawed, tmp_path / "two")
    np.testing.assert_allclose(terms_in(tmp_path / "two"), terms_in(tmp_path / "one"), atol=0.01)
    for one, two in zip(cameras_in(tmp_path / "one"), cameras_in(tmp_path / "two"), strict=True):
        np.testing.assert_allclose(one.rotation, two.rotation, atol=2e-3)


@pytest.mark.usefixtures("short_rounds")
def test_the_reference_back_end_runs_both(flawed, tmp_path):
    quick_train(flawed, tmp_path, **SHORT | {"iterations": 45}, resolution=8, backend="reference")
    assert terms_in(tmp_path)[:, 1:].any()


def test_exposure_takes_the_place_of_a_presets_appearance_but_not_of_a_typed_one(flawed, tmp_path):
    quick_train(flawed, tmp_path, preset="fast", exposure=True)
    assert not (tmp_path / "appearance.json").exists()
    with pytest.raises(UserError, match="--exposure and --appearance"):
        quick_train(flawed, tmp_path, appearance=True, exposure=True)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("appearance.json", '"version": 1', '"version": 2'),
        ("appearance.json", '"terms": [', '"terms": [1, '),
        ("appearance.json", '"readings": {', '"readings": {"x": 1e999, '),
        ("cameras.json", '"refined_zoom": ', '"refined_zoom": -'),
    ],
)
def test_a_damaged_file_is_named(trained, tmp_path, name, old, new):
    path = shutil.copytree(trained[0], tmp_path / "copy") / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=name):
        renders_in(path.parent)


def predicted_share(trained, exposures, readings=()):
    """The share of held-out exposures that is predicted, for 200 views without EXIF."""
    some = cameras_in(trained[0])
    places = np.random.default_rng(0).normal(size=(len(exposures), 3))
    views = [replace(some[0], name=f"{i}.jpg", position=place) for i, place in enumerate(places)]
    rows, held_out = np.outer(exposures, np.eye(TERMS)[0]), np.arange(len(views)) % 8 == 4
    training = [view for view, held in zip(views, held_out, strict=True) if not held]
    by_name = {f"{i}.jpg": reading for i, reading in enumerate(readings)}
    known = Appearances(training, rows[~held_out], exif_stops(training), readings=by_name)
    found = np.array([known.values_of(view)[0] for view in views[4::8]])
    return 1 - np.square(found - exposures[4::8]).sum() / np.square(exposures[4::8]).sum(), found


def test_drift_is_predicted_and_noise_is_not(trained):
    assert predicted_share(trained, np.sin(np.arange(200) / 7))[0] > 0.99
    noise = np.random.default_rng(2).normal(size=200)
    assert np.abs(predicted_share(trained, noise)[1]).max() < 1e-9


def test_beside_a_spike_in_exposure_the_steady_neighbour_counts_more(trained):
    exposures = np.sin(np.arange(200) / 7) / 10
    exposures[3::8] += np.random.default_rng(1).normal(size=25)  # just before each held-out view
    plain_mean = (exposures[3::8] + exposures[5::8]) / 2
    found = predicted_share(trained, exposures)[1]
    errors = [np.abs(each - exposures[4::8]).mean() for each in (found, plain_mean)]
    assert errors[0] < errors[1] / 3


def test_exposure_that_follows_the_meter_is_predicted_however_it_jumps(trained):
    readings = np.random.default_rng(3).normal(size=200)
    assert predicted_share(trained, -readings / 2, readings)[0] > 0.99
    assert predicted_share(trained, -readings / 2)[0] < 0.1
    noise = np.random.default_rng(2).normal(size=200)
    assert np.abs(predicted_share(trained, noise, readings)[1]).max() < 1e-9


def test_the_meter_reads_the_middle_of_the_model_in_every_view(trained):
    saved = json.loads((trained[0] / "appearance.json").read_text())["readings"]
    model = SavedModel.in_folder(trained[0], -1, {})
    renderer, scene, wanted = model.renderer(choose()), model.scene(), {}
    for view in scene.train_views + scene.test_views:
        middle = renderer.render(view.pinhole, model.background).color[:, 14:22, 19:29]
        wanted[view.name] = np.log2(float(middle.pow(2.2).mean()) + 1e-3) / 2.2
    expected = np.array([wanted[name] for name in saved])
    assert len(saved) == VIEWS and expected.std() > 0.03
    np.testing.assert_allclose([*saved.values()], expected - expected.mean(), atol=0.002)


def test_a_meter_without_memory_does_not_cost_the_model(flawed, tmp_path, monkeypatch):
    meter = Mock(side_effect=torch.cuda.OutOfMemoryError)
    monkeypatch.setattr("splatwright.training.learned.appearance.meter_readings", meter)
    quick_train(flawed, tmp_path, **SHORT | {"iterations": 30})
    assert meter.called and (tmp_path / "point_cloud/iteration_30/point_cloud.ply").is_file()


def test_no_pattern_of_tones_grows_where_the_gaussians_follow_it(trained):
    some = cameras_in(trained[0])[0]
    circle = np.exp(2j * np.pi * np.arange(200) / 200)
    views = [replace(some, name=str(z), position=np.array([z.real, z.imag, 0])) for z in circle]
    options = resolve({"preset": "fast"})
    schedule = Schedule(options.optimization, 1, False)
    appearance = Appearance(options, views, schedule, torch.device("cpu"))
    terms = np.random.default_rng(0).normal(size=(len(views), 13))
    spreads = []
    for _ in range(30):
        appearance._give_back(terms, 0.7)
        spreads.append(terms[:, 3:].std())
    assert (np.diff(spreads) < 0).all()


def test_a_long_run_ends_with_the_vignetting_of_a_usual_one(trained):
    views, found = cameras_in(trained[0]), []
    curvature = np.tile(np.eye(15), (len(views), 1, 1))
    for iterations in (30_000, 120_000):
        options = resolve({"preset": "auto", "iterations": iterations})
        schedule = Schedule(options.optimization, 1, False)
        appearance = Appearance(options, views, schedule, torch.device("cpu"))
        values = np.zeros((len(views), 15))
        for _ in range(20):  # photos whose corners are darker by 0.2 stops
            pull = (-0.2 * np.eye(15)[13] - values) * (np.arange(15) >= 13)
            error = np.full(len(views), 0.15)
            appearance.solve(values, Equations(curvature, pull, error), iterations)
        found.append(values[0, 13])
    assert found[0] < -0.15 and found[1] == pytest.approx(found[0])


def test_vignetting_has_a_mean_gain_of_one(trained):
    view = cameras_in(trained[0])[0]
    rows = np.array([[0] * 13 + [-0.8, -0.3]])
    values = Appearances([view], rows, np.array([np.nan])).values_of(view)
    gains = apply_appearance(torch.ones(3, 360, 480), values)
    assert gains.mean() == pytest.approx(1, abs=1e-4) and gains[0, 0, 0] < 0.7


def test_drone_photos_give_their_settings(data_dir):
    photo = next((data_dir / "captures/caliterra").rglob("IMG_9355.jpg"))
    assert read_header(photo).stops == pytest.approx(np.log2(0.001 * 100 / 4**2))
