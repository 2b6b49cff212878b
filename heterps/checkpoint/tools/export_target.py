"""Where an export goes: what it may replace, and how its files get there from a scratch folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from heterps.checkpoint.files import disk_errors, sync_folder
from heterps.checkpoint.tools import parquet
from heterps.paths import AnyPath, StorePath
from heterps.scratch import scratch_folder

_PREFIX, _NEW, _OLD = ".heterps-export-", "new", "old"
_UNFINISHED_TEXT = b"`heterps export` has not finished here, so tables may be missing or old.\n"


def _versions(path: AnyPath) -> set[object]:
    """What tells a file, or each one in a folder, from another that takes its place."""
    if isinstance(path, StorePath):
        return {(path, path.stat())} if path.is_file() else set(path.listing().items())
    files = path.iterdir() if path.is_dir() else filter(Path.exists, [path])
    return {(status.st_ino, status.st_mtime_ns) for status in map(os.lstat, files)}


def _check_free(out: AnyPath, one_file: bool, force: bool) -> None:
    if not out.exists():
        return
    if out.is_dir() == one_file:
        raise ValueError(f"{out} is a {'folder' if one_file else 'file'}; use another name")
    if one_file and not (parquet.is_export(out) or (out.is_file() and not out.stat().st_size)):
        raise ValueError(f"{out} is not an export; remove it, or use another name")
    inside: list[AnyPath] = [] if one_file else list(out.iterdir())
    for path in sorted(inside):
        if path.is_symlink() or not (path.name == parquet.UNFINISHED or parquet.is_export(path)):
            raise ValueError(f"{path} is not part of an export; export to a new folder")
    if (one_file or inside) and not force:
        raise ValueError(f"{out} exists; replace it with --force, or use another name")


def _check_unchanged(out: AnyPath, standing: AnyPath, replaced: set[object]) -> None:
    if _versions(standing) - replaced:
        raise ValueError(f"another process has written to {out} meanwhile; use another name")


def _put_back(scratch: Path) -> None:
    """Undoes the first of an export's two renames, if the second has not happened."""
    if (scratch / _NEW).exists():
        for old in scratch.glob(f"{_OLD}/*"):
            old.rename(scratch.parents[1] / old.name)


@contextlib.contextmanager
def _renaming(out: Path, one_file: bool, force: bool) -> Iterator[Path]:
    target = out.resolve()
    with scratch_folder(target.parent, _PREFIX, rescue=_put_back) as scratch:
        replaced = _versions(standing := target)
        _check_free(out, one_file, force)
        (new := scratch / _NEW).mkdir()
        yield new
        sync_folder(new)
        if replaced and not one_file and target.is_dir():  # A rename replaces only an empty one.
            (scratch / _OLD).mkdir()
            standing = target.rename(scratch / _OLD / target.name)
        _check_unchanged(out, standing, replaced)
        (new / out.name if one_file else new).replace(target)
        sync_folder(target.parent)


@contextlib.contextmanager
def _uploading(out: StorePath, one_file: bool, force: bool) -> Iterator[Path]:
    """A store cannot rename a folder, so one that is being filled has a mark."""
    with disk_errors("the export"), scratch_folder(prefix="heterps-export-") as new:
        replaced = _versions(out)
        _check_free(out, one_file, force)
        yield new
        _check_unchanged(out, out, replaced)
        folder, mark = out.parent if one_file else out, out / parquet.UNFINISHED
        outdated = set() if one_file else set(out.iterdir()) - {mark}
        if not one_file:
            mark.write_bytes(_UNFINISHED_TEXT)
        for path in sorted(new.iterdir()):
            with path.open("rb") as file:
                (folder / path.name).upload(file)
            outdated.discard(folder / path.name)
        for old in [*outdated, *[mark] * (not one_file)]:
            old.unlink(missing_ok=True)


def drafting_export(
    out: AnyPath, one_file: bool, force: bool
) -> contextlib.AbstractContextManager[Path]:
    """Gives an empty local folder, whose files take the place of `out` if the block succeeds."""
    if isinstance(out, StorePath):
        return _uploading(out, one_file, force)
    return _renaming(out, one_file, force)
