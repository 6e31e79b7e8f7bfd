import os
import subprocess
import sys
from pathlib import Path

import pytest

RASTERIZER = Path(__file__).parents[2] / "submodules" / "diff-gaussian-rasterization"


@pytest.mark.skipif(sys.platform == "win32", reason="CXX does not choose the compiler there")
def test_the_build_succeeds_without_a_compiler(tmp_path):
    pytest.importorskip("setuptools")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    missing = dict.fromkeys(["CC", "CXX"], str(tmp_path / "absent"))
    done = subprocess.run(
        command, cwd=RASTERIZER, env={**os.environ, **missing}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "cpu._native" in done.stderr
    assert not list(tmp_path.rglob("_native*"))
