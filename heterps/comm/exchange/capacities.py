"""How many keys each share of an all-to-all call has room for.

The ranks of a hop must agree on that before they call, or the library would abort. So it follows
only from numbers that all of them have seen.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

_REMEMBERED_CALLS = 32
# A small count varies by more than a tenth.
_SPARE_KEYS = 64
_MOST_RESERVED = 4


class Sizing(NamedTuple):
    """What all ranks know of a call's keys before any has moved."""

    groups: tuple[int, ...]
    """Each table group's address. Waiting keys that are counted apart have that of their group."""
    trains: bool
    keys: int | None
    """The most that any rank was given. None for the merged keys of a step's lookups."""

    @property
    def kind(self) -> "Sizing":
        """Calls of one kind are expected to have about as many keys for each peer."""
        return self._replace(keys=self.keys and self.keys.bit_length())


class Capacities:
    """Hashed keys spread evenly, so a tenth over the largest recent share is nearly always enough.

    A list has an entry for each of the call's table groups.
    """

    def __init__(self, peers: int) -> None:
        self._peers = peers
        self._recent: dict[Sizing, deque[Sequence[int]]] = {}
        self._looked_up = Counter[int]()
        """By table group, the capacities of the latest step's lookups."""
        self._stepped: set[int] = set()

    def expected(self, sizing: Sizing) -> list[int]:
        groups = len(sizing.groups)
        if (recent := self._recent.get(sizing.kind)) is None:
            recent = deque([[(sizing.keys or 0) // (self._peers * groups)] * groups])
        return [most + most // 10 + _SPARE_KEYS for most in map(max, zip(*recent, strict=True))]

    def note(self, sizing: Sizing, largest: Sequence[int]) -> None:
        """`largest` is over all of the hop's senders. All of them note it at the same call."""
        self._recent.setdefault(sizing.kind, deque(maxlen=_REMEMBERED_CALLS)).append(largest)

    def for_graph(self, sizing: Sizing) -> list[int]:
        """Merged keys get the room of all their lookups, so they fit whenever those did.

        If a group is there twice, each of its lookups has taken two routes of equal room.
        """
        if sizing.keys is None:
            groups = sizing.groups
            return [self._looked_up[group] // groups.count(group) or 1 for group in groups]
        return self.expected(sizing)

    def reserved(self, sizing: Sizing) -> list[int]:
        """What an eager call sizes the later hops for, since they cannot grow during a capture."""
        largest = dict(sorted(zip(sizing.groups, self.expected(sizing), strict=True)))
        each = zip(self.for_graph(sizing), sizing.groups, strict=True)
        return [min(room, _MOST_RESERVED * largest[group]) for room, group in each]

    def add_lookup(self, sizing: Sizing) -> None:
        if sizing.trains and sizing.keys is not None:
            for group in self._stepped.intersection(sizing.groups):
                self._stepped.remove(group)
                del self._looked_up[group]
            self._looked_up.update(dict(zip(sizing.groups, self.expected(sizing), strict=True)))

    def end_step(self, sizing: Sizing) -> None:
        """These groups have sent gradients. More of the same lookups' may follow."""
        self._stepped.update(sizing.groups)
