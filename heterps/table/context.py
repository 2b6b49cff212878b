"""What an engine's table groups share: a lock, an error word, a budget and background work."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import torch

from heterps.backend import Backend, Guard, Lock, is_waiting
from heterps.backend.runtime import Runtime
from heterps.backend.structs import BAD_LENGTHS, LATE, NOTHING_TO_DRAW, OVERFLOW, FaultWord
from heterps.errors import BatchError, CapacityError, Error, StateError
from heterps.table.background import Background
from heterps.table.staging import Staging

if TYPE_CHECKING:
    from heterps.table.storage import Budget

Ts = TypeVarTuple("Ts")
T = TypeVar("T")

# A replay that has not been launched this long after `prepare_replay()` is not waited for.
_REPLAY_SECONDS = 1.0
_YIELD_SECONDS, _POLL_SECONDS = 0.01, 2e-4

HOW_TO_GET_ROWS = (
    "first load rows, or look keys up in training. With admit_after, sample only once a step has "
    "admitted a key, or give the table an unknown_key"
)


class Overtaken(BaseException):
    """The ranks have agreed that another thread's call goes first, so this one starts again.

    It is no Exception, so that it passes by the code that tells other ranks of an error.
    """

    def __init__(self, lock: Lock) -> None:
        self.lock, self._turns = lock, lock.turns()

    def wait(self) -> None:
        """Until another thread has had the lock, or for a moment."""
        deadline = time.monotonic() + _YIELD_SECONDS
        while self.lock.turns() == self._turns and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def in_turn(guard: Guard, call: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Makes a call under a guard. It must be safe to repeat up to its first rendezvous."""
    while True:
        try:
            with guard:
                return call(*arguments)
        except Overtaken as overtaken:
            if overtaken.lock.is_mine():  # It is the outermost call that starts again.
                raise
            overtaken.wait()


class _DeviceOrder:
    """Puts a call's work on a GPU after that of the calls and replays before it, on any stream."""

    def __init__(self, runtime: Runtime) -> None:
        self._follow_last_stream, self._current_stream = runtime.sequence(), runtime.current_queue
        self._stream, self._device = self._current_stream(), runtime.device
        self.last_stream = torch.cuda.current_stream(runtime.device)
        self.turn_end, self.has_turn_end = torch.cuda.Event(), False
        """Where the last turn's work ends, unless a graph was captured in it or follows it."""
        self.precedes_replay = False
        self.replay: tuple[int, float] | None = None
        """The thread that is about to replay a graph, and until when it is waited for."""

    def begin_turn(self) -> None:
        if self.replay is not None:
            thread, deadline = self.replay
            # A replay takes no lock. It is out of the way once its thread waits in another call.
            while thread != threading.get_ident() and not is_waiting(thread):
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        if (stream := self._current_stream()) != self._stream:  # It saves a step two calls.
            self._follow_last_stream()
            self._stream, self.last_stream = stream, torch.cuda.current_stream(self._device)

    def end_turn(self) -> None:
        self.has_turn_end = not (self.precedes_replay or torch.cuda.is_current_stream_capturing())
        self.precedes_replay = False
        if self.has_turn_end:
            self.turn_end.record(self.last_stream)


