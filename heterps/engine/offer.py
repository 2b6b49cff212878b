"""A rank's side of a whole `state_dict()`: it hands over its shard as of the reader's moment."""

import contextlib
import copy
import weakref
from typing import Any

import torch

from heterps.backend.structs import LATE
from heterps.comm.job.wire import Message
from heterps.engine.engine import Engine
from heterps.engine.front import Front, engine_of
from heterps.engine.loads import Loads
from heterps.table import host_copy, snapshot
from heterps.table.host_memory import free_bytes
from heterps.table.lending import borrowing

_IDLE_SECONDS = 0.05


class ShardOffer:
    """It belongs to a front, and so follows the tables to another device.

    A request names some tables, with the reader's count of loads for each, and of rendezvous. The
    reply may be a refusal, or tell the reader to ask again later.
    """

    def __init__(self, front: Front) -> None:
        self._front, self._loads = front, Loads()
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._prepared = weakref.WeakSet[object]()

    def attach(self, module: torch.nn.Module) -> None:
        """For each module, and again whenever the front has another engine."""
        engine = engine_of(self._front)
        self._modules.add(module)
        engine.context.lock.mark_turns()
        with engine.context.lock.exclusive, torch.inference_mode(False):
            if engine.router.loads is not self._loads:  # The old engine empties its own on closing.
                self._stream = engine.backend.runtime.stream()
                engine.router.loads = self._loads = copy.copy(self._loads)
            for group in set(engine.groups).difference(self._prepared):
                host_copy.prepare(group)
                self._prepared.add(group)

    @property
    def is_closed(self) -> bool:
        return bool(engine_of(self._front).context.closed)

    @property
    def is_dropped(self) -> bool:
        return not self._modules

    def answer(self, request: dict[str, Any]) -> Message:
        engine = engine_of(self._front)
        job = engine.router.job
        assert job is not None
        rendezvous = job.rendezvous
        # A rank that is still in the reader's last rendezvous may have that call's work ahead.
        if rendezvous.finished >= request["rendezvous"] and engine.router.loads is self._loads:
            with borrowing(engine.context.lock.lock) as has_lock, self._stream.entered([]):
                if has_lock and engine is engine_of(self._front):
                    has_gone_on = job.watchdog.closed or rendezvous.number > request["rendezvous"]
                    return self._read(engine, request, has_gone_on)
        return {"later": "did not finish its call on the tables"}, ()

    def _read(self, engine: Engine, request: dict[str, Any], has_gone_on: bool) -> Message:
        context, loads, replaced = engine.context, self._loads, {}
        if context.closed:
            return {"refusal": "has closed these tables; close them after a barrier"}, ()
        for name, wanted in request["tables"].items():
            if (count := loads.counts.get(name, 0)) < wanted:
                kind = "refusal" if has_gone_on else "later"
                return {kind: f"has not called load_state_dict() for table {name!r}"}, ()
            if count > wanted:
                count, replaced[name] = loads.replaced.get(name, (-1, {}))
                if count != wanted:
                    reason = f"has loaded other rows into table {name!r}; load after a barrier"
                    return {"refusal": reason}, ()
        if not context.lock.is_idle_within(_IDLE_SECONDS):
            return _busy(engine)
        if context.fault.seen[0] & LATE:
            return {"refusal": "has lost a peer"}, ()
        context.background.join()
        shards = [engine.shards[name] for name in request["tables"] if name not in replaced]
        counts = host_copy.counts(shards)
        if not request["rows"]:
            size = sum(size for _, size in counts)
            return {
                "bytes": size + sum(t.nbytes for s in replaced.values() for t in s.values())
            }, ()
        taken = iter(host_copy.take(shards, engine.place))
        # A replay takes no lock, so one may have come meanwhile.
        if not context.lock.is_idle_within(_IDLE_SECONDS) or host_copy.counts(shards) != counts:
            return _busy(engine)
        tensors = []
        for name in request["tables"]:
            rows = replaced.get(name) or next(taken)
            tensors += [rows[key] for key in snapshot.names(engine.shards[name].group)]
        return {}, tensors


def _busy(engine: Engine) -> Message:
    if engine.context.lock.may_be_in_graph:
        reason = (
            "is capturing or replaying a CUDA graph, or its GPU has been held up since a replay"
        )
        return {"later": reason, "is_in_graph": True}, ()
    return {"later": "has a GPU that did not finish its work on the tables"}, ()


def offer(front: Front, module: torch.nn.Module) -> None:
    """Lets the other ranks read the module's tables. It needs none of them."""
    engine = engine_of(front)
    if (job := engine.router.job) is None or job.watchdog.closed:
        return
    own = job.shard_server.offers.get(engine.identity)
    own = own if isinstance(own, ShardOffer) else ShardOffer(front)
    own.attach(module)
    job.shard_server.offer(engine.identity, own)


def keep_for_peers(engine: Engine, names: list[str]) -> None:
    """Comes before a load, under the lock. A slower rank may not yet have read the present rows."""
    job, loads = engine.router.job, engine.router.loads
    assert job is not None
    for name in names:
        loads.replaced.pop(name, None)
    shards = [engine.shard(name) for name in names]
    engine.context.check()
    size = sum(size for _, size in host_copy.counts(shards))
    # Rows that are too many for any rank to read whole are not kept.
    if needed_bytes(size * engine.place[1], job.shard_server.ranks_here) <= free_bytes():
        with contextlib.suppress(MemoryError, torch.OutOfMemoryError):
            for name, rows in zip(names, snapshot.take(shards, engine.place), strict=True):
                loads.replaced[name] = loads.counts.get(name, 0), rows


def needed_bytes(whole: int, ranks_here: int) -> int:
    """Each of a machine's ranks may read the tables at once, and holds them twice as it sorts."""
    return 2 * whole * ranks_here
