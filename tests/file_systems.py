"""Mocks of how network file systems lock."""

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
