"""What is being saved or loaded, and the ranks that do so together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from heterps.checkpoint.files import DiskError, disk_errors
from heterps.comm.exchange.exchange import Call
from heterps.comm.heter_comm import HeterComm, job_guard, local_guard
from heterps.comm.job.communicator import job_of
from heterps.comm.job.thread_order import in_turn
from heterps.errors import CheckpointError, StateError
from heterps.nn.base import TableModule
from heterps.nn.optimizer import Optimizer
from heterps.table.config import distinct_names
from heterps.table.hash_table import HashTable

T = TypeVar("T")
Model = torch.nn.Module | HeterComm

Unlocked = Callable[[], contextlib.AbstractContextManager[object]]
"""Lets others use the device, and make collective calls, during a block that touches no table."""

_ENDED = object()


def _comms(model: object) -> list[HeterComm]:
    if isinstance(model, HeterComm):
        return [model]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch module or a HeterComm")
    comms = list(dict.fromkeys(m.comm for m in model.modules() if isinstance(m, TableModule)))
    if not comms:
        raise ValueError("model holds no heterps embedding module; use torch.save for it")
    if len({comm._place for comm in comms}) > 1:
        raise ValueError("model's tables are spread over different groups; give each its own path")
    return comms


class CheckpointTarget:
    """The tables and the dense module that one save or load acts on."""

    def __init__(self, model: Model, operation: str) -> None:
        self.comms, self._operation = _comms(model), operation
        distinct_names("the model's tables", [name for c in self.comms for name in c._shards])
        self.tables: dict[str, HashTable] = {
            name: shard for comm in self.comms for name, shard in comm._shards.items()
        }
        self.stores = [store for comm in self.comms for store in comm._stores]
        self.module = None if isinstance(model, HeterComm) else model
        self.rank, self.world_size = self.comms[0]._place
        self._exchange = self.comms[0]._exchange
        self.comms[0]._warn_if_early()

    def exclusively(self, path: object, optimizer: object, work: Callable[[], T]) -> T:
        """Does a whole save or load, while other threads' calls and signal handlers wait."""
        if any(comm._is_checkpointing() for comm in self.comms):
            raise StateError(
                f"{self._operation} was called from within a save or a load of the same tables; "
                "call it once that has returned"
            )
        # The optimizer may have more tables than the model, and its state takes their locks.
        ledgers = optimizer._ledgers if isinstance(optimizer, Optimizer) else []
        comms = [*self.comms, *(ledger.comm for ledger in ledgers)]

        def run() -> T:
            if self._exchange is not None:  # Until all have come, other threads may use the tables.
                job_of(self._exchange.communicator).rendezvous.call(
                    self._operation, topic=str(path)
                )
            with local_guard(comms):
                try:
                    for comm in self.comms:
                        comm._in_checkpoint = True
                    return work()
                finally:
                    for comm in self.comms:
                        comm._in_checkpoint = False

        return in_turn(job_guard(comms), run) if self._exchange else run()

    @contextlib.contextmanager
    def together(self) -> Iterator[Call]:
        """A block that needs no peer. It raises on all ranks or on none.

        A CheckpointError is raised as such on all, so that all can turn to another checkpoint.
        """
        if self._exchange is None:
            with disk_errors(self._operation):
                yield Call()
            return
        refusal = None
        with self._exchange.together(self._operation) as call:
            call.values = (False,)  # For the block to set.
            try:
                with disk_errors(self._operation):
                    yield call
            except CheckpointError as error:
                refusal = error
            call.values += (refusal is not None,)
        if any(refused for _, refused in call.answers):
            raise self._shared(refusal)

    def _shared(self, own: CheckpointError | None) -> CheckpointError:
        """This rank's error, or else the first other's. A rendezvous has no room for a path."""
        errors = self.gather(own and [isinstance(own, OSError), getattr(own, "errno", 0), str(own)])
        rank, (of_disk, number, text) = next(pair for pair in enumerate(errors) if pair[1])
        text = f"on rank {rank}, {text}"
        return own or (DiskError(number, text) if of_disk else CheckpointError(text))

    def gather(self, report: Any) -> list[Any]:
        """Returns each rank's report, which must be JSON."""
        if self._exchange is None:
            return [report]
        with self._exchange.moving(self._operation):
            return job_of(self._exchange.communicator).gather(report)

    def run(self, work: Iterator[object], unlocked: Unlocked = contextlib.nullcontext) -> None:
        """The ranks synchronize after each piece of work, so that no wait grows with the tables.

        `work` advances within `unlocked`. If it yields a function, that is the rest of the piece.
        """
        busy = True
        while busy:
            with self.together() as call:
                with unlocked():
                    rest = next(work, _ENDED)
                if callable(rest):
                    rest()
                call.values = (rest is not _ENDED,)
            busy = any(values[0] for values in call.answers or [call.values])
