"""Before ranks move any data, their hosts check that all are there, and in the same call.

The ranks of a node swap entries through a mailbox in shared memory. The first rank of each mailbox,
its leader, swaps those with the other leaders over TCP, and posts all entries in the mailbox.
"""

import contextlib
import functools
import hashlib
import struct
import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from heterps.backend import Interruptible
from heterps.backend.host import run_on_host
from heterps.backend.runtime import Shared
from heterps.comm.job.deadlines import SLICE_SECONDS
from heterps.comm.job.discovery import is_gone
from heterps.comm.job.leader_links import UNREACHABLE, LeaderLinks
from heterps.comm.job.thread_order import Caller, ThreadOrder
from heterps.comm.job.watchdog import GAVE_UP, Watchdog, name_ranks
from heterps.errors import PeerError
from heterps.table.context import in_turn
from heterps.table.lending import Lending

# A slot starts with its rank's round and two flags, in a cache line of their own.
_HEAD_BYTES, _GIVEN_UP, _CLOSED = 64, 8, 9
_LENGTH = struct.Struct("=q")

_HAS_CLOSED = "has exited or called close()"
_LATE = "did not come"

_SLICE = int(1e9 * SLICE_SECONDS)


def mailbox_bytes(ranks: int, message_bytes: int) -> int:
    return ranks * (_HEAD_BYTES + 2 * (_LENGTH.size + message_bytes))


def _why_absent(
    ranks: Sequence[int], reason: str, operation: str, watchdog: Watchdog, hints: str = ""
) -> str:
    """A rank that has given up or gone may have done so because of another.

    The hints are for ranks that make different calls, so they are left out if one has failed.
    """
    what = f"{name_ranks(ranks)} {reason}, during {operation}"
    if reason.startswith(_LATE):
        return what + hints
    if reason == _HAS_CLOSED:  # One that an error has ended has sent that news just before.
        if (loss := watchdog.await_news(4 * SLICE_SECONDS)) is None or loss.rank not in ranks:
            return what + hints
    elif (loss := watchdog.await_news()) is None:
        return what + hints * (reason == UNREACHABLE)
    return loss.describe(operation) + hints * loss.is_timeout


