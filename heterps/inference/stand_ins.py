"""The plain modules that `for_inference` puts in place of the three embedding modules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from heterps.engine.pipeline import Packed
from heterps.inference.bags import Positions, constants, pack
from heterps.inference.description import Description, NoComm
from heterps.inference.sorted_tables import NO_TABLE, SortedTables
from heterps.nn.modules import Embedding, EmbeddingBagCollection, EmbeddingCollection
from heterps.nn.outputs import PooledOutput, UnpooledOutput
from heterps.table.checks import as_int64, integer_tensor, refuse_clicks
from heterps.table.config import counts_clicks


class _Feature(NamedTuple):
    table: int
    pooling: str
    padding_key: int | None
    unknown_key: int | None = None


_PASSED_OVER = _Feature(NO_TABLE, "sum", None)


class InferenceModule(torch.nn.Module):
    """`sorted_tables` has its groups of tables, which other modules may hold too."""

    comm = NoComm()

    def __init__(self, description: Description, groups: Mapping[str, SortedTables]) -> None:
        """`groups` has the one that holds each table."""
        super().__init__()
        self.output_dtype, self._feature_dims = description.output_dtype, description.dims
        self._takes_clicks = any(map(counts_clicks, description.configs))
        by_group: dict[SortedTables, dict[str, _Feature]] = {}
        for config in description.configs:
            group = groups[config.name]
            table = group.names.index(config.name)
            feature = _Feature(table, config.pooling, config.padding_key, config.unknown_key)
            by_group.setdefault(group, {}).update(dict.fromkeys(config.features or (), feature))
        self.sorted_tables: Any = torch.nn.ModuleList(by_group)
        self._group_features = list(by_group.values())

    @property
    def device(self) -> torch.device:
        device: torch.device = self.sorted_tables[0].keys.device
        return device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast sets the outputs' dtype."""
        dtype = fn(torch.empty(0, dtype=self.output_dtype, device=self.device)).dtype
        if not dtype.is_floating_point:
            raise ValueError(f"tables cannot give {dtype}; cast the dense submodules alone")
        self.output_dtype = dtype
        torch.nn.Module._apply(self, fn, recurse)  # noqa: SLF001
        return self


def _locate(
    group: SortedTables, features: dict[str, _Feature], packed: Packed, positions: Positions
) -> Tensor:
    in_batch = [features.get(name, _PASSED_OVER) for name in packed.features]
    tables, keys = [feature.table for feature in in_batch], packed.keys
    if len(set(tables)) == 1:
        return _rows_in_table(group, in_batch[0], keys)
    rows = group.locate(keys, positions.spread(tables))
    if all(feature.unknown_key is None for feature in in_batch):
        return rows
    unknown_rows = group.locate(
        constants([f.unknown_key or 0 for f in in_batch], keys),
        constants([NO_TABLE if f.unknown_key is None else f.table for f in in_batch], keys),
    )
    is_unknown = rows == 0
    if any(feature.padding_key is not None for feature in in_batch):
        is_unknown = is_unknown & ~_is_padding(in_batch, keys, positions)
    return torch.where(is_unknown, positions.spread(unknown_rows), rows)


def _rows_in_table(group: SortedTables, feature: _Feature, keys: Tensor) -> Tensor:
    """The row that each key reads."""
    table = keys.new_full((1,), feature.table)
    rows = group.locate(keys, table)
    if feature.unknown_key is None:
        return rows
    is_unknown = rows == 0
    if feature.padding_key is not None:
        is_unknown = is_unknown & (keys != constants([feature.padding_key], keys))
    unknown_row = group.locate(constants([feature.unknown_key], keys), table)
    return torch.where(is_unknown, unknown_row, rows)


def _is_padding(features: list[_Feature], keys: Tensor, positions: Positions) -> Tensor:
    is_padded = positions.spread([f.padding_key is not None for f in features]) != 0
    return is_padded & (keys == positions.spread([f.padding_key or 0 for f in features]))


def _divisors(features: list[_Feature], packed: Packed, positions: Positions) -> Tensor:
    """`[features, samples, 1]`: for a mean, each bag's keys apart from padding, and else 1."""
    counted = positions.spread([f.pooling == "mean" for f in features])
    if any(f.padding_key is not None for f in features):
        counted = torch.where(_is_padding(features, packed.keys, positions), 0, counted)
    return positions.sums(counted[:, None]).float().clamp(min=1)


def _pooled(
    group: SortedTables, features: dict[str, _Feature], packed: Packed
) -> dict[str, Tensor]:
    """`[samples, dim]` for each of the group's features."""
    positions = Positions(packed)
    rows = _locate(group, features, packed, positions)
    vectors = group.read(rows)
    if packed.weights is not None:  # A key with no row adds nothing, whatever its weight.
        vectors = vectors * torch.where(rows > 0, packed.weights, 0.0)[:, None]
    sums, poolings = positions.sums(vectors), [feature.pooling for feature in features.values()]
    if "mean" in poolings and packed.lengths is not None:
        in_batch = [features.get(name, _PASSED_OVER) for name in packed.features]
        sums = sums / _divisors(in_batch, packed, positions)
    with_cvm = sums
    if "cvm" in poolings:
        logs = positions.sums(group.clicks.index_select(0, rows)).log1p()
        show, click = logs[..., :1], logs[..., 1:]
        with_cvm = torch.cat((show, click - show, sums), 2)
    return {
        name: (with_cvm if feature.pooling == "cvm" else sums)[packed.features.index(name)]
        for name, feature in features.items()
    }


@EmbeddingBagCollection.register
class InferenceEmbeddingBagCollection(InferenceModule):
    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> PooledOutput:
        if not self._takes_clicks:
            refuse_clicks(show, click)
        faults: list[Tensor] = []
        packed, parts = pack(batch, self._group_features, self.device, faults), {}
        for at, group in enumerate(self.sorted_tables):
            parts.update(_pooled(group, self._group_features[at], packed[at]))
        values = torch.cat([parts[feature] for feature in self._feature_dims], 1)
        return PooledOutput(sum(faults, values).to(self.output_dtype), self._feature_dims)


@EmbeddingCollection.register
class InferenceEmbeddingCollection(InferenceModule):
    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> UnpooledOutput:
        if not self._takes_clicks:
            refuse_clicks(show, click)
        dims = self._feature_dims
        faults: list[Tensor] = []
        (packed,) = pack(batch, [dims], self.device, faults)
        positions, width, parts = Positions(packed), max(dims.values()), []
        for at, group in enumerate(self.sorted_tables):  # Each reads zeros for the others' keys.
            vectors = group.read(_locate(group, self._group_features[at], packed, positions))
            if group.width < width:
                vectors = torch.nn.functional.pad(vectors, (0, width - group.width))
            parts.append(vectors)
        rows = sum(parts[1:] + faults, parts[0]).to(self.output_dtype)
        lengths = None if packed.lengths is None else packed.lengths.clone()  # It may be refilled.
        return UnpooledOutput(rows, dims, packed.features, packed.counts, lengths)


@Embedding.register
class InferenceEmbedding(InferenceModule):
    def forward(self, keys: Tensor) -> Tensor:
        flat = as_int64(integer_tensor("keys", keys), self.device).flatten()
        group, (feature,) = self.sorted_tables[0], self._group_features[0].values()
        vectors: Tensor = group.read(_rows_in_table(group, feature, flat))
        return vectors.view(*keys.shape, group.width).to(self.output_dtype)
