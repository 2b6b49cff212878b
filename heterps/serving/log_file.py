"""The file of a write-ahead log. docs/serving.md describes its format."""

import json
import logging
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from heterps.checkpoint.files import disk_errors, opened, sync_folder, unknown
from heterps.checkpoint.manifest import WRITE_LOG, parts_folder
from heterps.errors import CheckpointError
from heterps.serving.requests import WRITES, Write

_log = logging.getLogger(__name__)

_MAGIC, _VERSION = b"heterps writes\n\0", 1

# The magic, the version, the ranks, the kind of device, and the offset of what may be torn.
_HEADER = struct.Struct("<16sII8sQ")

# The lengths of a record's JSON and of its tensors.
_LENGTHS = struct.Struct("<QQ")

_CHECKSUM_BYTES = 8
_FIRST_RECORD = _HEADER.size + _CHECKSUM_BYTES

_MOST_PIECES = os.sysconf("SC_IOV_MAX")

Bytes = bytes | memoryview


class Platform(NamedTuple):
    """What the bits of a write's result depend on, besides the tables."""

    ranks: int
    device: str


def _encode(write: Write) -> list[Bytes]:
    """The pieces of a record, before its checksum. The tensors are not copied."""
    shapes = [[name, tensor.shape] for name, tensor in write.tensors.items()]
    text = json.dumps([write.operation, write.table, write.writer, write.sequence, shapes]).encode()
    data = [tensor.ravel().view(np.uint8).data for tensor in write.tensors.values()]
    return [_LENGTHS.pack(len(text), sum(map(len, data))) + text, *data]


def _decode(record: bytes) -> Write:
    at = _LENGTHS.size + _LENGTHS.unpack_from(record)[0]
    operation, table, writer, sequence, shapes = json.loads(record[_LENGTHS.size : at])
    if operation not in WRITES:
        raise ValueError(f"the operation {operation!r:.40} is unknown")
    write = Write(operation, table, {}, (-1,), writer=writer, sequence=sequence)
    for name, shape in shapes:
        tensor = np.frombuffer(record, "<i8" if name == "KEYS" else "<f4", math.prod(shape), at)
        write.tensors[name], at = tensor.reshape(shape), at + tensor.nbytes
    return write


def _write_at(descriptor: int, pieces: list[Bytes], offset: int) -> None:
    while pieces:
        written, whole = os.pwritev(descriptor, pieces[:_MOST_PIECES], offset), 0
        offset += written
        while whole < len(pieces) and len(pieces[whole]) <= written:
            written, whole = written - len(pieces[whole]), whole + 1
        pieces = pieces[whole:]
        if written:
            pieces[0] = pieces[0][written:]


class LogFile:
    """The writes that follow one checkpoint. The file exists only once there has been one.

    They are written and synced in groups, one group at a time. So a crash can tear only the last
    group, and the header says where that starts. Once the group is synced, the header moves on to
    its last record, so that later damage to the others does not pass for a tear.
    """

    def __init__(self, folder: Path, checkpoint: str, platform: Platform) -> None:
        self.folder, self.checkpoint, self.platform = folder, checkpoint, platform
        self.path = folder / parts_folder(checkpoint) / WRITE_LOG
        self.bytes = 0
        """The length of the file, as far as it has been synced."""
        self.failure: str | None = None
        """Why it takes nothing more. After a failed sync, a later one would prove nothing."""

    def _checksum(self, pieces: list[Bytes], offset: int) -> bytes:
        """It does not fit the same bytes in another place, or in another checkpoint's log."""
        digest = xxhash.xxh3_64(f"{self.checkpoint} {offset} ".encode())
        for piece in pieces:
            digest.update(piece)
        return digest.digest()

    # Reading.

    def _damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"the write-ahead log {self.path} {problem}; restore it from a copy, or delete it to "
            "go back to the last save and lose the writes since"
        )

    def _read_header(self, header: bytes) -> int:
        """Returns the offset before which nothing can be torn."""
        if len(header) < _FIRST_RECORD or not header.startswith(_MAGIC):
            raise self._damaged("has no header")
        _, version, ranks, device, whole_until = _HEADER.unpack_from(header)
        if header[_HEADER.size :] != self._checksum([header[: _HEADER.size]], 0):
            raise self._damaged("has a damaged header, or is another checkpoint's")
        if version != _VERSION:
            raise unknown(self.path, f"has format version {version}, and not {_VERSION}")
        self.platform = Platform(ranks, device.rstrip(b"\0").decode())
        return int(whole_until)

    def _read_record(self, file: BinaryIO, offset: int, size: int) -> bytes | None:
        """None if no whole record is there."""
        if len(lengths := file.read(_LENGTHS.size)) < _LENGTHS.size:
            return None
        if (rest := sum(_LENGTHS.unpack(lengths))) > size - offset:
            return None
        record = lengths + file.read(rest)
        return record if file.read(_CHECKSUM_BYTES) == self._checksum([record], offset) else None

    def recover(self) -> Iterator[Write]:
        """Yields the writes that are in the file. After the last, it cuts off what is torn."""
        if not self.path.exists():
            return
        end = _FIRST_RECORD
        with self.path.open("r+b") as file:
            size, header = os.fstat(file.fileno()).st_size, file.read(_FIRST_RECORD)
            if size > _FIRST_RECORD or any(header):  # Else the crash came as it was being made.
                whole_until = self._read_header(header)
                while record := self._read_record(file, end, size):
                    try:
                        write = _decode(record)
                    except (ValueError, TypeError) as error:
                        raise unknown(self.path, f"has a bad record ({error})") from None
                    yield write
                    end += len(record) + _CHECKSUM_BYTES
                if end < whole_until:
                    raise self._damaged(f"is damaged or cut short at byte {end:,}")
                if end < size:
                    _log.warning("dropping %d torn bytes at the end of %s", size - end, self.path)
            if end > _FIRST_RECORD:
                file.truncate(end)
                os.fsync(file.fileno())  # The last group may be whole, and yet not on the disk.
                self.bytes = end
        if not self.bytes:
            self.path.unlink()

    # Writing.

    def append(self, group: list[Write]) -> None:
        """Afterwards the writes are on the disk, or else there is a `failure`."""
        if self.failure is not None:
            return
        try:
            with disk_errors("the write-ahead log"):
                if not self.bytes:
                    self._create()
                self._write_group(group)
        except Exception as error:
            self.failure = str(error) or repr(error)

    def _write_header(self, descriptor: int, whole_until: int) -> None:
        ranks, device = self.platform
        header = _HEADER.pack(_MAGIC, _VERSION, ranks, device.encode(), whole_until)
        _write_at(descriptor, [header + self._checksum([header], 0)], 0)

    def _create(self) -> None:
        with opened(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            self._write_header(descriptor, _FIRST_RECORD)
            os.fsync(descriptor)
        sync_folder(self.path.parent)
        sync_folder(self.folder)  # Its save may have died just after its rename.
        self.bytes = _FIRST_RECORD

    def _write_group(self, group: list[Write]) -> None:
        pieces, end = list[Bytes](), self.bytes
        for record in map(_encode, group):
            pieces += [*record, self._checksum(record, last_record := end)]
            end += sum(map(len, record)) + _CHECKSUM_BYTES
        with opened(self.path, os.O_WRONLY) as descriptor:  # By name, in case it has been removed.
            self._write_header(descriptor, self.bytes)
            _write_at(descriptor, pieces, self.bytes)
            os.fsync(descriptor)
            self._write_header(descriptor, last_record)  # It holds whenever it reaches the disk.
        self.bytes = end
