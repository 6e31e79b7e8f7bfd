"""A figure stands in a few photos of the tiny scene."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from arguments.training import resolve
from diff_gaussian_rasterization.cells import SIDE
from diff_gaussian_rasterization.fused.step import StepSettings
from splatwright.training.checkpoint import read_checkpoint
from splatwright.training.learned.passers_by import PassersBy, find_passers_by
from splatwright.training.schedule import Schedule
from tests.support.backends import device_for
from tests.support.scenes import make_scene
from tests.support.training import ply_bytes, quick_train

SPOILED = ("002.png", "003.png", "004.png")
FIGURE = np.s_[16:52, 24:38]
RUN = {"preset": "fast", "iterations": 400, "cap_max": 1500, "checkpoint_iterations": [250, 400]}


def noise(views=8):
    return 0.01 + 0.01 * torch.rand(views, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def test_a_solid_patch_is_found_with_its_holes_and_fainter_parts():
    errors = noise()
    errors[3, 10:50, 20:32] = 0.07
    errors[3, 15:45, 20:32] = 0.3
    errors[3, 30:32, 24:26] = 0.01
    expected = torch.zeros(errors.shape, dtype=torch.bool)
    expected[3, 9:51, 19:33] = True
    assert find_passers_by(errors, 0.006).equal(expected)


def test_specks_lines_faint_patches_and_a_darker_photo_are_kept():
    errors = noise()
    errors[0, ::2, ::2] = errors[1, 20:22] = 0.8
    errors[2, 10:50, 20:40] = 0.1
    errors[3] += 0.2
    assert find_passers_by(errors, 0) is None


def test_slivers_at_the_rim_are_kept_but_a_figure_that_enters_there_is_not():
    errors = noise()
    errors[0, -3:, :4] = errors[1, :3, 10:50] = 0.8
    assert find_passers_by(errors, 0) is None
    errors[2, 20:, :6] = 0.8
    assert find_passers_by(errors, 0)[2, 20:, :6].all()


def test_one_small_patch_does_not_spoil_a_clean_capture_unless_forced():
    errors = noise()
    errors[3, 10:20, 20:30] = 0.3
    assert find_passers_by(errors, 0.006) is None
    assert find_passers_by(errors, 0)[3, 10:20, 20:30].all()


def test_empty_background_does_not_make_every_error_large():
    errors = torch.zeros(4, SIDE, SIDE)
    assert find_passers_by(errors, 0) is None
    errors[:, 20:40, 20:40] = 0.15
    assert find_passers_by(errors, 0) is None


def watcher(views):
    options = resolve({"preset": "fast"})
    size = SimpleNamespace(width=SIDE, height=SIDE)
    named = [SimpleNamespace(name=str(i), pinhole=size) for i in range(views)]
    extra = PassersBy(options, named, Schedule(options.optimization, 1, False), torch.device("cpu"))
    extra.step.values[:] = noise(views)
    return extra


@pytest.mark.parametrize(
    ("done", "width", "found"),
    [
        (400, 40, [0, 0, 0]),
        (500, 40, [1, 1, 1]),
        (1500, 40, [1, 1, 0]),
        (500, 8, [0, 0, 0]),
        (800, 8, [1, 0, 0]),
    ],
)
def test_a_crowd_is_ignored_early_and_with_its_faint_figures(done, width, found):
    extra = watcher(200)
    extra.step.values[::2, 10:40, 10 : 10 + width] = 0.3
    extra.step.values[1, 10:40, 10:30] = 0.11
    extra.step.values[3, 10:40, 10:30] = 0.07
    extra.step.values[5] += 0.1  # only darker
    extra.before_span(done, 6000)
    assert (extra.step.weights[[0, 1, 3], 20, 12] < 255).tolist() == found
    assert extra.step.weights[5].eq(255).all()


@pytest.mark.parametrize(
    ("views", "done", "width", "weight"),
    [
        (8, 200, 8, 0),
        (8, 800, 8, 16),
        (8, 800, 40, 0),
        (8, 2400, 8, 0),
        (80, 400, 8, 16),
        (80, 400, 40, 0),
    ],
)
def test_a_patch_is_tried_only_if_patches_are_rare_and_late_in_few_views(
    views, done, width, weight
):
    extra = watcher(views)
    extra.step.values[::2, 10:40, 10 : 10 + width] = 0.3
    settings = StepSettings(huber_weight=24, dropout=0.1)
    assert extra.suited(settings) == settings
    extra.before_span(max(200, 5 * views), 6000)
    assert extra.suited(settings) == StepSettings(dropout=0.1)
    extra.before_span(done, 6000)
    assert extra.step.weights[0, 20, 12] == weight and extra.step.weights[1].eq(255).all()


@pytest.fixture
def capture():
    device_for("cpu")  # the reference would take minutes
    return make_scene(views=16, width=SIDE, height=SIDE)


def test_the_figure_is_ignored_and_the_run_resumes_exactly(capture, tmp_path, capsys):
    for photo in capture.photos:
        if photo.name in SPOILED:
            photo.pixels[FIGURE] = 255
    scene = capture.write(tmp_path / "scene")
    quick_train(scene, tmp_path / "a", passers_by=True, **RUN)
    assert "Passers-by: ignored" in capsys.readouterr().out
    for name, (_, weights) in (
        read_checkpoint(tmp_path / "a/chkpnt400.pth").extras["passers_by"].items()
    ):
        ignored = weights == 0
        if name in SPOILED:
            assert ignored[FIGURE].float().mean() > 0.9 and ignored.float().mean() < 0.2
        else:
            assert not ignored.any()
    start = tmp_path / "a/chkpnt250.pth"
    quick_train(scene, tmp_path / "b", passers_by=True, start_checkpoint=start, **RUN)
    assert ply_bytes(tmp_path / "a") == ply_bytes(tmp_path / "b")


def test_a_clean_capture_trains_to_the_same_bytes(capture, tmp_path, capsys):
    scene = capture.write(tmp_path / "scene")
    quick_train(scene, tmp_path / "off", passers_by=False, **RUN)
    quick_train(scene, tmp_path / "on", **RUN)
    assert "Passers-by: none found" in capsys.readouterr().out
    assert ply_bytes(tmp_path / "on") == ply_bytes(tmp_path / "off")
