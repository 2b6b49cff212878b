"""What `stats()` says of tables and their groups. All of it waits for the device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from heterps.backend import index_ops
from heterps.table.group import TableGroup
from heterps.table.storage import Tier
from heterps.table.tiers.device_tier import Usage


def table_stats(group: TableGroup) -> list[dict[str, Any]]:
    """Each table's own counts, and then those of the group."""
    counts, arena = group.index.counts(), group.index.arena
    rows = sum(own.rows for own in counts)
    probes, longest = index_ops.probe_lengths(group.backend, group.address, arena.slots)
    tiers = tier_stats([group])
    shared = {
        "capacity": arena.capacity,
        "index_slots": arena.slots,
        "load_factor": rows / arena.slots,
        "mean_probe": probes / max(rows, 1),
        "longest_probe": longest,
        "bytes": tiers["device"]["bytes"] + tiers["host"]["bytes"],
        "growths": group.capacity.growths,
        "rehashes": group.capacity.rehashes,
        "relocations": group.relocations,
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
        for own, waiting in zip(counts, group.waiting_counts(), strict=True)
    ]


def tier_stats(groups: Sequence[TableGroup]) -> dict[str, dict[str, Any]]:
    """Of groups that have one budget, or none."""
    usages = [group.tiers.usage() for group in groups]
    indexes = [side.tiers.index_size() for group in groups for side in group.sides]
    budget = groups[0].context.budget
    fields = [field.name for field in dataclasses.fields(Usage)]
    tiers = [
        {name: sum(getattr(each[t], name) for each in usages) for name in fields} for t in Tier
    ]
    device, host, disk = tiers
    if budget is not None and not budget.limits[Tier.HOST]:  # The host slots are the disk's buffer.
        for name in ("rows", "hits"):
            disk[name] += host[name]
        host.update(rows=0, hits=0, fetched=0, written=0)
        if budget.is_host:
            device["bytes"] += host["bytes"]
            host["bytes"] = 0
    charges = budget.charges(indexes) if budget else [sum(index.bytes for index in indexes), 0, 0]
    lookups = sum(counts["hits"] for counts in tiers)
    return {
        tier.name.lower(): {
            **counts,
            "bytes": counts["bytes"] + charge,
            "index_bytes": charge,
            "budget": (budget.limits.get(tier) or None) if budget else None,
            "hit_rate": counts["hits"] / lookups if lookups else float(tier is Tier.DEVICE),
        }
        for tier, counts, charge in zip(Tier, tiers, charges, strict=True)
    }
