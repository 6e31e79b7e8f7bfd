"""Launches kernels on torch's current stream, in the primary context of one device."""

from __future__ import annotations

import ctypes
import importlib
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Protocol

import torch

from ..backends import raw_stream
from ..errors import BackendError
from ..machine import without_garbage_collection
from ..native.structs import Struct
from .compiler import MODULES, kernel_names, load_cubins

_ON_DEMAND = ["channels.cu"]  # the slowest to compile, and of no use to the trainer
_DRIVERS_BYTES = 1024  # of shared memory, for each block


class Launcher(Protocol):
    device: torch.device
    multiprocessors: int

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Struct) -> None: ...

    def resident_blocks(self, kernel: str, threads: int) -> int:
        """How many blocks of a kernel the device runs at once."""

    def record(self, run: Callable[[], None]) -> Callable[[], None]: ...


class DriverLauncher:
    def __init__(self, device: torch.device, driver: Any = None) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._architecture = 10 * properties.major + properties.minor
        cubins = load_cubins(self._architecture, [m for m in MODULES if m not in _ON_DEMAND])
        self.device = device
        self.multiprocessors: int = properties.multi_processor_count
        self._driver = driver or importlib.import_module("cuda.bindings.driver")
        self._recording = threading.Lock()
        # Of high priority, so that torch never hands out this stream for copies as well.
        self._recording_stream = torch.cuda.Stream(device, priority=-1)
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", device.index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._kernels: dict[str, Any] = {}
        self._resident: dict[str, int] = {}
        self._padding: dict[str, int] = {}
        self._load(cubins)

    def _load(self, cubins: dict[str, bytes]) -> None:
        for name, cubin in cubins.items():
            module = self._call_in_context("cuModuleLoadData", cubin)
            for kernel in kernel_names(name):
                function = self._call_in_context("cuModuleGetFunction", module, kernel.encode())
                self._kernels[kernel] = function

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Struct) -> None:
        if blocks == 0:
            return
        if kernel not in self._kernels:
            self._load(load_cubins(self._architecture, _ON_DEMAND))
        driver = self._driver
        if driver.cuCtxGetCurrent()[1] != self._context:
            with self._in_context():
                return self.launch(kernel, blocks, threads, *arguments)
        addresses = array("Q", map(ctypes.addressof, arguments))
        shape = (blocks, 1, 1, threads, 1, 1, self._padding.get(kernel, 0))
        (result,) = driver.cuLaunchKernel(
            self._kernels[kernel], *shape, raw_stream(self.device), addresses.buffer_info()[0], 0
        )
        if result:
            raise BackendError(f"{kernel} failed on {self.device}: {result.name}")

    def resident_blocks(self, kernel: str, threads: int) -> int:
        if kernel not in self._resident:
            query = (self._kernels[kernel], threads, self._padding.get(kernel, 0))
            each = self._call_in_context("cuOccupancyMaxActiveBlocksPerMultiprocessor", *query)
            self._resident[kernel] = each * self.multiprocessors
        return self._resident[kernel]

    def hold_occupancy(self, shared_bytes: int, threads: int, blocks: int) -> None:
        """Run no more blocks at once than multiprocessors with these limits would, for timing.

        Later launches ask for shared memory that they do not use.
        """
        attribute = self._driver.CUfunction_attribute
        own_bytes = torch.cuda.get_device_properties(self.device).shared_memory_per_multiprocessor
        for name, kernel in self._kernels.items():
            ask = partial(self._call_in_context, "cuFuncGetAttribute")
            size = ask(attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel)
            used = ask(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel) + _DRIVERS_BYTES
            fitting = min(shared_bytes // used, threads // size, blocks)
            if fitting * self.multiprocessors < self.resident_blocks(name, size):
                self._padding[name] = own_bytes // fitting // 1024 * 1024 - used
                limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call_in_context("cuFuncSetAttribute", kernel, limit, self._padding[name])
        self._resident.clear()

    @without_garbage_collection()  # freeing an old graph would break the capture
    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        current, recording = torch.cuda.current_stream(self.device), self._recording_stream
        with self._recording, torch.cuda.device(self.device), torch.cuda.stream(recording):
            recording.wait_stream(current)
            # The first capture makes tensors that torch writes to in every later one.
            with torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
            current.wait_stream(recording)
        return graph.replay

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The calling thread may have another device's context current, or none."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _call_in_context(self, function: str, *arguments: Any) -> Any:
        with self._in_context():
            return self._call(function, *arguments)

    def _call(self, function: str, *arguments: Any) -> Any:
        result, *values = getattr(self._driver, function)(*arguments)
        if result:
            raise BackendError(f"{function} failed on {self.device}: {result.name}")
        return values[0] if values else None
