"""Removing checkpoints: only what a save writes, and on a disk nothing that is being read."""

from heterps.checkpoint import disk_folder, store_folder
from heterps.checkpoint.background import wait_for_saves_to
from heterps.checkpoint.files import disk_errors, sync_folder
from heterps.checkpoint.folder import existing_manifest, other_parts, writing
from heterps.checkpoint.manifest import manifest_bytes, manifest_files, parse_manifest, parts_names
from heterps.paths import AnyPath, PathLike, StorePath, as_path


def remove_checkpoint(path: PathLike, *, manifest: bytes | None = None) -> bool:
    """Removes the checkpoint in a folder, with its write-ahead log and what killed saves have left.

    The folder stays, and so does any file that heterps did not write. One rank calls it.

    Args:
        path: The folder, or its URL. It need not exist.
        manifest: If given, nothing is removed if `manifest.json` is there and has other bytes.

    Returns:
        Whether no rows are left. Parts stay while a load reads them from a disk, and in a store for
        half an hour if their save was cut off as it committed. Call it again later.

    Raises:
        CheckpointError: Another writer holds the folder, or it has another program's manifest.
            Within `lock_folder` and with no `manifest`, also if another process has saved there.

    Example:
        >>> heterps.remove_checkpoint("old-run")
    """
    wait_for_saves_to(folder := as_path(path))
    with disk_errors("remove_checkpoint()"):
        if not folder.is_dir():
            return True
        with writing(folder) as writer:
            if manifest is None:
                existing_manifest(folder, found := writer.check_replaceable())
            elif (found := manifest_bytes(folder)) not in (manifest, None):
                return False
            if found is not None:
                for file in reversed(manifest_files(folder)):
                    file.unlink(missing_ok=True)
            return _remove_unused(folder) and not other_parts(folder, None)


def remove_unused_parts(path: PathLike) -> bool:
    """Removes the rows that killed or earlier saves have left beside a folder's checkpoint.

    A save that another process is making to the same URL then fails. On a file system that has no
    locks, no other process may be saving there. One rank calls it.

    Args:
        path: The folder, or its URL. It need not exist.

    Returns:
        Whether all are gone, as `remove_checkpoint` does.

    Raises:
        CheckpointError: Another writer holds the folder, or its manifest cannot be read.

    Example:
        >>> heterps.remove_unused_parts("run")
    """
    wait_for_saves_to(folder := as_path(path))
    with disk_errors("remove_unused_parts()"):
        if not folder.is_dir():
            return True
        with writing(folder):
            return _remove_unused(folder)


def _remove_unused(path: AnyPath) -> bool:
    names = store_folder.revoke_all(path) if isinstance(path, StorePath) else parts_names(path)
    data = manifest_bytes(path)
    manifest = None if data is None else parse_manifest(path, data)
    unused = names - {manifest.folder if manifest else ""}
    if unused and not isinstance(path, StorePath):  # A crash must not bring back their manifest.
        sync_folder(path)
    for name in unused:
        if isinstance(parts := path / name, StorePath):
            store_folder.remove_parts(parts)
        else:
            disk_folder.remove_parts(parts)
    return not other_parts(path, manifest)
