"""How the native CPU library is built, for this folder's setup.py and for Splatwright's."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from setuptools import Extension


def setup_arguments(folder: str) -> dict[str, Any]:
    """Keywords for `setup()`. `folder` is this file's folder, relative to the calling setup.py."""
    csrc = Path(folder, "diff_gaussian_rasterization", "csrc")
    sources = sorted(path.as_posix() for path in csrc.glob("cpu/*.cpp"))
    windows = sys.platform == "win32"
    library = Extension(
        "diff_gaussian_rasterization.cpu._native",
        sources,
        include_dirs=[csrc.as_posix()],
        depends=sorted(path.as_posix() for path in csrc.rglob("*.h")),
        extra_compile_args=["/O2", "/std:c++17"] if windows else ["-O3", "-std=c++17", "-pthread"],
        extra_link_args=[] if windows else ["-pthread"],
        optional=True,  # Without a compiler the install succeeds, and runs say what is missing.
        py_limited_api=True,  # A plain C interface: one file serves every Python.
    )
    return {"ext_modules": [library] if sources else []}
