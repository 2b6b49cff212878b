"""The ranks' first meeting, through the job's key-value store, before any group exists."""

import json
import time
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from heterps.comm.job.watch import name_ranks, within
from heterps.errors import PeerError


def handshake(
    store: Store, rank: int, size: int, news: Any, seconds: float
) -> tuple[list[Any], Store]:
    """Each rank's news, and a part of the store that belongs to this meeting alone."""
    deadline = time.monotonic() + seconds
    missing = [other for other in range(size) if other != rank]

    def meet() -> tuple[list[Any], Store]:
        own = PrefixStore(f"heterps/{store.add(f'heterps/meetings/{rank}', 1)}", store)
        own.set(str(rank), json.dumps(news))
        pause = 0.001
        while not own.check([str(other) for other in missing]):
            missing[:] = [other for other in missing if not own.check([str(other)])]
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(pause := min(2 * pause, 0.2))
        return [json.loads(its) for its in own.multi_get([str(r) for r in range(size)])], own

    try:
        return within(seconds + 1, meet)  # The store itself may have stopped.
    except (TimeoutError, RuntimeError) as error:
        late = isinstance(error, TimeoutError)
        raise PeerError(
            f"{name_ranks(missing or [0])} did not reach rank {rank} during set-up, "
            + (f"within the timeout of {seconds:g} s" if late else "and the job's store is gone")
            + "; every rank must call heterps.init(), and build the same modules in the same order"
        ) from error
