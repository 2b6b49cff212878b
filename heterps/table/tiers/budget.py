"""One rank's memory, shared out among the indexes, frames and berths of its stores."""

import enum
import shutil
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from heterps.backend.host import FileRegion
from heterps.backend.runtime import Region, Runtime
from heterps.table.locks import TableLock
from heterps.table.storage import Storage, check_storage
from heterps.table.tiers.folder import Folder
from heterps.table.tiers.shares import Demand, Size, share_out

# This share of each budget is left for rows on their way, and for the rounding of regions.
_SLACK_SHARE = 16
_MOST_WORKING_BYTES = 2**24

# With no host tier, rows reach the disk through a buffer of this share of the device's budget.
_BUFFER_SHARE, _LEAST_BUFFER, _MOST_BUFFER = 16, 2**17, 2**28

# Each probe of an index in host memory crosses the bus, so it stays until it takes this much.
_MOST_INDEX_SHARE = 3 / 4


class Tier(enum.IntEnum):
    DEVICE, HOST, DISK = range(3)


class Index(NamedTuple):
    """A store's index, with all else that it keeps for each row outside frames and berths."""

    bytes: int
    tier: Tier


class Need(NamedTuple):
    """What a store asks for, beyond what it has."""

    frames: int = 0
    rows: int = 0
    capacity: int = 0
    index_bytes: int = 0


class Tenant(Protocol):
    def index(self) -> Index: ...

    def demand(self, need: Need) -> Demand | None:
        """None if it has no tiers. Until the next call on it, it moves no row."""

    def move_index(self, tier: Tier) -> None: ...

    def resize(self, frames: int | None, berths: int | None, growing: bool) -> None:
        """Only grows, or only shrinks."""


def _usable(size: int) -> int:
    return size - size // _SLACK_SHARE


