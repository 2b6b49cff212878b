"""A public object stands for an engine, and gets another when its device or its ranks change."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar, cast

import torch
from torch.distributed import is_initialized

from heterps.comm.job.communicator import communicator_for
from heterps.engine.engine import Engine, collective_guard, local_guard
from heterps.errors import PeerError, StateError
from heterps.table.context import in_turn

# Two threads that first use early tables at once must not make two Communicators.
_joining = threading.RLock()
recording_threads: set[int] = set()

Method = TypeVar("Method", bound=Callable[..., Any])


def never_compiled(method: Method) -> Method:
    reason = "a call on tables breaks the graph; make it outside, and pass its result in"
    return cast(Method, torch.compiler.disable(method, reason=reason))


@contextlib.contextmanager
def recording_forward() -> Iterator[None]:
    """Meanwhile this thread runs a model's copy, and may use no live table."""
    recording_threads.add(threading.get_ident())
    try:
        yield
    finally:
        recording_threads.remove(threading.get_ident())


def refuse_if_recording() -> None:
    if threading.get_ident() in recording_threads:
        raise StateError(
            "it reaches a live table, which cannot be recorded; make the table module an attribute "
            "of the model, and call it through self"
        )


class Followers:
    """Methods to call after a change, in the order of adding. It keeps no object alive."""

    def __init__(self) -> None:
        self._methods: list[weakref.WeakMethod[Callable[[], None]]] = []

    def add(self, method: Callable[[], None]) -> None:
        self._methods = [*(kept for kept in self._methods if kept()), weakref.WeakMethod(method)]

    def notify(self) -> None:
        for kept in self._methods:
            if method := kept():
                method()


class Front:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._followers = engine, Followers()

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def __getstate__(self) -> tuple[Any, ...]:
        tables = self._engine.export_state()
        # torch hands a new process each tensor's shared memory, which must last until it starts.
        if (starting := get_spawning_popen()) is not None:
            vars(starting).setdefault("heterps_tables", []).append(tables)
        return self.device, self._engine.compression, tables

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        device, compression, tables = state
        Front.__init__(self, Engine(device, compression=compression))
        self._engine.import_state(tables)


# These are functions, since a member of a front with no underscore would be public.


def engine_of(front: Front) -> Engine:
    return front._engine  # noqa: SLF001


def followers_of(front: Front) -> Followers:
    """They hear of a new engine while the old one is still open."""
    return front._followers  # noqa: SLF001


def _replace(front: Front, new: Engine, fill: Callable[[Engine], None]) -> None:
    """If `fill` fails, the front keeps its old engine, unchanged."""
    old = engine_of(front)
    try:
        with torch.inference_mode(False):
            fill(old)
    except Exception:
        new.close()
        raise
    front._engine = new  # noqa: SLF001
    followers_of(front).notify()
    old.close()


def move(front: Front, device: torch.device) -> None:
    """Moves this rank's rows. It needs no other rank: they meet again at their next call."""
    old = engine_of(front)
    new = Engine(device, old.storage, old.communicator, old.compression)
    with local_guard([old, new]):
        _replace(front, new, new.copy_from)


def joined_engine(front: Front) -> Engine:
    """The engine for a call that all ranks make, once it has met them. No lock may be held."""
    refuse_if_recording()
    engine: Engine = front._engine  # noqa: SLF001
    if not engine.awaits_ranks or not (engine.communicator or is_initialized()):
        return engine
    with _joining:
        if engine is engine_of(front):
            _meet_ranks(front)
    return engine_of(front)


def _meet_ranks(front: Front) -> None:
    old = engine_of(front)
    if old.communicator is not None:
        in_turn(old.guard, old.reconnect)
        return
    try:
        if (communicator := communicator_for(None, old.device)) is None:
            old.awaits_ranks = False
        else:
            new = Engine(old.device, old.storage, communicator, old.compression)
            in_turn(collective_guard([old, new]), _replace, front, new, new.shard_from)
    except PeerError as error:
        raise PeerError(
            f"{error}. The tables {list(old.shards)} were built before the process group, and join "
            "it at their first use; to keep them on one rank, give them a group of that rank alone"
        ) from error
