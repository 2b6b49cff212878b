"""Brings each accepted form of input into one packed form."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.structs import MAX_KEYS, pack_words
from heterps.nn.sparse_batch import SparseBatch
from heterps.table.checks import as_int64, flat, float_tensor, integer_tensor
from heterps.table.memo import Memo

_JAGGED_METHODS = ("keys", "values", "lengths", "weights_or_none")


@dataclass(slots=True)
class Packed:
    """Feature-major and contiguous on the device."""

    features: tuple[str, ...]
    samples: int
    keys: Tensor
    lengths: Tensor | None = None
    """None if every bag has one key."""
    weights: Tensor | None = None
    counts: list[int] | None = None
    """Each feature's number of keys, if the host knows it."""
    ends: Tensor | None = None
    """The running totals of `counts`, if the lengths must be checked against them."""


class _Column(NamedTuple):
    keys: Tensor
    samples: int
    lengths: Tensor | int
    weights: Tensor | None = None


def missing_feature(feature: str, present: Collection[str]) -> ValueError:
    return ValueError(f"the batch lacks the feature {feature!r}; it has {list(present)}")


def _refuse_variable_strides(batch: Any) -> None:
    """A KeyedJaggedTensor may hold only each feature's distinct bags, which its lengths hide."""
    remedy = "give every feature one bag for each sample"
    if hasattr(batch, "inverse_indices_or_none") and batch.inverse_indices_or_none() is not None:
        raise ValueError(f"the batch has inverse_indices, which are not supported; {remedy}")
    if hasattr(batch, "stride_per_key") and len(set(strides := batch.stride_per_key())) > 1:
        raise ValueError(f"the batch's features have the unequal strides {strides}; {remedy}")


def as_sparse_batch(batch: Any) -> SparseBatch | None:
    """None unless the batch is one, or is shaped like a KeyedJaggedTensor."""
    if isinstance(batch, SparseBatch):
        return batch
    if all(hasattr(batch, method) for method in _JAGGED_METHODS):
        _refuse_variable_strides(batch)
        return SparseBatch(*(getattr(batch, method)() for method in _JAGGED_METHODS))
    return None


def _as_lengths(lengths: Tensor, device: torch.device) -> Tensor:
    if lengths.dtype == torch.int32:
        return lengths.to(device).contiguous()
    return as_int64(lengths, device)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _column(feature: str, given: Any, device: torch.device) -> _Column:
    name = f"batch[{feature!r}]"
    if isinstance(given, tuple | list):
        if len(given) not in (2, 3):
            raise ValueError(
                f"{name} has {len(given)} parts; pass (keys, lengths) or (keys, lengths, weights)"
            )
        keys = flat(f"{name} keys", integer_tensor(f"{name} keys", given[0]))
        lengths = flat(f"{name} lengths", integer_tensor(f"{name} lengths", given[1]))
        weights = given[2] if len(given) == 3 else None
        if weights is not None:
            weights = float_tensor(f"{name} weights", weights, keys.shape).to(device, torch.float32)
        return _Column(as_int64(keys, device), len(lengths), _as_lengths(lengths, device), weights)
    keys = integer_tensor(name, given)
    if keys.dim() == 1:
        return _Column(as_int64(keys, device), keys.shape[0], 1)
    if keys.dim() == 2:
        return _Column(as_int64(keys, device).view(-1), keys.shape[0], keys.shape[1])
    raise ValueError(f"{name} has shape {list(keys.shape)}; pass [samples] or [samples, length]")


class Packer:
    """Packs batches for a module that reads `features`. Other features are passed over."""

    def __init__(self, backend: Backend, features: Collection[str]) -> None:
        self._backend, self._features = backend, features
        self._fixed_lengths: Memo[Tensor] = Memo(backend.runtime)

    def pack(self, batch: Any) -> Packed:
        if isinstance(batch, Mapping):
            return self._from_mapping(batch)
        if (sparse := as_sparse_batch(batch)) is not None:
            return self._from_packed(sparse)
        raise TypeError(
            f"batch is a {type(batch).__name__}; pass a mapping from features to keys, "
            "a SparseBatch or a KeyedJaggedTensor"
        )

    def _from_packed(self, batch: SparseBatch) -> Packed:
        device, weights = self._backend.device, batch.weights_or_none()
        return Packed(
            batch._features,
            batch.stride(),
            as_int64(batch.values(), device),
            _as_lengths(batch.lengths(), device),
            None if weights is None else weights.to(device, torch.float32).contiguous(),
        )

    def _from_mapping(self, batch: Mapping[str, Any]) -> Packed:
        features = tuple(feature for feature in batch if feature in self._features)
        if len(features) < len(self._features):
            raise missing_feature(next(f for f in self._features if f not in batch), batch)
        columns = [_column(feature, batch[feature], self._backend.device) for feature in features]
        samples = columns[0].samples
        for feature, column in zip(features, columns, strict=True):
            if column.samples != samples:
                raise ValueError(
                    f"batch[{feature!r}] has {column.samples} samples and batch[{features[0]!r}] "
                    f"has {samples}; give every feature the same number"
                )
        counts = [column.keys.numel() for column in columns]
        if max(sum(counts), samples * len(features)) > MAX_KEYS:
            raise ValueError(f"the batch has more than {MAX_KEYS:,} keys or bags; split it")
        keys = _joined([column.keys for column in columns])
        packed = Packed(features, samples, keys, self._lengths(columns), counts=counts)
        if any(column.weights is not None for column in columns):
            weights = [self._weights(column) for column in columns]
            packed.weights = _joined(weights).contiguous()
        # Two features' mistakes could cancel in the total.
        if sum(isinstance(column.lengths, Tensor) for column in columns) > 1:
            packed.ends = self._backend.constant(pack_words(list(itertools.accumulate(counts))))
        return packed

    def _weights(self, column: _Column) -> Tensor:
        if column.weights is None:
            return self._backend.floats(len(column.keys)).fill_(1)
        return column.weights

    def _lengths(self, columns: list[_Column]) -> Tensor | None:
        fixed = tuple(c.lengths for c in columns if isinstance(c.lengths, int))
        if fixed == (1,) * len(columns):
            return None
        samples = columns[0].samples

        def make() -> Tensor:
            each = self._backend.constant(pack_words(fixed)).int()
            return each[:, None].expand(-1, samples).contiguous()

        table = self._fixed_lengths.get((fixed, samples), make)
        if len(fixed) == len(columns):
            return table.view(-1)
        rows = iter(table)
        return _joined([next(rows) if isinstance(c.lengths, int) else c.lengths for c in columns])
