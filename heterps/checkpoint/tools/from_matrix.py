"""Reads weight matrices from NumPy, safetensors and torch.save files, which stay mapped."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from heterps.checkpoint import tensors as safetensors
from heterps.checkpoint.files import map_open_file
from heterps.checkpoint.manifest import SavedTable
from heterps.checkpoint.tools.chain import Integers, joined, repeated
from heterps.checkpoint.tools.columns import layout_of, rows_in_a_piece
from heterps.checkpoint.tools.downloads import first_bytes, on_disk
from heterps.checkpoint.tools.formatting import counted, shown_key
from heterps.checkpoint.tools.importing import Block, Note, RowLocations
from heterps.checkpoint.tools.lines import read_lines
from heterps.paths import AnyPath
from heterps.table.checks import key_vector

_TORCHREC = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")
_NARROW: dict[torch.dtype, Literal["float16", "bfloat16"]] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}


def container(path: AnyPath) -> str | None:
    """Which kind of file of tensors it is, if any."""
    head = first_bytes(path, 9)
    if head[4:] == b"\0\0\0\0{":
        return "safetensors"
    magics = {b"\x93NUMPY": "npy", b"PK\x03\x04": "zip", b"\x80\x02\x8a\x0a": "old torch"}
    return next((kind for magic, kind in magics.items() if head.startswith(magic)), None)


def _flattened(prefix: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{prefix}.{name}" if prefix else str(name), item)


def _load(path: AnyPath) -> dict[str, Tensor]:
    """A lone tensor's name is empty."""
    if (kind := container(path)) is None:
        raise ValueError(f"{path} is not a .npy, .safetensors or torch.save file; check --format")
    with on_disk(path) as local:
        return _map(path, local, kind)


def _map(path: AnyPath, local: Path, kind: str) -> dict[str, Tensor]:
    try:
        if kind in ("npy", "safetensors"):
            with local.open("rb") as file:
                data = map_open_file(file.fileno())
            if kind == "safetensors":
                return safetensors.parse(data)[0]
            npy = np.load(local, mmap_mode="r")  # Only for its layout: it keeps a descriptor.
            array = np.ndarray(npy.shape, npy.dtype, data, npy.offset, npy.strides)
            return {"": torch.from_numpy(array)}
        loaded = torch.load(local, map_location="cpu", weights_only=True, mmap=kind == "zip")
        return dict(_flattened("", loaded))
    except pickle.UnpicklingError as error:
        if kind == "old torch" and "zipfile" in str(error):
            raise ValueError(
                f"{path} cannot be read safely by this torch, since it has the format from before "
                "torch 1.6; if you trust it, load it with torch.load and weights_only=False, and "
                "save it again"
            ) from None
        raise ValueError(
            f"{path} holds objects that only running its code could rebuild; save the weights "
            "as plain tensors, or a state_dict of them"
        ) from None
    except Exception as error:  # These readers raise all kinds of error for a damaged file.
        raise ValueError(
            f"{path} cannot be read ({str(error)!r:.200}); save the weights again with "
            "numpy.save, safetensors or torch.save"
        ) from None


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and not tensor.is_nested


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" * (len(names) > 20))


def _choose(path: AnyPath, found: dict[str, Tensor], wanted: Sequence[str]) -> list[str]:
    matrices = [name for name, tensor in found.items() if tensor.dim() == 2]
    if wanted:
        return [name for name in dict.fromkeys(wanted) if name in found]
    if chosen := list(filter(_TORCHREC.fullmatch, matrices)):
        return chosen
    if len(found) == 1:
        return list(found)
    if len(matrices) == 1 and matrices[0].endswith("weight"):
        return matrices
    if not matrices:
        raise ValueError(f"{path} holds no matrix; save the weights as [rows, dim]")
    raise ValueError(f"{path} holds {_listed(matrices)}; choose the tables with --tensor")


def _table_name(path: AnyPath, tensor: str) -> str:
    if match := _TORCHREC.fullmatch(tensor):
        return match[1]
    return path.stem if tensor in ("", "weight") else tensor.removesuffix(".weight")


