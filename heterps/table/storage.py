"""Where a rank may keep its rows."""

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heterps.table.checks import whole_number


@dataclass(frozen=True)
class Storage:
    """One rank's budgets, for rows, their rule state and the index. Tables given one share it.

    The most used rows are on the device, the next in host memory, and the rest on disk. With no
    `host_bytes` or no `disk`, there is no such tier.
    """

    device_bytes: int | None = None
    """Of GPU memory, or with device="cpu" of ordinary memory. With a lower tier, None is half of
    the GPU's free memory, and on a CPU leaves all to `host_bytes`."""
    host_bytes: int | None = None
    """Of host memory, which is pinned if the device is a GPU."""
    disk: str | os.PathLike[str] | None = None
    """A folder for scratch files, which no other Storage may be using."""
    _budgets: "weakref.WeakValueDictionary[Any, Any]" = field(
        default_factory=weakref.WeakValueDictionary, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name, least in (("device_bytes", 1), ("host_bytes", 0)):
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():  # Such as 16e9.
                value = int(value)
            if value is not None:
                object.__setattr__(self, name, whole_number(name, value, least, 2**62))
        if self.disk is None:
            return
        if not isinstance(self.disk, str | os.PathLike):
            raise TypeError(f"disk={self.disk!r} must be the path of a folder")
        if not os.fspath(self.disk) or "\0" in str(self.disk):
            raise ValueError(f"disk={self.disk!r} must be the path of a folder")
        object.__setattr__(self, "disk", Path(self.disk).expanduser().absolute())

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.device_bytes, self.host_bytes, self.disk)


def check_storage(storage: object) -> None:
    if not isinstance(storage, Storage | None):
        raise TypeError(f"storage={storage!r} must be a heterps.Storage, or None")
