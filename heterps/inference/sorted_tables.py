"""Whole tables as a module's buffers, in which a binary search finds each key."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from heterps.backend.operands import torch_name
from heterps.table.quantize import CODE_BITS, RowDtype, dequantize, quantize, rounded
from heterps.table.snapshot import Snapshot

NO_TABLE = -1
"""The number of a table in which every key reads zeros."""


class SortedTables(torch.nn.Module):
    """Tables of one width and dtype, one after another, each in ascending order of key.

    Row 0 is zeros, and belongs to no key. The buffers are `keys`; `vectors`, or else `codes`,
    `scale` and `offset`; `clicks` for CVM; and `bounds`, which has each table's first and last row.
    The bounds of an empty table, and the last ones, are both 0. `name_hashes` tells which table
    is which in a state dict.
    """

    keys: Tensor
    bounds: Tensor
    name_hashes: Tensor
    vectors: Tensor
    codes: Tensor
    scale: Tensor
    offset: Tensor
    clicks: Tensor

    def __init__(self, width: int, dtype: RowDtype) -> None:
        super().__init__()
        self.names: list[str] = []
        self.width, self.row_dtype, self._levels = width, dtype, 0
        self._bits = CODE_BITS.get(dtype)

    def fill(self, snapshots: Sequence[Snapshot], has_clicks: bool) -> None:
        """Takes the tables of `names`. It empties the snapshots, to free their memory."""
        parts, bounds, end = [], [], 1
        for name, taken in zip(self.names, snapshots, strict=True):
            parts.append({"keys": taken["keys"], **self._encoded(taken["vector"], name)})
            if has_clicks:
                parts[-1]["clicks"] = taken["clicks"].float()
            start, end = end, end + len(taken["keys"])
            bounds.append((start, end - 1) if start < end else (0, 0))
            taken.clear()
        for name in list(parts[0]):
            zeros = parts[0][name].new_zeros(1, *parts[0][name].shape[1:])
            self.register_buffer(name, torch.cat([zeros, *(part.pop(name) for part in parts)]))
        self.register_buffer("bounds", self.keys.new_tensor([*bounds, (0, 0)]))
        hashes = [zlib.crc32(name.encode()) for name in self.names]
        self.register_buffer("name_hashes", self.keys.new_tensor(hashes))
        self._count_levels()

    def _encoded(self, vectors: Tensor, table: str) -> dict[str, Tensor]:
        if self._bits is not None:
            return quantize(vectors, self._bits)._asdict()
        assert isinstance(self.row_dtype, torch.dtype)
        return {"vectors": rounded(vectors, self.row_dtype, table)}

    def _count_levels(self) -> None:
        self._levels = int(self.bounds.diff().max()).bit_length()

    def locate(self, keys: Tensor, tables: Tensor) -> Tensor:
        """Each key's row, or else 0. `tables` has each key's table number, or one for all."""
        rows, last = (ends[tables] for ends in self.bounds.unbind(1))
        rows = rows.expand_as(keys)
        # The search is unrolled, since ONNX has no searchsorted, and each key has its own range.
        for level in reversed(range(self._levels)):
            probes = torch.minimum(rows + 2**level, last)
            rows = torch.where(self.keys.index_select(0, probes) <= keys, probes, rows)
        return torch.where(self.keys.index_select(0, rows) == keys, rows, 0)

    def read(self, rows: Tensor) -> Tensor:
        """float32 `[rows, width]`."""
        if self._bits is None:
            return self.vectors.index_select(0, rows).float()
        codes, scale, offset = (
            each.index_select(0, rows) for each in (self.codes, self.scale, self.offset)
        )
        return dequantize(codes, scale, offset, self.width, self._bits)

    def extra_repr(self) -> str:
        rows = len(self.keys) - 1
        return f"{self.names}, {rows=}, width={self.width}, dtype={torch_name(self.row_dtype)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """As with live tables, a move takes the rows along, and a cast leaves them alone."""

        def uncast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        torch.nn.Module._apply(self, uncast, recurse)  # noqa: SLF001
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """The state may have any number of rows, and its tables in any order."""
        own = dict(self.named_buffers())
        saved = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        if saved:
            count = len(saved.get("keys", ()))
            shapes = {name: (count, *live.shape[1:]) for name, live in own.items()}
            shapes |= {name: own[name].shape for name in ("bounds", "name_hashes")}
            wanted = {name: (live.dtype, shapes[name]) for name, live in own.items()}
            fits = {name: (given.dtype, given.shape) for name, given in saved.items()} == wanted
            ours, theirs = self.name_hashes.tolist(), saved["name_hashes"].tolist() if fits else []
            if set(ours) != set(theirs):
                raise ValueError(
                    f"the state does not fit the tables {self.names}; load all of their tensors, "
                    "from a for_inference copy of a model with the same tables, with the same dtype"
                )
            if ours != theirs:
                order = [*map(theirs.index, ours), -1]
                state_dict[prefix + "bounds"] = saved["bounds"][order]
                state_dict[prefix + "name_hashes"] = saved["name_hashes"][order[:-1]]
            for name, live in own.items():
                if live.shape != shapes[name]:
                    setattr(self, name, live.new_empty(shapes[name]))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._count_levels()
