"""Packs and pools a batch in operators that torch.export, AOTInductor and ONNX all have."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.engine.pipeline import Packed
from heterps.engine.step_plan import missing_feature
from heterps.errors import BatchError
from heterps.nn.inputs import plain_columns, require_sparse_batch
from heterps.table.checks import as_int64

_BAD_LENGTHS = (
    "a batch's lengths were negative, or did not add up to its number of keys; "
    "give each bag's count of keys"
)


def pack(
    batch: Any, parts: Sequence[Collection[str]], device: torch.device, faults: list[Tensor]
) -> list[Packed]:
    """For each part of a module's features, a checked batch that has them, with int64 lengths.

    A mapping's features are dealt out among the parts. A SparseBatch is given whole to each.
    A GPU's graph cannot raise, so there `faults` gets numbers for the output, NaN for bad lengths.
    """
    features = [feature for part in parts for feature in part]
    if isinstance(batch, Mapping):
        columns = plain_columns(batch, features, device)
        return [_joined({f: c for f, c in columns.items() if f in part}, faults) for part in parts]
    batch = require_sparse_batch(batch)
    for feature in features:
        if feature not in batch.keys():  # noqa: SIM118  It is no mapping.
            raise missing_feature(feature, batch.keys())
    keys, lengths = as_int64(batch.values(), device), as_int64(batch.lengths(), device)
    packed = Packed(tuple(batch.keys()), batch.stride(), keys)
    total = lengths.view(len(packed.features), packed.samples).sum()  # ONNX checks the view too.
    packed.lengths = _checked(lengths, keys, [total != keys.shape[0]], faults)
    if (weights := batch.weights_or_none()) is not None:
        packed.weights = weights.to(device, torch.float32)
    return [packed] * len(parts)


def _joined(columns: dict[str, Any], faults: list[Tensor]) -> Packed:
    """It stacks what it can, since that makes an ONNX graph compare the features' sizes."""
    features, given = tuple(columns), list(columns.values())
    keys = [column.flatten() if isinstance(column, Tensor) else column[0] for column in given]
    counts = [own.shape[0] for own in keys]
    if all(isinstance(column, Tensor) and column.dim() == 1 for column in given):
        return Packed(features, counts[0], torch.stack(keys).flatten(), counts=counts)
    lengths, mistakes, weights = [], [], {}
    for at, column in enumerate(given):
        if not isinstance(column, Tensor):
            lengths.append(column[1].long())
            mistakes.append(lengths[-1].sum() != counts[at])
            if column[2] is not None:
                weights[at] = column[2]
        elif column.dim() == 1:
            lengths.append(torch.ones_like(column))
        else:
            lengths.append(column.new_full(column.shape[:1], column.shape[1]))
    packed = Packed(features, lengths[0].shape[0], torch.cat(keys), counts=counts)
    packed.lengths = torch.stack(lengths).flatten()
    if mistakes:
        packed.lengths = _checked(packed.lengths, packed.keys, mistakes, faults)
    if weights:
        packed.weights = torch.cat([
            weights[at] if at in weights else torch.ones_like(own, dtype=torch.float32)
            for at, own in enumerate(keys)
        ])  # fmt: skip
    return packed


def _checked(
    lengths: Tensor, keys: Tensor, wrong_totals: list[Tensor], faults: list[Tensor]
) -> Tensor:
    out_of_range = (lengths < 0) | (lengths > keys.shape[0])  # Huge ones could wrap round in a sum.
    mistakes = torch.cat((torch.stack(wrong_totals), out_of_range)).long().sum()
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    if not (is_traced or _is_captured(keys)):
        if mistakes:
            raise BatchError(_BAD_LENGTHS)
        return lengths
    if keys.is_cuda:  # An assertion there is fatal, and Inductor tunes its kernels on made-up data.
        faults.append(torch.where(mistakes == 0, 0.0, torch.nan))
        return lengths
    torch._assert_async(mistakes == 0, _BAD_LENGTHS)  # noqa: SLF001
    # ONNX has no assertions, but its runtimes refuse an index that is out of range.
    return lengths[None].index_select(0, mistakes[None])[0]


def _is_captured(keys: Tensor) -> bool:
    """Whether work on them goes into a CUDA graph."""
    is_eager = keys.is_cuda and not torch.compiler.is_compiling()
    return is_eager and torch.cuda.is_current_stream_capturing()


def constants(numbers: Sequence[int], keys: Tensor) -> Tensor:
    """As int64, on the keys' device."""
    if _is_captured(keys):  # Nothing can be copied from the host there.
        return torch.stack([keys.new_full((), number) for number in numbers])
    return keys.new_tensor(numbers)


class Positions:
    """Which bag and which feature each of a packed batch's keys belongs to."""

    def __init__(self, packed: Packed) -> None:
        self._keys, self._shape = packed.keys, (len(packed.features), packed.samples)
        self._bags: Tensor | None = None
        if (lengths := packed.lengths) is not None:
            # A key's bag is the number of bags that end at or before it.
            count = packed.keys.shape[0]
            ends = lengths.cumsum(0).clamp(0, count)
            endings = ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends))
            self._bags = endings.cumsum(0)[:count].clamp(max=lengths.shape[0] - 1)

    def spread(self, numbers: Sequence[int] | Tensor) -> Tensor:
        """int64 `[keys]`, from a number for each feature."""
        by_feature = numbers if isinstance(numbers, Tensor) else constants(numbers, self._keys)
        by_bag = by_feature[:, None].expand(self._shape).flatten()
        return by_bag if self._bags is None else by_bag.index_select(0, self._bags)

    def sums(self, values: Tensor) -> Tensor:
        """`[features, samples, width]`, from `[keys, width]`."""
        (features, samples), width = self._shape, values.shape[1]
        if self._bags is not None:
            # index_add would become ONNX's ScatterND, which is not safe with repeated indices.
            bags = self._bags[:, None].expand(-1, width)
            values = values.new_zeros(features * samples, width).scatter_add(0, bags, values)
        return values.view(features, samples, width)
