"""Where a rank may keep its rows, and how that memory is shared out among its table groups."""

import enum
import itertools
import os
import shutil
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from heterps.backend.host import FileRegion
from heterps.backend.runtime import Region, Runtime
from heterps.backend.tier_ops import FIRST_HOST_SLOT
from heterps.paths import StorePath, as_path
from heterps.table.checks import whole_number
from heterps.table.context import TableLock
from heterps.table.tiers.folder import Folder

# This share of each budget is left for rows on their way, and for the rounding of regions.
_SLACK_SHARE = 16
_MOST_WORKING_BYTES = 2**24

# With no host tier, rows reach the disk through a buffer of this share of the device's budget.
_BUFFER_SHARE, _LEAST_BUFFER, _MOST_BUFFER = 16, 2**17, 2**28

# Each probe of an index in host memory crosses the bus, so it stays until it takes this much.
_MOST_INDEX_SHARE = 3 / 4
# This share of a tier is divided equally, so that a small group beside a large one still moves its
# rows in bulk. The rest goes by size.
_EVEN_SHARE = 4


@dataclass(frozen=True)
class Storage:
    """One rank's budgets, for rows, their rule state and the index. Tables given one share it.

    The most used rows are on the device, the next in host memory, and the rest on disk. With no
    `host_bytes` or no `disk`, there is no such tier.

    Example:
        >>> storage = heterps.Storage(device_bytes=2**30, host_bytes=2**34, disk="/mnt/scratch")
        >>> bags = heterps.EmbeddingBagCollection(tables, storage=storage)
    """

    device_bytes: int | None = None
    """Of GPU memory, or with device="cpu" of ordinary memory. With a lower tier, None is half of
    the GPU's free memory, and on a CPU leaves all to `host_bytes`."""
    host_bytes: int | None = None
    """Of host memory, which is pinned if the device is a GPU."""
    disk: str | os.PathLike[str] | None = None
    """A folder for scratch files, which no other Storage may be using."""

    def __post_init__(self) -> None:
        for name, least in (("device_bytes", 1), ("host_bytes", 0)):
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():  # Such as 16e9.
                value = int(value)
            if value is not None:
                object.__setattr__(self, name, whole_number(name, value, least, 2**62))
        if self.disk is None:
            return
        if not isinstance(self.disk, str | os.PathLike | StorePath):
            raise TypeError(f"disk={self.disk!r} must be the path of a folder")
        if self.disk == "" or "\0" in str(disk := as_path(self.disk)):
            raise ValueError(f"disk={self.disk!r} must be the path of a folder")
        if isinstance(disk, StorePath):
            raise ValueError(
                f"disk={str(disk)!r} is in an object store, and rows are rewritten in place; give "
                "a folder on a local disk"
            )
        object.__setattr__(self, "disk", disk.expanduser().absolute())


def check_storage(storage: object) -> None:
    if not isinstance(storage, Storage | None):
        raise TypeError(f"storage={storage!r} must be a heterps.Storage, or None")


class Tier(enum.IntEnum):
    DEVICE, HOST, DISK = range(3)


class IndexSize(NamedTuple):
    """A group's index, with all else that it keeps for each row outside the tiers' slots."""

    bytes: int
    tier: Tier


class Need(NamedTuple):
    """What a group asks for, beyond what it has."""

    device_slots: int = 0
    rows: int = 0
    capacity: int = 0
    index_bytes: int = 0


class Demand(NamedTuple):
    """One tiered group. All but the first two are numbers of rows."""

    device_slot_bytes: int
    host_slot_bytes: int
    capacity: int
    rows: int
    """That must have a place."""
    needed: int
    """The device slots without which the present call fails."""
    wanted: int
    """The device slots that its lookups and its pass have been using."""
    on_device: int
    on_host: int


class SlotCounts(NamedTuple):
    device_slots: int
    host_slots: int


