"""Builds the CPU backend, the locks and the log reader, and ships the CUDA backend's sources."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup

ParallelCompile().install()  # An extension's files are compiled on all cores.

cpu_backend = Pybind11Extension(
    "heterps.backend._cpu",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=glob("csrc/cpu/*.h") + glob("csrc/common/*.h"),
    cxx_std=17,
    # No fused multiply-add, so that formulas round as they do on the GPU. The two math flags change
    # no result; they let loops with square roots and comparisons be vectorized.
    extra_compile_args=[
        "-O3",
        "-fopenmp",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-tree-loop-distribute-patterns",  # A row is too short to repay a call to memset.
    ],
    extra_link_args=["-fopenmp"],
)

locks = Pybind11Extension(
    "heterps.backend._lock",
    ["csrc/lock/module.cpp"],
    depends=glob("csrc/lock/*.h"),
    cxx_std=17,
    extra_compile_args=["-O3"],
)

log_reader = Pybind11Extension(
    "heterps_trainers.reading._reader",
    ["csrc/reader/module.cpp"],
    depends=glob("csrc/reader/*.h") + glob("csrc/common/*.h"),
    cxx_std=17,
    extra_compile_args=["-O3"],
)

setup(
    packages=[
        *find_packages(include=["heterps", "heterps.*"]),
        "heterps.csrc.common",
        "heterps.csrc.cuda",
        "heterps_trainers",
        *(f"heterps_trainers.{name}" for name in find_packages("trainers")),
    ],
    package_dir={"heterps": "heterps", "heterps.csrc": "csrc", "heterps_trainers": "trainers"},
    package_data={
        "": ["*.h", "*.cu", "*.cuh", "*.pyi", "py.typed"],
        "heterps.serving": ["proto/*"],
    },
    ext_modules=[cpu_backend, locks, log_reader],
    options={"build_ext": {"parallel": True}},  # The extensions are built at the same time.
)
