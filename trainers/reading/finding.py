"""Finds the files that paths, folders and patterns name, on a disk or in an object store."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from heterps import StorePath

from ..paths import AnyPath
from .errors import DataError
from .files import is_stream
from .other_formats import refuse_versioned_tables

_WILDCARD = re.compile(r"[*?[]")


def find_paths(given: Sequence[AnyPath], *, allow_pipes: bool = True) -> list[AnyPath]:
    """Returns the files in the order given. Those of a folder or pattern are in order of name."""
    paths = [path for each in given for path in _expand(each)]
    for path in (path for path in paths if isinstance(path, Path)):
        if is_stream(path) and not allow_pipes:
            problem = (
                "several ranks cannot read one pipe or stream; save it to a file, or use one rank"
            )
            raise DataError(path, None, problem)
        if not path.exists():
            raise DataError(path, None, "there is no such file")
    refuse_versioned_tables(path.parent for path in paths)
    return paths


def _expand(path: AnyPath) -> Sequence[AnyPath]:
    if path.is_dir():
        if not (files := _files_in(path)):
            raise DataError(path, None, "the folder holds no files")
        return files
    if path.exists():
        return [path]
    if not _WILDCARD.search(_text(path)):
        if isinstance(path, StorePath):
            raise DataError(path, None, "there is no such file")
        return [path]
    matches = _matches(path) if isinstance(path, Path) else _matches_in_store(path)
    found = (
        _files_in(entry) if is_dir else [entry] for entry, is_dir in matches if _is_data(entry.name)
    )
    if not (files := [*{file for each in found for file in each}]):
        raise DataError(path, None, "no file matches this pattern")
    return sorted(files, key=lambda file: _natural_order(_text(file)))


def _matches(pattern: Path) -> Iterator[tuple[AnyPath, bool]]:
    """Yields each match, and whether it is a folder."""
    matches = map(Path, glob.glob(os.path.expanduser(pattern), recursive=True))
    return ((entry, entry.is_dir()) for entry in matches)


def _matches_in_store(pattern: StorePath) -> Iterator[tuple[StorePath, bool]]:
    """The same, by the rules of `glob.glob`. It lists only the folders that can hold a match."""
    name, parents = pattern.name, iter([(pattern.parent, True)])
    if pattern.name and _WILDCARD.search(pattern.parent.key):
        parents = _matches_in_store(pattern.parent)
    for folder in (parent for parent, is_dir in parents if is_dir):
        if name == "**":
            yield folder, True
        for entry, is_dir in _entries(folder, recursive=name == "**").items():
            is_hidden = any(part.startswith(".") for part in _below(folder, entry))
            if fnmatch.fnmatchcase(entry.name, name) and (not is_hidden or name.startswith(".")):
                yield entry, is_dir


def _entries(folder: StorePath, recursive: bool) -> dict[StorePath, bool]:
    """Tells of each whether it is a folder. Hadoop's empty marks of folders are left out."""
    listing = folder.listing(recursive)
    return {path: not stat for path, stat in listing.items() if not path.name.endswith("_$folder$")}


def _files_in(folder: AnyPath) -> Sequence[AnyPath]:
    if isinstance(folder, StorePath):
        entries = _entries(folder, recursive=True)
        files = {path: _below(folder, path) for path, is_dir in entries.items() if not is_dir}
        data = (path for path, names in files.items() if all(map(_is_data, names)))
        return sorted(data, key=lambda path: [*map(_natural_order, files[path])])
    own = (entry for entry in folder.iterdir() if _is_data(entry.name))
    return [
        file
        for entry in sorted(own, key=lambda entry: _natural_order(entry.name))
        for file in (_files_in(entry) if entry.is_dir() else [entry])
    ]


def _below(folder: StorePath, path: StorePath) -> list[str]:
    return path.key.removeprefix(folder.key).strip("/").split("/")


def _text(path: AnyPath) -> str:
    """Without a URL's escapes."""
    return path.key if isinstance(path, StorePath) else str(path)


def _is_data(name: str) -> bool:
    """Spark and Hadoop leave _SUCCESS and .crc files beside their parts."""
    return not name.startswith((".", "_"))


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts day_2 before day_10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