class TableLock:
    """One for the tables of an engine, or for all that share a budget.

    A public call holds it from start to end, so nothing below those calls locks. Meanwhile, signal
    handlers wait too. Locks are taken in this order: a job's, tables', and gradients'.
    """

    def __init__(self, runtime: Runtime, tiered: bool) -> None:
        self._device = None if runtime.is_host else _DeviceOrder(runtime)
        self.lock = Lock(self._device.begin_turn if self._device else None)
        self.exclusive = Guard((self.lock,))
        self.shares_reads = runtime.is_host and not tiered
        """With tiers, a read moves rows. On a GPU, it holds the lock only while it launches."""
        self.reading = Guard((self.lock,), shared=self.shares_reads)
        self.last_step = [0]
        """The thread that last stepped or loaded the tables. It is another object each time."""

    def note_step(self) -> None:
        self.last_step = [threading.get_ident()]

    def expect_replay(self) -> None:
        """Other threads' calls will wait until this thread has launched its graph."""
        self.note_step()
        if self._device is not None:
            self._device.replay = threading.get_ident(), time.monotonic() + _REPLAY_SECONDS
            self._device.precedes_replay = True

    # For a thread that reads the tables though their stream may be held up by a collective.

    def mark_turns(self) -> None:
        """From now on, an event is recorded as each turn ends."""
        if self._device is not None:
            self.lock.on_leave = self._device.end_turn

    def note_early_work(self) -> None:
        """The present turn has moved rows, perhaps before it lends the lock."""
        if self._device is not None and self.lock.on_leave is not None:
            self._device.end_turn()

    @property
    def may_be_in_graph(self) -> bool:
        return self._device is not None and not self._device.has_turn_end

    def is_idle_within(self, seconds: float) -> bool:
        """Whether the device gets to the end of its work on the tables. Other work may remain."""
        if (device := self._device) is None:
            return True
        with torch.cuda.stream(device.last_stream):
            if torch.cuda.is_current_stream_capturing():
                return False
            if not device.has_turn_end:
                device.turn_end.record()
        deadline = time.monotonic() + seconds
        while not (is_idle := device.turn_end.query()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return bool(is_idle)


class Fault:
    """The error word, for faults that only the device can see.

    While it is set, no kernel writes to the tables that share it.
    """

    # Only an exchange between ranks has fatal faults, and it sets these.
    lose_peer: Callable[[FaultWord], Error]
    knows_of_loss: Callable[[], bool]

    @torch.inference_mode(False)
    def __init__(self, backend: Backend) -> None:
        self._runtime, self._memory = backend.runtime, backend.longs(1).zero_()
        self._mirror = backend.runtime.mirror(1)
        self.word, self.mirror = self._memory.data_ptr(), self._mirror.address
        self.seen = self._mirror.words
        """Its one entry is what the host can see of the word without waiting."""
        self.raised = 0

    def put(self, word: int) -> None:
        """Sets or clears the word from the host. The device must be idle."""
        self._memory.fill_(word)
        self.seen[0] = word

    def is_set(self) -> torch.Tensor:
        """A bool on the device, as of the work issued so far."""
        return self._memory[0] != 0

    @contextlib.contextmanager
    def stopped_if(self, condition: torch.Tensor) -> Iterator[None]:
        """If that bool on the device is true, the block writes to no table. No host hears of it."""
        is_lent = condition & (self._memory == 0)
        self._memory.masked_fill_(is_lent, OVERFLOW)
        yield
        self._memory.masked_fill_(is_lent & (self._memory == OVERFLOW), 0)

    def check_peers(self) -> None:
        """As `check`, for a fatal fault alone. Any other must wait until all ranks can raise it."""
        if (word := self.seen[0]) & LATE:
            raise self.lose_peer(FaultWord.unpack(word))

    def check(self, wait: bool = False) -> None:
        """Raises a fault that the device has reached, and clears it."""
        if wait:
            self._runtime.synchronize()
        if not self.seen[0] or self._runtime.capturing():
            return
        self._runtime.synchronize()
        fault = FaultWord.unpack(self.seen[0])
        self.put(0)
        self.raised += 1
        if fault.code >= LATE:
            if self.knows_of_loss():  # Then the rows must be readable.
                return
            raise self.lose_peer(fault)
        where = "" if fault.rank is None else f"on rank {fault.rank}, "
        if fault.code == BAD_LENGTHS:
            raise BatchError(
                f"{where}a batch's lengths were negative, or did not add up to its number of keys; "
                "give each bag's count of keys. The tables have not changed since that batch"
            )
        if fault.code == NOTHING_TO_DRAW:
            raise StateError(
                f"sample() found a table with no rows; {HOW_TO_GET_ROWS}. The tables have not "
                "changed since"
            )
        if fault.code == OVERFLOW:
            raise CapacityError(
                f"{where}a replayed graph had more keys for another node than it has room for; "
                "call Optimizer.prepare_replay() before each replay, once the batch is in place or "
                "has been prefetched. The optimizer has taken no step since"
            )
        raise CapacityError(
            f"{where}a replayed graph found no room for a new key; call Optimizer.prepare_replay() "
            "before each replay. The tables have taken no step since"
        )


class Context:
    def __init__(self, backend: Backend, budget: "Budget | None") -> None:
        self.backend, self.budget = backend, budget
        self.tiered = budget is not None and budget.tiered
        self.lock = TableLock(backend.runtime, tiered=False) if budget is None else budget.lock
        self.fault, self.background = Fault(backend), Background(backend.runtime)
        self.staging = Staging()
        self.closed: list[str] = []
        """The tables' names, once they have been closed."""

    def require_open(self) -> None:
        if self.closed:
            raise StateError(f"the tables {self.closed} are closed; make new ones")

    def check(self, updating: bool = False) -> None:
        """Raises what stands in the way of using the tables, or only of updating located rows."""
        if self.closed:
            self.require_open()
        if self.tiered and self.budget is not None:
            self.budget.check()
        if self.background.is_busy:
            self.background.join(moves=not updating)
        if self.fault.seen[0]:
            self.fault.check()
