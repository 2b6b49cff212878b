"""Whether more rows fit in host memory. Linux grants any request, and kills the process later."""

import contextlib
import re
from pathlib import Path

from heterps.checkpoint.files import PIECE_BYTES
from heterps.checkpoint.manifest import Manifest
from heterps.checkpoint.parts import IN_FLIGHT
from heterps.errors import CapacityError
from heterps.serving.catalog import Catalog
from heterps.table.layout import RowLayout

# A fresh index, the marks and the list of free rows.
_BYTES_A_KEY = 46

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


def require_free(
    manifest: Manifest, catalog: Catalog, held: dict[str, int], ranks_here: int, ranks: int
) -> None:
    """For the tables to grow from the rows that are `held` to those of the manifest."""
    grown = 0
    for table in manifest.tables:
        rows = sum(shard.rows for shard in table.shards) - held.get(table.name, 0)
        grown += max(rows, 0) * (RowLayout.of(catalog.tables[table.name]).row_bytes + _BYTES_A_KEY)
    buffers = min(sum(file.bytes for file in manifest.files()), IN_FLIGHT * PIECE_BYTES)
    if (needed := ranks_here * (grown // ranks + buffers)) > (free := free_bytes()):
        raise CapacityError(
            f"it needs {needed:,} bytes of memory beside the tables that are being served, and "
            f"{free:,} are free; restart the server with it, or give budgets and a --disk"
        )
