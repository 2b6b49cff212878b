"""A workload's tables, as the benchmark drives those of any library, and heterps's own."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

import heterps
from heterps.bench.step.replay import Replayer
from heterps.bench.workloads import Workload, scramble
from heterps.engine.engine import collective_guard
from heterps.nn.modules import shared_tables_of
from heterps.table.context import in_turn

_LOCK_CALLS = 100


class Tables(Protocol):
    """`numbers` are row numbers in the workload's one sequence, as `Workload.draw` gives them."""

    name: str
    workload: Workload
    width: int
    """Of a vector in the output: the workload's dim, and any padding."""

    def keys(self, numbers: Tensor) -> Tensor:
        """What this library calls a batch's rows."""

    def batch(self, keys: Tensor) -> Any: ...

    def forward(self, batch: Any) -> Tensor: ...

    def update(self) -> None:
        """Whatever must follow backward."""

    def prepare_replay(self) -> None: ...

    def read(self, table: int, numbers: Tensor) -> Tensor:
        """The vectors of one table's rows, `[n, dim]`."""


def step(tables: Tables, batch: Any, grad: Tensor) -> Tensor:
    out = tables.forward(batch)
    out.backward(grad)
    tables.update()
    return out


def runner(tables: Tables, example: Tensor, grad: Tensor) -> Callable[[Tensor], Tensor]:
    """A step on some keys: replayed on a GPU, and else eager."""

    def eager(keys: Tensor) -> Tensor:
        return step(tables, tables.batch(keys), grad)

    return Replayer(eager, [example], tables.prepare_replay) if example.is_cuda else eager


class HeterpsTables:
    """The public module and optimizer, with rows from `weights`."""

    name = "heterps"

    def __init__(
        self, workload: Workload, weights: Tensor, dtype: torch.dtype, with_policy: bool = False
    ) -> None:
        self.workload, self.width, device = workload, workload.dim, weights.device
        configs = workload.table_configs(with_policy)
        kind = heterps.EmbeddingBagCollection if workload.pooled else heterps.EmbeddingCollection
        self.module = kind(configs, device=device, output_dtype=dtype)
        self._optimizer = heterps.Optimizer(self.module)
        for table, config in enumerate(configs):
            rows = workload.table_rows(table)
            keys = scramble(torch.arange(rows.start, rows.stop, device=device))
            self.module.comm.build_ps(config.name, keys, weights[rows.start : rows.stop])
        self._lengths = workload.lengths(device)

    def keys(self, numbers: Tensor) -> Tensor:
        return scramble(numbers)

    def batch(self, keys: Tensor) -> heterps.SparseBatch:
        return heterps.SparseBatch(self.workload.features, keys, self._lengths)

    def dictionary(self, keys: Tensor) -> dict[str, Tensor]:
        """The batch in another form, where each bag has one key."""
        columns = keys.view(-1, self.workload.batch)
        return dict(zip(self.workload.features, map(Tensor.clone, columns), strict=True))

    def forward(self, batch: Any) -> Tensor:
        out: Tensor = self.module(batch).values()
        return out

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    def prepare_replay(self) -> None:
        self._optimizer.prepare_replay()

    def read(self, table: int, numbers: Tensor) -> Tensor:
        return self.module.comm.find(f"t{table}", scramble(numbers))[0]

    def counts(self, name: str) -> list[int]:
        """One figure of `stats()`, for each table."""
        return [int(table[name]) for table in self.module.comm.stats()["tables"].values()]

    def lock_us(self) -> float:
        """The host's time for the locks that a step takes, with nothing done under them."""
        accumulator = shared_tables_of(self.module).accumulator
        guard = collective_guard([accumulator.engine], [accumulator.lock])
        names: dict[str, object] = {"in_turn": in_turn, "recording": accumulator.recording}
        names |= {"forward": accumulator.guard, "step": guard}
        code = "in_turn(forward, int)\nwith recording: ...\nin_turn(step, int)\nwith recording: ..."
        seconds = timeit.repeat(code, number=_LOCK_CALLS, repeat=25, globals=names)
        return statistics.median(seconds) / _LOCK_CALLS * 1e6

    def close(self) -> None:
        self.module.comm.close()
