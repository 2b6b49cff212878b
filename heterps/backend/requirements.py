"""What the CUDA backend needs installed, and the advice for when it is not."""

import functools
import importlib

import torch

from heterps.errors import BackendError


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
