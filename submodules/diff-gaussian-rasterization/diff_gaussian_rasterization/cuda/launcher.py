"""Launches kernels on torch's current stream, in the primary context of one device."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any, Callable, Protocol

import torch

from ..errors import BackendError
from ..native.structs import Struct
from .compiler import kernel_names, load_cubins


class Launcher(Protocol):
    device: torch.device
    multiprocessors: int

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Struct) -> None: ...

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Launches inside may overlap with those that follow, up to `rejoin`."""

    def rejoin(self) -> None: ...

    def record(self, run: Callable[[], None]) -> Callable[[], None]: ...


class DriverLauncher:
    def __init__(self, device: torch.device, driver: Any = None) -> None:
        properties = torch.cuda.get_device_properties(device)
        architecture = 10 * properties.major + properties.minor
        cubins = load_cubins(architecture)
        if driver is None:
            from cuda.bindings import driver
        self.device = device
        self.multiprocessors: int = properties.multi_processor_count
        self._driver = driver
        self._recording = threading.Lock()
        self._recorder: int | None = None  # the thread that holds it
        self._main_stream = torch.cuda.Stream(device, priority=-1)
        self._side_stream = torch.cuda.Stream(device)
        self._forked = False
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", device.index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._kernels = {}
        with self._own_context():
            for name, cubin in cubins.items():
                module = self._call("cuModuleLoadData", cubin)
                for kernel in kernel_names(name):
                    self._kernels[kernel] = self._call(
                        "cuModuleGetFunction", module, kernel.encode()
                    )
        # See await_previous_kernel in warp.cuh. Graphs keep this attribute from CUDA 12.3 on.
        self._early_launch = []
        if architecture >= 90 and self._call("cuDriverGetVersion") >= 12030:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            self._early_launch = [early]

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Struct) -> None:
        if blocks == 0:
            return
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.blockDimX = blocks, threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = self._driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        if self._early_launch and self._is_recording():
            config.attrs, config.numAttrs = self._early_launch, 1
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        with self._own_context():
            function = self._kernels[kernel]
            self._call("cuLaunchKernelEx", config, function, ctypes.addressof(addresses), 0)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        # Only graphs branch: outside them the extra calls would cost more than they save.
        if not self._is_recording():
            yield
            return
        self._side_stream.wait_stream(self._main_stream)
        self._forked = True
        with torch.cuda.stream(self._side_stream):
            yield

    def rejoin(self) -> None:
        if self._is_recording() and self._forked:
            self._main_stream.wait_stream(self._side_stream)
            self._forked = False

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(self.device)
        with self._recording, torch.cuda.device(self.device), torch.cuda.stream(self._main_stream):
            self._main_stream.wait_stream(current)
            graph.capture_begin(capture_error_mode="thread_local")
            self._recorder = threading.get_ident()
            try:
                run()
            finally:
                self.rejoin()
                self._recorder = None
                graph.capture_end()
            current.wait_stream(self._main_stream)
        return graph.replay

    def _is_recording(self) -> bool:
        return self._recorder == threading.get_ident()

    @contextlib.contextmanager
    def _own_context(self) -> Iterator[None]:
        """The calling thread may have another device's context current, or none."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _call(self, function: str, *arguments: Any) -> Any:
        result, *values = getattr(self._driver, function)(*arguments)
        if result:
            raise BackendError(f"{function} failed on {self.device}: {result.name}")
        return values[0] if values else None
