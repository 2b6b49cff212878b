"""Compiles csrc/cuda with NVRTC on first use, and keeps the results on disk by content."""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from heterps.backend.operands import RowFormat
from heterps.backend.structs import SOURCES
from heterps.errors import BackendError

# Without fused multiply-add, a formula has the same bits in every kernel and on the CPU.
# Up to 13.0 at least, NVRTC takes a generic lambda for host code unless told that there is none.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_DIGEST_BYTES = hashlib.sha256().digest_size


def cuda_extra() -> str:
    """The extra that matches torch's CUDA version."""
    return "cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13"


def install_advice() -> str:
    return f'run `pip install ".[{cuda_extra()}]"` in a clone of heterps'


@functools.cache
def require_cuda() -> None:
    for module, package in (("cupy", "CuPy"), ("cuda.bindings.driver", "cuda-bindings")):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise BackendError(
                f"the GPU needs {package}, which cannot be imported ({error}); "
                f"{install_advice()}, or choose the device 'cpu'"
            ) from error


@functools.cache
def source_text(source: str) -> str:
    """A .cu file with its own headers in place, so that the text decides the result."""
    seen: set[Path] = set()

    def expand(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'#include "(.+)"', lambda m: expand((path.parent / m[1]).resolve()), text)

    return expand(SOURCES / "cuda" / source)


@functools.cache
def kernel_sources() -> dict[str, str]:
    """The file that defines each kernel."""
    return {
        kernel: path.name
        for path in sorted((SOURCES / "cuda").glob("*.cu"))
        for kernel in re.findall(r"^HPS_KERNEL\S* (\w+)", path.read_text(encoding="utf-8"), re.M)
    }


def begins_early(kernel: str) -> bool:
    """Whether its first statement is `follow()`. See block.cuh."""
    start = rf"^HPS_KERNEL\S* {kernel}\([^{{]*{{\s*follow\(\);"
    return bool(re.search(start, source_text(kernel_sources()[kernel]), re.M))


def macros(source: str, row: RowFormat) -> tuple[str, ...]:
    """The definitions that specialize a source: only those that it uses."""
    values = {f"HPS_{name.upper()}": value for name, value in row._asdict().items()}
    return tuple(f"-D{name}={v}" for name, v in values.items() if name in source_text(source))


def cache_folder() -> Path:
    if chosen := os.environ.get("HETERPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "heterps"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from the cache if a whole copy is there. A bad cache only costs time."""
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    binary = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
    return binary


def _nvrtc() -> Any:
    from cupy.cuda import nvrtc

    return nvrtc


def compiler_version() -> str:
    try:
        return ".".join(map(str, _nvrtc().getVersion()))
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(f"NVRTC cannot be loaded ({error}); {install_advice()}") from error


def compile_source(source: str, definitions: tuple[str, ...], architecture: int) -> bytes:
    """The machine code of one .cu file for sm_<architecture>."""
    text = source_text(source)
    options = (*_OPTIONS, f"--gpu-architecture=sm_{architecture}", *definitions)

    def build() -> bytes:
        nvrtc = _nvrtc()
        program = nvrtc.createProgram(text, source, [], [])
        try:
            nvrtc.compileProgram(program, options)
            return bytes(nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise BackendError(f"{source} did not compile with {options}:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)

    return cached("\0".join((compiler_version(), *options, text)), build)
