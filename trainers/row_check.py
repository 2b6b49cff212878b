"""Tells whether a run is given the rows that it had when it was saved.

The prescan's checksums cover all validation rows, all labels and the first training rows. The tail
of a longer log is summed while the first epoch parses it, so that the start need not wait for that.
A digest of the files' bytes stands in for the rows that no save has seen yet, and saves a resumed
run from parsing files that have not changed.
"""

from contextlib import closing, suppress
from enum import Enum, auto

import torch

import heterps

from .feeding.dataset import Dataset
from .feeding.parts import Place
from .lockstep import reading_together
from .reading.errors import DataError
from .reading.files import fingerprint, hash_pieces
from .record import Record, Tail
from .signal_handler import SignalHandler
from .threads import count_threads

# These take about a second to parse. They are summed before the first step, so that all but the
# longest logs can change their form whenever the run stops.
_CELLS_SUMMED_AHEAD = 2**26


class Match(Enum):
    """How the rows compare with those of a record."""

    SAME = auto()
    OTHER_TRAINING = auto()
    OTHER_VALIDATION = auto()
    UNKNOWN = auto()
    """The files' bytes differ, and the record's checksums do not cover all rows."""


class RowCheck:
    """For a run with `--out`. All ranks make it, and call its methods, together.

    Attributes:
        checksums: Those of the prescan, as a `Record` has them.
    """

    def __init__(
        self,
        dataset: Dataset,
        communicator: heterps.Communicator,
        place: Place,
        signals: SignalHandler,
    ) -> None:
        self._dataset, self._communicator, self._signals = dataset, communicator, signals
        logs = {name: log for name, log in dataset.given.items() if name != "test"}
        self.checksums = {name: self._add_up(log.checksum) for name, log in logs.items()}
        self._digest = None if dataset.tail is None else self._digest_files(place)

    def compare(self, earlier: Record) -> Match:
        """If the rows are the same, the sum of the tail goes on from the record's."""
        if self.checksums["training"] != earlier.checksums["training"]:
            return Match.OTHER_TRAINING
        if self.checksums != earlier.checksums:
            return Match.OTHER_VALIDATION
        running, saved = self._dataset.tail, earlier.tail
        if running is None:
            return Match.SAME
        if saved is None:
            with reading_together(self._communicator):
                is_same = fingerprint(self._dataset.files) == earlier.fingerprint
            return Match.SAME if is_same else Match.UNKNOWN
        if saved.digest != self._digest:
            with self._signals.reading() as on_block:
                own = running.recompute(saved.stop, on_block)
            if self._add_up(own) != saved.checksum:
                return Match.OTHER_TRAINING
            if saved.stop < running.total and saved.digest is not None:
                return Match.UNKNOWN
        running.skip(saved.stop, saved.checksum if self._communicator.rank == 0 else 0)
        return Match.SAME

    def read_ahead(self) -> None:
        """Sums the start of the tail. A bad row there stops the run only when it is due."""
        if (running := self._dataset.tail) is not None:
            with reading_together(self._communicator), suppress(DataError):
                running.catch_up(_CELLS_SUMMED_AHEAD // max(len(self._dataset.schema.features), 1))

    def tail(self) -> Tail | None:
        """Returns what a save should record of the rows that all ranks have summed so far."""
        if (running := self._dataset.tail) is None:
            return None
        own = torch.tensor([running.stop, running.has_failed])
        stops, failures = self._communicator.all_gather(own).T.tolist()
        checksum = self._add_up(running.sums[min(stops)])
        return Tail(min(stops), checksum, None if any(failures) else self._digest)

    def _digest_files(self, place: Place) -> int:
        threads = count_threads(place.ranks_on_node)
        files, digest = self._dataset.files, 0
        with (
            self._signals.reading() as on_block,
            closing(hash_pieces(files, place.rank, place.world_size, threads)) as hashes,
        ):
            for piece in hashes:
                digest = (digest + piece) % 2**64
                on_block()
        return self._add_up(digest)

    def _add_up(self, own: int) -> int:
        parts = self._communicator.all_gather(torch.tensor([own - 2**63])).flatten().tolist()
        return int(sum(part + 2**63 for part in parts) % 2**64)
