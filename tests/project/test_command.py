import sys
import tomllib
from pathlib import Path

import pytest

import splatwright
from tools.make_venv import newest_cpu_build

ROOT = Path(splatwright.__file__).parent


@pytest.fixture(autouse=True)
def own_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["splatwright"])


def test_every_script_is_a_command_and_is_packaged():
    scripts = {path.stem for path in ROOT.glob("*.py")} - {"setup"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert scripts == {"splatwright", *splatwright.COMMANDS}
    assert scripts == set(project["tool"]["setuptools"]["py-modules"])


@pytest.mark.parametrize("command", splatwright.COMMANDS)
def test_a_command_shows_its_own_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        splatwright.main([command, "--help"])
    assert stop.value.code == 0
    assert f"usage: splatwright {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "named"), [(["trian"], "trian"), (["convert", "-s", "no-such-folder"], "no-such")]
)
def test_a_mistake_ends_in_status_2(words, named, capsys):
    with pytest.raises(SystemExit) as stop:
        splatwright.main(words)
    assert stop.value.code == 2 and named in capsys.readouterr().err


def test_the_newest_cpu_build_of_torch_is_found():
    listing = "torch (2.16.0)\nAvailable versions: 2.16.0, 2.13.0+cpu, 2.13.0, 2.9.1+cpu\n"
    assert newest_cpu_build(listing) == "2.13.0+cpu"
    assert newest_cpu_build(listing.replace("+cpu", "+cu130")) is None
