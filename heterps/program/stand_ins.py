"""What takes the place of a table module while a forward is recorded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heterps.inference.description import describe
from heterps.nn.flat_batch import FlatBatch
from heterps.nn.inputs import plain_columns
from heterps.nn.modules import Embedding, TableModule
from heterps.nn.outputs import PooledOutput, UnpooledOutput
from heterps.program.graph import ReadFeature, TableRead
from heterps.program.recorder import Recorder
from heterps.program.runner import LOOK_UP


class RecordedLookups:
    """Makes the stand-ins of one model, and notes what they read.

    Attributes:
        reads: One for each module that has been called.
        bags: The keys and the lengths of each ragged feature.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reads: list[TableRead] = []
        self.bags: list[tuple[Tensor, Tensor]] = []

    def stand_in(self, module: TableModule) -> torch.nn.Module:
        return (_EmbeddingStandIn if isinstance(module, Embedding) else _StandIn)(module, self)

    def look_up(
        self, read: TableRead, shape: list[Any], device: torch.device, batch: Any
    ) -> Tensor:
        """`batch` is a mapping, or a list of a SparseBatch's arguments."""
        if read not in self.reads:
            self.reads.append(read)
        with self.recorder.paused():
            rows = torch.empty(shape, dtype=torch.float32, device=device)
            self.recorder.record(LOOK_UP, [self.reads.index(read), batch], {}, rows)
        return rows


class _StandIn(torch.nn.Module):
    def __init__(self, module: TableModule, lookups: RecordedLookups) -> None:
        super().__init__()
        configs, pooled, self.output_dtype, self._dims = describe(module)
        self._lookups, self.device = lookups, module.device
        features = [
            ReadFeature(feature, config.name, config.pooling, self._dims[feature])  # type: ignore[arg-type]
            for config in configs
            for feature in config.features or ()
        ]
        self._read = TableRead(features, pooled)

    def forward(self, batch: Any, *, show: Any = None, click: Any = None) -> Any:
        if isinstance(batch, Mapping):
            batch = self._checked(batch)
        flat = FlatBatch.of(batch, self._dims)
        features, rows = flat.packed_features(self._dims), self._look_up(flat)
        if self._read.pooled:
            return PooledOutput(rows, self._dims)
        counts = flat.counts() if flat.parts else None
        return UnpooledOutput(rows, self._dims, features, counts, flat.lengths(self.device))

    def _checked(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The module's own features. The real lookup converts them, so no step does."""
        with self._lookups.recorder.paused():
            return {name: batch[name] for name in plain_columns(batch, self._dims, self.device)}

    def _look_up(self, flat: FlatBatch) -> Tensor:
        dims, batch = self._dims.values(), flat.whole()
        shape = (
            [flat.samples(), sum(dims)] if self._read.pooled else [sum(flat.counts()), max(dims)]
        )
        if flat.parts:
            self._lookups.bags += [given[:2] for given in batch.values() if type(given) is tuple]
        else:
            batch = [flat.features, *flat.tensors]
            if len(flat.features) == 1:
                self._lookups.bags.append((flat.tensors[0], flat.tensors[1]))
        rows = self._lookups.look_up(self._read, shape, self.device, batch)
        return rows if self.output_dtype is torch.float32 else rows.to(self.output_dtype)


class _EmbeddingStandIn(_StandIn):
    def forward(self, keys: Tensor) -> Tensor:  # type: ignore[override]
        ((name, dim),) = self._dims.items()
        batch = self._checked({name: keys.reshape(keys.numel())})
        return self._look_up(FlatBatch.of(batch, self._dims)).view(*keys.shape, dim)