class Mailbox:
    """Shared host memory through which a node's ranks swap short messages.

    Each rank has two pages for them. A peer can be one round ahead, and then uses the other.
    """

    def __init__(
        self, memory: Shared, ranks: Sequence[int], processes: Sequence[int], watchdog: Watchdog
    ) -> None:
        self.ranks, self.own = tuple(ranks), ranks.index(watchdog.rank)
        self._memory, self._bytes = memory, memory.view().numpy().data
        self._processes, self._watchdog = processes, watchdog
        self._slot = memory.size // len(ranks)
        self._page = (self._slot - _HEAD_BYTES) // 2
        self._round = 0
        self._arrived = array("q", [0] * len(ranks))
        head = self._bytes[self.own * self._slot :]
        watchdog.on_failure.insert(0, lambda: head.__setitem__(_GIVEN_UP, 1))
        watchdog.on_close.insert(0, lambda: head.__setitem__(_CLOSED, 1))

    def swap(self, message: bytes) -> list[bytes]:
        """Every rank's message. It is fatal if one does not come."""
        watchdog = self._watchdog
        with watchdog.waiting(watchdog.operation, self.missing):
            messages = self.try_swap(message, watchdog.seconds)
            for rank, reason in zip(self.ranks, messages, strict=True):
                if isinstance(reason, str) and reason:
                    raise watchdog.fail(_why_absent([rank], reason, watchdog.operation, watchdog))
        return cast(list[bytes], messages)

    def try_swap(self, message: bytes, seconds: float) -> list[bytes | str]:
        """Each rank's message, or in its place the reason why it did not come."""
        if len(message) > self._page - _LENGTH.size:
            raise ValueError("a module has too many kinds of table; use fewer dims and rules")
        self._round += 1
        at = self._message_at(self.own)
        self._bytes[at : at + _LENGTH.size + len(message)] = _LENGTH.pack(len(message)) + message
        reasons: dict[int, str] = {}
        if not self._meet(_SLICE):
            reasons = self._wait(time.monotonic() + seconds - SLICE_SECONDS)
        return [
            self._read(peer) if arrived else reasons.get(peer, "")
            for peer, arrived in enumerate(self._arrived)
        ]

    def missing(self) -> list[int]:
        """The ranks that the last swap still needs."""
        return [rank for rank, came in zip(self.ranks, self._arrived, strict=True) if not came]

    def _wait(self, deadline: float) -> dict[int, str]:
        while True:
            # A peer may arrive and then leave, so it is looked for once more after it has gone.
            gone = {peer: why for peer in range(len(self.ranks)) if (why := self._why_gone(peer))}
            late = time.monotonic() > deadline
            if self._meet(0 if late else _SLICE):
                return {}
            missing = [peer for peer, arrived in enumerate(self._arrived) if not arrived]
            if late:
                return dict.fromkeys(missing, f"{_LATE} {self._watchdog.overdue()}") | gone
            if gone.keys() & missing:
                return gone
            if self._watchdog.has_peer_timed_out():
                return dict.fromkeys(missing, GAVE_UP)
            self._watchdog.check()

    def _why_gone(self, peer: int) -> str | None:
        if self._bytes[peer * self._slot + _GIVEN_UP]:
            return GAVE_UP
        if self._bytes[peer * self._slot + _CLOSED]:
            return _HAS_CLOSED
        return "has exited" if is_gone(self._processes[peer]) else None

    def _meet(self, nanoseconds: int) -> bool:
        rounds = {"rounds": self._memory.address, "stride": self._slot // 8, "round": self._round}
        peers = {
            "count": len(self.ranks),
            "own": self.own,
            "arrived": self._arrived.buffer_info()[0],
        }
        run_on_host("meet", patience=nanoseconds, **rounds, **peers)
        return all(self._arrived)

    def _message_at(self, peer: int) -> int:
        return peer * self._slot + _HEAD_BYTES + self._round % 2 * self._page

    def _read(self, peer: int) -> bytes:
        at = self._message_at(peer) + _LENGTH.size
        (length,) = _LENGTH.unpack_from(self._bytes, at - _LENGTH.size)
        return bytes(self._bytes[at : at + length])


Values = tuple[int, ...]

# An _Entry's fields, as they travel. The first three are equal on ranks that agree.
_VALUES, _TEXT_BYTES = 9, 133
_ENTRY = struct.Struct(f"=h8sI?I{_VALUES}q{_TEXT_BYTES}s")
_AGREED_BYTES, _VALUES_AT = struct.calcsize("=h8sI"), struct.calcsize("=h8sI?I")
ENTRY_BYTES = _ENTRY.size
_PRESENT, _REFUSING, _ABSENT, _UNKNOWN = range(4)
_NO_CALLER = Caller(0, False)


class _Entry(NamedTuple):
    """What one rank brings to a rendezvous, or the reason for its absence."""

    status: int
    digest: bytes
    """Of the call. It is zeros unless the rank is present, or was until it failed as a leader."""
    caller: Caller
    text: bytes
    """For errors: the call, or why the rank has refused or is absent."""


@functools.lru_cache(maxsize=1024)
def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _pack(
    status: int, text: str, digest: bytes = b"", values: Values = (), caller: Caller = _NO_CALLER
) -> bytes:
    padded = (*values, *(0,) * (_VALUES - len(values)))
    return _ENTRY.pack(status, digest, *caller, *padded, text.encode(errors="replace"))


def _unpack(table: bytes) -> list[_Entry]:
    return [
        _Entry(status, digest, Caller(thread, can_yield, topic), text)
        for status, digest, thread, can_yield, topic, *_, text in _ENTRY.iter_unpack(table)
    ]


@functools.cache
def _column(kind: str, start: int) -> struct.Struct:
    """Reads only some fields of an entry."""
    return struct.Struct(f"={start}x{kind}{ENTRY_BYTES - start - struct.calcsize('=' + kind)}x")


def _all_agree(table: bytes) -> bool:
    """Whether all ranks have the same status, call and thread."""
    return len(set(_column(f"{_AGREED_BYTES}s", 0).iter_unpack(table))) == 1


def _absence(reason: str, digest: bytes = b"") -> bytes:
    return _pack(_ABSENT if reason else _UNKNOWN, reason, digest)


# The calls that programs make on one rank by mistake, and what to do instead.
_LONE_CALLS = (
    (
        ("forward in eval()", "forward under no_grad()"),
        "evaluating, which needs the rows of all ranks: evaluate on all of them, with an empty "
        "batch where there is no data, or evaluate a copy from heterps.for_inference(model)",
    ),
    (
        ("save()", "save_delta()", "Stateful.state_dict()"),
        "saving, in which each rank writes its own rows: make that call on all ranks, or save "
        "model.state_dict(), which one rank may take alone",
    ),
)


def _lone_call(entries: Sequence[_Entry], most: int) -> str:
    """A sentence for an error, if up to that many ranks are evaluating, or saving."""
    calls = [_text(entry.text) if entry.status == _PRESENT else "" for entry in entries]
    for operations, advice in _LONE_CALLS:
        if 0 < len(ranks := [r for r, call in enumerate(calls) if call in operations]) <= most:
            subject = name_ranks(ranks).capitalize()
            return f". {subject} {'was' if len(ranks) == 1 else 'were'} alone in {advice}"
    return ""


class Rendezvous:
    """`number` counts the rounds that have begun, alike on all ranks, and `finished` those that
    have ended. `seconds` is their time.
    """

    def __init__(
        self,
        domains: Sequence[Sequence[int]],
        mailbox: Mailbox | None,
        links: LeaderLinks | None,
        watchdog: Watchdog,
    ) -> None:
        """A domain is the ranks that share a mailbox, or one rank that has none."""
        self._domains, self._mailbox = domains, mailbox
        self._links, self._watchdog = links, watchdog
        self._domain = next(domain for domain in domains if watchdog.rank in domain)
        ranks = [rank for domain in domains for rank in domain]
        places = {rank: ENTRY_BYTES * place for place, rank in enumerate(ranks)}
        # Where each rank's entry starts in a table, unless the domains are in the order of ranks.
        self._places = None if ranks == sorted(ranks) else [places[r] for r in sorted(ranks)]
        self._received = memoryview(bytearray(ENTRY_BYTES * len(ranks)))
        self._parts = {
            domain[0]: self._received[places[domain[0]] : places[domain[-1]] + ENTRY_BYTES]
            for domain in domains
        }
        # Each step waits a little longer than the one before, to hear who was missing there.
        self._grace = min(1.0, watchdog.seconds / 8)
        self.threads = ThreadOrder(watchdog.seconds)
        self.number = self.finished = 0
        self.seconds = 0.0

    def call(
        self, operation: str, details: str = "", values: Values = (), topic: str = ""
    ) -> list[Values]:
        """Each rank's values, if all made the same call. `details` must agree too.

        Calls of different threads are taken for the same only if their `topic` agrees as well.
        """
        pack = functools.partial(_pack, _PRESENT, operation, _digest(details + operation), values)
        table, entries = in_turn(self.threads.guard, self._meet, operation, pack, topic)
        if entries:
            self._require_same_call(operation, entries)
        return list(_column(f"{len(values)}q", _VALUES_AT).iter_unpack(table))

    def _require_same_call(self, operation: str, entries: list[_Entry]) -> None:
        own = entries[self._watchdog.rank]
        for rank, entry in enumerate(entries):
            if entry.status == _REFUSING:
                reason = _text(entry.text)
                what = f"rank {rank} could not take part in {operation}"
                raise PeerError(f"{self._watchdog.with_job_ranks(what)}: {reason}")
        for rank, entry in enumerate(entries):
            if entry.digest != own.digest:
                same_name = entry.text == own.text
                theirs = "it on another module, or differently" if same_name else _text(entry.text)
                what = (
                    f"the ranks are out of step: rank {self._watchdog.rank} called {operation}, "
                    f"and rank {rank} called {theirs}. All must make the same calls in the same "
                    "order; for uneven numbers of batches, use heterps.join"
                    + _lone_call(entries, max(1, len(entries) // 2))
                )
                raise PeerError(self._watchdog.with_job_ranks(what))

    def refuse(self, operation: str, error: BaseException) -> bool:
        """Answers a rendezvous in place of `call`, so that the others raise and do not wait.

        Returns False if the job has already ended for this rank.
        """
        if self._watchdog.failure is not None or self._watchdog.closed:
            return False
        pack = functools.partial(_pack, _REFUSING, f"{type(error).__name__}: {error}", b"", ())
        with contextlib.suppress(PeerError):
            in_turn(self.threads.guard, self._meet, operation, pack, "")
        return True

    def _meet(
        self, operation: str, pack: Callable[[Caller], bytes], topic: str
    ) -> tuple[bytes, list[_Entry]]:
        """The table once all are in the same thread's call, and its entries if they differ."""
        own = self.threads.caller(topic)
        while not _all_agree(table := self._gather(operation, pack(own), own.can_yield)):
            entries = _unpack(table)
            self._require_all(operation, entries)
            callers = [entry.caller for entry in entries]
            if all(caller.thread == own.thread for caller in callers) or not self.threads.resolve(
                operation, own, callers, [entry.digest for entry in entries]
            ):
                break
        else:
            entries = []
        self.threads.end_conflict()
        return table, entries

    def _gather(self, operation: str, packed: bytes, is_first: bool) -> bytes:
        """Every rank's entry, in the order of ranks."""
        watchdog, started = self._watchdog, time.monotonic()
        watchdog.check()
        self.number += 1
        try:
            with watchdog.waiting(operation, self._awaited):
                # A peer may take minutes to begin a call, and until then nothing has changed.
                if is_first:
                    with Lending(), Interruptible():
                        table = self._table(packed, started + watchdog.seconds)
                else:
                    table = self._table(packed, started + watchdog.seconds)
        except BaseException:
            watchdog.fail(f"rank {watchdog.rank} was interrupted during {operation}")
            raise
        self.finished = self.number
        self.seconds += time.monotonic() - started
        if self._places is None:
            return table
        return b"".join(table[at : at + ENTRY_BYTES] for at in self._places)

    def _awaited(self) -> list[int]:
        near = self._mailbox.missing() if self._mailbox else []
        return near or (sorted(self._links.awaited.copy()) if self._links else [])

    def _require_all(self, operation: str, entries: list[_Entry]) -> None:
        if not (absent := [rank for rank, entry in enumerate(entries) if entry.status == _ABSENT]):
            return
        watchdog, reason = self._watchdog, entries[absent[0]].text
        alike = [rank for rank in absent if entries[rank].text == reason]
        uneven = " (for uneven numbers of batches, use heterps.join)" * ("forward" in operation)
        had_company = any(entries[rank].digest == entries[watchdog.rank].digest for rank in absent)
        lone = "" if had_company else _lone_call(entries, 1)
        if lone and any(entries[domain[0]].status == _UNKNOWN for domain in self._domains):
            lone = lone.replace("alone", "alone on its node", 1)  # It has heard from no other.
        with watchdog.waiting(operation):
            what = _why_absent(alike, _text(reason), operation, watchdog, uneven + lone)
            raise watchdog.fail(what)

    def _table(self, entry: bytes, deadline: float) -> bytes:
        """Every rank's entry, in the order of the domains."""
        mailbox, seconds = self._mailbox, self._watchdog.seconds
        replies = [entry] if mailbox is None else mailbox.try_swap(entry, seconds)
        own = b"".join(_absence(reply) if isinstance(reply, str) else reply for reply in replies)
        if len(self._domains) == 1:
            return own
        links = self._links
        table = self._between_leaders(links, own, deadline + self._grace) if links else b""
        if mailbox is None or any(isinstance(reply, str) for reply in replies):
            return table or self._only(own)
        # The leader may have come late, and has its own whole timeout.
        posted = mailbox.try_swap(table, seconds + 2 * self._grace)[0]
        if isinstance(posted, bytes):
            return posted
        absence = _absence(posted or "has failed", _unpack(own)[0].digest)
        return self._only(absence + own[ENTRY_BYTES:])

    def _only(self, own: bytes) -> bytes:
        """A table in which nothing is known of the other domains."""
        return b"".join(
            own if domain is self._domain else _absence("") * len(domain)
            for domain in self._domains
        )

    def _between_leaders(self, links: LeaderLinks, own: bytes, deadline: float) -> bytes:
        self._parts[self._watchdog.rank][:] = own
        for leader, reason in links.swap(own, self._parts, deadline).items():
            part = self._parts[leader]
            part[:] = _absence(reason) + _absence("") * (len(part) // ENTRY_BYTES - 1)
        return bytes(self._received)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")
