"""Builds the C++ extensions with GCC's sanitizers, and runs tests on them.

    python tests/sanitizers/run.py [address | thread] [-- arguments for pytest]

"address" includes the checks for undefined behaviour. Builds and reports go to build/sanitizers.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

CHECKS = {
    "address": "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
    "thread": "-fsanitize=thread",
}
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}

# Unoptimized code builds several times faster, and keeps every access. With so small a grain, a few
# dozen keys are enough for four threads.
FLAGS = "-std=c++17 -O0 -g1 -shared -fPIC -fvisibility=hidden -D_GLIBCXX_ASSERTIONS -DHPS_GRAIN=8"
EXTENSIONS = {
    "cpu": ("heterps/backend/_cpu", "-fopenmp -ffp-contract=off"),
    "lock": ("heterps/backend/_lock", ""),
    "reader": ("heterps_trainers/reading/_reader", ""),
}

TESTS = [
    "tests/sanitizers/workload.py",
    "tests/backend/test_read_records.py",
    "tests/backend/test_hash_keys.py",
    "tests/backend/test_cpu_kernels.py::test_keys_are_numbered_by_first_occurrence",
    "tests/backend/test_cpu_kernels.py::test_many_lengths_are_summed_and_checked",
    "tests/nn/test_bad_input.py",
    "tests/table/test_hash_table.py",
    "tests/table/test_top_k.py",
    "tests/threads/test_locks.py",
    "tests/threads/test_threads.py",
    "tests/trainers/test_feeding.py",
    "tests/trainers/test_id_keys.py",
    "tests/trainers/test_labels.py",
    "tests/trainers/test_parquet_logs.py",
    "tests/trainers/test_schema_guesses.py",
    "tests/trainers/test_tables_in_text.py",
    "tests/trainers/test_times_and_lists.py",
    "tests/trainers/test_token_formats.py",
]
# pyarrow's own threads read JSON and write partitions. They hand work over with atomics that
# ThreadSanitizer cannot see, and to silence all of Arrow would also hide races with our reader.
MORE_TESTS = {"address": ["tests/trainers/test_more_formats.py"], "thread": []}


def compile_if_changed(sources, flags, target):
    """The sources lie in one folder, and may include what lies beside them, and csrc/common."""
    folder = sources[0].parent
    files = sorted([*folder.glob("*.h"), *folder.parent.glob("common/*"), *sources])
    digest = hashlib.sha256(repr([flags, *map(Path.read_bytes, files)]).encode()).hexdigest()
    stamp = target.with_suffix(".digest")
    if not (target.exists() and stamp.exists() and stamp.read_text() == digest):
        print(f"Compiling {target}", flush=True)
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

            def compile_one(source):
                compiled = Path(scratch) / f"{source.stem}.o"
                subprocess.run(["g++", *flags, "-c", source, "-o", compiled], check=True)
                return compiled

            subprocess.run(
                ["g++", *flags, *pool.map(compile_one, sources), "-o", target], check=True
            )
        stamp.write_text(digest)


def bypass_pool(header):
    """AddressSanitizer knows the bounds of malloc's blocks, and not of the reader's own."""
    text, test = header.read_text(), "if (bytes < kSmallest)"
    assert text.count(test) == 2, f"{header.name} no longer takes and gives small blocks as it did"
    header.write_text(text.replace(test, "if (true)"))


def build(kind, folder):
    """Copies the packages, with instrumented extensions. Returns the libraries to preload."""
    skipped = shutil.ignore_patterns("*.so", "__pycache__")
    for source, name in (("heterps",) * 2, ("trainers", "heterps_trainers"), ("csrc",) * 2):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / source, folder / name, ignore=skipped)
    if kind == "address":
        bypass_pool(folder / "csrc/reader/pool.h")
    flags = [*FLAGS.split(), *CHECKS[kind].split()]
    includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    for name, (module, own_flags) in EXTENSIONS.items():
        built, sources = folder / f"{name}.so", sorted(folder.glob(f"csrc/{name}/*.cpp"))
        compile_if_changed(sources, [*flags, *includes, *own_flags.split()], built)
        (folder / f"{module}.so").symlink_to(built)
    # The runtimes look for the C++ library's functions as they start, and Python does not link it.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (RUNTIMES[kind], "libstdc++.so")
    ]
    if kind == "thread":
        preloaded.append(bridge := folder / "openmp.so")
        compile_if_changed([HERE / "openmp.cpp"], [*flags, "-fvisibility=default"], bridge)
    return preloaded


def passes(kind, arguments):
    folder = ROOT / "build/sanitizers" / kind
    preloaded, reports = build(kind, folder), folder / "reports"
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir()
    log = f"log_path={reports}/report"  # For child processes. UBSan only ends them.
    environment = os.environ | {
        "LD_PRELOAD": " ".join(map(str, preloaded)),
        "PYTHONPATH": os.pathsep.join(map(str, (folder, HERE, ROOT / "tests/serving"))),
        "PYTHONSAFEPATH": "1",  # It keeps the checkout's own packages off the path.
        "OMP_NUM_THREADS": "4",
        "MKL_DYNAMIC": "false",  # Else torch takes no more threads than there are cores.
        "OMP_WAIT_POLICY": "passive",
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # The sanitizers cannot see into its own.
        # Python frees little as it ends, so leaks are not looked for.
        "ASAN_OPTIONS": f"{log}:detect_leaks=0:allocator_may_return_null=1:malloc_context_size=6",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f"{log}:allocator_may_return_null=1:suppressions={HERE}/unseen.txt",
    }
    pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "exposure"]
    done = subprocess.run([*pytest, "-k", "not cuda", *arguments], cwd=ROOT, env=environment)
    found = sorted(reports.iterdir())
    for report in found:
        print(report.read_text(errors="replace"))
    print(f"{kind}: pytest ended with {done.returncode}, and {len(found)} processes left reports")
    return not (done.returncode or found)


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    kinds, tests = arguments[:split] or list(CHECKS), arguments[split + 1 :]
    if not set(kinds) <= CHECKS.keys():
        return __doc__
    failed = [kind for kind in kinds if not passes(kind, tests or TESTS + MORE_TESTS[kind])]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
