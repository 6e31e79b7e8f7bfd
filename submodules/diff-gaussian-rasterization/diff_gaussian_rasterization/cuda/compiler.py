"""Compiles `csrc/cuda` with NVRTC, which needs no toolkit and no GPU, and caches the cubins."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..errors import BackendError
from ..machine import user_cache_folder
from ..native.structs import SOURCES

log = logging.getLogger(__name__)

OLDEST_ARCHITECTURE = 75
MODULES = tuple(sorted(path.name for path in (SOURCES / "cuda").glob("*.cu")))

_OPTIONS = ("--std=c++17", "--use_fast_math", "--generate-line-info")
_DIGEST_SIZE = hashlib.sha256().digest_size


def kernel_names(module: str) -> list[str]:
    text = (SOURCES / "cuda" / module).read_text(encoding="utf-8")
    return re.findall(r"^(?:KERNEL\(.*?\) |\w+_KERNEL\()(\w+)", text, re.MULTILINE)


def cache_folder() -> Path:
    return Path(os.environ.get("SPLATWRIGHT_KERNEL_CACHE") or user_cache_folder() / "kernels")


def load_cubins(architecture: int, modules: Sequence[str] = ()) -> dict[str, bytes]:
    """These modules, or all, for an architecture such as 90: from the cache, or compiled now.

    `SPLATWRIGHT_PTX=75` gives PTX for that older architecture instead, which tests its code paths.
    """
    if architecture < OLDEST_ARCHITECTURE:
        raise BackendError(
            f"this GPU is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} or "
            "later. Use --device cpu, or --backend reference on this GPU."
        )
    sources, older = _sources(), os.environ.get("SPLATWRIGHT_PTX")
    target = f"compute_{older}" if older else f"sm_{architecture}"
    # Torch brings NVRTC, whose own version would cost 0.1 s to load.
    facts = (sources, _OPTIONS, target, torch.__version__, torch.version.cuda)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()

    def load(module: str) -> bytes:
        path = cache_folder() / f"{Path(module).stem}-{target}-{key[:24]}.cubin"
        cubin = _read_cached(path)
        if cubin is None:
            cubin = compile_module(module, target)
            _write_cached(path, cubin)
        return cubin

    modules = modules or MODULES
    with ThreadPoolExecutor(len(modules)) as pool:
        return dict(zip(modules, pool.map(load, modules)))


def compile_module(module: str, target: str) -> bytes:
    """Return a cubin for a target such as sm_90, or PTX for one such as compute_75."""
    nvrtc, sources = _nvrtc(), _sources()
    # Headers travel as text, so that no path (which may not be ASCII) reaches the compiler.
    names = [name.encode() for name in sources]
    texts = [text.encode() for text in sources.values()]
    _, program = nvrtc.nvrtcCreateProgram(
        sources[module].encode(), f"main_{module}".encode(), len(names), texts, names
    )
    try:
        options = [option.encode() for option in (*_OPTIONS, f"-arch={target}")]
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, text)
        details = text.rstrip(b"\0").decode(errors="replace")
        log.debug("%s for %s: %s", module, target, details)
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BackendError(
                f"NVRTC {_version()} could not compile {module} for {target}. If the GPU "
                f"is newer than that CUDA version, install a newer torch.\n{details}"
            )
        kind = "CUBIN" if target.startswith("sm_") else "PTX"
        code = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _sources() -> dict[str, str]:
    """Each file by its bare name, with its includes shortened to match."""
    paths = sorted(path for part in ("common", "cuda") for path in (SOURCES / part).iterdir())
    return {
        path.name: path.read_text(encoding="utf-8").replace('"../common/', '"')
        for path in paths
        if path.suffix in (".h", ".cuh", ".cu")
    }


def _nvrtc() -> Any:
    major = (torch.version.cuda or "13").split(".")[0]
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, OSError, RuntimeError) as error:
        wheel = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
        raise BackendError(
            f"NVRTC, which compiles the kernels, could not be loaded ({error}). "
            f'Run: pip install "cuda-bindings=={major}.*" "{wheel}"'
        ) from error
    return nvrtc


def _version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def _read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    cubin, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_cached(path: Path, cubin: bytes) -> None:
    # Without a writable cache, the next run merely compiles again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder) / path.name
            partial.write_bytes(cubin + hashlib.sha256(cubin).digest())
            partial.replace(path)
