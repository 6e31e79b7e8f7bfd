"""What --preset auto chooses from its scene."""

import re
from dataclasses import replace

import numpy as np
import pytest

from diff_gaussian_rasterization.fused.raw import MEMBER
from splatwright.training.checkpoint import read_checkpoint
from splatwright.training.run import train
from tests.support.backends import device_for
from tests.support.scenes import make_scene
from tests.support.training import ply_bytes, quick_train


def plan(scene, capsys, **flags):
    """Return what a dry run prints."""
    capsys.readouterr()
    train(source_path=scene, device="cpu", dry_run=True, **{"model_path": scene / "unused"} | flags)
    return capsys.readouterr().out


def budget(printed):
    return int(re.search(r"Budget: up to ([\d,]+)", printed)[1].replace(",", ""))


def test_a_checkpoint_goes_on_under_the_preset_that_wrote_it(scene, tmp_path, capsys):
    for preset in ("auto", "fast", "original"):
        quick_train(scene, tmp_path / preset, preset=preset, checkpoint_iterations=[2])
        start = tmp_path / preset / "chkpnt2.pth"
        assert f"Recipe: {preset}," in plan(scene, capsys, start_checkpoint=start)
    (tmp_path / "original/options.json").unlink()  # as the original trainer leaves a folder
    printed = plan(scene, capsys, start_checkpoint=start)
    assert "--start_checkpoint selects --preset original, which turns off" in printed
    assert "Recipe: auto," in plan(scene, capsys, start_checkpoint=start, preset="auto")
    printed = plan(scene, capsys, model_path=str(start.parent), resume=True)
    assert "--resume selects --preset original" in printed and "Recipe: original," in printed


@pytest.mark.parametrize("more", [{}, {"ensemble": 3, "budget_factor": 2}], ids=["one", "ensemble"])
def test_auto_resumes_exactly(tmp_path, capsys, more):
    device_for("cpu")  # the reference would take minutes
    scene = make_scene(views=24).write(tmp_path / "scene")
    flags = {"preset": "auto", "iterations": 200, "cap_max": 800, "checkpoint_iterations": [110]}
    flags |= more
    quick_train(scene, tmp_path / "a", **flags)
    printed = capsys.readouterr().out
    assert "Fog: the path is kept clear" in printed
    assert ("3 copies of the model take turns from iteration 20 to 180" in printed) == bool(more)
    geometry = read_checkpoint(tmp_path / "a/chkpnt110.pth").exact["arrays"]["geometry"]
    assert geometry[:, MEMBER].max() == 3 * bool(more)
    quick_train(scene, tmp_path / "b", start_checkpoint=tmp_path / "a/chkpnt110.pth", **flags)
    assert ply_bytes(tmp_path / "a") == ply_bytes(tmp_path / "b")


def test_only_long_axis_trains_an_ensemble(scene, capsys):
    assert "Ensemble: 3 copies" in plan(scene, capsys, preset="quality")
    for densify in ("original", "mcmc"):
        assert "Ensemble" not in plan(scene, capsys, preset="quality", densify=densify)


def test_many_views_get_more_iterations(scene, capsys, monkeypatch):
    monkeypatch.setattr("arguments.training.MOST_VIEWS", 3)
    monkeypatch.setattr("arguments.training.FEW_VIEWS", 2)
    printed = plan(scene, capsys)
    assert "Length: " in printed and "Recipe: auto, 90,000 iterations" in printed


def test_a_checkpoint_of_fast_goes_on_at_its_own_length(scene, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("arguments.training.cpu_iterations", lambda *_: 6)
    flags = {"preset": "fast", "checkpoint_iterations": [3], "device": "cpu", "quiet": True}
    assert train(source_path=scene, model_path=tmp_path / "short", **flags)["iterations"] == 6
    train(source_path=scene, model_path=tmp_path / "typed", iterations=4, **flags)
    for name, length in ("short", "6"), ("typed", "6,000"):
        printed = plan(scene, capsys, start_checkpoint=tmp_path / name / "chkpnt3.pth")
        assert f"Recipe: fast, {length} iterations" in printed


def test_the_budget_follows_the_scenes_size(tmp_path, capsys):
    one, many = make_scene(views=24), make_scene(views=24)
    offsets = np.arange(24)[:, None] * [0, 0, 100]  # each photo shows a ball of its own
    pairs = zip(many.photos, offsets, strict=True)
    many.photos = [replace(photo, position=photo.position + offset) for photo, offset in pairs]
    many.points = many.points + offsets[np.arange(len(many.points)) % 24]
    small = budget(plan(one.write(tmp_path / "one"), capsys))
    assert small == int(100 * (24 * 48 * 36) ** 0.5)
    assert 1.9 < budget(plan(many.write(tmp_path / "many"), capsys)) / small < 2.2


def test_the_budget_fits_the_memory(scene, capsys):
    printed = plan(scene, capsys, budget_factor=1e6, vram_budget=100 << 20)
    assert "as memory allows" in printed and 30_000 < budget(printed) < 70_000