class Budget:
    def __init__(self, storage: Storage, runtime: Runtime, rank: int) -> None:
        self._described, self._runtime, self._rank = repr(storage), runtime, rank
        self.is_host = runtime.is_host
        self._disk = None if storage.disk is None else Path(storage.disk)
        device, host = storage.device_bytes, storage.host_bytes or 0
        if device is None and runtime.is_host:
            if not host:
                raise ValueError(f"{storage} has no memory budget on a CPU; give device_bytes")
            device, host = host, 0
        elif device is None:
            device = torch.cuda.mem_get_info(runtime.device)[0] // 2
        self.limits = {Tier.DEVICE: device, Tier.HOST: host}
        self.tiered = bool(host or self._disk)
        self.lock = TableLock(runtime, self.tiered)
        """Any tenant's call may move the others' rows, so they have one."""
        self.device_bytes, self.host_bytes = _usable(device), _usable(host)
        if self._disk and not host:
            self.host_bytes = min(device // _BUFFER_SHARE, _MOST_BUFFER)
            if runtime.is_host:
                self.device_bytes -= self.host_bytes
            else:
                self.host_bytes = max(self.host_bytes, _LEAST_BUFFER)
        self.working_bytes = min((device + host) // _SLACK_SHARE // 4, _MOST_WORKING_BYTES)
        self._tenants: weakref.WeakKeyDictionary[Tenant, None] = weakref.WeakKeyDictionary()
        self._folder: Folder | None = None

    def __str__(self) -> str:
        return self._described

    @property
    def tenants(self) -> int:
        return len(self._tenants)

    def admit(self, tenant: Tenant) -> None:
        self._tenants[tenant] = None

    def dismiss(self, tenant: Tenant) -> None:
        self._tenants.pop(tenant, None)
        if not self._tenants and self._folder is not None:
            self._folder.close()
            self._folder = None

    def folder(self) -> Folder | None:
        if self._folder is None and self._disk is not None:
            self._folder = Folder(self._disk, self._rank)
        return self._folder

    def region(self, tier: Tier) -> Region:
        if tier is Tier.DISK and (folder := self.folder()):
            return FileRegion(folder.path)
        return self._runtime.region(on_host=tier is Tier.HOST)

    def charges(self, indexes: list[Index]) -> list[int]:
        """What indexes take of each tier."""
        device, host, disk = (sum(i.bytes for i in indexes if i.tier is tier) for tier in Tier)
        if self.is_host and self.limits[Tier.HOST]:  # The two budgets are one memory.
            host = min(device, self.host_bytes * 7 // 8)
            device -= host
        return [device, host, disk]

    def _layouts(self, sizes: list[int]) -> Iterator[list[Tier]]:
        """Where the indexes could be, best first. The largest leave the device first."""
        tiers = [Tier.DEVICE] * len(sizes)
        yield tiers[:]
        if self._disk if self.is_host else self.limits[Tier.HOST]:
            for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
                tiers[at] = Tier.DISK if self.is_host else Tier.HOST
                yield tiers[:]

    def _plan(
        self, indexes: list[Index], demands: list[Demand]
    ) -> tuple[list[Tier], list[Size]] | None:
        """The first layout that leaves the lookups ample room, or else the first that works."""
        best, best_rank = None, -1
        for tiers in self._layouts([index.bytes for index in indexes]):
            moved = list(zip(indexes, tiers, strict=True))
            rising = [index for index, tier in moved if tier < index.tier]  # Held twice meanwhile.
            device, host, _ = self.charges([i._replace(tier=tier) for i, tier in moved] + rising)
            left = self.device_bytes - device, self.host_bytes - host
            if (sizes := share_out(demands, *left, disk=bool(self._disk))) is None:
                continue
            each = zip(demands, sizes, strict=True)
            suffices = all(size.frames >= min(its.wanted, its.capacity) for its, size in each)
            ample = self.is_host or device <= _MOST_INDEX_SHARE * self.device_bytes
            if (rank := 2 * suffices + ample) > best_rank:
                best, best_rank = (tiers, sizes), rank
        return best

    def _check_disk(self, demands: list[Demand], sizes: list[Size]) -> None:
        if (folder := self.folder()) is None:
            return
        each = zip(demands, sizes, strict=True)
        needed = sum(max(its.rows - sum(size), 0) * its.berth_bytes for its, size in each)
        held = sum(file.stat().st_size for file in folder.path.glob("*"))
        if needed > held and needed > (room := held + shutil.disk_usage(folder.path).free):
            raise MemoryError(f"the disk at {folder.path} is full, with room for {room:,} bytes")

    def arrange(self, needs: Mapping[Tenant, Need]) -> None:
        """Shares the memory out anew. Raises MemoryError if the needs cannot be met."""
        tenants = list(self._tenants)
        asked = [needs.get(tenant, Need()) for tenant in tenants]
        demands = {t: d for t, n in zip(tenants, asked, strict=True) if (d := t.demand(n))}
        indexes = [
            Index(need.index_bytes or index.bytes, index.tier)
            for need, index in zip(asked, (tenant.index() for tenant in tenants), strict=True)
        ]
        if (plan := self._plan(indexes, list(demands.values()))) is None:
            raise MemoryError(f"{self} has no room")
        tiers, sizes = plan
        if any(need.rows for need in asked):
            self._check_disk(list(demands.values()), sizes)
        # Memory is freed before it is taken again, and frames give their rows to the berths.
        for growing in (False, True):
            for tenant, size in zip(demands, sizes, strict=True):
                tenant.resize(None, size.berths, growing)
        for growing in (False, True):
            for tenant, index, tier in zip(tenants, indexes, tiers, strict=True):
                if (tier < index.tier) if growing else (tier > index.tier):
                    tenant.move_index(tier)
            for tenant, size in zip(demands, sizes, strict=True):
                tenant.resize(size.frames, None, growing)


def budget_of(storage: Storage | None, runtime: Runtime, rank: int) -> Budget | None:
    check_storage(storage)
    if storage is None or not (storage.device_bytes or storage.host_bytes or storage.disk):
        return None
    budget: Budget | None = storage._budgets.get(key := (runtime.device, rank))
    if budget is None:
        budget = storage._budgets.setdefault(key, Budget(storage, runtime, rank))
    return budget


def refuse_copy(budget: Budget | None) -> None:
    if budget is not None:
        raise TypeError(
            "tables with a Storage cannot be pickled or copied, since the copy would pass its "
            "budgets; use heterps.save, and load that into new tables"
        )
