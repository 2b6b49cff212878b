"""Named tables across all ranks, behind one object."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from heterps.backend import Device, resolve_device
from heterps.comm.job.communicator import Communicator, communicator_for, job_size
from heterps.engine import sampling, search
from heterps.engine.engine import Engine
from heterps.engine.front import Front, joined_engine, never_compiled
from heterps.engine.router import codec_for
from heterps.engine.shard import TableShard
from heterps.table.checks import whole_number
from heterps.table.config import TableConfig, table_list
from heterps.table.context import in_turn
from heterps.table.storage import Storage, check_storage

T = TypeVar("T")


class HeterComm(Front):
    """Named tables, each with its rows spread over the ranks of `group` by a hash of the key.

    All ranks make the same calls in the same order, apart from `stats` and `close`, and a rank with
    no keys passes none. `table` is always a name. Keys, values and gradients are as for HashTable.
    Any thread may call, and calls take turns.

    Args:
        tables: Their configurations, the same on all ranks.
        device: None is the Communicator's, or else the current GPU if there is one.
        seed: With a table's name and a key, it decides that key's initial vector.
        storage: This rank's budgets. With none, all of its rows are on the device.
        group: A process group or a Communicator. None is the default process group. If that is
            made later, the tables join it at their next call, with the rows of rank 0.
        compression: "bfloat16" or "int16", for rows that leave their node.

    Example:
        >>> comm = heterps.HeterComm([heterps.TableConfig("item", 16)])
        >>> keys = torch.tensor([11, 13])
        >>> comm.push_sparse("item", keys, torch.ones_like(comm.pull_sparse("item", keys)))
    """

    def __init__(
        self,
        tables: Iterable[TableConfig],
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
    ) -> None:
        configs, seed = table_list(tables), whole_number("seed", seed)
        check_storage(storage)
        codec_for(compression)
        if device is None and isinstance(group, Communicator):
            device = group.device
        device = resolve_device(device)
        super().__init__(Engine(device, storage, communicator_for(group, device), compression))
        self._engine.awaits_ranks = group is None and not job_size()
        self._engine.add_tables(configs, seed)

    @never_compiled
    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        engine = joined_engine(self)
        return in_turn(engine.guard, method, engine, *arguments)

    def _on_table(self, table: str, method: Callable[..., T], *arguments: object) -> T:
        return self._call(lambda engine: method(engine.shard_for_call(table), *arguments))

    def pull_sparse(self, table: str, keys: Tensor) -> Tensor:
        """The keys' vectors. Keys with no row get one, unless frozen or waiting for admission."""

        def pull(shard: TableShard) -> Tensor:
            values = shard.pull(keys)
            self._engine.context.background.resume()
            return values

        return self._on_table(table, pull)

    @never_compiled
    def find(self, table: str, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' vectors, and whether each has a row. It creates none.

        A key with no row reads that of the table's `unknown_key`, or else zeros.
        """
        engine = joined_engine(self)
        guard = engine.context.lock.reading if engine.router.is_alone else engine.guard
        return in_turn(guard, lambda: engine.shard_for_call(table).find(keys))

    def push_sparse(
        self,
        table: str,
        keys: Tensor,
        grads: Tensor,
        *,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> None:
        """One step: an update of each unique key, from the sum of its gradients on all ranks."""
        self._on_table(table, TableShard.push, keys, grads, show, click)

    def build_ps(self, table: str, keys: Tensor, values: Tensor) -> None:
        """Sets the keys' vectors, in a frozen table too, and starts their rule state afresh.

        They may be in host memory, and go over in chunks. Any rank may give any key.
        """
        self._on_table(table, TableShard.assign, keys, values)

    def erase(self, table: str, keys: Tensor) -> None:
        """Removes the rows of the keys that any rank gives."""
        self._on_table(table, TableShard.erase, keys)

    def size(self, table: str) -> int:
        """The number of rows on all ranks. Waits for the device."""
        return self._on_table(table, TableShard.size)

    def keys(self, table: str) -> Tensor:
        """The keys that have a row, on all ranks. Waits for the device.

        Args:
            table: The table's name.

        Returns:
            int64 `[rows]` in ascending order, on the device.

        Example:
            >>> vectors, _ = comm.find("item", comm.keys("item"))
        """
        return self._call(search.all_keys, table)

    def top_k(
        self, table: str, queries: Tensor, k: int, *, exclude: search.Exclude = None
    ) -> tuple[Tensor, Tensor]:
        """Each query's best rows by inner product, among all rows on all ranks and tiers.

        It is exact, changes nothing, and waits for the device. All ranks pass the same `k`, and
        each its own queries.

        Args:
            table: The table's name.
            queries: Finite floats `[n, dim]`, on any device.
            k: How many rows to give for each query.
            exclude: Keys that each query must not get, as `[n, length]` or as `(keys, lengths)`.
                Pad the first form with any key that has no row.

        Returns:
            float32 scores and int64 keys, each `[n, k]`, best first. Ties go to the lower key.
            If a query has fewer than `k` rows, the rest have the score -inf, and the table's
            `padding_key` or else -1. The scores have no gradient.

        Example:
            >>> scores, items = comm.top_k("item", user_vectors, 10, exclude=histories)
        """
        return self._call(search.top_k, table, queries, k, exclude)

    def sample(
        self, table: str, count: int, *, seed: int | Tensor, power: float = 0
    ) -> tuple[Tensor, Tensor]:
        """Draws keys with replacement, from the rows on all ranks and tiers.

        It changes nothing, and does not wait for a GPU. For one set of tables, the draws depend
        only on the seed and on this table's keys and counts, so ranks that pass one seed get the
        same draws.

        Args:
            table: The table's name.
            count: How many keys to draw for this rank.
            seed: A whole number, such as the step's. In a CUDA graph, pass an int64 tensor of one
                element on the GPU, and change that between replays.
            power: A row is drawn in proportion to its count of uses to this power, which is the
                same on all ranks. Above 0, the table needs `max_rows` or `ttl_steps`, since only
                then are uses counted. If no row has a use yet, all are equally likely.

        Returns:
            int64 keys, and the float32 logarithm of each one's probability, each `[count]`.

        Raises:
            StateError: The table has no rows. On a GPU, a later call may raise it.

        Example:
            >>> negatives, log_probabilities = comm.sample("item", 1024, seed=step)
        """
        return self._call(sampling.sample, table, count, seed, power)

    def clear(self, table: str) -> None:
        """Removes all of the table's rows. Their memory is kept for new ones."""
        self._call(Engine.clear, table)

    def reserve(self, table: str, rows: int) -> None:
        """Makes room for the table to hold this many rows, on all ranks, without growing."""
        self._call(Engine.reserve, table, rows)

    def begin_pass(self, keys: Mapping[str, Tensor]) -> None:
        """Brings the rows of each table's keys to the device, and keeps them until `end_pass`.

        Keys may repeat, and be in host memory. Any rank may give any key. No row is created.
        """
        self._call(Engine.begin_pass, keys)

    def prepare_pass(self, keys: Mapping[str, Tensor]) -> None:
        """Brings the next pass's rows nearer in the background, while the present one is used."""
        self._call(Engine.prepare_pass, keys)

    def end_pass(self) -> None:
        """Lets the pass's rows go. Each is written back once another row needs its room."""
        self._call(Engine.end_pass)

    def shrink(self) -> None:
        """Applies `ttl_steps` and `max_rows` now. Ctr rows decay, and the faded ones go."""
        self._call(Engine.shrink)

    def end_day(self) -> None:
        """Adds a day to the `unseen_days` of each Ctr row."""
        self._call(Engine.end_day)

    def export_serving(self, table: str, delta: bool = False) -> tuple[Tensor, Tensor]:
        """This rank's keys of a Ctr table that are worth serving, and their vectors, on the host.

        With `delta`, only those that have gained enough since they were last exported.
        """
        return self._call(Engine.export_serving, table, bool(delta))

    def set_lr(self, table: str, lr: float) -> None:
        """Sets the table's learning rate. An Optimizer's group for the table follows it."""
        self._call(Engine.set_lr, table, lr)

    def freeze(self, table: str, frozen: bool = True) -> None:
        """A frozen table ignores gradients and creates no rows. It reads as `find` does."""
        self._call(Engine.freeze, table, bool(frozen))

    def set_mode(self, infer: bool) -> None:
        """While `infer` is true, every table acts as if frozen."""
        self._call(Engine.set_mode, bool(infer))

    def stats(self) -> dict[str, Any]:
        """This rank's counts, which it may read alone. Waits for the device.

        "tables" has each table's `HashTable.stats()` by name, "tiers" is of all the tables, and
        "exchange" is None on one rank.
        """
        return self._engine.stats()

    def close(self) -> None:
        """Frees all rows and buffers. Later calls are refused.

        Peers may still map its peer memory, so that is freed with the Communicator, or when other
        tables are built after all ranks have closed these.
        """
        self._engine.close()

    def __repr__(self) -> str:
        return f"HeterComm({list(self._engine.shards)}, device='{self.device}')"
