import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from tqdm import tqdm

from diff_gaussian_rasterization.backends import choose
from scene.errors import UserError
from scene.formats.splats import load_splats
from scene.geometry import rig_of
from scene.storage.model_folder import read_summary, saved_iterations
from splatwright.commands import demo, metrics, render
from splatwright.commands import make as command
from splatwright.console import one_bar
from splatwright.evaluation.saved_model import SavedModel
from splatwright.making import cpu_plan, steps
from splatwright.training.interrupts import Interrupted
from splatwright.training.loop import Loop
from tests.support.scenes import write_scene

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path / "ball")
    return tmp_path


@pytest.fixture
def make(capsys):
    """Runs the command. Returns the steps that it did, and what it printed."""

    def run(line, iterations=30):
        capsys.readouterr()
        command.main([*line.split(), "--iterations", str(iterations), "--device", "cpu"])
        printed = capsys.readouterr().out
        return re.findall(r"\] (\w+): (?!as before)", printed), printed

    return run


@pytest.fixture
def solver(monkeypatch):
    """Stands in for the conversion, which has its own tests. Returns the options that it got."""
    calls = []

    def convert(options):
        calls.append(options)
        shutil.copytree("ball", options.output, copy_function=shutil.copyfile, dirs_exist_ok=True)

    monkeypatch.setattr(steps, "convert", convert)
    shutil.copytree("ball/images", "photos")
    return calls


def test_by_default_it_cleans_and_turns_and_keeps_the_model(make):
    done, printed = make("ball --eval --preset original", iterations=200)
    assert done == ["training", "finishing"]
    assert printed.index("will take about") < printed.index("] training")
    assert "Cleaning removed" in printed and re.search(r"ball +ball.html +written", printed)
    assert abs(float(re.search(r"(\S+) dB lost", printed)[1])) < 0.5
    model, page = (SavedModel.find({"model": Path(p)}) for p in ("output/ball", "ball.html"))
    assert len(model.gaussians().xyz) == read_summary(model.folder)["gaussians"]
    assert len(page.gaussians().xyz) > 0.8 * len(model.gaussians().xyz)
    before, after = (rig_of([v.pinhole for v in m.stored_views()]) for m in (model, page))
    assert np.allclose(after.up, [0, -1, 0], atol=0.01)
    assert after.distance == pytest.approx(before.distance)
    assert sorted(os.listdir()) == ["ball", "ball.html", "ball.html.cameras.json", "output"]
    render.main(["-m", "output/ball", "--skip_train", "--device", "cpu"])
    metrics.main(["-m", "output/ball", "--skip_lpips", "--device", "cpu"])
    assert (model.folder / "results.json").is_file()


def test_run_again_it_redoes_only_what_has_changed(make, solver):
    line = "photos -o a.spz"
    assert make(line)[0] == ["poses", "training", "finishing"]
    done, printed = make(f"{line} --threads 1 --seed 0 --checkpoint_minutes 9")
    assert done == [] and "up to date" in printed
    assert make(f"{line} -o b.ply")[0] == ["finishing"]
    assert make(f"{line} --center")[0] == ["finishing"]
    Path("a.spz").unlink()
    assert make(f"{line} --center")[0] == ["finishing"]
    assert make(line, iterations=31)[0] == ["training", "finishing"]
    assert len(solver) == 1
    Path("photos/003.png").unlink()
    assert (
        make(line)[0] == make(f"{line} --camera pinhole")[0] == ["poses", "training", "finishing"]
    )
    assert solver[-1].camera == "PINHOLE" and len(os.listdir("photos")) == 11


def test_files_made_inside_a_capture_are_not_its_photos(make, solver):
    line = "photos -o photos/a.ply photos/web/meta.json"
    make(line, iterations=2)
    shutil.copy("output/photos/model/a.ply.before_after.png", "photos")  # as export.py writes it
    shutil.copytree("ball/images", "photos/a.ply.renders/test")
    assert make(line, iterations=2)[0] == []


def test_training_and_finishing_get_the_memory_budget(make, monkeypatch):
    limits = []
    monkeypatch.setattr(steps, "within_budget", lambda _, n: limits.append(n) or nullcontext())
    with pytest.raises(UserError, match="--vram_budget allows"):
        make("ball --vram_budget 1K")
    make("ball --vram_budget 2.5G", iterations=1)
    assert limits == [5 << 29]


def test_a_changed_scene_is_trained_again_but_not_for_other_files(make):
    make("ball")
    Path("ball/notes.txt").write_text("windy")
    assert make("ball")[0] == []
    shutil.copyfile("ball/images/002.png", "ball/images/001.png")
    assert make("ball")[0] == ["training", "finishing"]
    points = Path("ball/sparse/0/points3D.txt")
    points.write_text("".join(points.read_text().splitlines(keepends=True)[:-1]))
    assert make("ball")[0] == ["training", "finishing"]


