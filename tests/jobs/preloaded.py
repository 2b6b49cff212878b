"""What the process that `forked` forks has imported."""

import atexit
import gc
import sys

import hypothesis.strategies  # noqa: F401
import matplotlib.figure  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # A process's first optimizer imports it, which takes as long as torch.
import torch.distributed.run  # noqa: F401
import typer

import heterps.cli
import heterps.serving.server
import heterps_trainers.run  # noqa: F401

typer.main.get_command(heterps.cli.app)  # The first call imports more.
gc.freeze()  # Or a fork's first collection would copy all of these pages.
if "triton" in sys.modules:  # It would report its frozen objects as leaks.
    atexit.register(gc.unfreeze)
