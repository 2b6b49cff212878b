"""What a run with budgets claims before it reads a row: its `--disk`, and a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import heterps

from .budgets import Budgets
from .lockstep import broadcast_path, opening_together, reading_together
from .temporary import abandoned_files, temporary_file

_PREFIX = "heterps-best-epoch-"
# Each folder has such a file beside it, which its run keeps locked.
_LOCK = _PREFIX + "{}.lock"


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
            _remove_abandoned(budgets.disk)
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
                own = str(_make_folder(disk, option, stack))
        path = Path(broadcast_path(communicator, own))
        with reading_together(communicator):
            if not path.is_dir():
                raise ValueError(
                    f"not all ranks see {path.parent}, where the best epoch would be kept; give "
                    f"--out or {option} a folder that they share, or --out a bucket's URL"
                )
        yield path


def _make_folder(disk: Path | None, option: str, stack: ExitStack) -> Path:
    parent = Path(disk or tempfile.gettempdir()).absolute()
    try:
        _remove_abandoned(parent)
        folder = Path(stack.enter_context(temporary_file(parent, _LOCK)).name).with_suffix("")
        folder.mkdir(0o700)
        stack.callback(_remove, folder)
        return folder
    except OSError as error:
        raise ValueError(
            f"cannot keep the best epoch in {parent} ({error}); give --out or {option} a "
            "folder that can be written"
        ) from error


def _remove_abandoned(parent: Path) -> None:
    """Removes the folders of runs that were killed. A lock file stays as long as its folder."""
    for lock in abandoned_files(parent, _LOCK):
        _remove(folder := lock.with_suffix(""))
        if not folder.exists():
            with suppress(OSError):
                lock.unlink()
    for folder in parent.glob(f"{_PREFIX}*"):  # Its lock file may have been deleted.
        if not folder.with_name(f"{folder.name}.lock").exists():
            with suppress(OSError):
                folder.rmdir()  # Only if it is empty, since it may be the user's.


def _remove(folder: Path) -> None:
    with suppress(OSError, heterps.CheckpointError):
        if folder.is_dir() and not folder.is_symlink():
            heterps.remove_checkpoint(folder)
            folder.rmdir()
