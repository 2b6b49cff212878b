"""The cache of compiled kernels, on a machine that needs no GPU for it."""

import errno
import importlib.util
import multiprocessing
import os

import pytest
import torch

from heterps.backend import jit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HETERPS_CACHE_DIR", str(tmp_path))
    return tmp_path


def compile_with_the_others(gate, results):
    gate.wait(120)
    results.put(jit.compile_source("exchange_barrier.cu", (), 90))


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_jit.py trains in eight processes there")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_compile_one_kernel_at_once(cache):
    context = multiprocessing.get_context("fork")
    arguments = context.Barrier(8), (results := context.Queue())
    jit.compiler_version()  # So that the children need not each load NVRTC.
    processes = [context.Process(target=compile_with_the_others, args=arguments) for _ in range(8)]
    for process in processes:
        process.start()
    binaries = {results.get(timeout=120) for _ in processes}
    for process in processes:
        process.join()
    (entry,) = cache.iterdir()
    assert any(entry.read_bytes().endswith(binary) for binary in binaries)
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)


def test_a_read_only_cache_gives_what_it_has_and_the_rest_is_built(cache, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    jit.cached("a", lambda: b"kept")
    monkeypatch.setattr(os, "mkdir", read_only)  # Permissions would not stop root.
    assert jit.cached("a", lambda: b"again") == b"kept"
    assert [jit.cached("b", lambda binary=binary: binary) for binary in (b"one", b"two")] == [
        b"one",
        b"two",
    ]
