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
from array import array
from pathlib import Path

from heterps.backend import jit
from heterps.backend.cuda import CudaBackend
from heterps.backend.host import HostRuntime
from heterps.backend.launcher import Launcher
from heterps.backend.operands import ANY_FORMAT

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
    for kernel in (name for name, its in jit.kernel_sources().items() if its == source):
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


class Emulator(HostRuntime, Launcher):
    multiprocessors = 1
    spare_bytes = 2**24

    def load(self, kernel, row):
        source = jit.kernel_sources()[kernel]
        return getattr(library(source, jit.macros(source, row)), f"run_{kernel}")

    def launch(self, kernel, row, blocks, words):
        with ONE_AT_A_TIME:
            failure = self.load(kernel, row)(blocks, array("q", words).tobytes(), 8 * len(words))
        assert not failure, f"{kernel}: {FAILURES[failure]}"

    def overlaps(self, slow=False):
        return True

    def fork(self):
        return contextlib.nullcontext(contextlib.nullcontext())

    @contextlib.contextmanager
    def beside(self, launches, row=ANY_FORMAT):
        yield
        self.launch_all(launches, row)


def install(monkeypatch):
    """From now on, the device "cpu" has the emulated CUDA backend."""
    monkeypatch.setattr("heterps.backend.CpuBackend", lambda: CudaBackend(Emulator()))
