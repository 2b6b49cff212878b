"""Mocks of how network file systems lock and rename."""

import errno
import fcntl
import os
import stat


def as_on_nfs(patch):
    """Each holder is on a machine of its own.

    A lock on a folder stays on its machine, and so is never in the way. One on a file reaches the
    server, which wants it open for writing if the lock is exclusive, and else for reading.
    """
    flock = fcntl.flock

    def on_nfs(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        wrong = {fcntl.LOCK_EX: os.O_RDONLY, fcntl.LOCK_SH: os.O_WRONLY}
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if mode == wrong.get(operation & ~fcntl.LOCK_NB):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    patch.setattr(fcntl, "flock", on_nfs)


def without_locks(patch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    patch.setattr(fcntl, "flock", unsupported)


def as_a_mounted_bucket(patch, number, reopens):
    """Nothing can be renamed. Mountpoint for S3 also cannot open a file that is being written."""

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    def refuse_to_reopen(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    for name in ("rename", "replace"):
        patch.setattr(os, name, refuse)
    without_locks(patch)
    if not reopens:
        patch.setattr(os.path, "sameopenfile", refuse_to_reopen)
