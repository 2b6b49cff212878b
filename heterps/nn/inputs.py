"""The forms in which a batch may be given, and bringing each into one packed form."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.backend import Backend, ColumnSorter
from heterps.backend.launcher import ConstantCache
from heterps.backend.structs import MAX_KEYS, pack_words
from heterps.engine.pipeline import Packed
from heterps.engine.step_plan import missing_feature
from heterps.nn.pytrees import register_pytree
from heterps.table.checks import as_int64, flat, float_tensor, integer_tensor
from heterps.table.config import distinct_names

_JAGGED_METHODS = ("keys", "values", "lengths", "weights_or_none")
_sort_columns = ColumnSorter(torch).sort


@functools.lru_cache(maxsize=64)
def _checked_features(features: tuple[str, ...]) -> tuple[str, ...]:
    return distinct_names("features", features)


class SparseBatch:
    """Every feature's bags in two tensors, feature-major, as in TorchRec's KeyedJaggedTensor.

    Args:
        features: Their names.
        values: Integers `[keys]`: the bags' keys, in the order of `lengths`.
        lengths: Integers `[features * samples]`: the first feature's samples, then the second's.
        weights: Floats `[keys]`, by which pooling multiplies each key's vector.

    Example:
        Two samples, of which the first has two tags and the second has none:

        >>> keys, lengths = torch.tensor([7, 8, 21, 22]), torch.tensor([1, 1, 2, 0])
        >>> batch = heterps.SparseBatch(["user", "tags"], keys, lengths)
    """

    __slots__ = ("_features", "_lengths", "_values", "_weights")

    def __init__(
        self,
        features: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        listed = isinstance(features, list | tuple) and not torch.compiler.is_compiling()
        self._features = (
            _checked_features(tuple(features)) if listed else distinct_names("features", features)
        )
        self._values = flat("values", integer_tensor("values", values))
        self._lengths = flat("lengths", integer_tensor("lengths", lengths))
        if lengths.numel() % len(self._features):
            raise ValueError(
                f"lengths has {len(lengths)} entries for {len(self._features)} features; "
                "give one for each feature and sample"
            )
        self._weights = None if weights is None else float_tensor("weights", weights, values.shape)

    def keys(self) -> list[str]:
        """The features."""
        return list(self._features)

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self._lengths

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return self._lengths.numel() // len(self._features)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "SparseBatch":
        return map_tensors(
            self, lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking)
        )

    def pin_memory(self) -> "SparseBatch":
        """What a DataLoader calls when its `pin_memory` is set."""
        return map_tensors(self, Tensor.pin_memory)

    def __repr__(self) -> str:
        return f"SparseBatch({self.keys()}, samples={self.stride()}, keys={len(self._values)})"


_contents = operator.attrgetter("_features", "_values", "_lengths", "_weights")


def _batch_parts(batch: SparseBatch) -> tuple[dict[str, Tensor], list[str]]:
    tensors = {"_values": batch.values(), "_lengths": batch.lengths()}
    if (weights := batch.weights_or_none()) is not None:
        tensors["_weights"] = weights
    return tensors, batch.keys()


def _unchecked_batch(parts: Iterable[Any], features: list[str]) -> SparseBatch:
    batch = object.__new__(SparseBatch)
    batch._features = tuple(features)
    batch._values, batch._lengths, *weights = parts
    batch._weights = weights[0] if weights else None
    return batch


register_pytree(SparseBatch, _batch_parts, _unchecked_batch)
# `join` and `torch.export.load` read batches with weights_only.
torch.serialization.add_safe_globals([SparseBatch])


def map_tensors(batch: SparseBatch, change: Callable[[Tensor], Tensor]) -> SparseBatch:
    features, *tensors = _contents(batch)
    return SparseBatch(features, *(change(tensor) for tensor in tensors if tensor is not None))


def _refuse_variable_strides(batch: Any) -> None:
    """A KeyedJaggedTensor may hold only each feature's distinct bags, which its lengths hide."""
    remedy = "give every feature one bag for each sample"
    if hasattr(batch, "inverse_indices_or_none") and batch.inverse_indices_or_none() is not None:
        raise ValueError(f"the batch has inverse_indices, which are not supported; {remedy}")
    strides = batch.stride_per_key() if hasattr(batch, "stride_per_key") else []
    if any(stride != strides[0] for stride in strides):  # A set would fix a compiled graph's size.
        raise ValueError(f"the batch's features have the unequal strides {strides}; {remedy}")


def as_sparse_batch(batch: Any) -> SparseBatch | None:
    """None unless the batch is one, or is shaped like a KeyedJaggedTensor."""
    if type(batch) is SparseBatch:  # A subclass may have its own methods.
        return batch
    if all(hasattr(batch, method) for method in _JAGGED_METHODS):
        _refuse_variable_strides(batch)
        return SparseBatch(*(getattr(batch, method)() for method in _JAGGED_METHODS))
    return None


def require_sparse_batch(batch: Any) -> SparseBatch:
    """For a batch that is no mapping."""
    if (sparse := as_sparse_batch(batch)) is None:
        raise TypeError(
            f"batch is a {type(batch).__name__}; pass a mapping from features to keys, "
            "a SparseBatch or a KeyedJaggedTensor"
        )
    return sparse


def _plain_lengths(lengths: Tensor, device: torch.device) -> Tensor:
    if lengths.dtype == torch.int32:
        return lengths.to(device).contiguous()
    return as_int64(lengths, device)


