"""The dotted names by which a stored program and its clients know a model's nested inputs."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from heterps.nn.inputs import SparseBatch, as_sparse_batch


def flatten_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Each leaf of a model's arguments, in order, under its dotted name.

    A mapping's or a dataclass's entries are `batch.user`, and the items of a tuple or of a list of
    tensors are `batch.history.0` and so on. A None is left out. A SparseBatch or a
    KeyedJaggedTensor counts as a mapping from each feature to its `(keys, lengths, weights)`.
    """
    leaves: dict[str, Any] = {}
    for argument, value in inputs.items():
        for name, leaf in _leaves(key_text(argument), value):
            if name in leaves:
                raise ValueError(f"two inputs have the name {name!r}; rename one")
            leaves[name] = leaf
    return leaves


def key_text(key: object) -> str:
    """A member of a `(str, Enum)` equals its value, but `str` would give its class and name."""
    return str(key.value if isinstance(key, Enum) and isinstance(key, str) else key)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key_text(key)}", item)
    elif _is_nested(value):
        yield from _leaves(name, dict(enumerate(value)))
    elif (batch := as_sparse_batch(value)) is not None:
        yield from _leaves(name, by_feature(name, batch))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _leaves(name, fields_of(value))
    elif value is not None:
        yield name, value


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _is_nested(value: Any) -> bool:
    """Whether it is a tuple or a list of inputs, and no column of numbers or text."""
    if isinstance(value, tuple):
        return not all(item is None or np.isscalar(item) for item in value)
    return isinstance(value, list) and _holds_tensors(value)


def _holds_tensors(value: Any) -> bool:
    """The first item decides, since a list that is a column of data may be long."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, next(([item] for item in value if item is not None), [])))
    return isinstance(value, Tensor) or as_sparse_batch(value) is not None


def by_feature(name: str, batch: SparseBatch) -> dict[str, tuple[Tensor, ...]]:
    features, keys, weights = batch.keys(), batch.values(), batch.weights_or_none()
    lengths = batch.lengths().reshape(len(features), batch.stride())
    counts = lengths.sum(1).tolist()
    if min(counts) < 0 or sum(counts) != len(keys):
        raise ValueError(
            f"the lengths of {name} must not be negative, and must add up to its {len(keys):,} keys"
        )
    parts = [keys.split(counts), lengths.unbind()]
    parts += [] if weights is None else [weights.split(counts)]
    return dict(zip(features, zip(*parts, strict=True), strict=True))
