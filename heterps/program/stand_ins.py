"""What takes the place of a table module while a forward is recorded."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from heterps.inference.description import NoComm, describe
from heterps.nn.flat_batch import FlatBatch
from heterps.nn.inputs import SparseBatch, plain_columns
from heterps.nn.modules import Embedding, EmbeddingBagCollection, EmbeddingCollection, TableModule
from heterps.nn.outputs import PooledOutput, UnpooledOutput
from heterps.program.graph import ReadFeature, TableRead
from heterps.program.recorder import Recorder
from heterps.program.runner import LOOK_UP


class RecordedLookups:
    """Makes the stand-ins of one model, and notes what they read.

    Attributes:
        reads: One for each module that has been called.
        bags: The values of each ragged feature's keys and lengths.
        of_columns: By each value that an output has made bag by bag, that feature's input.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reads: list[TableRead] = []
        self.bags: list[tuple[int, int]] = []
        self.of_columns: dict[int, Any] = {}
        self._joined: list[tuple[SparseBatch, Mapping[str, Any]]] = []

    def stand_in(self, module: TableModule) -> torch.nn.Module:
        if isinstance(module, Embedding):
            return _EmbeddingStandIn(module, self)
        is_pooled = isinstance(module, EmbeddingBagCollection)
        return (_PooledStandIn if is_pooled else _UnpooledStandIn)(module, self)

    def note_bags(self, keys: Tensor, lengths: Tensor, *_: object) -> None:
        self.bags.append((self.recorder.value_of(keys), self.recorder.value_of(lengths)))

    def joined(self, columns: Mapping[str, tuple[Tensor, ...]]) -> SparseBatch:
        """The forward's own argument, from each feature's keys, lengths and any weights."""
        with self.recorder.paused():
            plain_columns(columns, columns, next(iter(columns.values()))[0].device)
        for column in columns.values():
            self.note_bags(*column)
        parts = map(torch.cat, zip(*columns.values(), strict=True))
        self._joined.append((batch := SparseBatch(list(columns), *parts), columns))
        return batch

    def by_feature(self, batch: Any) -> Any:
        """What it was joined from, if it is such an argument and is as it was."""
        for joined, columns in self._joined:
            tensors = joined.values(), joined.lengths(), joined.weights_or_none()
            if batch is joined and not self.recorder.has_written(tensors):
                return columns
        return batch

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


class _FeatureRows:
    """As a FeatureRows. Its steps go through all bags at once, and yet keep them apart."""

    def __init__(self, rows: Any, note: Callable[[Tensor], Tensor]) -> None:
        self._rows, self._note = rows, note

    def values(self) -> Tensor:
        return self._note(self._rows.values())

    def lengths(self) -> Tensor:
        return self._note(self._rows.lengths())

    def to_padded(self, length: int) -> Tensor:
        return self._note(self._rows.to_padded(length))


class _UnpooledOutput(UnpooledOutput):
    lookups: RecordedLookups
    columns: Mapping[str, Any]
    """Each feature's input, as a step's argument."""

    def __getitem__(self, feature: str) -> Any:
        def note(result: Tensor) -> Tensor:
            recorder = self.lookups.recorder
            if not recorder.has_written([self._rows]):
                self.lookups.of_columns[recorder.value_of(result)] = self.columns[feature]
            return result

        return _FeatureRows(super().__getitem__(feature), note)


class _StandIn(torch.nn.Module):
    comm = NoComm()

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
        if isinstance(batch := self._lookups.by_feature(batch), Mapping):
            batch = self._checked(batch)
        flat = FlatBatch.of(batch, self._dims)
        features, rows = flat.packed_features(self._dims), self._look_up(flat)
        if self._read.pooled:
            return PooledOutput(rows, self._dims)
        if not flat.parts:
            return UnpooledOutput(rows, self._dims, features, None, flat.lengths(self.device))
        columns = self._lookups.recorder.encoded(batch)["mapping"]
        output = _UnpooledOutput(
            rows, self._dims, features, flat.counts(), flat.lengths(self.device)
        )
        output.lookups, output.columns = self._lookups, columns
        return output

    def _checked(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The module's own features. The real lookup converts them, so no step does."""
        with self._lookups.recorder.paused():
            return {name: batch[name] for name in plain_columns(batch, self._dims, self.device)}

    def _look_up(self, flat: FlatBatch) -> Tensor:
        batch, shape = flat.whole(), flat.output_shape(self._dims.values(), self._read.pooled)
        if flat.parts:
            ragged: list[Any] = [given for given in batch.values() if type(given) is tuple]
        else:
            batch, ragged = [flat.features, *flat.tensors], [flat.tensors] * (not flat.features[1:])
        for column in ragged:
            self._lookups.note_bags(*column)
        return self._lookups.look_up(self._read, shape, self.device, batch).to(self.output_dtype)


@EmbeddingBagCollection.register
class _PooledStandIn(_StandIn):
    pass


@EmbeddingCollection.register
class _UnpooledStandIn(_StandIn):
    pass


@Embedding.register
class _EmbeddingStandIn(_StandIn):
    def forward(self, keys: Tensor) -> Tensor:  # type: ignore[override]
        ((name, dim),) = self._dims.items()
        batch = self._checked({name: keys.reshape(keys.numel())})
        return self._look_up(FlatBatch.of(batch, self._dims)).view(*keys.shape, dim)