def _divide(total: int, units: Sequence[int], goals: Sequence[Sequence[int]]) -> list[int] | None:
    """All must reach their first goal. They near each later one in proportion to what it costs."""
    counts = [group[0] for group in goals]
    for later in list(zip(*goals, strict=True)):
        left = total - sum(count * unit for count, unit in zip(counts, units, strict=True))
        if left < 0:
            return None
        short = [
            max(min(goal, FIRST_HOST_SLOT) - n, 0) for goal, n in zip(later, counts, strict=True)
        ]
        cost = max(sum(more * unit for more, unit in zip(short, units, strict=True)), left, 1)
        counts = [n + more * left // cost for n, more in zip(counts, short, strict=True)]
    return None if total < 0 or max(counts, default=0) > FIRST_HOST_SLOT else counts


def share_out(
    demands: Sequence[Demand], device_bytes: int, host_bytes: int, disk: bool
) -> list[SlotCounts] | None:
    """None if the demands cannot be met."""
    parts = _EVEN_SHARE * len(demands)

    def device_goals(demand: Demand, holding: bool) -> list[int]:
        even = device_bytes // parts // demand.device_slot_bytes
        ample = min(max(demand.wanted * 5 // 4, even), demand.capacity)
        held = demand.on_device if holding else 0
        return [
            demand.needed,
            min(demand.wanted, demand.capacity),
            max(ample, held),
            demand.capacity,
        ]

    def host_goals(demand: Demand, device_slots: int) -> list[int]:
        beyond, even = demand.capacity - device_slots, host_bytes // parts // demand.host_slot_bytes
        if disk:  # Rows reach the disk, and leave it, through the host slots.
            return [1, min(even, max(beyond, demand.capacity // 16)), beyond]
        leaving = max(demand.on_device - device_slots, 0)
        return [max(demand.on_host + leaving, demand.rows - device_slots), 0, beyond]

    # With no disk, and a host that is nearly full, groups must keep the device slots that they use.
    for holding in (False,) if disk else (False, True):
        goals = [device_goals(demand, holding) for demand in demands]
        device_slots = _divide(device_bytes, [each.device_slot_bytes for each in demands], goals)
        if device_slots is None:
            break
        goals = list(map(host_goals, demands, device_slots))
        host_slots = _divide(host_bytes, [each.host_slot_bytes for each in demands], goals)
        if host_slots is not None:
            return list(map(SlotCounts, device_slots, host_slots))
    return None


class Tenant(Protocol):
    def index_size(self) -> IndexSize: ...

    def demand(self, need: Need) -> Demand | None:
        """None if it has no tiers. Until the next call on it, it moves no row."""

    def move_index(self, tier: Tier) -> None: ...

    def resize(self, device_slots: int | None, host_slots: int | None, growing: bool) -> None:
        """Only grows, or only shrinks."""


def _usable(size: int) -> int:
    return size - size // _SLACK_SHARE


class Budget:
    def __init__(self, storage: Storage, runtime: Runtime, rank: int) -> None:
        self.storage, self._runtime, self._rank = storage, runtime, rank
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
        self._tenants = weakref.WeakValueDictionary[int, Tenant]()
        """By the address of their group."""
        self._folder: Folder | None = None

    def __str__(self) -> str:
        return repr(self.storage)

    @property
    def tenants(self) -> int:
        return len(self._tenants)

    def admit(self, group: int, tenant: Tenant) -> None:
        self._tenants[group] = tenant

    def dismiss(self, group: int) -> None:
        self._tenants.pop(group, None)
        if not self._tenants and self._folder is not None:
            self._folder.close()
            self._folder = None

    @property
    def folder_name(self) -> str | None:
        return None if self._folder is None else self._folder.path.name

    def folder(self) -> Folder | None:
        if self._folder is None and self._disk is not None:
            # While tables move, their Storage has a budget on each of two devices.
            others = (budget for budget in _budgets.values() if budget.storage is self.storage)
            taken = {budget.folder_name for budget in others}
            names = (f"rank{self._rank}" + f"-{n}" * (n > 0) for n in itertools.count())
            self._folder = Folder(self._disk, next(name for name in names if name not in taken))
        return self._folder

    def check(self) -> None:
        if self._folder is not None:
            self._folder.check()

    def region(self, tier: Tier) -> Region:
        if tier is Tier.DISK and (folder := self.folder()):
            return FileRegion(folder.path)
        return self._runtime.region(on_host=tier is Tier.HOST)

    def charges(self, indexes: list[IndexSize]) -> list[int]:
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
        self, indexes: list[IndexSize], demands: list[Demand]
    ) -> tuple[list[Tier], list[SlotCounts]] | None:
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
            suffices = all(
                size.device_slots >= min(demand.wanted, demand.capacity) for demand, size in each
            )
            ample = self.is_host or device <= _MOST_INDEX_SHARE * self.device_bytes
            if (rank := 2 * suffices + ample) > best_rank:
                best, best_rank = (tiers, sizes), rank
        return best

    def _check_disk(self, demands: list[Demand], sizes: list[SlotCounts]) -> None:
        if (folder := self.folder()) is None:
            return
        each = zip(demands, sizes, strict=True)
        needed = sum(
            max(demand.rows - sum(size), 0) * demand.host_slot_bytes for demand, size in each
        )
        held = sum(file.stat().st_size for file in folder.path.glob("*"))
        if needed > held and needed > (room := held + shutil.disk_usage(folder.path).free):
            raise MemoryError(f"the disk at {folder.path} is full, with room for {room:,} bytes")

    def arrange(self, needs: Mapping[int, Need]) -> None:
        """Shares the memory out anew. Raises MemoryError if the needs cannot be met."""
        by_group = dict(self._tenants.items())
        tenants, asked = list(by_group.values()), [needs.get(group, Need()) for group in by_group]
        demands = {t: d for t, n in zip(tenants, asked, strict=True) if (d := t.demand(n))}
        indexes = [
            IndexSize(need.index_bytes or index.bytes, index.tier)
            for need, index in zip(asked, (tenant.index_size() for tenant in tenants), strict=True)
        ]
        if (plan := self._plan(indexes, list(demands.values()))) is None:
            raise MemoryError(f"{self} has no room")
        tiers, sizes = plan
        if any(need.rows for need in asked):
            self._check_disk(list(demands.values()), sizes)
        # Memory is freed before it is taken again, and device slots give their rows to host slots.
        for growing in (False, True):
            for tenant, size in zip(demands, sizes, strict=True):
                tenant.resize(None, size.host_slots, growing)
        for growing in (False, True):
            for tenant, index, tier in zip(tenants, indexes, tiers, strict=True):
                if (tier < index.tier) if growing else (tier > index.tier):
                    tenant.move_index(tier)
            for tenant, size in zip(demands, sizes, strict=True):
                tenant.resize(size.device_slots, None, growing)


# By the identity of a Storage, which its budgets keep alive, and by device and rank.
_budgets = weakref.WeakValueDictionary[tuple[int, torch.device, int], Budget]()


def budget_of(storage: Storage | None, runtime: Runtime, rank: int) -> Budget | None:
    if storage is None or not (storage.device_bytes or storage.host_bytes or storage.disk):
        return None
    budget = _budgets.get(key := (id(storage), runtime.device, rank))
    return budget or _budgets.setdefault(key, Budget(storage, runtime, rank))
