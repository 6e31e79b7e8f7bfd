"""Whole runs on two and three real ranks. Each set of ranks does many runs, to save its start."""

import json
import os
import shutil

import pytest
import torch

from diff_gaussian_rasterization.fused.raw import MEMBER
from scene.formats.ply import read_gaussians, write_gaussians
from scene.storage.model_folder import ply_path
from splatwright.training.checkpoint import read_checkpoint
from splatwright.training.density import STRATEGIES
from splatwright.training.run import train
from tests.support.ranks import succeed
from tests.support.scenes import write_scene
from tests.support.splats import random_gaussians
from tests.support.training import BUSY, ply_bytes, quick_train

pytestmark = pytest.mark.usefixtures("native_cpu")

STILL = {"iterations": 24, "eval": True, "exposure": True, "random_background": True}
EAGER = {"original": {"densify_grad_threshold": 1e-7}, "long_axis": {"split_threshold": 1e-7}}
GROWING = BUSY | {"iterations": 24}
GROWING |= {"densify_until_iter": 24, "opacity_reset_interval": 21, "eval": True}
GROWING |= {"checkpoint_iterations": [12, 24], "test_iterations": [12]}
CAP = 340


def run_all(scene, folder, runs):
    for name, flags in runs.items():
        flags = {"cache_dir": folder / "cache", **flags}
        flags |= EAGER.get(flags.get("densify"), {})
        if flags.get("resume"):
            summary = train(model_path=folder / name, **flags)
        else:
            summary = quick_train(flags.pop("scene", scene), folder / name, **flags)
        assert summary["world_size"] == int(os.environ["WORLD_SIZE"])


def summary_of(folder):
    return json.loads((folder / "run.json").read_text())


def interrupted_copy(folder, copy):
    """As a run would leave it that was killed after its first checkpoint."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("run.json", "*24*"))


@pytest.fixture(scope="module")
def two(scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    runs = {store: STILL | {"data_device": store} for store in ("cpu", "disk")}
    runs |= {name: GROWING | {"densify": name, "cap_max": CAP} for name in STRATEGIES}
    runs["four"] = STILL | {"batch_size": 4, "profile": True, "viewer": True}
    runs["ensemble"] = GROWING | {"densify": "long_axis", "ensemble": 3, "ensemble_from_iter": 6}
    runs["ensemble"] |= {"cap_max": 3 * CAP, "budget_factor": 1}
    runs["fast"] = {"preset": "fast", "iterations": 30}
    return folder, succeed(2, folder, run_all, scene, folder, runs)


@pytest.fixture(scope="module")
def three(scene, two, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    interrupted_copy(two[0] / "original", folder / "resumed")
    runs = {"still": STILL, "resumed": {"resume": True, "checkpoint_iterations": [18]}}
    sparse = {"scene": write_scene(folder / "scene", views=2), "init_ply": folder / "two.ply"}
    write_gaussians(sparse["init_ply"], random_gaussians(2, 1, size=0.1))
    for name in STRATEGIES:
        runs[name] = GROWING | sparse | {"densify": name, "eval": False, "cap_max": 7}
    succeed(3, folder, run_all, scene, folder, runs)
    return folder


def assert_same_model(folder, expected_folder):
    ours, expected = (read_gaussians(ply_path(each, 24)) for each in (folder, expected_folder))
    distances, rows = torch.cdist(expected.xyz, ours.xyz).min(dim=1)
    assert sorted(rows.tolist()) == list(range(len(ours.xyz)))
    assert distances.max() < 2e-3
    for name in ("features_dc", "opacity", "scaling"):
        assert (getattr(ours, name)[rows] - getattr(expected, name)).abs().mean() < 2e-3
    scores = [summary_of(each)["test_psnr"] for each in (folder, expected_folder)]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


def test_ranks_train_the_model_of_one_process_with_their_batch(scene, two, three, tmp_path):
    for batch, folder in {2: two[0] / "cpu", 3: three / "still", 4: two[0] / "four"}.items():
        quick_train(scene, tmp_path / str(batch), **STILL, batch_size=batch)
        assert summary_of(folder)["batch_size"] == batch
        assert_same_model(folder, tmp_path / str(batch))


def test_stores_give_the_same_model_from_one_cache(two):
    assert ply_bytes(two[0] / "cpu") == ply_bytes(two[0] / "disk")
    assert len(list((two[0] / "cache").rglob("*.pack"))) == 2  # with test views, and without


def test_only_the_first_rank_prints_and_logs(two):
    folder, (first, second) = two
    assert first.count("Training complete.") == 8
    assert not any(word in second for word in ("Training", "ITER", "Warning"))
    assert len(list((folder / "cpu").glob("events.out.*"))) == 1
    assert "one process would be quicker, as 2 ranks share the same cores" in first
    assert "--viewer cannot show a model that is spread over ranks" in first
    stages = summary_of(folder / "four")["stage_milliseconds"]
    assert min(stages["exchange"], stages["waiting for other ranks"]) > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_cap_counts_all_shards_and_they_stay_even(two, strategy):
    checkpoint = read_checkpoint(two[0] / strategy / "chkpnt24.pth")
    assert checkpoint.count == sum(checkpoint.shards) == CAP
    assert max(checkpoint.shards) <= 1.1 * min(checkpoint.shards)
    assert len(read_gaussians(ply_path(two[0] / strategy, 24)).xyz) == CAP


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_empty_shard_fills_although_ranks_outnumber_views(three, strategy):
    shards = read_checkpoint(three / strategy / "chkpnt24.pth").shards
    assert sorted(shards) == [2, 2, 3]


def test_each_shard_holds_a_part_of_each_member_of_an_ensemble(two):
    checkpoint = read_checkpoint(two[0] / "ensemble" / "chkpnt24.pth")
    for members in checkpoint.exact["arrays"]["geometry"][:, MEMBER].split(checkpoint.shards):
        assert members.unique().tolist() == [1, 2, 3]


def test_as_many_ranks_resume_bit_for_bit(scene, two, tmp_path):
    interrupted_copy(two[0] / "mcmc", tmp_path / "resumed")
    succeed(2, tmp_path, run_all, scene, tmp_path, {"resumed": {"resume": True}})
    assert ply_bytes(tmp_path / "resumed") == ply_bytes(two[0] / "mcmc")


def test_a_run_of_two_ranks_resumes_on_three_and_then_on_one(two, three, tmp_path):
    assert len(read_checkpoint(three / "resumed" / "chkpnt18.pth").shards) == 3
    interrupted_copy(three / "resumed", tmp_path / "last")
    last = train(model_path=tmp_path / "last", resume=True)
    assert (last["world_size"], last["batch_size"], last["gaussians"]) == (1, 3, CAP)
    expected = summary_of(two[0] / "original")["test_psnr"]
    assert last["test_psnr"] == pytest.approx(expected, abs=0.5)


def test_two_ranks_reach_the_quality_of_one_on_a_real_scene(data_dir, tmp_path):
    flags = {"iterations": 1000, "eval": True, "sh_degree": 3}
    succeed(2, tmp_path, run_all, data_dir / "scenes" / "fox_tiny", tmp_path, {"fox": flags})
    assert summary_of(tmp_path / "fox")["test_psnr"] >= 23.8
