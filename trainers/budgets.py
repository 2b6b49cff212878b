"""The memory and the disk that a run's tables may take. They change no result."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import heterps

_MAX_BYTES = 2**62
# The library's advice is for a program, which could erase keys or save after the error.
_ADVICE = re.compile(r"\. (Its|The|The tables') rows are intact.*", re.DOTALL)


@dataclass(frozen=True)
class Budgets:
    """One rank's `heterps.Storage`, in the words of the command line. It is never saved.

    Attributes:
        device_memory: Bytes of the GPU's memory, or on the CPU of ordinary memory.
        host_memory: Bytes of host memory, for the rows that the device has no room for.
        disk: A folder for the rest.
    """

    device_memory: int | None = None
    host_memory: int | None = None
    disk: Path | None = None

    def __post_init__(self) -> None:
        for option, size in self._sizes.items():
            if size is not None and not 0 < size <= _MAX_BYTES:
                raise ValueError(
                    f"{option} is {size:,} bytes; give from 1 to 2^62, such as 8GB, or leave it out"
                )

    def __bool__(self) -> bool:
        return any((self.device_memory, self.host_memory, self.disk))

    def __str__(self) -> str:
        given = {**self._sizes, "--disk": self.disk}
        return " ".join(f"{option} {value}" for option, value in given.items() if value)

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {"--device-memory": self.device_memory, "--host-memory": self.host_memory}

    def has_tiers_below(self, device: torch.device) -> bool:
        """Tells whether rows may be anywhere else. On the CPU, one memory budget is one tier."""
        has_host = self.host_memory and (self.device_memory or device.type != "cpu")
        return bool(has_host or self.disk)

    def storage(self) -> heterps.Storage | None:
        """Returns a new one, for one set of tables."""
        return heterps.Storage(self.device_memory, self.host_memory, self.disk) if self else None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """For a block that makes tables. What it finds wrong with the disk is a ValueError."""
        try:
            yield
        except heterps.StateError as error:
            raise ValueError(
                f"--disk {self.disk} is in use by another job; stop it, or give another --disk"
            ) from error
        except ValueError as error:
            if self.disk is None or not isinstance(error.__cause__, OSError):
                raise
            raise ValueError(
                f"--disk {self.disk} cannot be used ({error.__cause__}); give a folder that can be "
                "written"
            ) from error

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """For a block of one process that takes no `--batch-size`, and may lack room."""
        try:
            yield
        except heterps.CapacityError as error:
            raise ValueError(self.explain(error, has_batch_size=False)) from error

    def explain(self, error: heterps.CapacityError, *, has_batch_size: bool = True) -> str:
        """Returns what did not fit, and which options would make room."""
        problem = _ADVICE.sub("", str(error)).replace(repr(self.storage()), str(self))
        if re.search(r"the disk (tier|at .*) is full", problem):
            return f"{problem}; free some space, or give another --disk"
        given = [option for option, size in self._sizes.items() if size] or ["--device-memory"]
        if "at once" in problem and " in all: " not in problem:
            lower = "lower --batch-size, or " if has_batch_size else ""
            return f"{problem}; {lower}raise {given[0]}"
        other = "" if self.disk else ", or give --disk DIR"
        return f"{problem}; raise {' or '.join(given)}{other}"


NO_BUDGETS = Budgets()
