"""Importing torch and starting the GPU, which take a second or more each, side by side."""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from arguments.command import killed_by_ctrl_c

# The last third of torch's import, which only tensors without data need.
_TAIL = "torch._meta_registrations"


def import_torch(
    flags: Mapping[str, Any] | None, begin: Callable[[], object] | None = None
) -> None:
    """Import torch. With a command's `flags`, start the GPU that they choose meanwhile.

    `begin` may give threads work on the GPU, to do beside the last third of the import.
    """
    if "torch" in sys.modules:
        return
    if flags is not None and (index := gpu_index(flags)) is not None:
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # as torch would, for older drivers
        threading.Thread(target=_start_gpu, args=[index], name="GPU start").start()
    # Torch's threads wait for each other by spinning. On a busy CPU the default, 30 times this,
    # keeps the core from the very thread that they wait for.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Huge pages for large tensors, as NumPy has them: a fault costs more than filling its page.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # NumPy's matrices are small here, and waking its own threads takes longer than their work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Threads that decode, write or load kernels need the interpreter often, but only for a moment.
    sys.setswitchinterval(0.0005)
    # The import makes many objects and frees few. Frozen, they slow no later collection or exit.
    gc.disable()
    try:
        with killed_by_ctrl_c():
            if begin:
                _import_around(begin)
            else:
                import_module("torch")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)  # or the exit would walk all that the command made
    _skip_destructors()


def gpu_index(flags: Mapping[str, Any]) -> int | None:
    """Return the GPU that a command with these flags will use, if it has one."""
    kind, _, index = (flags.get("device") or "auto").partition(":")
    if kind not in ("auto", "cuda") or flags.get("backend") == "cpu" or flags.get("no_gpu"):
        return None
    if index:
        return int(index)
    # A rank's follows from how many there are, and a resumed run's from its stored options.
    return None if "RANK" in os.environ or (flags.get("resume") and "device" not in flags) else 0


def _import_around(begin: Callable[[], object]) -> None:
    """Import torch without its tail, call `begin`, and import the tail.

    A thread cannot just start halfway: torch's C++ imports torch under locks, and so deadlocks.
    """

    def tail() -> ModuleType:
        if sys.modules.get(_TAIL) is stand_in:
            del sys.modules[_TAIL]
        return import_module(_TAIL)

    def find(name: str) -> object:  # should a version of torch need something from it sooner
        return getattr(object() if name.startswith("__") else tail(), name)

    stand_in = sys.modules[_TAIL] = ModuleType(_TAIL)
    vars(stand_in)["__getattr__"] = find
    import_module("torch")
    try:
        begin()
    finally:
        tail()


def _skip_destructors() -> None:
    """Spare the exit the 0.1 s or more in which torch's libraries unregister their operators.

    C runs its exit handlers after all of Python's, and the latest first. So these two follow
    those of any library that is loaded later: one flushes C's files, and one ends with the status.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):  # glibc
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


def _start_gpu(index: int) -> None:
    """Make the context that torch will use. If that fails, torch finds and reports the cause."""
    with suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, context = ctypes.c_int(), ctypes.c_void_p()
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