def _read_keys(path: AnyPath) -> Integers:
    if container(path):
        found = list(_load(path).values())
        if len(found) != 1 or not _is_plain(found[0]):
            raise ValueError(f"{path} does not hold just one plain tensor; save the keys alone")
        keys = key_vector(f"--keys {path}", found[0], torch.device("cpu")).numpy()
        locations = RowLocations(f"{path}, element", np.arange(len(keys)))
    else:
        pieces, numbers = [], []
        for lines in read_lines(path):
            if (long := lines.lengths > 1).any():
                where = lines.locations(int(long.argmax()))
                raise ValueError(f"{where}: it has several fields; give one key a line")
            pieces.append(lines.keys())
            numbers.append(lines.locations.numbers)
        keys, locations = joined(pieces), RowLocations(f"{path}, line", joined(numbers))
    if (key := repeated(keys.copy())) is not None:
        first, second = np.flatnonzero(keys == key)[:2]
        raise ValueError(
            f"{locations(second)}: key {shown_key(key)} is also at {locations(first)}; give each "
            "row a key of its own"
        )
    return keys


def _blocks(name: str, where: str, matrix: Tensor, keys: AnyPath | None) -> Iterator[Block]:
    if not _is_plain(matrix) or matrix.dim() != 2 or not matrix.is_floating_point():
        raise ValueError(
            f"{where} is a {type(matrix).__name__} of {matrix.dtype} {list(matrix.shape)}; save "
            "a plain, dense tensor of floats, [rows, dim]"
        )
    given = None if keys is None else _read_keys(keys)
    if given is not None and len(given) != len(matrix):
        raise ValueError(
            f"{keys} has {counted(len(given), 'key')}, and {where} has "
            f"{counted(len(matrix), 'row')}; give one key for each row"
        )
    table = SavedTable(name, matrix.shape[1], _NARROW.get(matrix.dtype, "float32"), [])
    step = rows_in_a_piece(layout_of(table, "rows", usage=False))
    for start in range(0, max(1, len(matrix)), step):
        vector = matrix[start : start + step].detach().to(getattr(torch, table.dtype))
        rows = np.arange(start, start + len(vector))
        columns = {"keys": torch.from_numpy(rows if given is None else given[rows])}
        yield Block(table, columns | {"vector": vector}, RowLocations(f"{where}, row", rows))


def read_matrices(
    files: Sequence[AnyPath],
    note: Note,
    *,
    name: str | None = None,
    tensors: Sequence[str] = (),
    keys: AnyPath | None = None,
) -> Iterator[Block]:
    """Row i gets key i, or the i-th of `keys`."""
    loaded = {path: _load(path) for path in files}
    known = [tensor for found in loaded.values() for tensor in found]
    if missing := [tensor for tensor in tensors if tensor not in known]:
        raise ValueError(f"there is no tensor {missing[0]!r}; choose from {_listed(known)}")
    tables: dict[str, tuple[str, Tensor]] = {}
    for path, found in loaded.items():
        chosen = _choose(path, found, tensors)
        if others := [tensor for tensor in found if tensor not in chosen]:
            note(f"left out the tensors {_listed(others)}")
        for tensor in chosen:
            where = f"{path}, tensor {tensor!r}" if tensor else str(path)
            if (table_name := _table_name(path, tensor)) in tables:
                raise ValueError(
                    f"{tables[table_name][0]} and {where} would both be table {table_name!r}; "
                    "give one file, and choose with --tensor"
                )
            tables[table_name] = where, found[tensor]
    if len(tables) > 1 and (name is not None or keys):
        raise ValueError(
            f"--name and --keys are for one matrix, and there are {_listed(list(tables))}; "
            "choose one with --tensor"
        )
    for table_name, (where, matrix) in tables.items():
        if matrix.dtype == torch.float64:
            note("rounded float64 to float32")
        yield from _blocks(table_name if name is None else name, where, matrix, keys)
