"""What `stats()` says of tables and their stores. All of it waits for the device."""

from collections.abc import Sequence
from typing import Any

from heterps.table.store import Store
from heterps.table.tiers.usage import describe_tiers


def table_stats(store: Store) -> list[dict[str, Any]]:
    """Each table's own counts, and then those of the store."""
    counts, arena = store.counts(), store.arena
    rows = sum(own.rows for own in counts)
    probes, longest = store.backend.probe_lengths(store.address, arena.slots)
    tiers = tier_stats([store])
    shared = {
        "capacity": arena.capacity,
        "index_slots": arena.slots,
        "load_factor": rows / arena.slots,
        "mean_probe": int(probes) / max(rows, 1),
        "longest_probe": int(longest),
        "bytes": tiers["device"]["bytes"] + tiers["host"]["bytes"],
        "growths": store.growths,
        "rehashes": store.rehashes,
        "relocations": store.relocations,
        "tiers": tiers,
    }
    return [
        {
            "rows": own.rows,
            "steps": own.steps,
            "dropped_updates": own.dropped,
            "evicted": own.evicted,
            "waiting": waiting,
            **shared,
        }
        for own, waiting in zip(counts, store.waiting_counts(), strict=True)
    ]


def tier_stats(stores: Sequence[Store]) -> dict[str, dict[str, Any]]:
    """Of stores that have one budget, or none."""
    usages = [store.usage() for store in stores]
    indexes = [side.index() for store in stores for side in store.sides]
    return describe_tiers(usages, indexes, stores[0].budget)
