"""train() with a loss, a density rule and a callback of the caller's."""

import os
import signal

import pytest
import torch

from diff_gaussian_rasterization.fused.raw import OPACITY
from scene.errors import UserError
from scene.formats.ply import read_gaussians
from scene.storage.model_folder import ply_path
from splatwright.training.density import rows
from splatwright.training.density.mcmc import Mcmc
from splatwright.training.density.strategy import Strategy
from splatwright.training.interrupts import Interrupted
from splatwright.training.run import train
from tests.support.backends import device_for, every_backend
from tests.support.ranks import succeed
from tests.support.scenes import write_scene
from tests.support.splats import relative_error
from tests.support.training import BUSY, built_in_loss, ply_bytes, quick_train

STILL = {"iterations": 12, "random_background": True, "batch_size": 2}


def with_depth(inputs):
    return (inputs.image - inputs.photo).abs().mean() + 0.01 * inputs.iteration * inputs.depth.std()


class AddThree(Strategy):
    def densify(self, state, iteration, reserve):
        count = rows.room(state, 3, self.expected_count(), reserve, self.team)
        rows.append_copies(state, rows.opacities(state).topk(count).indices)


def assert_same_model(ours, expected, tolerance=1e-4):
    for pair in zip(*(read_gaussians(ply_path(f, 12)) for f in (ours, expected)), strict=True):
        assert not pair[1].any() or relative_error(*pair) < tolerance


@every_backend
@pytest.mark.parametrize(
    "flags", [{"preset": "fast"}, {"exposure": True}], ids=["fast", "exposure"]
)
def test_the_built_in_loss_in_pytorch_gives_the_same_model(backend, flags, tmp_path):
    scene = write_scene(tmp_path / "scene", views=4, width=32, height=24, points=60, alpha=True)
    flags = STILL | flags | {"coarse_factor": 2, "coarse_until_iter": 6, "densify_until_iter": 0}
    flags |= {"backend": backend, "device": str(device_for(backend)), "lambda_dssim": 0.2}
    flags["coarse_pixels"] = 100
    flags["rotation_lr"] = 0.0  # a sphere's gradient is only rounding, which Adam would follow
    seen = []

    def loss(inputs):
        assert inputs.image.shape == (3, inputs.pinhole.height, inputs.pinhole.width)
        seen.append((inputs.iteration, inputs.view.name, inputs.image.shape[2]))
        return built_in_loss(inputs)

    quick_train(scene, tmp_path / "built_in", **flags)
    quick_train(scene, tmp_path / "own", **flags, loss=loss)
    # On a GPU the order of additions varies. Leaving SSIM out would give about 2e-2.
    assert_same_model(tmp_path / "own", tmp_path / "built_in", 5e-3 if backend == "cuda" else 1e-4)
    steps = {(iteration, width) for iteration, _, width in seen}
    assert steps == {(2, 16), (4, 16), (6, 16), (8, 32), (10, 32), (12, 32)}
    assert len({name for iteration, name, _ in seen if iteration <= 4}) == 4


def both_losses(scene, folder):
    flags = STILL | {"rotation_lr": 0.0, "data_device": "disk", "cache_dir": folder / "cache"}
    quick_train(scene, folder / "built_in", **flags)
    quick_train(scene, folder / "own", **flags, loss=built_in_loss)

    def callback(run):
        print(f"rank {run.rank} at {run.iteration}", flush=True)

    own = {"loss": with_depth, "strategy": AddThree, "callback": callback, "callback_interval": 6}
    assert quick_train(scene, folder / "all", **BUSY, **own)["gaussians"] == 60 + 2 * 2 * 3


def test_two_ranks(scene, tmp_path):
    device_for("cpu")
    outputs = succeed(2, tmp_path, both_losses, scene, tmp_path)
    assert_same_model(tmp_path / "own", tmp_path / "built_in")
    assert all(
        f"rank {n} at 6\n" in each and f"rank {n} at 12\n" in each for n, each in enumerate(outputs)
    )


def test_a_run_resumes_exactly_and_only_with_its_own_code(scene, tmp_path, capsys):
    own, folder = {"loss": with_depth, "strategy": AddThree}, tmp_path / "stopped"
    assert quick_train(scene, tmp_path / "whole", **BUSY, **own)["gaussians"] == 60 + 2 * 3

    def stop(run):
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Interrupted):
        quick_train(scene, folder, **BUSY, **own, callback=stop, callback_interval=6)
    assert "resume=True" in capsys.readouterr().err
    for name in own:
        with pytest.raises(UserError, match=f"has a {name} of its own"):
            train(model_path=folder, resume=True, **own | {name: None})
    train(model_path=folder, resume=True, device="cpu", **own)
    assert ply_bytes(folder) == ply_bytes(tmp_path / "whole")


def test_a_callback_that_only_looks_changes_nothing(scene, tmp_path):
    seen = []

    def look(run):
        assert run.render(run.train_views[0]).alpha.max() > 0 < run.loss
        seen.append(run.iteration)

    quick_train(scene, tmp_path / "plain", **BUSY, batch_size=2)
    quick_train(scene, tmp_path / "seen", **BUSY, batch_size=2, callback=look, callback_interval=3)
    assert seen == [4, 6, 10, 12]
    assert ply_bytes(tmp_path / "seen") == ply_bytes(tmp_path / "plain")


def test_a_callbacks_edits_are_saved(scene, tmp_path):
    def edit(run):
        rows.remove(run.state, torch.arange(run.state.count) < 2)
        run.state.set_geometry(OPACITY, slice(0, 1), torch.tensor(1.5))

    assert quick_train(scene, tmp_path, callback=edit, callback_interval=2)["gaussians"] == 56
    assert read_gaussians(ply_path(tmp_path, 4)).opacity[0] == 1.5


def test_a_loss_may_train_its_own_parameters_and_leave_the_photos(scene, tmp_path, capsys):
    level = torch.tensor(1.0, requires_grad=True)

    def whiten(inputs):
        return (inputs.image - level).square().mean()

    quick_train(scene, tmp_path, loss=whiten, iterations=40, feature_lr=0.3)
    assert level.grad > 0
    assert "Unless your loss is meant to do that" in capsys.readouterr().err


def test_a_subclass_of_a_built_in_rule_gets_its_options(scene, tmp_path):
    class Mine(Mcmc):
        def densify(self, state, iteration, reserve):
            noises.append(self.options.noise_lr)

    noises = []
    quick_train(scene, tmp_path, **BUSY, strategy=Mine)
    assert noises == [500_000] * 2


@pytest.mark.parametrize(
    ("own", "error", "cause"),
    [
        ({"loss": "l1"}, UserError, "loss must be a function"),
        ({"strategy": "mcmc"}, UserError, "subclass of Strategy"),
        ({"callback": print, "callback_interval": 0}, UserError, "above 0"),
        ({"loss": lambda x: x.image - x.photo}, TypeError, r"not shape \[3, 24, 32\]"),
        ({"loss": lambda x: None}, TypeError, "not NoneType"),
        ({"loss": lambda x: x.photo.mean()}, TypeError, "without a gradient"),
        ({"loss": lambda x: x.image.mean() / 0}, UserError, "loss is not finite"),
    ],
)
def test_mistakes_are_named(own, error, cause, scene, tmp_path):
    with pytest.raises(error, match=cause):
        quick_train(scene, tmp_path, **own)