def _plain_column(feature: str, given: Any, device: torch.device) -> tuple[int, object]:
    """A feature's samples, and its input in the dtypes and on the device that kernels take."""
    name = f"batch[{feature!r}]"
    if not isinstance(given, tuple | list):
        keys = integer_tensor(name, given)
        if keys.dim() not in (1, 2):
            raise ValueError(
                f"{name} has shape {list(keys.shape)}; pass [samples] or [samples, length]"
            )
        return keys.shape[0], as_int64(keys, device)
    if len(given) not in (2, 3):
        raise ValueError(
            f"{name} has {len(given)} parts; pass (keys, lengths) or (keys, lengths, weights)"
        )
    keys = flat(f"{name} keys", integer_tensor(f"{name} keys", given[0]))
    lengths = flat(f"{name} lengths", integer_tensor(f"{name} lengths", given[1]))
    weights = given[2] if len(given) == 3 else None
    if weights is not None:
        weights = float_tensor(f"{name} weights", weights, keys.shape).to(device, torch.float32)
    return lengths.shape[0], (as_int64(keys, device), _plain_lengths(lengths, device), weights)


def plain_columns(
    batch: Mapping[str, Any], features: Collection[str], device: torch.device
) -> dict[str, Any]:
    """The inputs of these features, checked and converted, in the batch's order."""
    for feature in features:
        if feature not in batch:
            raise missing_feature(feature, batch)
    plain = {name: _plain_column(name, batch[name], device) for name in batch if name in features}
    first = next(iter(plain))
    for feature, (count, _) in plain.items():
        if count != plain[first][0]:
            raise ValueError(
                f"batch[{feature!r}] has {count} samples and batch[{first!r}] "
                f"has {plain[first][0]}; give every feature the same number"
            )
    return {feature: column for feature, (_, column) in plain.items()}


class Packer:
    """Packs batches for a module that reads `features`. Other features are passed over."""

    def __init__(self, backend: Backend, features: Collection[str], weighted: bool) -> None:
        self._backend, self._device = backend, backend.device
        self._features, self._is_weighted = features, weighted
        self._fixed_lengths = ConstantCache[tuple[Tensor, tuple[Tensor, ...]]](backend.runtime)

    def pack(self, batch: Any) -> Packed:
        if type(batch) is SparseBatch:
            features, keys, lengths, weights = _contents(batch)
            packed = Packed(features, lengths.numel() // len(features), keys, lengths, weights)
        elif isinstance(batch, Mapping):
            packed = self._join(batch)
        else:
            return self.pack(require_sparse_batch(batch))
        device, keys, lengths, weights = self._device, packed.keys, packed.lengths, packed.weights
        if keys.dtype is not torch.int64 or keys.device != device or not keys.is_contiguous():
            packed.keys = as_int64(keys, device)
        if lengths is not None and not (
            lengths.dtype is torch.int32 and lengths.device == device and lengths.is_contiguous()
        ):
            packed.lengths = _plain_lengths(lengths, device)
        if weights is not None:
            weights = weights.to(device, torch.float32).contiguous() if self._is_weighted else None
            packed.weights = weights
        return packed

    def _join(self, batch: Mapping[str, Any]) -> Packed:
        """Python does no work for each feature, unless one must be converted or refused."""
        features = tuple(filter(self._features.__contains__, batch))
        is_complete = len(features) == len(self._features)
        found = _sort_columns(list(map(batch.__getitem__, features))) if is_complete else None
        if found is None:
            found = _sort_columns(list(plain_columns(batch, self._features, self._device).values()))
        assert found is not None
        samples, keys, counts, widths, lengths, weights = found
        if max(sum(counts), samples * len(features)) > MAX_KEYS:
            raise ValueError(f"the batch has more than {MAX_KEYS:,} keys or bags; split it")
        packed = Packed(features, samples, torch.cat(keys) if keys[1:] else keys[0], counts=counts)
        if len(lengths) > 1:  # Two features' mistakes could cancel in the total.
            packed.ends = self._backend.constant(pack_words(list(itertools.accumulate(counts))))
        if len(lengths) == len(features):
            packed.lengths = torch.cat(lengths) if lengths[1:] else lengths[0]
        elif widths.count(1) < len(features):
            packed.lengths = self._lengths(widths, lengths, samples)
        if weights is not None and self._is_weighted:
            ones = keys[0].new_ones(max(counts), dtype=torch.float32)
            each = zip(weights, counts, strict=True)
            packed.weights = torch.cat([ones[:n] if given is None else given for given, n in each])
        return packed

    def _lengths(
        self, widths: tuple[int | None, ...], ragged: list[Tensor], samples: int
    ) -> Tensor:
        """Of all features, where some have bags of a fixed width."""

        def make() -> tuple[Tensor, tuple[Tensor, ...]]:
            each = self._backend.constant(pack_words([width or 0 for width in widths])).int()
            table = each[:, None].expand(-1, samples).contiguous()
            return table.view(-1), table.unbind()

        whole, rows = self._fixed_lengths.get((widths, samples), make)
        if not ragged:
            return whole
        if ragged[0].device != self._device:
            ragged = list(torch.stack(ragged).to(self._device))
        given, each = iter(ragged), zip(widths, rows, strict=True)
        return torch.cat([next(given) if width is None else row for width, row in each])
