"""A table group's rows on disk: one file of segments, each written whole and reused once empty.

A segment holds its records' row numbers, and then the records. A record is live while its row's
place names it, so memory holds nothing more for it than that place.
"""

import contextlib
import errno
import os
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend.host import run_on_host
from heterps.backend.operands import ceil_div
from heterps.backend.structs import constant
from heterps.backend.tier_ops import FREE, UNINITIALIZED
from heterps.errors import BackendError, CapacityError
from heterps.table.tiers.folder import Folder

Numbers = NDArray[np.int64]

# Lists of places are made from this many at a time, so that they stay small.
SPAN = 2**18

_BLOCK = constant("kDiskBlock")
_MOST_SEGMENT_BYTES = 2**20
_READS_IN_FLIGHT, _READ_BYTES = 128, 2**14

# The file grows to this many times its live records before any are repacked. A record is then
# written about 1.7 times, and a write costs far less than the random read that goes with it.
_MOST_SIZE = 1.5
_LEAST_SEGMENTS = 4

# On a full disk, repacking goes on while this share of the file is dead.
_LEAST_DEAD = 1 / 16


def read_records(
    descriptor: int, offsets: Tensor, entries: Tensor, to: Tensor, buffers: Tensor, queued: bool
) -> None:
    """to[entries[i]] = the bytes at offsets[i], which ascend.

    Each aligned buffer takes one read at a time. Unless they are `queued`, each has a thread.
    """
    error = torch.zeros(1, dtype=torch.int64, device="cpu")
    run_on_host(
        "read_records",
        **{"descriptor": descriptor, "offsets": offsets, "entries": entries, "count": len(offsets)},
        **{"to": to, "record_bytes": to.shape[1], "queued": queued, "error": error},
        **{"buffers": buffers, "buffer_bytes": buffers.shape[1], "buffer_count": len(buffers)},
    )
    if number := int(error):
        raise OSError(number, os.strerror(number))


def _as_place(address: Tensor) -> Tensor:
    """From a record's number to its place, or back."""
    return UNINITIALIZED - 1 - address


def _runs(segments: Numbers) -> list[slice]:
    ends = [*np.flatnonzero(np.diff(segments) != 1) + 1, len(segments)]
    return list(map(slice, [0, *ends], ends))


