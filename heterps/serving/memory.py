"""Whether more rows fit in host memory, beside those that are being served."""

from heterps.checkpoint.files import PIECE_BYTES
from heterps.checkpoint.manifest import Manifest
from heterps.checkpoint.parts import IN_FLIGHT
from heterps.errors import CapacityError
from heterps.serving.catalog import Catalog
from heterps.table.host_memory import free_bytes
from heterps.table.layout import RowLayout

# A fresh index, the marks and the list of free rows.
_BYTES_A_KEY = 46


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
