"""What is being saved or loaded, and the ranks that do so together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from heterps.checkpoint.files import DiskError, disk_errors
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.launch import launcher_local_size
from heterps.comm.job.tree import Tree
from heterps.engine.engine import Engine, job_guard, local_guard
from heterps.engine.front import joined_engine
from heterps.engine.router import Call
from heterps.errors import CheckpointError, Error, StateError
from heterps.nn.modules import TableModule
from heterps.nn.optimizer import Optimizer, engines_of
from heterps.table.config import distinct_names
from heterps.table.context import in_turn

T = TypeVar("T")
Model = torch.nn.Module | HeterComm

Unlocked = Callable[[], contextlib.AbstractContextManager[object]]
"""Lets others use the device, and make collective calls, during a block that touches no table."""

_ENDED = object()


def _engines(model: object) -> list[Engine]:
    if isinstance(model, HeterComm):
        return [joined_engine(model)]
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch module or a HeterComm")
    modules = (module for module in model.modules() if isinstance(module, TableModule))
    engines = list(dict.fromkeys(joined_engine(module.comm) for module in modules))
    if not engines:
        raise ValueError("model holds no heterps embedding module; use torch.save for it")
    if len({engine.place for engine in engines}) > 1:
        raise ValueError("model's tables are spread over different groups; give each its own path")
    return engines


def described_error(error: BaseException) -> list[Any]:
    """As JSON."""
    text = str(error) if isinstance(error, Error) else repr(error)
    return [isinstance(error, OSError), getattr(error, "errno", 0), text]


def retold_error(preamble: str, described: list[Any]) -> CheckpointError:
    of_disk, number, text = described
    return DiskError(number, preamble + text) if of_disk else CheckpointError(preamble + text)


def peers_error(rank: int, described: list[Any]) -> CheckpointError:
    return retold_error(f"on rank {rank}, ", described)


class CheckpointTarget:
    """The tables and the dense module that one save or load acts on."""

    def __init__(self, model: Model, operation: str) -> None:
        self.engines, self.operation = _engines(model), operation
        distinct_names("the model's tables", [name for c in self.engines for name in c.shards])
        self.tables = {
            name: shard for engine in self.engines for name, shard in engine.shards.items()
        }
        self.groups = [group for engine in self.engines for group in engine.groups]
        self.module = None if isinstance(model, HeterComm) else model
        self.rank, self.world_size = self.engines[0].place
        self._router, self._job = self.engines[0].router, self.engines[0].router.job

    @property
    def ranks_here(self) -> int:
        """How many ranks share this machine's memory. Other groups' may be saving too."""
        own = self._job.shard_server.ranks_here if self._job and self.world_size > 1 else 1
        return max(own, launcher_local_size())

    def exclusively(self, path: object, optimizer: object, work: Callable[[], T]) -> T:
        """Does a whole save or load, while other threads' calls and signal handlers wait."""
        if any(engine.is_checkpointing() for engine in self.engines):
            raise StateError(
                f"{self.operation} was called from within a save or a load of the same tables; "
                "call it once that has returned"
            )
        # The optimizer may have more tables than the model, and its state takes their locks.
        engines = self.engines + (engines_of(optimizer) if isinstance(optimizer, Optimizer) else [])

        def run() -> T:
            if self._job is not None:  # Until all have come, other threads may use the tables.
                self._job.rendezvous.call(self.operation, topic=str(path))
            with local_guard(engines):
                try:
                    for engine in self.engines:
                        engine.in_checkpoint = True
                    return work()
                finally:
                    for engine in self.engines:
                        engine.in_checkpoint = False

        return in_turn(job_guard(engines), run) if self._job else run()

    @contextlib.contextmanager
    def together(self) -> Iterator[Call]:
        """A block that needs no peer. It raises on all ranks or on none.

        A CheckpointError is raised as such on all, so that all can turn to another checkpoint.
        """
        refusal = None
        with self._router.together(self.operation) as call:
            call.values = (False,)  # For the block to set.
            try:
                with disk_errors(self.operation):
                    yield call
            except CheckpointError as error:
                refusal = error
            call.values += (refusal is not None,)
        if any(refused for _, refused in call.answers):
            raise self._shared(refusal)

    def _shared(self, own: CheckpointError | None) -> CheckpointError:
        """This rank's error, or else the first other's. A rendezvous has no room for a path."""
        errors = self.gather(own and described_error(own))
        return own or peers_error(*next(pair for pair in enumerate(errors) if pair[1]))

    def tree(self) -> Tree | None:
        """For the ranks to agree on threads of their own. None on one rank."""
        with self._router.moving(self.operation):
            return self._job.tree() if self._job else None

    def gather(self, report: Any) -> list[Any]:
        """Returns each rank's report, which must be JSON."""
        if self._job is None:
            return [report]
        with self._router.moving(self.operation):
            return self._job.gather(report)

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
            busy = any(values[0] for values in call.answers)
