"""train.py's helper process saves time, and changes nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scene.storage.model_folder import read_summary
from splatwright.commands import train
from tests.splatwright.training.density.test_sky import write_scene as write_outdoors
from tests.support.backends import device_for
from tests.support.scenes import make_scene, write_scene
from tests.support.training import command_words, ply_bytes

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="no helper starts here"
)

SPYING = """
from splatwright.commands import launch
from splatwright.training.head_start import HeadStart

def spy(method):
    def call(*arguments):
        if (result := method(*arguments)) is not None:
            print("took", method.__name__)
        return result
    return call

HeadStart.capture, HeadStart.targets = spy(HeadStart.capture), spy(HeadStart.targets)
launch("train")
"""
ABANDONING = """
import multiprocessing, os, sys
from arguments.training import resolve
from splatwright.training.head_start import HeadStart

helper = HeadStart(resolve({"source_path": sys.argv[1]}))
print(multiprocessing.active_children()[0].pid, flush=True)
os._exit(0)
"""


def python(*words):
    command = [sys.executable, "-c", *map(str, words)]
    root = Path(__file__).parents[3]
    return subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=120, check=False
    )


def write_distorted(folder):
    scene = make_scene()
    _, width, height, pinhole = scene.cameras[1]
    scene.cameras[1] = "OPENCV", width, height, (*pinhole, 0.01, 0, 0, 0)
    return scene.write(folder)


@pytest.mark.parametrize(
    ("write", "flags", "taken"),
    [
        (write_outdoors, {}, ["capture", "targets"]),
        (write_scene, {"data_device": "disk"}, ["capture"]),
        (write_scene, {"ram_budget": "1G"}, ["capture"]),
        (write_distorted, {}, []),
    ],
)
def test_the_run_is_the_same_as_without_it(tmp_path, write, flags, taken):
    device_for("cpu")
    flags = flags | {"source_path": write(tmp_path / "scene"), "cache_dir": tmp_path / "cache"}
    flags |= {"iterations": 60, "eval": True, "device": "cpu", "disable_viewer": True}
    helped, alone = tmp_path / "helped", tmp_path / "alone"
    result = python(SPYING, *command_words(**flags, model_path=helped))
    assert result.returncode == 0, result.stderr
    assert [line[5:] for line in result.stdout.splitlines() if line[:5] == "took "] == taken
    assert ("held at a distance" in result.stdout) == (write is write_outdoors)
    train.main(command_words(**flags, model_path=alone))  # with torch here, no helper starts
    assert ply_bytes(helped) == ply_bytes(alone)
    for name in ("trained_on.json", "cameras.json", "input.ply"):
        assert (helped / name).read_bytes() == (alone / name).read_bytes()


@pytest.mark.parametrize("name", ["images/005.png", "sparse/0/cameras.txt"])
def test_a_fault_is_reported_once(tmp_path, name):
    scene = write_scene(tmp_path / "scene")
    data = (scene / name).read_bytes()
    (scene / name).write_bytes(
        data[:60] + bytes(len(data) - 72) + data[-12:] if "png" in name else b"1 X"
    )
    result = python(SPYING, "-s", scene, "-m", tmp_path / "model", "--device", "cpu")
    assert result.returncode == 2
    assert result.stderr.count(Path(name).name) == 1
    assert "Traceback" not in result.stderr


def test_the_helper_of_a_killed_run_ends(tmp_path):
    # So many points that the pipe cannot hold them. The helper holds our output open.
    result = python(ABANDONING, write_scene(tmp_path, points=30_000))
    assert not result.stderr
    assert result.stdout.strip().isdigit()


@pytest.mark.gpu
@pytest.mark.parametrize("data_device", ["auto", "cpu"])
def test_a_gpu_trains_on_its_targets(tmp_path, data_device):
    flags = {"source_path": write_scene(tmp_path / "scene"), "data_device": data_device}
    flags |= {"iterations": 60, "eval": True, "preset": "original", "disable_viewer": True}
    result = python(SPYING, *command_words(**flags, model_path=tmp_path / "helped"))
    assert "took targets" in result.stdout, result.stderr
    train.main(command_words(**flags, model_path=tmp_path / "alone"))
    helped, alone = (read_summary(tmp_path / name)["test_psnr"] for name in ("helped", "alone"))
    assert helped == pytest.approx(alone, abs=0.05)