def test_only_its_own_files_are_replaced_unasked(make):
    Path("output/ball").mkdir(parents=True)
    Path("output/ball/mine.txt").write_text("mine")
    make("ball")
    assert os.listdir("output/ball") == ["mine.txt"] and Path("output/ball_2/model").is_dir()
    Path("ball.html").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        make("ball", iterations=31)
    assert Path("ball.html").read_text() == "mine"
    assert saved_iterations("output/ball_2/model") == [30]  # so it stopped before any work
    assert make("ball --overwrite")[0] == ["finishing"]


def test_a_failure_does_not_stop_the_rest(make, capsys):
    shutil.copytree("ball", "torn")
    Path("torn/images/004.png").write_bytes(b"junk")
    Path("ball.sog").write_text("mine")
    with pytest.raises(UserError, match="5 of 6 files could not be made"):
        make("absent torn ball -o {name}.sog out/{name}.spz --sh_bits 6")
    table = capsys.readouterr().out.split("Capture ")[1].splitlines()[1:]
    causes = ["does not exist"] * 2 + ["004.png"] * 2 + ["exists", "written"]
    assert all(cause in row for cause, row in zip(causes, table, strict=True))
    assert ["FAILED" in row for row in table] == [True] * 5 + [False]
    assert os.path.exists("out/ball.spz")


def test_captures_of_one_name_get_a_file_and_a_folder_each(make):
    write_scene(Path("other/ball"), points=50)
    make(
        "ball other/ball -o a.ply b.ply --no_clean --no_upright --sh_degree 2 --export_sh_degree 1"
    )
    for name, work in (("a.ply", "ball"), ("b.ply", "ball_2")):
        model = SavedModel.find({"model": Path("output", work, "model")}).gaussians()
        assert torch.equal(load_splats(name).xyz, model.xyz)
        assert (load_splats(name).sh_degree, model.sh_degree) == (1, 2)


def test_a_partial_scene_is_not_passed_off_as_whole(make, solver):
    Path("ball/convert.json").write_text(json.dumps({"partial": True, "placed": 12, "photos": 40}))
    for _ in range(2):
        assert re.search(r"photos.html +partial: 12 of 40", make("photos")[1])
        assert "<title>photos (partial: 12 of 40 photos)" in Path("photos.html").read_text("utf-8")


def test_a_stopped_training_is_continued(make, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Loop, "_events", lambda *_: signal.raise_signal(signal.SIGTERM))
        make("ball")
    done, printed = make("ball --verbose")
    assert done == ["training", "finishing"] and "Starting from" in printed


def test_a_dry_run_writes_nothing(make, solver):
    assert make("ball photos --dry_run")[1].count("not written") == 2
    assert sorted(os.listdir()) == ["ball", "photos"]


def test_the_cpu_gets_a_run_that_it_can_finish_unless_flags_choose():
    choice, flags = choose("auto", "cpu"), {"threads": 1}
    chosen = cpu_plan.cpu_flags(flags, choice, (4000, 3000), 120)
    assert chosen == {"resolution": 400, "cap_max": 240_000, "steps_scaler": 0.1}
    fast = flags | {"preset": "fast"}
    fast |= cpu_plan.cpu_flags(fast, choice, (4000, 3000), 120)
    assert "for 1,500 iterations" in cpu_plan.forecast(fast, choice, (4000, 3000), 120)
    small = cpu_plan.cpu_flags(flags | {"iterations": 9}, choice, (200, 100), 120)
    assert small == {"cap_max": 40_000}
    assert (
        cpu_plan.cpu_flags(
            {"resolution": 1, "steps_scaler": 1, "cap_max": 9}, choice, (999, 999), 9
        )
        == {}
    )


def test_all_bars_share_one_line(capsys):
    with one_bar("garden [1/3]"):
        list(tqdm(range(3), "Reading", 3, True))
        tqdm(total=2, desc="Matching").close()
    shown = capsys.readouterr().err
    assert "garden [1/3]: Reading" in shown and "garden [1/3]: Matching" in shown
    assert "\n" not in shown
    list(tqdm(range(3), "Alone"))
    assert capsys.readouterr().err.endswith("\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_ctrl_c_stops_a_shell_loop():
    loop = 'for i in 1 2; do "$0" "$1" ball --iterations 200000 --device cpu; echo went on; done'
    shell = subprocess.Popen(
        ["bash", "-c", loop, sys.executable, ROOT / "make_splat.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        seen = b""
        while b"Training progress" not in seen:
            more = os.read(shell.stderr.fileno(), 1000)
            assert more, seen
            seen += more
        os.killpg(shell.pid, signal.SIGINT)
        printed, errors = shell.communicate(timeout=60)
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == -signal.SIGINT and b"went on" not in printed
    assert b"To continue" in errors and b"Traceback" not in errors


def test_the_demo_ends_with_a_page(monkeypatch, capsys):
    monkeypatch.setattr(demo, "VIEWS", 9)
    monkeypatch.setattr(demo, "FULL", (48, 20))
    for _ in range(2):
        demo.main(["-o", "demo", "--device", "cpu"])
        page = capsys.readouterr().out.splitlines()[-1].split(": ")[-1]
        assert page.endswith(".html") and len(load_splats(page).xyz) > 100
