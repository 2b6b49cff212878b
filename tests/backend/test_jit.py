import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
from helpers import run_python

import heterps
from heterps.backend import jit
from heterps.backend.operands import RowFormat

needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")

FORMATS = [
    RowFormat(1, "Float16", "Ftrl"),
    RowFormat(16, "Float32", "RowWiseAdagrad", ranks=8),
    RowFormat(17, "BFloat16", "Adagrad", ranks=3, output="Float16"),
    RowFormat(9, "Float32", "CtrSharedAdam"),
    RowFormat(128, "Float32", "SGD", output="BFloat16"),
    RowFormat(4096, "Float16", "Adam"),
]
QUANTIZED = [RowFormat(64, "Int8"), RowFormat(17, "Int4")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HETERPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("source", sorted(path.name for path in jit.SOURCES.glob("cuda/*.cu")))
def test_every_source_compiles(source, architecture, cache):
    kernels = [name for name, file in jit.kernel_sources().items() if file == source]
    assert kernels
    formats = FORMATS + QUANTIZED * source.startswith(("pull", "search", "exchange_wire"))
    for definitions in {jit.macros(source, row) for row in formats}:
        binary = jit.compile_source(source, definitions, architecture)
        assert all(f".text.{kernel}\0".encode() in binary for kernel in kernels)


@needs_nvrtc
def test_a_compile_error_shows_the_log(cache):
    with pytest.raises(heterps.BackendError, match="NoSuchRule"):
        jit.compile_source(
            "index_rows.cu", jit.macros("index_rows.cu", RowFormat(rule="NoSuchRule")), 90
        )


def test_the_cached_text_holds_the_headers():
    text = jit.source_text("push.cu")
    assert text.count("struct RowWiseAdagrad") == 1
    assert '#include "' not in text


def test_a_result_is_built_once_for_each_key(cache):
    assert jit.cached("a", lambda: b"first") == b"first"
    assert jit.cached("a", lambda: b"second") == b"first"
    assert jit.cached("b", lambda: b"third") == b"third"


@pytest.mark.parametrize("kept", [0, 10, 40])
def test_an_interrupted_write_is_built_again(cache, kept):
    jit.cached("a", lambda: b"x" * 100)
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert jit.cached("a", lambda: b"again") == b"again"
    assert jit.cached("a", lambda: b"never") == b"again"


def test_a_cache_that_cannot_be_written_is_no_obstacle(cache):
    cache.write_text("A file is in the way, even for root.")
    assert jit.cached("a", lambda: b"built") == b"built"


def test_writers_at_once_each_get_a_whole_result(cache):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: jit.cached(str(i // 8), lambda: b"x" * 10**6), range(80))
    assert set(results) == {b"x" * 10**6}
    assert len(list(cache.iterdir())) == 10


def test_eight_processes_start_at_once_on_a_cold_cache(device, cache):
    code = f"from heterps.cli.doctor import _try_update; _try_update({device!r})"
    done = jobs.finish([jobs.piped([sys.executable, "-c", code]) for _ in range(8)])
    assert done.returncode == 0, done.stderr
    assert cache.exists() == (device == "cuda")


def test_importing_starts_no_cuda_and_needs_no_cupy():
    code = "import heterps, torch; print('cupy' in sys.modules, torch.cuda.is_initialized())"
    assert run_python(code).split() == ["False", "False"]


def test_a_gpu_without_cupy_gives_advice_and_no_fallback(gpu_without_cupy):
    with pytest.raises(heterps.BackendError, match=r"CuPy.*pip install .*\[cuda1[23]\]"):
        heterps.HashTable(heterps.TableConfig("t", 4))


@pytest.mark.parametrize("name", ["meta", "tpu", "cuda:99"])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(ValueError, match=f"device='{name}'"):
        heterps.HashTable(heterps.TableConfig("t", 4), device=name)
