"""Every preset trains the demo's scene, at a small size, to the quality that it reaches today."""

from typing import NamedTuple

import pytest

from arguments.presets import PRESETS
from diff_gaussian_rasterization.native.stepper import NativeStepper
from scene.formats.ply import read_gaussians
from scene.storage.model_folder import ply_path
from splatwright.demo import write_scene
from splatwright.training.run import train
from tests.support.backends import device_for

ITERATIONS = 1200


class Expected(NamedTuple):
    # Floors, a little under the worst of seeds 0 to 3.
    psnr: float
    ssim: float
    # Coarse images save time and the cooldown pays in long runs, so neither raises a score here.
    shrinks: list[int]
    cools_down: bool


EXPECTED = {
    "auto": Expected(28.4, 0.955, [4, 3, 2, 1], True),
    "original": Expected(27.6, 0.95, [1], False),
    "fast": Expected(27.8, 0.947, [4, 3, 2, 1], True),
    "quality": Expected(28.4, 0.955, [4, 3, 2, 1], True),
}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets") / "scene"
    write_scene(folder, views=32, width=64)
    return folder


@pytest.fixture
def shrinks(monkeypatch):
    """Collects the factor by which each plan shrinks the photos."""
    seen, begin = [], NativeStepper.begin

    def noting_begin(stepper, plan):
        seen.append(plan.settings.shrink)
        begin(stepper, plan)

    monkeypatch.setattr(NativeStepper, "begin", noting_begin)
    return seen


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_reaches_its_floor(preset, scene, shrinks, tmp_path):
    expected, last_two = EXPECTED[preset], [ITERATIONS - 1, ITERATIONS]
    run = train(
        source_path=scene,
        model_path=tmp_path,
        preset=preset,
        iterations=ITERATIONS,
        coarse_pixels=1,
        save_iterations=last_two,
        device=str(device_for("cpu")),
        eval=True,
        quiet=True,
    )
    assert run["test_psnr"] >= expected.psnr and run["test_ssim"] >= expected.ssim
    assert list(dict.fromkeys(shrinks)) == expected.shrinks
    before, after = (read_gaussians(ply_path(tmp_path, each)).opacity for each in last_two)
    last_move = (after - before).abs().mean()
    assert (last_move < 3e-4) == expected.cools_down
