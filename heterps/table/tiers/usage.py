"""What `stats()` says of each tier."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from heterps.table.tiers.budget import Budget, Index, Tier


@dataclasses.dataclass
class Usage:
    """One store's, of one tier. The bytes leave out its index."""

    rows: int = 0
    bytes: int = 0
    hits: int = 0
    fetched: int = 0
    written: int = 0


def describe_tiers(
    stores: Sequence[list[Usage]], indexes: list[Index], budget: Budget | None
) -> dict[str, dict[str, Any]]:
    fields = [field.name for field in dataclasses.fields(Usage)]
    tiers = [{name: sum(getattr(its[t], name) for its in stores) for name in fields} for t in Tier]
    device, host, disk = tiers
    if budget is not None and not budget.limits[Tier.HOST]:  # The berths are the disk's buffer.
        for name in ("rows", "hits"):
            disk[name] += host[name]
        host.update(rows=0, hits=0, fetched=0, written=0)
        if budget.is_host:
            device["bytes"] += host["bytes"]
            host["bytes"] = 0
    charges = budget.charges(indexes) if budget else [sum(index.bytes for index in indexes), 0, 0]
    lookups = sum(its["hits"] for its in tiers)
    return {
        tier.name.lower(): {
            **its,
            "bytes": its["bytes"] + charge,
            "index_bytes": charge,
            "budget": (budget.limits.get(tier) or None) if budget else None,
            "hit_rate": its["hits"] / lookups if lookups else float(tier is Tier.DEVICE),
        }
        for tier, its, charge in zip(Tier, tiers, charges, strict=True)
    }
