"""A command starts its own GPU early, and no other."""

import subprocess
import sys
from pathlib import Path

import pytest

from splatwright.commands.startup import gpu_index


@pytest.mark.parametrize(
    ("flags", "alone", "in_a_rank"),
    [
        ({}, 0, None),
        ({"device": "auto"}, 0, None),
        ({"device": "cuda", "backend": "reference"}, 0, None),
        ({"device": "cuda:2"}, 2, 2),
        ({"device": "cpu"}, None, None),
        ({"device": "mps:0"}, None, None),
        ({"backend": "cpu"}, None, None),
        ({"resume": True}, None, None),
        ({"resume": True, "device": "cuda:1"}, 1, 1),
        ({"no_gpu": True}, None, None),
    ],
)
def test_the_gpu_that_is_started(flags, alone, in_a_rank, monkeypatch):
    assert gpu_index(flags) == alone
    monkeypatch.setenv("RANK", "1")
    assert gpu_index(flags) == in_a_rank


STARTING = """
import gc, threading
from splatwright.commands.startup import import_torch

import_torch({})
import torch

for thread in threading.enumerate()[1:]:
    thread.join()
assert gc.isenabled() and torch._C._cuda_hasPrimaryContext(0)
assert torch.ones(3, device="cuda").sum() == 3
"""


@pytest.mark.gpu
def test_torch_finds_the_context_made():
    subprocess.run([sys.executable, "-c", STARTING], cwd=Path(__file__).parents[3], check=True)


ENDING = """
import atexit, ctypes, sys
atexit.register(print, "by Python")
from splatwright.commands.startup import import_torch

import_torch(None)
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"by C", ctypes.c_void_p(libc.fopen(sys.argv[1].encode(), b"w")))
sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_quick_exit_keeps_the_status_and_what_was_written(tmp_path):
    command = [sys.executable, "-c", ENDING, tmp_path / "file"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "by Python\n")
    assert (tmp_path / "file").read_text() == "by C"


HALFWAY = """
import sys
from splatwright.commands.startup import import_torch

def begin():
    import torch
    assert torch.arange(4).sum() == 6 and "torch._refs" not in sys.modules
    if sys.argv[1] == "asks":
        from torch._meta_registrations import register_meta
    print("began")
    if sys.argv[1] == "fails":
        raise KeyError

try:
    import_torch(None, begin)
except KeyError:
    print("failed")
import torch

assert torch._meta_registrations is sys.modules["torch._meta_registrations"]
assert "register_meta" in vars(torch._meta_registrations)
assert torch.ones(2, 3, device="meta").nanmedian(0).values.shape == (3,)
"""


@pytest.mark.parametrize("case", ["plain", "asks", "fails"])
def test_work_begins_before_the_tail_of_torch_which_is_whole_afterwards(case):
    command = [sys.executable, "-c", HALFWAY, case]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert said.split() == ["began", "failed"][: 1 + (case == "fails")]
