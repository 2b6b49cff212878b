"""Reading the rows of a HeterComm for arrays in host memory. Ranks other than 0 give no keys."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from heterps.backend.base import Errands
from heterps.backend.operands import Absent, Features, KeyList, Source
from heterps.backend.structs import POOLINGS, SUM, Feature
from heterps.comm.exchange.pull import Share, pull_across
from heterps.comm.heter_comm import HeterComm
from heterps.serving.protocol import Array
from heterps.table.config import CVM_COLUMNS
from heterps.table.plan import Batch, Mode, describe_features, place, pull, read
from heterps.table.store import Store

_OPERATION = "a lookup"
NO_KEYS = np.empty(0, np.int64)


def on_device(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """A copy, since a request's bytes are neither aligned nor writable."""
    return torch.from_numpy(np.concatenate(arrays)).to(device)


class Reader:
    def __init__(self, comm: HeterComm) -> None:
        self._comm, self._backend, self._exchange = comm, comm._backend, comm._exchange
        self._features: dict[str | int, Features] = {}
        self.is_direct = comm._exchange is None and not comm._site.tiered
        """Whether every row is on this device, so that a lookup waits for no rank and no disk."""
        self.places = {
            name: (comm._stores.index(shard._store), shard._index)
            for name, shard in comm._shards.items()
        }
        """Each table's group, and its place there."""

    def _batch(self, keys: Sequence[Array], lengths: Sequence[Array], samples: int) -> Batch:
        joined, counts = (on_device(arrays, self._backend.device) for arrays in (keys, lengths))
        fault = self._comm._fault.words
        return Batch(joined, self._backend.bags(counts, samples, len(joined), None, fault))

    def find(
        self,
        number: int,
        keys: Sequence[Array],
        tables: Sequence[int],
        copying: bool = True,
        tasks: Errands | None = None,
    ) -> tuple[Array, Array]:
        """The vectors of keys of one table group, whose `tables` ascend, and which have a row.

        Unless `copying`, the vectors may be left out. With `tasks`, both may come later.
        """
        store, backend = self._comm._stores[number], self._backend
        if self.is_direct and copying:
            return backend.look_up(store.address, store.format, keys, tables, tasks)
        with self._comm._together(_OPERATION):
            store.check()
            if number not in self._features:
                each = [Feature(at, 0, SUM, at) for at in range(len(store.tables))]
                self._features[number] = describe_features(backend, each, pooled=False)
            counts = np.zeros(len(store.tables), np.int64)
            np.add.at(counts, list(tables), list(map(len, keys)))
            batch, features = self._batch(keys, [counts], 1), self._features[number]
            values = backend.floats(len(batch.keys), store.format.dim)
        if self._exchange is None:
            placement = place(store, batch, features, Mode.READ)
            listed = KeyList(batch.keys, placement.tables, len(batch.keys))
            rows = store.read(listed) if copying else store.find(listed)
            if copying:
                read(backend, Source(rows, None), batch, placement, values)
            found = rows.numbers >= 0
        else:
            found = self._across(store, batch, features, values, Absent.MARKED) >= 0
            found &= ~values[:, 0].isnan()
            values.masked_fill_(~found[:, None], 0)
        return self._on_host(values if copying else values[:0]), self._on_host(found)

    def pool(
        self, table: str, keys: Sequence[Array], lengths: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        """As the table's module would in eval(). There are weights for all keys, or for none."""
        shard, backend = self._comm._shards[table], self._backend
        store, pooling = shard._store, shard.config.pooling
        before = CVM_COLUMNS * (pooling == "cvm")
        with self._comm._together(_OPERATION):
            store.check()
            if table not in self._features:
                feature = Feature(shard._index, before, POOLINGS[pooling], 0)
                self._features[table] = describe_features(backend, [feature], pooled=True)
            batch, features = (
                self._batch(keys, lengths, sum(map(len, lengths))),
                self._features[table],
            )
            batch.weights = on_device(weights, backend.device) if weights else None
            values = backend.floats(batch.bags.count, before + shard._width)
        if self._exchange is None:
            pull(store, batch, features, Mode.READ, len(batch.keys), values)
        else:
            self._across(store, batch, features, values, Absent.ZEROS)
        return self._on_host(values)

    def _across(
        self, store: Store, batch: Batch, features: Features, out: Tensor, absent: Absent
    ) -> Tensor:
        """Returns each key's table."""
        assert self._exchange is not None
        shares = [Share(store, features, len(batch.keys))]
        (pulled,) = pull_across(self._exchange, _OPERATION, shares, batch, Mode.READ, out, absent)
        return pulled.placement.tables

    def _on_host(self, tensor: Tensor) -> Array:
        array = tensor.cpu().numpy()
        self._comm._fault.check()  # A device that gave up on a peer has left anything there.
        return array