class Disk:
    """`places` gives the table group's column of them, and `rows` counts those that are on disk."""

    def __init__(
        self,
        folder: Folder,
        record_bytes: int,
        segment_bytes: int,
        working_bytes: int,
        places: Callable[[], Tensor],
        rows: Tensor,
    ) -> None:
        self._record_bytes, self._places, self._rows = record_bytes, places, rows
        size = max(min(segment_bytes, _MOST_SEGMENT_BYTES), 4 + record_bytes)
        self._segment_bytes = ceil_div(size, _BLOCK) * _BLOCK
        self.segment_rows = self._segment_bytes // (4 + record_bytes)
        self._batch = max(working_bytes // self._segment_bytes, _LEAST_SEGMENTS)
        self.batch_rows = self._batch * self.segment_rows
        self._read_bytes = max(_READ_BYTES, (ceil_div(record_bytes, _BLOCK) + 1) * _BLOCK)
        self._live: Numbers = np.zeros(0, np.int64)
        """For each segment. It may count erased rows, which only the device has seen go."""
        self.fetched = self.written = 0
        self._buffers = folder.buffers
        self._path, self._descriptor = folder.new_file()
        self.close = weakref.finalize(self, _close, self._path, self._descriptor, os.getpid())

    @property
    def bytes(self) -> int:
        return len(self._live) * self._segment_bytes

    # Reading.

    def _damaged(self, reason: str | None) -> BackendError:
        return BackendError(
            f"{self._path} cannot be read: {reason}; check the disk, and load a checkpoint"
        )

    def _check_length(self) -> None:
        """Before any change. One past the end of a cut file would make lost rows read as zeros."""
        if os.fstat(self._descriptor).st_size < self.bytes:
            raise self._damaged("it has been truncated")

    def read(self, places: Tensor, entries: Tensor, to: Tensor) -> None:
        """to[entries[i]] = the record at places[i]. All are on the host."""
        addresses, order = _as_place(places.long()).sort()
        offsets = self._offsets(addresses)
        try:
            with self._buffers.lent(
                min(_READS_IN_FLIGHT, len(offsets)), self._read_bytes
            ) as buffers:
                read_records(self._descriptor, offsets, entries[order], to, buffers, queued=True)
        except OSError as error:
            raise self._damaged(error.strerror) from error

    def _transfer(self, move: Callable[..., int], buffer: Tensor, segments: Numbers) -> None:
        """Neighbouring segments go in one call."""
        memory = buffer.numpy()
        for run in _runs(segments):
            data, offset = memory[run].reshape(-1).data, int(segments[run][0]) * self._segment_bytes
            while data:
                if not (moved := move(self._descriptor, [data], offset)):
                    raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
                data, offset = data[moved:], offset + moved

    def forget(self, places: Tensor) -> None:
        """Their rows have been given other places."""
        self._drop(places)
        self._rows -= len(places)
        self.fetched += len(places)

    def _drop(self, places: Tensor) -> None:
        np.subtract.at(self._live, _as_place(places).numpy() // self.segment_rows, 1)

    # Writing.

    def append(self, rows: Tensor, records: Tensor, chosen: Tensor) -> None:
        """Writes records[chosen], at most `batch_rows`, and makes those the rows' places."""
        self._write(self._allocate(ceil_div(len(rows), self.segment_rows)), rows, records, chosen)
        self._rows += len(rows)
        self.written += len(rows)

    def _numbers(self, segments: Tensor) -> Tensor:
        return segments[:, : 4 * self.segment_rows].view(torch.int32)

    def _offsets(self, addresses: Tensor) -> Tensor:
        segments, within = addresses // self.segment_rows, addresses % self.segment_rows
        return segments * self._segment_bytes + 4 * self.segment_rows + within * self._record_bytes

    def _addresses(self, segments: Numbers) -> Tensor:
        within = np.arange(self.segment_rows)
        return torch.from_numpy(segments[:, None] * self.segment_rows + within).view(-1)

    def _write(self, segments: Numbers, rows: Tensor, records: Tensor, chosen: Tensor) -> None:
        each = self.segment_rows
        numbers = torch.nn.functional.pad(rows, (0, -len(rows) % each), value=FREE).view(-1, each)
        with self._buffers.lent(len(segments), self._segment_bytes) as buffer:
            self._numbers(buffer).copy_(numbers)
            for segment, some in zip(buffer[:, 4 * each :], chosen.split(each), strict=True):
                to = segment[: len(some) * self._record_bytes].view(len(some), -1)
                torch.index_select(records, 0, some, out=to)
            try:
                self._transfer(os.pwritev, buffer, segments)
            except OSError as error:
                raise self._full(error) from error
        places = self._places()
        new = _as_place(self._addresses(segments)[: len(rows)])
        places[rows.to(places.device)] = new.to(places)
        self._live[segments] = (numbers != FREE).sum(1).numpy()

    def _full(self, error: OSError) -> CapacityError:
        return CapacityError(
            f"the disk tier is full: {self._path} cannot be written ({error.strerror}). The rows "
            "are intact, and can be read and saved; free some space, or erase keys"
        )

    # Space.

    def _empty(self) -> Numbers:
        return np.flatnonzero(self._live == 0)

    def _allowed(self, more: int) -> int:
        full = int(self._live.sum()) / self.segment_rows + more
        return int(_MOST_SIZE * full) + _LEAST_SEGMENTS

    def _allocate(self, count: int) -> Numbers:
        """At least one more is left empty, so that a full disk can still be repacked."""
        self._check_length()
        self._recount()
        while (short := count + 1 - len(self._empty())) > 0:
            if len(self._live) + short <= self._allowed(count):
                try:
                    self._lengthen(len(self._live) + short)
                    continue
                except OSError as error:
                    if self._dead() < max(count + 2, _LEAST_DEAD * len(self._live)):
                        raise self._full(error) from error
            self._repack(self._emptiest())
        # A repacking moves only as much as the empty segments take, so some are kept for it.
        grown = len(self._live) + count > self._allowed(0)
        ample = count + min(self._batch // 2, self._dead() / 4) if grown else 0
        while len(self._empty()) < ample and len(emptiest := self._emptiest()) > 1:
            self._repack(emptiest)
        return self._empty()[:count]

    def reserve(self, more: int) -> None:
        """Afterwards, its rows and that many more can be written again and again."""
        self._check_length()
        self._recount()
        full = (int(self._live.sum()) + more) / self.segment_rows
        if (segments := int(full / (1 - _LEAST_DEAD)) + self._batch + 3) > len(self._live):
            try:
                self._lengthen(segments)
            except OSError as error:
                raise self._full(error) from error

    def _dead(self) -> float:
        """In segments."""
        return len(self._live) - int(self._live.sum()) / self.segment_rows

    def _lengthen(self, segments: int) -> None:
        size = segments * self._segment_bytes
        try:
            if segments * self.segment_rows > 2**31 + UNINITIALIZED:
                raise OSError(errno.EFBIG, "a file holds at most 2^31 records")
            os.posix_fallocate(self._descriptor, self.bytes, size - self.bytes)
        except OSError as error:
            unsupported = error.errno in (errno.EINVAL, errno.EOPNOTSUPP)
            os.ftruncate(self._descriptor, size if unsupported else self.bytes)
            if not unsupported:
                raise
        self._live = np.pad(self._live, (0, segments - len(self._live)))

    def _emptiest(self) -> Numbers:
        """Those whose records the empty segments can take, and one more."""
        live = self._live
        partial = np.flatnonzero((live > 0) & (live < self.segment_rows))
        if len(partial) > self._batch:
            partial = partial[np.argpartition(live[partial], self._batch)[: self._batch]]
        partial = partial[np.argsort(live[partial], kind="stable")]
        room = len(self._empty()) * self.segment_rows
        return partial[: np.searchsorted(live[partial].cumsum(), room) + 1]

    def _repack(self, segments: Numbers) -> None:
        """Moves their live records, in order, to as many of the lowest empty segments as exist."""
        with self._buffers.lent(len(segments), self._segment_bytes) as buffer:
            try:
                self._transfer(os.preadv, buffer, segments)
            except OSError as error:
                raise self._damaged(error.strerror) from error
            rows, places = self._numbers(buffer).flatten(), self._places()
            old = _as_place(self._addresses(segments))
            live = (rows != FREE) & (places[rows.clamp(min=0).to(places.device)].cpu() == old)
            self._live[segments] = live.view(len(segments), -1).sum(1).numpy()
            empty = self._empty()
            if len(chosen := live.nonzero()[: len(empty) * self.segment_rows, 0]):
                into = empty[: ceil_div(len(chosen), self.segment_rows)]
                from_each_byte = buffer.view(-1).unfold(0, self._record_bytes, 1)
                self._write(into, rows[chosen], from_each_byte, self._offsets(chosen))
                self._drop(old[chosen])

    def _recount(self) -> None:
        """Once an eighth of the records that it counts have been erased."""
        if self._live.sum() * 7 <= int(self._rows) * 8:
            return
        live = np.zeros_like(self._live)
        for places in self._places().split(SPAN):
            addresses = _as_place(places[places < UNINITIALIZED]).cpu().numpy()
            live += np.bincount(addresses // self.segment_rows, minlength=len(live))
        self._live = live

    def tidy(self) -> None:
        """Gives space back, if the file is far larger than its live records."""
        self._recount()
        allowed = self._allowed(0) if self._live.any() else 0
        if len(self._live) <= (allowed and allowed * 5 // 4 + self._batch):
            return
        if allowed:
            self._check_length()
        with contextlib.suppress(CapacityError):
            while np.count_nonzero(self._live) >= max(allowed - 1, 1):
                self._repack(self._emptiest())
            while len(late := np.flatnonzero(self._live[allowed:]) + allowed):
                self._repack(late[: min(self._batch, np.count_nonzero(self._empty() < allowed))])
            self._live = self._live[:allowed]
            os.ftruncate(self._descriptor, self.bytes)


def _close(path: os.PathLike[str], descriptor: int, process: int) -> None:
    if os.getpid() != process:
        return
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), os.fstat(descriptor)):  # Else another job has the name.
            os.unlink(path)
        os.ftruncate(descriptor, 0)  # A forked child may have it open too.
    os.close(descriptor)
