"""`Stages` on the CPU. Each call runs its stage to the end, with the GIL released."""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections import defaultdict
from typing import Callable

import torch

from ..errors import BackendError
from ..machine import usable_cores
from ..native.structs import DTYPES, STRUCTS, Struct
from .library import SIMD_LANES, available_simd, load_library

_OUT_OF_MEMORY, _TOO_MANY_OVERLAPS = 1, 2  # `Outcome` in interface.cpp

# For planning: 68 bytes for each tile that a splat reaches, at about two tiles a Gaussian.
_LIST_BYTES_PER_SPLAT = 136


class CpuStages:
    """Results depend on `simd` in their last bits, and not at all on the number of threads."""

    device = torch.device("cpu")

    def __init__(self, simd: str | None = None) -> None:
        """`simd` defaults to SPLATWRIGHT_SIMD, or else to the widest that the processor has."""
        available = available_simd()
        self.simd = simd or os.environ.get("SPLATWRIGHT_SIMD") or available[0]
        if self.simd not in available:
            raise BackendError(
                f"SPLATWRIGHT_SIMD cannot be '{self.simd}' on this processor: "
                f"choose from {', '.join(available)}."
            )
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self._run = load_library().splatwright_run
        self._cores = usable_cores()
        self._threads: int | None = None

    @property
    def threads(self) -> int:
        return self._threads or min(torch.get_num_threads(), self._cores)

    def set_threads(self, threads: int | None) -> None:
        """None follows `torch.get_num_threads()`, up to the cores that this process may use."""
        self._threads = threads

    def project(self, model: Struct) -> None:
        self.run("project", model)

    def tile_lists(self) -> CpuTileLists:
        return CpuTileLists(self)

    def loss(self, frame: Struct) -> None:
        self.run("loss", frame)

    def before_loss(self, frame: Struct) -> None:
        self.run("before_loss", frame)

    def after_loss(self, frame: Struct) -> None:
        self.run("after_loss", frame)

    def update(self, model: Struct) -> None:
        self.run("update", model)

    def advance(self, job: Struct) -> None:
        self.run("advance", job)

    def project_inputs(self, inputs: Struct) -> None:
        self.run("project_inputs", inputs)

    def project_inputs_backward(self, inputs: Struct) -> None:
        self.run("project_inputs_backward", inputs)

    def move_frame(self, source: Struct, target: Struct) -> None:
        plane, status = 4 * source.max_width * source.max_height, DTYPES["Status"].itemsize
        for name, size in (("color", 3 * plane), ("inverse_depth", plane), ("alpha", plane)):
            ctypes.memmove(getattr(target.images, name), getattr(source.images, name), size)
        ctypes.memmove(target.status, source.status, status)
        ctypes.memset(source.status, 0, status)

    def find_neighbours(self, job: Struct) -> None:
        self.run("find_neighbours", job)

    def count_splats(self, job: Struct) -> None:
        self.run("count_splats", job)

    def project_packed(self, exchange: Struct) -> None:
        self.project(exchange.model)
        self.run("pack_splats", exchange)

    def unpack_splats(self, exchange: Struct) -> None:
        self.run("unpack_splats", exchange)

    def pack_gradients(self, exchange: Struct) -> None:
        self.run("pack_gradients", exchange)

    def unpack_gradients(self, exchange: Struct) -> None:
        self.run("unpack_gradients", exchange)

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        return run

    def run(self, stage: str, job: Struct, lists: object = None) -> None:
        start = time.perf_counter()
        lanes = SIMD_LANES[self.simd]
        failure = self._run(stage.encode(), ctypes.byref(job), lists, lanes, self.threads)
        self.stage_seconds[stage] += time.perf_counter() - start
        if failure == _OUT_OF_MEMORY:
            raise MemoryError(f"There is too little RAM for the stage '{stage}'.")
        if failure == _TOO_MANY_OVERLAPS:
            overlaps = STRUCTS["Status"].from_address(job.status).pairs_needed
            raise BackendError(
                f"one view has {overlaps:,} overlaps of Gaussians and tiles, too many for the "
                "CPU's lists. They are huge: lower their scale or the resolution."
            )
        if failure:
            raise RuntimeError(f"The stage '{stage}' is unknown, or came before 'bin'.")


class CpuTileLists:
    """`TileLists` that the library allocates and grows itself, so that none overflows."""

    def __init__(self, stages: CpuStages) -> None:
        self._stages = stages
        self._memory = ctypes.pointer(ctypes.c_void_p())
        weakref.finalize(self, _release, self._memory, stages.simd).atexit = False

    def prepare(self, frame: Struct) -> bytes:
        return b""

    def bin(self, frame: Struct) -> None:
        self._stages.run("bin", frame, self._memory)

    def blend(self, frame: Struct) -> None:
        self._stages.run("blend", frame, self._memory)

    def blend_backward(self, frame: Struct) -> None:
        self._stages.run("blend_backward", frame, self._memory)

    def fit(self, status: Struct) -> None:
        """There is no capacity to keep ahead of."""

    def nbytes(self, splats: int) -> int:
        return _LIST_BYTES_PER_SPLAT * splats

    def release(self) -> None:
        _release(self._memory, self._stages.simd)


def _release(memory: object, simd: str) -> None:
    load_library().splatwright_run(b"release", None, memory, SIMD_LANES[simd], 0)
