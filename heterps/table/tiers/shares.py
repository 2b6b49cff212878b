"""The arithmetic of a budget: how many frames and berths each store gets."""

from collections.abc import Sequence
from typing import NamedTuple

from heterps.backend.tiers import FIRST_BERTH

# This share of a tier is divided equally, so that a small store beside a large one still moves its
# rows in bulk. The rest goes by size.
_EVEN_SHARE = 4


class Demand(NamedTuple):
    """One tiered store. All but the first two are numbers of rows."""

    frame_bytes: int
    berth_bytes: int
    capacity: int
    rows: int
    """That must have a place."""
    needed: int
    """The frames without which the present call fails."""
    wanted: int
    """The frames that its lookups and its pass have been using."""
    framed: int
    berthed: int


class Size(NamedTuple):
    frames: int
    berths: int


def _divide(total: int, units: Sequence[int], goals: Sequence[Sequence[int]]) -> list[int] | None:
    """All must reach their first goal. They near each later one in proportion to what it costs."""
    counts = [its[0] for its in goals]
    for later in list(zip(*goals, strict=True)):
        left = total - sum(count * unit for count, unit in zip(counts, units, strict=True))
        if left < 0:
            return None
        short = [max(min(goal, FIRST_BERTH) - n, 0) for goal, n in zip(later, counts, strict=True)]
        cost = max(sum(more * unit for more, unit in zip(short, units, strict=True)), left, 1)
        counts = [n + more * left // cost for n, more in zip(counts, short, strict=True)]
    return None if total < 0 or max(counts, default=0) > FIRST_BERTH else counts


def share_out(
    demands: Sequence[Demand], device_bytes: int, host_bytes: int, disk: bool
) -> list[Size] | None:
    """None if the demands cannot be met."""
    parts = _EVEN_SHARE * len(demands)

    def frame_goals(its: Demand, holding: bool) -> list[int]:
        even = device_bytes // parts // its.frame_bytes
        ample = min(max(its.wanted * 5 // 4, even), its.capacity)
        held = its.framed if holding else 0
        return [its.needed, min(its.wanted, its.capacity), max(ample, held), its.capacity]

    def berth_goals(its: Demand, frames: int) -> list[int]:
        beyond, even = its.capacity - frames, host_bytes // parts // its.berth_bytes
        if disk:  # Rows reach the disk, and leave it, through the berths.
            return [1, min(even, max(beyond, its.capacity // 16)), beyond]
        return [max(its.berthed + max(its.framed - frames, 0), its.rows - frames), 0, beyond]

    # With no disk, and berths that are nearly full, the stores must keep the frames that they use.
    for holding in (False,) if disk else (False, True):
        goals = [frame_goals(its, holding) for its in demands]
        if (frames := _divide(device_bytes, [its.frame_bytes for its in demands], goals)) is None:
            break
        goals = list(map(berth_goals, demands, frames))
        if (berths := _divide(host_bytes, [its.berth_bytes for its in demands], goals)) is not None:
            return list(map(Size, frames, berths))
    return None
