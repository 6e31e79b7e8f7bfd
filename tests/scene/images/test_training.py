"""The stores as train.py's user meets them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from scene.errors import UserError
from scene.images import budget, photos, ring
from scene.images.budget import MemoryBudget
from scene.limits import GIB
from scene.storage.model_folder import ply_path
from splatwright.training.report import Reporter
from splatwright.training.run import train
from tests.support.scenes import write_scene

ITERATIONS = 24


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """With transparency, and masks for some photos, so that records differ in size."""
    folder = write_scene(tmp_path_factory.mktemp("scene"), views=16, points=100, alpha=True)
    (folder / "masks").mkdir()
    for name in ("001.png", "006.png"):
        Image.fromarray(np.tri(36, 48, 20, dtype=bool)).save(folder / "masks" / name)
    return folder


def run(scene, folder, **flags):
    """The run's summary, and the bytes of its PLY."""
    defaults = {
        "preset": "original",
        "device": "cpu",
        "iterations": ITERATIONS,
        "densify_from_iter": 4,
        "densification_interval": 8,
        "masks": "masks",
        "cache_dir": str(folder.parent / "cache"),
        "disable_viewer": True,
    }
    summary = train(source_path=str(scene), model_path=str(folder), **defaults | flags)
    return summary, ply_path(folder, summary["iterations"]).read_bytes()


@pytest.fixture(scope="module")
def in_ram(scene, tmp_path_factory):
    return run(scene, tmp_path_factory.mktemp("ram") / "model", data_device="cpu")


@pytest.mark.parametrize("flags", [{}, {"ram_budget": 50_000}, {"cache_budget": 0}], ids=str)
def test_the_model_is_the_same_from_the_disk(scene, tmp_path, in_ram, flags):
    before = sorted(scene.rglob("*"))
    summary, ply = run(scene, tmp_path / "model", data_device="disk", **flags)
    assert (summary["data_device"], summary["image_wait_seconds"] >= 0) == ("disk", True)
    assert summary["gaussians"] > 100
    assert ply == in_ram[1]
    assert sorted(scene.rglob("*")) == before


def test_no_tensor_is_made_without_a_device(scene, tmp_path, in_ram):
    with torch.device("meta"):
        assert run(scene, tmp_path / "model", data_device="disk")[1] == in_ram[1]


def test_the_model_is_the_same_after_a_demotion(scene, tmp_path, in_ram, monkeypatch, capsys):
    room = MemoryBudget(torch.device("cpu"), GIB).room
    # Room for the ring, but not for all images, from the first densification on.
    monkeypatch.setattr(budget, "model_bytes", lambda *_: room - 80_000)
    summary, ply = run(scene, tmp_path / "model", vram_budget=GIB)
    said = "".join(capsys.readouterr())
    assert "on cpu (auto: " in said
    assert "on disk (auto: the Gaussians need the room" in said
    assert (summary["data_device"], ply == in_ram[1]) == ("disk", True)


def test_at_the_budget_growth_stops_and_the_run_finishes(scene, tmp_path, monkeypatch, capsys):
    room = MemoryBudget(torch.device("cpu"), GIB).room
    monkeypatch.setattr(budget, "model_bytes", lambda _, rows: rows * room // 111)
    summary, _ = run(scene, tmp_path / "model", vram_budget=GIB, data_device="cpu")
    assert 100 < summary["gaussians"] <= 110
    assert "".join(capsys.readouterr()).count("Growth stops at 110 Gaussians") == 1


@pytest.mark.gpu
def test_a_run_that_outgrows_its_budget_says_so_and_finishes(scene, tmp_path, monkeypatch, capsys):
    def greedy(reporter, report_as, evaluate=Reporter.evaluate):
        torch.empty(GIB + 1, dtype=torch.uint8, device="cuda")
        evaluate(reporter, report_as)

    monkeypatch.setattr(Reporter, "evaluate", greedy)
    torch.cuda.empty_cache()
    flags = {"vram_budget": GIB, "device": "cuda", "backend": "cuda", "eval": True}
    summary, _ = run(scene, tmp_path / "model", **flags)
    assert summary["iterations"] == ITERATIONS and summary["test_psnr"]
    assert "".join(capsys.readouterr()).count("needs more than its --vram_budget") == 1


def test_a_choice_that_cannot_fit_is_refused_before_anything_is_written(scene, tmp_path):
    with pytest.raises(UserError, match=r"KiB of RAM within --ram_budget.*data_device disk would"):
        run(scene, tmp_path / "model", data_device="cpu", ram_budget=10_000)
    assert not list(tmp_path.iterdir())


def test_a_replaced_photo_is_noticed(tmp_path):
    scene = write_scene(tmp_path / "scene", views=2, points=50)
    flags = {"iterations": 2, "masks": ""}
    before = run(scene, tmp_path / "before", data_device="disk", **flags)[1]
    photo = scene / "images" / "001.png"
    ImageOps.mirror(Image.open(photo)).save(photo)
    after = run(scene, tmp_path / "after", data_device="disk", **flags)[1]
    assert before != after == run(scene, tmp_path / "ram", data_device="cpu", **flags)[1]


def test_300_images_under_a_limit_of_64_open_files(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    scene = write_scene(tmp_path / "scene", views=300, width=16, height=12, points=50)
    for module in (photos, ring):
        monkeypatch.setattr(module, "usable_cores", lambda: 128)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    try:
        for store in ("cpu", "disk"):
            summary, _ = run(scene, tmp_path / store, data_device=store, iterations=2, masks="")
            assert summary["train_views"] == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert list((tmp_path / "cache").glob("*.pack"))
