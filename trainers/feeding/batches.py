"""Gathers a rank's part of each batch into pinned memory, and copies it to the device ahead."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import heterps

from ..reading.samples import FeatureMajor
from ..reading.schema import Schema
from ..threads import count_threads, in_order
from .windows import SampleSelection

# Gathering a batch takes one thread about as long as four steps take a GPU.
_THREADS = 6
_AHEAD = 12


@dataclass(frozen=True)
class Batch:
    """This rank's part of a batch. It may be empty.

    Attributes:
        features: The bags of keys.
        numbers: `[samples, numbers]`, NaN where one is missing.
        labels: `[samples]`, 0 or 1.
        is_own: For each sample of all ranks, whether it is here.
    """

    features: heterps.SparseBatch
    numbers: torch.Tensor
    labels: torch.Tensor
    is_own: NDArray[np.bool_]

    @property
    def total(self) -> int:
        """The number of samples on all ranks."""
        return len(self.is_own)


class _Packed(NamedTuple):
    """A batch's tensors end to end, so that one copy moves them all.

    Attributes:
        words: int32. The keys come first, since they alone need 8-byte alignment.
        sizes: The words of the keys, the lengths, the labels, the numbers and the weights.
    """

    words: torch.Tensor
    sizes: list[int]
    is_own: NDArray[np.bool_]


def load(
    selections: Generator[SampleSelection], schema: Schema, device: torch.device
) -> Generator[Batch]:
    """Yields the batches, ready for the current stream. Close the generator to end its threads."""
    if device.type == "cpu":
        return in_order(
            lambda selection: _unpack(_gather(selection, schema, False), schema),
            selections,
            threads=1,
            ahead=2,
        )
    return _load_on_gpu(selections, schema, device)


def _load_on_gpu(
    selections: Generator[SampleSelection], schema: Schema, device: torch.device
) -> Generator[Batch]:
    # torch deals streams out in turn. This one is from another pool than any that captures a graph.
    side, current = torch.cuda.Stream(device, priority=-1), torch.cuda.current_stream(device)

    def upload(selection: SampleSelection) -> Batch:
        # A new thread would pin memory through the first GPU, whichever is this rank's.
        with torch.cuda.device(device), torch.cuda.stream(side):
            packed = _gather(selection, schema, pinned=True)
            words = packed.words.to(device)  # Only this thread waits.
        words.record_stream(current)
        return _unpack(packed._replace(words=words), schema)

    return in_order(upload, selections, threads=min(_THREADS, count_threads()), ahead=_AHEAD)


def empty_batch(schema: Schema, device: torch.device) -> Batch:
    """Returns a batch with no samples on any rank."""
    words = torch.empty(0, dtype=torch.int32, device=device)
    return _unpack(_Packed(words, [0] * 5, np.empty(0, np.bool_)), schema)


def _gather(selection: SampleSelection, schema: Schema, pinned: bool) -> _Packed:
    is_own = selection.positions >= 0
    positions, made = selection.positions[is_own], []

    def allocate(keys: int) -> tuple[NDArray[Any] | None, ...]:
        words, sizes, arrays = _allocate(len(positions), keys, schema, pinned)
        made.append(_Packed(words, sizes, is_own))
        return arrays

    selection.samples.gather(positions, allocate)
    return made[0]


def _allocate(
    samples: int, keys: int, schema: Schema, pinned: bool
) -> tuple[torch.Tensor, list[int], tuple[Any, ...]]:
    """Returns `_Packed`'s words and sizes, and in them the arrays that `gather` fills."""
    sizes = [samples * each for each in (len(schema.features), 1, schema.numbers)]
    sizes = [2 * keys, *sizes, keys * schema.is_weighted]
    words = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=pinned)
    array, ends = words.numpy(), [*accumulate(sizes)]
    ids, lengths, *floats = (array[end - n : end] for n, end in zip(sizes, ends, strict=True))
    labels, numbers, weights = (array.view(np.float32) for array in floats)
    arrays = labels, numbers, weights if schema.is_weighted else None, lengths, ids.view(np.int64)
    return words, sizes, arrays


def join(parts: Sequence[FeatureMajor], schema: Schema, device: torch.device) -> Batch:
    """Returns one batch of all these samples, whose labels mean nothing. One copy moves it."""
    samples = sum(len(part.numbers) for part in parts)
    pieces = [*chain(*zip(*(part.keys for part in parts), strict=True))]
    words, sizes, arrays = _allocate(samples, sum(map(len, pieces)), schema, device.type == "cuda")
    _, numbers, weights, lengths, keys = arrays
    np.concatenate(pieces, out=keys)
    np.concatenate([part.numbers for part in parts], out=numbers.reshape(samples, schema.numbers))
    np.concatenate([part.lengths for part in parts], 1, lengths.reshape(len(schema.names), samples))
    if schema.is_weighted:
        np.concatenate([*chain(*zip(*(part.weights for part in parts), strict=True))], out=weights)
    words = words.to(device, non_blocking=True)
    return _unpack(_Packed(words, sizes, np.ones(samples, np.bool_)), schema)


def _unpack(packed: _Packed, schema: Schema) -> Batch:
    keys, lengths, *floats = packed.words.split_with_sizes(packed.sizes)
    labels, numbers, weights = (tensor.view(torch.float32) for tensor in floats)
    features = heterps.SparseBatch(
        schema.names, keys.view(torch.int64), lengths, weights if schema.is_weighted else None
    )
    return Batch(features, numbers.view(len(labels), schema.numbers), labels, packed.is_own)
