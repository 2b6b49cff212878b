"""How much host memory is left. Linux grants any request, and kills the process later."""

import contextlib
import re
from pathlib import Path

# In versions 2 and 1: the folder, the limit, the usage, and what of that is cache and can go.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def _figure(file: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:? +(\d+)", file.read_text(), re.M)[0])


def free_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has left, and each control group that holds this process."""
    free = [1024 * _figure(root / "proc/meminfo", "MemAvailable")]
    groups = [Path()]
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text()
        groups += map(Path, re.findall(r"^\d+:(?:memory)?:/(.*)", lines, re.M))
    for group in {each for own in groups for each in (own, *own.parents)}:
        for top, limit, usage, cache in _CGROUPS:
            with contextlib.suppress(OSError, ValueError, IndexError):  # Then it has no limit.
                folder = root / top / group
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                free.append(left + _figure(folder / "memory.stat", cache))
    return min(free)
