"""Reading an engine's rows for arrays in host memory. Ranks other than 0 give no keys."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from heterps.backend import batch_ops, pull_ops
from heterps.backend.host import TaskQueue
from heterps.backend.operands import Feature, FeatureList
from heterps.backend.structs import POOLINGS, SUM
from heterps.engine import pipeline
from heterps.engine.engine import Engine
from heterps.engine.pipeline import Batch, GroupInput, Mode, Packed
from heterps.serving.protocol import Array
from heterps.table.config import CVM_COLUMNS

_OPERATION = "a lookup"
NO_KEYS = np.empty(0, np.int64)


def on_device(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """A copy, since a request's bytes are neither aligned nor writable."""
    return torch.from_numpy(np.concatenate(arrays)).to(device)


class Reader:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._backend, self._router = engine, engine.backend, engine.router
        self._features: dict[str | int, FeatureList] = {}
        self.is_direct = engine.router.is_alone and not engine.context.tiered
        """Whether every row is on this device, so that a lookup waits for no rank and no disk."""
        self.places = {
            name: (engine.groups.index(shard.group), shard.number)
            for name, shard in engine.shards.items()
        }
        """Each table's group, and its place there."""

    def _batch(self, keys: Sequence[Array], lengths: Sequence[Array], samples: int) -> Batch:
        joined, counts = (on_device(arrays, self._backend.device) for arrays in (keys, lengths))
        packed = Packed((), samples, joined, counts)
        return Batch.of(self._backend, packed, self._engine.context.fault)

    def find(
        self,
        number: int,
        keys: Sequence[Array],
        tables: Sequence[int],
        copying: bool = True,
        tasks: TaskQueue | None = None,
    ) -> tuple[Array, Array]:
        """The vectors of keys of one table group, whose `tables` ascend, and which have a row.

        Unless `copying`, the vectors may be left out. With `tasks`, both may come later.
        """
        group, backend = self._engine.groups[number], self._backend
        if self.is_direct and copying:
            return pull_ops.look_up_from_host(
                backend, group.address, group.format, keys, tables, tasks
            )
        with self._router.together(_OPERATION):
            group.context.check()
            if number not in self._features:
                each = [Feature(at, 0, SUM, at) for at in range(len(group.tables))]
                self._features[number] = batch_ops.describe_features(backend, each, pooled=False)
            counts = np.zeros(len(group.tables), np.int64)
            np.add.at(counts, list(tables), list(map(len, keys)))
            batch = self._batch(keys, [counts], 1)
            self._router.announce(len(batch.keys))
            values = backend.floats(len(batch.keys), group.format.dim)
        given = GroupInput(group, self._features[number], len(batch.keys))
        out = values if copying or not self._router.is_alone else None
        found = pipeline.find(self._router, _OPERATION, given, batch, out)
        return self.on_host(values if copying else values[:0]), self.on_host(found)

    def pool(
        self, table: str, keys: Sequence[Array], lengths: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        """As the table's module would in eval(). There are weights for all keys, or for none."""
        shard, backend = self._engine.shards[table], self._backend
        group, pooling = shard.group, shard.table.config.pooling
        before = CVM_COLUMNS * (pooling == "cvm")
        with self._router.together(_OPERATION):
            group.context.check()
            if table not in self._features:
                feature = Feature(shard.number, before, POOLINGS[pooling], 0)
                self._features[table] = batch_ops.describe_features(backend, [feature], pooled=True)
            batch = self._batch(keys, lengths, sum(map(len, lengths)))
            self._router.announce(len(batch.keys))
            if weights:
                batch = batch._replace(weights=on_device(weights, backend.device))
            values = backend.floats(batch.bags.count, before + shard.width)
        given = GroupInput(group, self._features[table], len(batch.keys))
        pipeline.pull(backend, self._router, _OPERATION, [given], batch, Mode.READ, values)
        return self.on_host(values)

    def on_host(self, tensor: Tensor) -> Array:
        array = tensor.cpu().numpy()
        self._engine.context.fault.check()  # A device that gave up on a peer left anything there.
        return array
