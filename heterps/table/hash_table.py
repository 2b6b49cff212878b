"""One table on one device."""

from typing import Any

from torch import Tensor

from heterps.backend import Device
from heterps.engine import sampling, search
from heterps.engine.engine import Engine
from heterps.engine.front import Front, never_compiled
from heterps.engine.shard import TableShard
from heterps.table.checks import whole_number
from heterps.table.config import TableConfig
from heterps.table.storage import Storage, check_storage


class HashTable(Front):
    """Rows of one table on one device, keyed by any 64-bit id. It grows by itself.

    Keys are int64, uint64 or int32 `[n]`, and may repeat. Values and gradients are `[n, dim]`.
    Inputs on another device are copied; results are float32, on `device`. `pull`, `find` and `push`
    do not wait for a GPU unless the table must grow, or has tiers. Any thread may call, and calls
    take turns.

    Args:
        config: The table's name, dim, rule and policies.
        device: None is the current GPU if there is one, and else the CPU.
        seed: With the table's name and a key, it decides that key's initial vector.
        storage: Budgets for the device, host memory and disk. With none, all is on the device.

    Example:
        >>> table = heterps.HashTable(heterps.TableConfig("item", 16))
        >>> keys = torch.tensor([11, 13])
        >>> table.push(keys, torch.ones_like(table.pull(keys)))
    """

    def __init__(
        self,
        config: TableConfig,
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
    ) -> None:
        if not isinstance(config, TableConfig):
            raise TypeError(f"config={config!r} must be a TableConfig")
        seed = whole_number("seed", seed)
        check_storage(storage)
        super().__init__(Engine(device, storage))
        self._engine.add_tables([config], seed)

    @property
    def _shard(self) -> TableShard:
        return next(iter(self._engine.shards.values()))

    @property
    def config(self) -> TableConfig:
        return self._shard.table.config

    @never_compiled
    def pull(self, keys: Tensor) -> Tensor:
        """The keys' vectors. Keys with no row get one, unless they must be admitted first.

        Until then, they read the row of the table's `unknown_key`, or else zeros.
        """
        with self._engine.guard:
            return self._shard.pull(keys)

    @never_compiled
    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' vectors, and whether each has a row. It creates none.

        A key with no row reads that of the table's `unknown_key`, or else zeros.
        """
        with self._engine.context.lock.reading:
            return self._shard.find(keys)

    @never_compiled
    def push(
        self,
        keys: Tensor,
        grads: Tensor,
        *,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> None:
        """One step: an update of each unique key, from the sum of its gradients.

        It creates missing rows, or counts keys towards their admission. `show` and `click` are
        for rules.Ctr, and have a number for each key.
        """
        with self._engine.guard:
            self._shard.push(keys, grads, show, click)

    @never_compiled
    def assign(self, keys: Tensor, values: Tensor) -> None:
        """Sets the keys' vectors, and starts their rule state afresh. A key's last value counts."""
        with self._engine.guard:
            self._shard.assign(keys, values)

    @never_compiled
    def erase(self, keys: Tensor) -> None:
        """Removes the keys' rows, which are then reused. Keys with no row are passed over."""
        with self._engine.guard:
            self._shard.erase(keys)

    @never_compiled
    def shrink(self) -> None:
        """Applies `ttl_steps` and `max_rows` now. Ctr rows decay, and the faded ones go."""
        with self._engine.guard:
            self._engine.shrink()

    @never_compiled
    def end_day(self) -> None:
        """Adds a day to the `unseen_days` of each Ctr row."""
        with self._engine.guard:
            self._engine.end_day()

    @never_compiled
    def export(self) -> tuple[Tensor, Tensor]:
        """Every key, in ascending order as int64, and its vector."""
        with self._engine.guard:
            group = self._shard.group
            (listed,) = group.index.entries([self._shard.number])
            return listed.keys, group.tiers.gather(listed, group.layout.columns[0])[0].float()

    @never_compiled
    def keys(self) -> Tensor:
        """The keys that have a row, as int64 `[rows]` in ascending order. Waits for the device.

        Example:
            >>> vectors, _ = table.find(table.keys())
        """
        with self._engine.guard:
            return search.all_keys(self._engine, self.config.name)

    @never_compiled
    def top_k(
        self, queries: Tensor, k: int, *, exclude: search.Exclude = None
    ) -> tuple[Tensor, Tensor]:
        """Each query's best rows by inner product, exactly. HeterComm.top_k has the details.

        Args:
            queries: Finite floats `[n, dim]`.
            k: How many rows to give for each query.
            exclude: Keys that each query must not get, as `[n, length]` or as `(keys, lengths)`.

        Returns:
            float32 scores and int64 keys, each `[n, k]`, best first. A place that no row takes
            has the score -inf.

        Example:
            >>> scores, items = table.top_k(user_vectors, 10, exclude=histories)
        """
        with self._engine.guard:
            return search.top_k(self._engine, self.config.name, queries, k, exclude)

    @never_compiled
    def sample(self, count: int, *, seed: int | Tensor, power: float = 0) -> tuple[Tensor, Tensor]:
        """Draws keys with replacement from the rows. HeterComm.sample has the details.

        Args:
            count: How many keys to draw.
            seed: A whole number, or an int64 tensor of one element.
            power: A row is drawn in proportion to its count of uses to this power. Above 0, the
                table needs `max_rows` or `ttl_steps`.

        Returns:
            int64 keys, and the float32 logarithm of each one's probability, each `[count]`.

        Example:
            >>> negatives, log_probabilities = table.sample(1024, seed=step)
        """
        with self._engine.guard:
            return sampling.sample(self._engine, self.config.name, count, seed, power)

    def __len__(self) -> int:
        with self._engine.guard:
            return self._shard.size()

    def stats(self) -> dict[str, Any]:
        """Counts of its rows and steps, and of its memory. Waits for the device."""
        stats: dict[str, Any] = self._engine.stats()["tables"][self.config.name]
        return stats

    def close(self) -> None:
        """Frees the rows now, without waiting for the object to be collected."""
        self._engine.close()

    def __repr__(self) -> str:
        return f"HashTable({self.config.name!r}, dim={self.config.dim}, device='{self.device}')"
