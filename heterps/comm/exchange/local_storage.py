"""A rank's reusable exchange buffers. They only grow."""

import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.runtime import Shared
from heterps.backend.structs import pack_words
from heterps.comm.job.communicator import Communicator, job_of
from heterps.errors import BackendError, StateError

_LEAST_BYTES = 2**16

# Growing stops all of a node's ranks, so batches that vary a little should not cause it.
_MARGIN = 1.25

_SPARE_WORKSPACES = 4  # Of each size.

_REFUSAL = b"!"


def aligned(size: int) -> int:
    """To whole cache lines, of a GPU too, so that a row lies in as few as it can."""
    return size + -size % 128


class Window:
    """This rank's shared memory, and that of each peer that is linked to it."""

    @torch.inference_mode(False)
    def __init__(self, backend: Backend, own: Shared, blocks: Sequence[Shared | None]) -> None:
        self.own, self.address, self.size = own, own.address, own.size
        self.floats = own.view().view(torch.float32)
        self.blocks, self.bases = blocks, [block.address if block else 0 for block in blocks]
        self.addresses = backend.constant(pack_words(self.bases))

    def matrix(self, offset: int, rows: int, dim: int) -> Tensor:
        return self.floats.as_strided((rows, dim), (dim, 1), offset // 4)


class LocalStorage:
    def __init__(self, backend: Backend, communicator: Communicator) -> None:
        self._backend, self._runtime = backend, backend.runtime
        job = job_of(communicator)
        self._mailbox, self._exports = job.mailbox, job.exports
        self._linked = [job.routes.linked(communicator.rank, peer) for peer in job.inner.ranks]
        self._buffers: dict[Hashable, Tensor] = {}
        self._windows: dict[Hashable, Window] = {}
        self._in_graphs: set[Window] = set()
        self._workspaces = defaultdict[int, deque[NDArray[np.int32]]](
            lambda: deque(maxlen=_SPARE_WORKSPACES)
        )
        self.growths = 0

    @property
    def size(self) -> int:
        windows = self._in_graphs.union(self._windows.values())
        return sum(w.size for w in windows) + sum(map(len, self._buffers.values()))

    def buffer(self, name: Hashable, size: int) -> Tensor:
        """Bytes for this rank alone, valid until it asks for them again."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self.growths += self._buffers.pop(name, None) is not None
            with torch.inference_mode(False):
                self._buffers[name] = self._backend.ints(_with_margin(size) // 4).view(torch.uint8)
        return self._buffers[name][:size]

    def workspace(self, count: int) -> Tensor:
        """On a CPU, int32 whose memory is used again once no tensor refers to it.

        A plan touches little of its large blocks. malloc would give their pages back to the system
        after each step, and fault them in again in the next.
        """
        spare = self._workspaces[bits := count.bit_length()]
        block = spare.pop() if spare else self._backend.ints(2**bits).numpy()
        lent = block[:count]
        weakref.finalize(lent, spare.append, block)
        return torch.from_numpy(lent)

    def window(self, name: Hashable, size: int) -> Window:
        """All of the node's ranks ask for the same size, so they grow together."""
        capturing = self._runtime.capturing()
        if name not in self._windows or self._windows[name].size < size:
            if capturing:
                raise StateError(
                    "the exchange's buffers cannot grow while a CUDA graph is being captured; "
                    "first run the step on all ranks without a graph, on batches of the same size"
                )
            self._retire(name)
            self._windows[name] = self.open(_with_margin(size))
        if capturing:  # The graph holds its address, so it must outlive any larger one.
            self._in_graphs.add(self._windows[name])
        return self._windows[name]

    def _retire(self, name: Hashable) -> None:
        """CUDA wants a block's peers to unmap it before its owner frees it."""
        self._runtime.synchronize()
        old = self._windows.pop(name, None)
        self.growths += old is not None
        unmapped = None if old in self._in_graphs else old
        if unmapped is not None:
            unmapped.blocks = ()
        self._swap(b"")
        if unmapped is not None:
            self._exports.forget(unmapped.own)

    def _swap(self, message: bytes) -> list[str]:
        """Raises BackendError on all of the node's ranks, if one has refused."""
        messages = [message] if self._mailbox is None else self._mailbox.swap(message)
        for at, reply in enumerate(messages):
            if reply.startswith(_REFUSAL):
                who = "it" if self._mailbox is None else f"rank {self._mailbox.ranks[at]}"
                raise BackendError(f"{who} has no peer memory: {reply[1:].decode()}")
        return [reply.decode() for reply in messages]

    def open(self, size: int) -> Window:
        """A window that is the caller's to keep. All of the node's ranks ask for the same size."""
        try:
            own = self._runtime.share(size)
            self._runtime.synchronize()
            message = own.handle.encode()
        except (BackendError, MemoryError) as error:
            message = _REFUSAL + f"{error}, for {size:,} bytes".encode()
        handles = self._swap(message)
        try:
            blocks = [
                own if handle == own.handle else self._runtime.attach(handle) if linked else None
                for handle, linked in zip(handles, self._linked, strict=True)
            ]
            message = b""
        except (BackendError, MemoryError) as error:
            blocks, message = [own], _REFUSAL + str(error).encode()
        window = Window(self._backend, own, blocks)
        self._exports.keep(handles[0], window, own)  # If this rank has failed, a peer may not have.
        self._swap(message)
        return window

    def close(self) -> None:
        """The rank's own blocks stay with the Communicator, until a later set-up frees them."""
        self._buffers, self._windows, self._in_graphs = {}, {}, set()
        self._workspaces.clear()


def _with_margin(size: int) -> int:
    return aligned(max(int(size * _MARGIN), _LEAST_BYTES))
