"""`heterps import`: finds the source's files and their format, and gives them to its reader."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch

from heterps.checkpoint.folder import other_parts
from heterps.checkpoint.manifest import NAME, Manifest
from heterps.checkpoint.tools import parquet
from heterps.checkpoint.tools.downloads import first_bytes
from heterps.checkpoint.tools.formatting import counted, shown_key
from heterps.checkpoint.tools.from_matrix import container, read_matrices
from heterps.checkpoint.tools.from_paddle import read_paddle
from heterps.checkpoint.tools.from_parquet import read_parquet
from heterps.checkpoint.tools.importing import Block, Note, write_checkpoint
from heterps.paths import AnyPath, StorePath

_MARKER = re.compile(r"(^|/)[._]|_\$folder\$$")
# For each format, its options and the argument of its reader that each one sets.
_OPTIONS = {
    "parquet": {
        "--key-column": "key_column",
        "--id-column": "id_column",
        "--vector-column": "vector_column",
    },
    "matrix": {"--tensor": "tensors", "--keys": "keys"},
    "paddle": {
        "--optimizer": "optimizer",
        "--set": "settings",
        "--merge": "merges",
        "--skip-slot": "skipped_slots",
        "--unset-dim": "unset_dim",
    },
}


def _files_below(folder: AnyPath) -> list[AnyPath]:
    """Names that start with . or _ are markers and checksums, such as _SUCCESS."""
    if isinstance(folder, StorePath):
        found = (path for path, stat in folder.listing(recursive=True).items() if stat)
        names = [path.key.removeprefix(folder.key).lstrip("/") for path in found]
    else:
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()]
    kept = (name for name in names if not _MARKER.search(name))
    return [folder / name for name in sorted(kept, key=PurePath)]


def _files(source: AnyPath, note: Note) -> list[AnyPath]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        problem = "is neither a file nor a folder" if source.exists() else "does not exist"
        raise ValueError(f"{source} {problem}; give the file or the folder to import")
    if (source / NAME).exists():
        raise ValueError(f"{source} is a checkpoint already; heterps.load reads it")
    if (source / parquet.UNFINISHED).exists():
        raise ValueError(f"{source} holds an export that has not finished; export it again")
    files = _files_below(source)
    if not files:
        raise ValueError(f"{source} has no files; give the file or the folder to import")
    data = [path for path in files if path.name.startswith("part-") or _format(path) != "paddle"]
    if data and (others := sorted(set(files) - set(data), key=str)):
        note(f"left out {counted(len(others), 'file')} of no known kind, first {str(others[0])!r}")
    return data or files


def _format(path: AnyPath) -> str:
    if path.suffix == ".parquet" or first_bytes(path, 4) == b"PAR1":
        return "parquet"
    return "matrix" if container(path) else "paddle"


def _without(key: int, blocks: Iterable[Block], note: Note) -> Iterator[Block]:
    count = 0
    for block in blocks:
        if not (kept := block.columns["keys"] != key).all():
            count += int(torch.count_nonzero(~kept))
            columns = {name: cells[kept] for name, cells in block.columns.items()}
            block = dataclasses.replace(
                block, columns=columns, locations=block.locations[kept.numpy()]
            )
        yield block
    note(f"left out {counted(count, 'row')} with the padding key {shown_key(key)}")


def import_files(
    sources: Sequence[AnyPath],
    out: AnyPath,
    note: Note,
    options: Mapping[str, Any],
    *,
    kind: str | None,
    name: str | None,
    padding_key: int | None,
    force: bool,
) -> Manifest:
    """`options` are those that belong to one format, with None for each that was not given."""
    if kind is not None and kind not in _OPTIONS:
        raise ValueError(f"--format {kind!r} must be one of {', '.join(_OPTIONS)}")
    files = [path for source in sources for path in _files(source, note)]
    own = {parts.resolve() for parts in other_parts(out, None)} if out.is_dir() else set()
    if inside := [path for path in files if path.resolve().parent in own]:
        raise ValueError(f"a save to {out} would remove {inside[0]}; import to another folder")
    if kind is None:
        (kind, first), *others = {_format(path): path for path in files}.items()
        if others:
            raise ValueError(f"{first} and {others[0][1]} differ in format; import them apart")
    given = {option: value for option, value in options.items() if value is not None}
    if stray := [option for option in given if option not in _OPTIONS[kind]]:
        raise ValueError(f"{stray[0]} is not for the format {kind!r}; remove it, or check --format")
    readers: dict[str, Callable[..., Iterator[Block]]] = {
        "parquet": functools.partial(read_parquet, default_name=sources[0].absolute().stem),
        "matrix": read_matrices,
        "paddle": read_paddle,
    }
    arguments = {_OPTIONS[kind][option]: value for option, value in given.items()}
    blocks = readers[kind](files, note, name=name, **arguments)
    if padding_key is not None:
        blocks = _without(padding_key, blocks, note)
    return write_checkpoint(out, blocks, force)
