"""Starting under mpirun. MPI only tells the ranks where the job's key-value store is."""

import atexit
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from heterps.errors import BackendError, PeerError

# Open MPI's, and that of MPICH and its descendants.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_NOTE_BYTES = 320


def launched_by_mpi() -> bool:
    return any(name in os.environ for name in _SIZES)


class Mpi:
    def __init__(self) -> None:
        try:
            import mpi4py

            if "mpi4py.MPI" not in sys.modules:
                mpi4py.rc.finalize = False
            from mpi4py import MPI
            from mpi4py.run import set_abort_status
        except (ImportError, RuntimeError) as error:
            raise BackendError(
                f"the job was started by mpirun, and mpi4py cannot be loaded ({error}); "
                'run `pip install "heterps[mpi]"`, or use torchrun'
            ) from error
        self._mpi: Any = MPI
        self._abort_at_exit = set_abort_status
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        self.ends_well: Callable[[], bool] = lambda: False
        atexit.unregister(Mpi._leave)  # Of several init() calls, the last decides.
        atexit.register(Mpi._leave, self, os.getpid(), mpi4py.rc.finalize is False)

    def _leave(self, process: int, ours: bool) -> None:
        """MPI_Finalize waits for all ranks. A rank in trouble skips it, and mpirun ends the job."""
        if process != os.getpid() or self._mpi.Is_finalized():
            return
        troubled = hasattr(sys, "last_value") or not self.ends_well()
        if ours and not troubled:
            self._mpi.Finalize()
        elif troubled and not ours:  # The user's import has mpi4py finalize, unless it aborts.
            self._abort_at_exit(1)

    def gather(self, note: str, seconds: float) -> list[str]:
        own = np.frombuffer(note.encode().ljust(_NOTE_BYTES), np.uint8)
        notes = np.empty((self.size, _NOTE_BYTES), np.uint8)
        self._buffers = own, notes  # MPI may write to them after a timeout.
        request, deadline = self._mpi.COMM_WORLD.Iallgather(own, notes), time.monotonic() + seconds
        while not request.Test():
            if time.monotonic() > deadline:
                raise PeerError(
                    f"another rank did not reach rank {self.rank} during set-up, within the "
                    f"timeout of {seconds:g} s; every rank must call heterps.init()"
                )
            time.sleep(0.005)
        return [its.tobytes().decode().rstrip() for its in notes]

    def find_store(self, port: int, seconds: float) -> tuple[str, int, int]:
        """The host and port of rank 0's store, and this rank's place on its machine."""
        notes = [
            its.rsplit(" ", 1) for its in self.gather(f"{socket.gethostname()} {port}", seconds)
        ]
        hosts = [host for host, _ in notes]
        host = os.environ.get("MASTER_ADDR") or (hosts[0] if len(set(hosts)) > 1 else "127.0.0.1")
        return host, int(notes[0][1]), hosts[: self.rank].count(hosts[self.rank])
