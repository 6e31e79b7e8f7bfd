"""A launcher that runs the CUDA kernels on the CPU; see emulator.h."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from diff_gaussian_rasterization.cuda.compiler import MODULES, kernel_names
from diff_gaussian_rasterization.native.structs import SOURCES

HEADER = Path(__file__).with_name("emulator.h")
# With a shadow stack, longjmp cannot change stacks.
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none"]


def _build(folder):
    sources = [HEADER, *sorted((SOURCES / "common").iterdir()), *sorted(SOURCES.glob("cuda/*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = folder / f"{digest}.so"
    with FileLock(folder / "lock"):
        if not library.exists():
            lines = [f'#include "{HEADER}"', '#include "common/scalar.h"']
            lines += ["#undef SW_UNROLL", "#define SW_UNROLL"]  # unrolling only slows the build
            for module in MODULES:
                lines.append(f'#include "cuda/{module}"')
                lines += [f"EXPORT_KERNEL({name})" for name in kernel_names(module)]
            command = ["c++", *FLAGS, "-I", SOURCES, "-o", library, "-x", "c++", "-"]
            subprocess.run(command, input="\n".join(lines).encode(), check=True)
    return ctypes.CDLL(str(library))


class EmulatedLauncher:
    device = torch.device("cpu")
    multiprocessors = 1

    def __init__(self, build_folder):
        self._library = _build(build_folder)

    def launch(self, kernel, blocks, threads, *arguments):
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        emulate = getattr(self._library, f"emulate_{kernel}")
        emulate.restype = ctypes.c_bool
        assert emulate(blocks, threads, addresses), f"{kernel} deadlocks"

    def resident_blocks(self, kernel, threads):
        return 7

    def record(self, run):
        return run
