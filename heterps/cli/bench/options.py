"""What several benchmarks take."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from heterps.backend import resolve_device

Threads = Annotated[int, Option(min=1, help="CPU threads.")]
AllThreads = Annotated[int | None, Option(min=1, help="CPU threads; else torch's number.")]
ScratchDisk = Annotated[
    Path, Option(metavar="DIR", exists=True, file_okay=False, help="Keep its files under DIR.")
]


@contextlib.contextmanager
def using(device: str | None, threads: int | None = None) -> Iterator[torch.device]:
    chosen = resolve_device(device)
    torch.set_num_threads(threads or torch.get_num_threads())
    current = torch.cuda.device(chosen) if chosen.type == "cuda" else contextlib.nullcontext()
    with current, contextlib.redirect_stdout(sys.stderr):  # Baselines print.
        yield chosen
