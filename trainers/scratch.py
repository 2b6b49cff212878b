"""What a run with budgets claims before it reads a row: its `--disk`, and a temporary folder."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import heterps

from .budgets import Budgets
from .lockstep import broadcast_path, opening_together, reading_together

_PREFIX = "heterps-best-epoch-"


@contextmanager
def reserve(budgets: Budgets, communicator: heterps.Communicator) -> Iterator[None]:
    """Raises now what making the tables would, and keeps other jobs off the disk meanwhile.

    The tables' names are not known before the files are read, so an empty one stands in for them.
    """
    has_memory = budgets.device_memory or budgets.host_memory
    with reading_together(communicator):
        if not has_memory and communicator.device.type == "cpu":
            raise ValueError("on the CPU, --disk needs a memory budget; give --host-memory too")
    with opening_together(budgets, communicator):
        tables = heterps.HeterComm(
            [heterps.TableConfig("empty", 1)], storage=budgets.storage(), group=communicator
        )
    try:
        if budgets.disk is not None and communicator.rank == 0:
            for left in budgets.disk.glob(f"{_PREFIX}*"):  # By a job that was killed.
                shutil.rmtree(left, ignore_errors=True)
        yield
    finally:
        tables.close()


@contextmanager
def temporary_folder(disk: Path | None, communicator: heterps.Communicator) -> Iterator[Path]:
    """Gives all ranks one new folder, under `disk` or else the system's. They call it together."""
    option = "$TMPDIR" if disk is None else "--disk"
    with ExitStack() as stack:
        own = ""
        with reading_together(communicator):
            if communicator.rank == 0:
                own = str(_make_folder(disk, option))
                stack.callback(shutil.rmtree, own, ignore_errors=True)
        path = Path(broadcast_path(communicator, own))
        with reading_together(communicator):
            if not path.is_dir():
                raise ValueError(
                    f"not all ranks see {path.parent}, where the best epoch would be kept; give "
                    f"--out or {option} a folder that they share"
                )
        yield path


def _make_folder(disk: Path | None, option: str) -> Path:
    parent = Path(disk or tempfile.gettempdir()).absolute()
    try:
        return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        raise ValueError(
            f"cannot keep the best epoch in {parent} ({error}); give --out or {option} a "
            "folder that can be written"
        ) from error
