"""A batch as an operator takes it: names, counts and a list of tensors."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.engine.step_plan import missing_feature
from heterps.nn.flatten import key_text
from heterps.nn.inputs import SparseBatch, require_sparse_batch
from heterps.table.checks import dense_tensor

_NO_TUPLE = -1


class FlatBatch(NamedTuple):
    """Dynamo traces all but `whole`. An error that is raised there reaches the caller inside one of
    Dynamo's own, so the batch is checked as little as possible until the lookup runs.

    A mapping has `parts`: the size of each feature's tuple, which is 0 if the module passes it
    over. A SparseBatch has only `features`, and the keys of an Embedding have neither.
    """

    features: list[str]
    parts: list[int]
    tensors: list[Any]

    @staticmethod
    def of(batch: Any, read: Collection[str]) -> "FlatBatch":
        if not isinstance(batch, Mapping):
            sparse = require_sparse_batch(batch)
            tensors = [sparse.values(), sparse.lengths(), sparse.weights_or_none()]
            return FlatBatch([*map(key_text, sparse.keys())], [], tensors)
        features, parts, tensors = [key_text(feature) for feature in batch], [], []
        for feature in batch:
            given = batch[feature] if feature in read else ()
            is_tuple = isinstance(given, tuple | list)
            parts.append(len(given) if is_tuple else _NO_TUPLE)
            for at, part in enumerate(given if is_tuple else [given]):
                is_absent = at == 2 and part is None
                tensors.append(None if is_absent else dense_tensor(f"batch[{feature!r}]", part))
        if not tensors:
            raise missing_feature(next(iter(read)), features)
        return FlatBatch(features, parts, tensors)

    def whole(self) -> Any:
        """The batch in the form in which it was given."""
        if not self.parts:
            return SparseBatch(self.features, *self.tensors) if self.features else self.tensors[0]
        rest = iter(self.tensors)
        return {
            feature: next(rest) if size == _NO_TUPLE else tuple(itertools.islice(rest, size))
            for feature, size in zip(self.features, self.parts, strict=True)
        }

    def _columns(self) -> list[list[Any]]:
        """The keys, lengths and weights of each feature that a mapping gives, or of all."""
        columns, at = [], 0
        for size in self.parts or [len(self.tensors)]:
            if size:
                columns.append([*self.tensors[at : at + abs(size)], None, None][:3])
                at += abs(size)
        return columns

    def packed_features(self, read: Collection[str]) -> list[str]:
        """Those whose keys have a place in an output with no pooling, in that order."""
        for feature in read:
            if feature not in self.features:
                raise missing_feature(feature, self.features)
        return [name for at, name in enumerate(self.features) if not self.parts or self.parts[at]]

    def samples(self) -> int:
        keys, lengths, _ = self._columns()[0]
        if lengths is None:
            return keys.shape[0] if keys.dim() else 1
        return lengths.numel() // (1 if self.parts else len(self.features))  # type: ignore[no-any-return]

    def counts(self) -> list[int]:
        """Of keys, for each feature of a mapping, or else for the whole batch."""
        return [keys.numel() for keys, _, _ in self._columns()]

    def output_shape(self, dims: Collection[int], pooled: bool) -> list[int]:
        """Of its lookup by a module whose features have these dims."""
        return [self.samples(), sum(dims)] if pooled else [sum(self.counts()), max(dims)]

    def lengths(self, device: torch.device) -> Tensor:
        """[features * samples], in new memory."""
        samples, each = self.samples(), []
        for keys, lengths, _ in self._columns():
            if lengths is None:
                width = keys.shape[1] if keys.dim() > 1 else 1
                lengths = torch.full((samples,), width, device=device)
            each.append(lengths.to(device, torch.int64).flatten())
        return torch.cat(each)

    def learned_weights(self, device: torch.device) -> Tensor | None:
        """If any weights need a gradient: [keys] values, through which autograd gives it."""
        columns = self._columns()
        if not any(weights is not None and weights.requires_grad for _, _, weights in columns):
            return None
        each = [keys if weights is None else weights for keys, _, weights in columns]
        return torch.cat([values.to(device, torch.float32).flatten() for values in each])
