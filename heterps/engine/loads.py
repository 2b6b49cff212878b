"""A rank loads a `state_dict()` by itself. This is how the ranks find out whether all have."""

import zlib
from collections.abc import Iterable

from heterps.comm.job.rendezvous import Values
from heterps.errors import PeerError
from heterps.table.snapshot import Snapshot


class Loads:
    """Those of one engine since its last rendezvous at which the ranks agreed."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.summary = 0
        """The highest count, above a digest of them all."""
        self.replaced: dict[str, tuple[int, Snapshot]] = {}
        """A table's count and rows before its latest load. A slower rank may yet ask for them."""
        self._disputed = 0

    def note(self, tables: Iterable[str]) -> None:
        """After a refusal, a load puts a rank level with those that have loaded most often."""
        self.counts |= {name: self._disputed or self.counts.get(name, 0) + 1 for name in tables}
        digest = zlib.crc32(repr(sorted(self.counts.items())).encode())
        self.summary = max(self.counts.values()) << 32 | digest

    def compare(self, operation: str, answers: list[Values]) -> list[Values]:
        """Each answer starts with its rank's summary. Returns the rest, if those are all alike."""
        summaries = [answer[0] for answer in answers]
        if (most := max(summaries)) != (least := min(summaries)):
            self._disputed = most >> 32
            raise PeerError(
                f"the ranks are out of step in {operation}: rank {summaries.index(most)} has "
                f"called load_state_dict() on tables for which rank {summaries.index(least)} has "
                "not, or more often. Each rank loads only its own rows, so load the state on all"
            )
        if most:
            self.counts, self.replaced, self.summary, self._disputed = {}, {}, 0, 0
        return [answer[1:] for answer in answers]
