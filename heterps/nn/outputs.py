"""What the modules return."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from heterps.backend.operands import Bags
from heterps.engine.pipeline import Packed
from heterps.errors import BatchError
from heterps.table.checks import whole_number


class _ByFeature:
    _dims: dict[str, int]

    def keys(self) -> list[str]:
        """The features, in configuration order."""
        return list(self._dims)

    def __iter__(self) -> Iterator[str]:
        return iter(self._dims)

    def __contains__(self, feature: object) -> bool:
        return feature in self._dims

    def _require(self, feature: str) -> None:
        if feature not in self._dims:
            raise KeyError(f"there is no feature {feature!r}; use one of {self.keys()}")


class PooledOutput(_ByFeature):
    """One pooled vector for each sample and feature."""

    def __init__(self, values: Tensor, dims: dict[str, int]) -> None:
        self._values, self._dims = values, dims
        self._parts: dict[str, Tensor] | None = None

    def values(self) -> Tensor:
        """[samples, sum of dims], the features in configuration order."""
        return self._values

    def length_per_key(self) -> list[int]:
        """Each feature's dim."""
        return list(self._dims.values())

    def _split(self) -> dict[str, Tensor]:
        # One split serves all features, so that backward joins their gradients in one pass.
        if self._parts is not None:
            return self._parts
        parts = dict(zip(self._dims, self._values.split(self.length_per_key(), 1), strict=True))
        if torch.is_grad_enabled():
            self._parts = parts
        return parts

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self._split())

    def __getitem__(self, feature: str) -> Tensor:
        """[samples, dim]"""
        self._require(feature)
        return self._split()[feature]


class UnpooledOutput(_ByFeature):
    """One vector for each key."""

    def __init__(
        self,
        rows: Tensor,
        dims: dict[str, int],
        packed: Packed,
        bags: Callable[[], Bags],
        check_fault: Callable[[], None],
    ) -> None:
        self._rows, self._dims, self._get_bags, self._check_fault = rows, dims, bags, check_fault
        self._features, self._counts = packed.features, packed.counts
        self._parts: tuple[Tensor, ...] | None = None

    @functools.cached_property
    def _bags(self) -> Bags:
        return self._get_bags()

    def values(self) -> Tensor:
        """[keys, dim], in input order. The dims must all be equal."""
        if len(set(self._dims.values())) > 1:
            raise ValueError(f"the dims differ ({self._dims}); take each feature's own values()")
        if len(self._features) == len(self._dims):
            return self._rows
        parts = zip(self._features, self._split(), strict=True)
        return torch.cat([part for feature, part in parts if feature in self._dims])

    def to_dict(self) -> dict[str, "FeatureRows"]:
        return {feature: self[feature] for feature in self._dims}

    def __getitem__(self, feature: str) -> "FeatureRows":
        self._require(feature)
        source = self._features.index(feature)
        own, offsets = lambda: self._split()[source], lambda: self._offsets(source)
        return FeatureRows(self._rows, self._dims[feature], own, offsets)

    def _offsets(self, source: int) -> Tensor:
        start, end = source * self._bags.batch, (source + 1) * self._bags.batch + 1
        if self._bags.offsets is None:
            return torch.arange(start, end, device=self._rows.device)
        return self._bags.offsets[start:end].long()

    @torch.compiler.disable
    def _read_counts(self) -> list[int]:
        if len(self._features) == 1 or not len(self._rows):
            return [len(self._rows)] * len(self._features)
        offsets, samples = self._bags.offsets, self._bags.batch
        assert offsets is not None
        edges = offsets[: self._bags.count + 1 : samples].tolist()
        self._check_fault()
        if offsets[self._bags.count + 1]:
            raise BatchError("the batch's lengths were negative, or did not add up to its keys")
        return [end - start for start, end in itertools.pairwise(edges)]

    def _split(self) -> tuple[Tensor, ...]:
        if self._parts is not None:
            return self._parts
        self._counts = self._counts or self._read_counts()
        parts: tuple[Tensor, ...] = self._rows.split(self._counts)
        if torch.is_grad_enabled():
            self._parts = parts
        return parts


class FeatureRows:
    """One feature's vectors, bag after bag."""

    def __init__(
        self, rows: Tensor, dim: int, own: Callable[[], Tensor], offsets: Callable[[], Tensor]
    ) -> None:
        """`rows` are those of all features, and `own` gives this one's."""
        self._rows, self._dim, self._own, self._offsets = rows, dim, own, offsets

    def values(self) -> Tensor:
        """[keys, dim]. For a packed batch of several features, it waits for the device once."""
        return self._own()[:, : self._dim].contiguous()

    def lengths(self) -> Tensor:
        """[samples]"""
        return self._offsets().diff()

    def to_padded(self, length: int) -> Tensor:
        """[samples, length, dim]: each bag's first `length` vectors, then zeros."""
        rows, offsets = self._rows[:, : self._dim], self._offsets()
        steps = torch.arange(whole_number("length", length, 0), device=rows.device)
        positions = offsets[:-1, None] + steps
        if not len(rows):
            return rows.sum(0).expand(*positions.shape, -1).contiguous()
        # Wrapping round spreads the unused reads, which keeps backward from piling on one row.
        vectors = rows.index_select(0, positions.view(-1) % len(rows))
        present = positions < offsets[1:, None]
        return torch.where(present[..., None], vectors.view(*positions.shape, self._dim), 0.0)
