"""The ranks' first meeting, through the job's key-value store, before any group exists.

The store may outlive a failed attempt, with whatever that left. So each rank asks under a fresh
token, and rank 0 answers with the fresh name of this meeting.
"""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from heterps.comm.job.watch import name_ranks, within
from heterps.errors import PeerError


def _until(deadline: float) -> Iterator[None]:
    pause = 0.001
    while time.monotonic() < deadline:
        yield
        time.sleep(pause := min(2 * pause, 0.2))
    raise TimeoutError


def _ask_for_name(door: Store, rank: int, deadline: float) -> str:
    door.set(f"asks/{rank}", token := secrets.token_hex(16))
    next(_ for _ in _until(deadline) if door.check([token]))
    return door.get(token).decode()


def _answer(door: Store, meeting: Store, name: str, rank: int) -> None:
    if door.check([f"asks/{rank}"]):
        token = door.get(f"asks/{rank}").decode()
        if not meeting.check([str(rank)]):  # Else the token may be for its next meeting.
            door.set(token, name)


def handshake(
    store: Store, rank: int, size: int, news: Any, seconds: float
) -> tuple[list[Any], Store]:
    """Each rank's news, and a part of the store that belongs to this meeting alone."""
    deadline, door = time.monotonic() + seconds, PrefixStore("heterps/door", store)
    missing = [0]

    def meet() -> tuple[list[Any], Store]:
        name = _ask_for_name(door, rank, deadline) if rank else secrets.token_hex(16)
        meeting = PrefixStore(f"heterps/{name}", store)
        meeting.set(str(rank), json.dumps(news))
        missing[:] = [other for other in range(size) if other != rank]
        for _ in _until(deadline):
            if meeting.check([str(other) for other in missing]):
                break
            missing[:] = [other for other in missing if not meeting.check([str(other)])]
            for other in () if rank else missing:
                _answer(door, meeting, name, other)
        return list(map(json.loads, meeting.multi_get([str(r) for r in range(size)]))), meeting

    try:
        return within(seconds + 1, meet)  # The store itself may have stopped.
    except (TimeoutError, RuntimeError) as error:
        late = isinstance(error, TimeoutError)
        raise PeerError(
            f"{name_ranks(missing or [0])} did not reach rank {rank} during set-up, "
            + (f"within the timeout of {seconds:g} s" if late else "and the job's store is gone")
            + "; every rank must call heterps.init(), and build the same modules in the same order"
        ) from error
