"""Reads all ranks' shards of some tables, whether or not those ranks are doing the same."""

import time
from typing import Any

from heterps.backend import Interruptible
from heterps.comm.job.communicator import Job
from heterps.comm.job.shard_server import pauses
from heterps.comm.job.wire import Message
from heterps.engine.engine import Engine
from heterps.engine.offer import needed_bytes
from heterps.errors import CapacityError, PeerError, StateError
from heterps.table import snapshot
from heterps.table.host_memory import free_bytes
from heterps.table.lending import Lending
from heterps.table.snapshot import Snapshot

_REMEDY = (
    "Use heterps.save on all ranks while they work, or heterps.local_state_dict for this rank's "
    "own rows"
)

# A rank is waited for this long to end a graph's replay.
_GRAPH_SECONDS = 10.0


def take_whole(engine: Engine, names: list[str]) -> list[Snapshot]:
    """The caller holds the job's lock, so no rank can get past another rendezvous."""
    job = engine.router.job
    assert job is not None
    engine.context.require_open()
    if job.watchdog.closed or job.watchdog.forked:
        why = "its Communicator is closed" if job.watchdog.closed else "this process is a fork"
        raise StateError(f"state_dict() cannot reach the other ranks' rows, since {why}. {_REMEDY}")
    loads = {name: engine.router.loads.counts.get(name, 0) for name in names}
    request = {"identity": engine.identity, "rendezvous": job.rendezvous.number, "tables": loads}
    rank, size = engine.place
    ranks = [(rank + step) % size for step in range(size)]  # Readers start at different peers.
    with Lending(), Interruptible():
        whole = sum(_ask(job, peer, request | {"rows": False})[0]["bytes"] for peer in ranks)
        _require_memory(whole, job.shard_server.ranks_here)
        for _ in range(2):  # One replay may have been on its way when this call began.
            replies = [iter(_ask(job, peer, request | {"rows": True})[1]) for peer in ranks]
            tables = [
                [{key: next(reply) for key in snapshot.names(group)} for reply in replies]
                for group in (engine.shards[name].group for name in names)
            ]
            del replies
            steps = [sorted({int(part["stamp"][4]) for part in parts}) for parts in tables]
            if all(len(found) == 1 for found in steps):
                return [_merged(engine, *pair) for pair in zip(names, tables, strict=True)]
            del tables
    name, found = next(pair for pair in zip(names, steps, strict=True) if len(pair[1]) > 1)
    raise StateError(
        f"state_dict() found the ranks' shards of table {name!r} at the steps {found}, since a "
        f"graph is being replayed or they have loaded different states. {_REMEDY}"
    )


def _merged(engine: Engine, name: str, parts: list[Snapshot]) -> Snapshot:
    stamp = parts[0]["stamp"].clone()
    stamp[1], stamp[2] = snapshot.WHOLE
    return {"stamp": stamp} | snapshot.merge(engine.shards[name].group, parts)


def _require_memory(whole: int, ranks_here: int) -> None:
    if (needed := needed_bytes(whole, ranks_here)) > (free := free_bytes()):
        raise CapacityError(
            f"state_dict() gives whole tables, which are {whole:,} bytes. This machine's "
            f"{ranks_here} ranks would need {needed:,} to put a copy each together, and {free:,} "
            "are free; use heterps.save or heterps.Stateful, with which each writes its own rows"
        )


def _ask(job: Job, rank: int, request: dict[str, Any]) -> Message:
    with job.watchdog.waiting("state_dict()", lambda: [rank]):
        return _ask_until_answered(job, rank, request)


def _ask_until_answered(job: Job, rank: int, request: dict[str, Any]) -> Message:
    started, watchdog = time.monotonic(), job.watchdog
    reason = f"did not answer {watchdog.overdue()}"
    for _ in pauses():
        try:
            fields, tensors = job.shard_server.ask(rank, request, started + watchdog.seconds)
        except OSError as error:
            if not isinstance(error, TimeoutError):
                reason = "has exited, has called close() or cannot be reached"
            break
        if not fields.keys() & {"later", "refusal"}:
            return fields, tensors
        patience = min(watchdog.seconds, _GRAPH_SECONDS) if "is_in_graph" in fields else None
        reason = fields.get("refusal") or fields["later"]
        if "refusal" in fields or time.monotonic() > started + (patience or watchdog.seconds):
            break
    raise PeerError(f"state_dict() needs the rows of rank {rank}, which {reason}. {_REMEDY}")
