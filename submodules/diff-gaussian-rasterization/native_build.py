"""How the native CPU library is built, for this folder's setup.py and for Splatwright's.

To rebuild it in a checkout without pip: python native_build.py
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from runpy import run_path
from typing import Any

from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext

PACKAGE = "diff_gaussian_rasterization"
LIBRARY = f"{PACKAGE}.cpu._native"

# Instruction sets are switched on inside the sources, so the library runs on any processor.
MSVC_FLAGS = ["/O2", "/std:c++17", "/EHsc", "/DNOMINMAX"]
# Without it, std::mutex crashes if the process has loaded an older msvcp140.dll.
MSVC_FLAGS += ["/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR"]
UNIX_FLAGS = [
    *("-O2", "-g0", "-std=c++17", "-pthread", "-fvisibility=hidden", "-ftree-vectorize"),
    *("-fno-fast-math", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast"),
]


class BuildLibrary(build_ext):  # type: ignore[misc]
    """Builds a plain C library that merely has the file name of an extension."""

    def build_extension(self, extension: Extension) -> None:
        msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args[:0] = MSVC_FLAGS if msvc else UNIX_FLAGS
        extension.extra_link_args[:0] = [] if msvc else ["-pthread"]
        if not msvc:  # which sets itself up in its first call, without a lock
            self.compiler.compile = partial(_side_by_side, self.compiler.compile)
        super().build_extension(extension)

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []  # there is no PyInit function for Windows to export


def _side_by_side(compile: Callable[..., list[str]], sources: list[str], **how: Any) -> list[str]:
    """Compile each source on a core of its own; setuptools would take them one by one."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda source: compile([source], **how)[0], sources))


def setup_arguments(folder: str) -> dict[str, Any]:
    """Keywords for `setup()`. `folder` is this file's folder, relative to the calling setup.py."""
    csrc = Path(folder, PACKAGE, "csrc")
    sources = run_path(str(Path(folder, PACKAGE, "cpu", "sources.py")))
    library = Extension(
        LIBRARY,
        sorted(path.as_posix() for path in csrc.glob("cpu/*.cpp")),
        depends=sorted(path.as_posix() for path in csrc.rglob("*.h")),
        define_macros=[
            ("SW_LAYOUT_DIGEST", f"{sources['layout_digest']()}ULL"),
            ("SW_SOURCE_DIGEST", f"{sources['source_digest']()}ULL"),
        ],
        optional=True,  # Without a compiler the install succeeds, and runs say what is missing.
        py_limited_api=True,  # A plain C interface: one file serves every Python.
    )
    return {"ext_modules": [library], "cmdclass": {"build_ext": BuildLibrary}}


def build(output: Path | None, flags: list[str]) -> Path:
    """The library appears whole, so programs that are using the old one are not disturbed."""
    folder = Path(__file__).resolve().parent
    arguments = setup_arguments(str(folder))
    library = arguments["ext_modules"][0]
    library.optional = False
    library.extra_compile_args, library.extra_link_args = list(flags), list(flags)
    command = Distribution(arguments).get_command_obj("build_ext")
    command.ensure_finalized()
    output = output or folder / command.get_ext_filename(LIBRARY)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".build") as scratch:
        command.build_lib = command.build_temp = scratch
        command.run()
        os.replace(command.get_ext_fullpath(LIBRARY), output)
    return output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build the C++ back end.", allow_abbrev=False)
    parser.add_argument("--output", type=Path, help="the library's file (default: in the package)")
    options, compiler_flags = parser.parse_known_args()
    print(build(options.output, compiler_flags))
