"""What the modules return."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.backend.operands import Bags
from heterps.backend.structs import UNSOUND
from heterps.errors import BatchError
from heterps.nn.pytrees import register_pytree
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
        features: Sequence[str],
        counts: list[int] | None,
        bags: Tensor | Callable[[], Bags] | None,
        check_fault: Callable[[], None] | None = None,
        count_keys: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """All of it can be traced, unless `bags` is a function.

        Args:
            rows: `[keys, largest dim]`, for all of the batch's keys.
            dims: Those of the module's features.
            features: The batch's, in its order, with any that the module passes over.
            counts: Each of those features' number of keys, if the host knows it.
            bags: Their lengths, `[features * samples]`, which the caller checks; None if each has
                one key; or a function that gives an engine's offsets.
            check_fault: With such a function, it raises what the engine's device has reported.
            count_keys: With lengths, it checks them and adds them up for each feature, given the
                rows and the lengths as `[features, samples]`.
        """
        self._rows, self._dims, self._features, self._counts = rows, dims, features, counts
        self._bags, self._check_fault, self._count_keys = bags, check_fault, count_keys
        self._offsets: Tensor | None = None
        self._parts: tuple[Tensor, ...] | None = None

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
        own, offsets = lambda: self._split()[source], lambda: self._offsets_of(source)
        return FeatureRows(self._rows, self._dims[feature], own, offsets)

    def _all_offsets(self) -> Tensor:
        """[features * samples + 1]"""
        if self._offsets is None:
            bags = self._bags
            if isinstance(bags, Tensor):
                self._offsets = torch.nn.functional.pad(bags.long().cumsum(0), (1, 0))
            elif bags is not None and (found := bags()).offsets is not None:
                self._offsets = found.offsets[: found.count + 1]
            else:
                self._offsets = torch.arange(self._rows.shape[0] + 1, device=self._rows.device)
        return self._offsets

    def _offsets_of(self, source: int) -> Tensor:
        offsets = self._all_offsets()
        samples = (offsets.shape[0] - 1) // len(self._features)
        return offsets.narrow(0, source * samples, samples + 1).long()

    def _read_counts(self) -> list[int]:
        bags, features = self._bags, len(self._features)
        if features == 1 or bags is None:
            return [self._rows.shape[0] // features] * features
        if isinstance(bags, Tensor):
            lengths, count = bags.reshape(features, bags.shape[0] // features), self._count_keys
            return (lengths.sum(1) if count is None else count(self._rows, lengths)).tolist()
        counts: list[int] = self._read_checked_counts(bags)
        return counts

    @torch.compiler.disable
    def _read_checked_counts(self, get_bags: Callable[[], Bags]) -> list[int]:
        if not len(self._rows):
            return [0] * len(self._features)
        bags = get_bags()
        assert bags.offsets is not None
        assert self._check_fault is not None
        edges = bags.offsets[: bags.count + 1 : bags.batch].tolist()
        self._check_fault()
        if bags.offsets[bags.count + 1] == UNSOUND:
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
        self._lengths: Tensor | None = None  # Set in one that torch has put together again.

    def values(self) -> Tensor:
        """[keys, dim]. For a packed batch of several features, it waits for the device once."""
        return self._own()[:, : self._dim].contiguous()

    def lengths(self) -> Tensor:
        """[samples]"""
        return self._offsets().diff()

    def to_padded(self, length: int) -> Tensor:
        """[samples, length, dim]: each bag's first `length` vectors, then zeros."""
        rows, offsets = self._rows[:, : self._dim], self._offsets()
        if not isinstance(length, torch.SymInt):
            length = whole_number("length", length, 0)
        positions = offsets[:-1, None] + torch.arange(length, device=rows.device)
        count: int | Tensor = rows.shape[0]
        is_traced = torch.compiler.is_compiling() or isinstance(count, torch.SymInt)
        if is_traced or not count:  # A graph may get no keys later.
            rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
            count = positions.new_full((), rows.shape[0])  # ONNX's export cannot divide by a size.
        # Wrapping round spreads the unused reads, which keeps backward from piling on one row.
        vectors = rows.index_select(0, positions.view(-1) % count)
        present = positions < offsets[1:, None]
        return torch.where(present[..., None], vectors.view(*positions.shape, self._dim), 0.0)


def _pooled_parts(output: Any) -> tuple[dict[str, Tensor], list[Any]]:
    return {"_values": output.values()}, [output.keys(), output.length_per_key()]


def _build_pooled(parts: Iterable[Any], rest: list[Any]) -> PooledOutput:
    (values,), (names, dims) = parts, rest
    return PooledOutput(values, dict(zip(names, dims, strict=True)))


def _unpooled_parts(output: Any) -> tuple[dict[str, Tensor], list[Any]]:
    bags, dims, features = output._bags, output._dims, output._features  # noqa: SLF001
    lengths = output._all_offsets().diff() if bags is None or callable(bags) else bags  # noqa: SLF001
    tensors = {"_rows": output._rows, "_bags": lengths}  # noqa: SLF001
    return tensors, [list(dims), list(dims.values()), list(features)]


def _build_unpooled(parts: Iterable[Any], rest: list[Any]) -> UnpooledOutput:
    (rows, lengths), (names, dims, features) = parts, rest
    return UnpooledOutput(rows, dict(zip(names, dims, strict=True)), features, None, lengths)


def _feature_parts(rows: Any) -> tuple[dict[str, Tensor], list[Any]]:
    own, lengths, dim = rows._rows, rows._lengths, rows._dim  # noqa: SLF001
    if lengths is None:
        own, lengths = rows.values(), rows.lengths()
    return {"_rows": own, "_lengths": lengths}, [dim]


def _build_feature(parts: Iterable[Any], rest: list[Any]) -> FeatureRows:
    (own, lengths), (dim,) = parts, rest
    pad = torch.nn.functional.pad
    rows = FeatureRows(own, dim, lambda: own, lambda: pad(lengths.cumsum(0), (1, 0)))
    rows._lengths = lengths  # noqa: SLF001
    return rows


register_pytree(FeatureRows, _feature_parts, _build_feature)
register_pytree(PooledOutput, _pooled_parts, _build_pooled)
register_pytree(UnpooledOutput, _unpooled_parts, _build_unpooled)
