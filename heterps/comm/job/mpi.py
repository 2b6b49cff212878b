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
        ours = "mpi4py.MPI" not in sys.modules
        try:
            import mpi4py

            if ours:
                mpi4py.rc.finalize = False
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise BackendError(
                f"the job was started by mpirun, and mpi4py cannot be loaded ({error}); "
                'run `pip install "heterps[mpi]"`, or use torchrun'
            ) from error
        self._mpi: Any = MPI
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        self.has_failed: Callable[[], bool] = lambda: True
        if ours:
            atexit.register(self._finalize, os.getpid())

    def _finalize(self, process: int) -> None:
        """It waits for all ranks. A rank in trouble leaves without it, and mpirun ends the job."""
        troubled = self.has_failed() or hasattr(sys, "last_value")
        if process == os.getpid() and not troubled and not self._mpi.Is_finalized():
            self._mpi.Finalize()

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
