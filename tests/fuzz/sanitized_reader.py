"""Puts a build of csrc/reader with coverage, ASan and UBSan in the place of the installed one."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "build" / "fuzz" / "_reader.so"
FLAGS = [
    *("-std=c++17", "-O1", "-g", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-fsanitize=address,undefined,fuzzer-no-link", "-fno-sanitize-recover=all"),
    "-fno-sanitize=vptr,function",  # The runtime that atheris ships has no handlers for these.
    "-D_GLIBCXX_ASSERTIONS",
]


def build(compiler):
    import pybind11

    sources = ROOT / "csrc" / "reader"
    changed = max(source.stat().st_mtime for source in sources.iterdir())
    if not LIBRARY.exists() or LIBRARY.stat().st_mtime < changed:
        LIBRARY.parent.mkdir(parents=True, exist_ok=True)
        includes = [
            f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))
        ]
        line = [compiler, *FLAGS, *includes, sources / "module.cpp", "-o", LIBRARY]
        subprocess.run(line, check=True)


def load():
    """Before the reader is imported. It starts the program again, since ASan must come first."""
    import atheris

    runtime = str(Path(atheris.path(), "asan_with_fuzzer.so"))
    if runtime not in os.environ.get("LD_PRELOAD", ""):
        if not (compiler := shutil.which(os.environ.get("CLANG", "clang++"))):
            print("No clang++ or $CLANG: only the Python is followed.", file=sys.stderr)
            return
        build(compiler)
        # Python leaks at its exit, and a stack for each allocation would take most of the time.
        settings = {"ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32"}
        preload = {"LD_PRELOAD": f"{runtime} libstdc++.so.6"}
        os.execve(sys.executable, sys.orig_argv, settings | os.environ | preload)
    spec = importlib.util.spec_from_file_location("heterps_trainers.reading._reader", LIBRARY)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
