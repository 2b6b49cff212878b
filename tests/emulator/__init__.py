"""Runs the CUDA backend on a CPU, to test its logic where there is no GPU.

It shows nothing of memory ordering, streams, graphs or speed.
"""

import contextlib
import ctypes
import fcntl
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

from heterps.backend import jit, structs
from heterps.backend._cpu import Kernel, KernelLauncher
from heterps.backend.host import HostRuntime
from heterps.backend.launcher import BLOCK

PRELUDE = (Path(__file__).parent / "cuda.h").read_text().replace("#pragma once", "")
COMPILE = (
    "g++ -x c++ -std=c++17 -nostdinc++ -Og -shared -fPIC -ffp-contract=off -fno-strict-aliasing -w"
)
CHECKS = (
    "-fno-gnu-unique -fsanitize=null,alignment,integer-divide-by-zero "
    "-fsanitize-undefined-trap-on-error "
    "-U_FORTIFY_SOURCE -fcf-protection=none"  # These would refuse a jump to another fiber's stack.
)
FAILURES = {1: "the words do not match its parameters", 2: "its threads deadlock"}
ONE_AT_A_TIME = threading.Lock()  # cuda.h keeps a launch's state in statics.


@functools.cache
def library(source, definitions):
    text = PRELUDE + jit.source_text(source)
    for kernel in (name for name, file in jit.kernel_sources().items() if file == source):
        text += (
            f'extern "C" int run_{kernel}(int blocks, const char* words, int bytes) '
            f"{{ return emulator::launch({kernel}, blocks, words, bytes); }}\n"
        )
    command = [*COMPILE.split(), *CHECKS.split(), "-Wl,-Bsymbolic", *definitions]
    with tempfile.TemporaryDirectory() as folder:
        # The loader takes two files of one name and inode for one library.
        path = Path(folder) / f"{source}{''.join(definitions)}.so"

        def build():
            subprocess.run([*command, "-o", path, "-"], input=text.encode(), check=True)
            return path.read_bytes()

        # Ranks want the same kernel at the same time, and only one of them need compile it.
        with open(jit.SOURCES / "cuda" / source) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            path.write_bytes(jit.cached(" ".join(command) + text, build))
        return ctypes.CDLL(str(path))


NAMES, LAUNCHED = {}, set()
"""Each loaded kernel's name by its address, and the names of those that have run."""
RUN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


@ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
def launch_kernel(config, function, _, extra):
    """Takes the place of the driver's cuLaunchKernelEx."""
    _, words, _, size = (ctypes.c_uint64 * 4).from_address(extra)
    blocks, size = (ctypes.c_uint32.from_address(at).value for at in (config, size))
    LAUNCHED.add(NAMES[function])
    with ONE_AT_A_TIME:
        return RUN(function)(blocks, words, size)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def current_context(_):
    return 0


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


LAUNCHER = KernelLauncher(address(launch_kernel), address(current_context), 0, 0, 0, BLOCK)


@functools.cache
def kernel(name, row):
    source = jit.kernel_sources()[name]
    function = address(getattr(library(source, jit.macros(source, row)), f"run_{name}"))
    NAMES[function] = name
    return Kernel.on_gpu(structs.parameters(name), LAUNCHER, function, 0)


class Emulator(HostRuntime):
    multiprocessors = 1
    spare_bytes = 2**24
    kernel = staticmethod(kernel)

    def raise_launch_error(self, result):
        raise AssertionError(f"a kernel failed: {FAILURES[result]}")

    def overlaps(self, slow):
        return True

    @contextlib.contextmanager
    def beside(self, launch):
        yield
        launch()


def install(monkeypatch):
    """From now on, the device "cpu" has the emulated CUDA backend."""
    monkeypatch.setattr("heterps.backend.HostRuntime", Emulator)
