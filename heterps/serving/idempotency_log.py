"""Each writer's last write, so that a retry is not applied again."""

from collections import OrderedDict
from collections.abc import Iterable

import xxhash

from heterps.checkpoint.files import unknown
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tree import Packed
from heterps.errors import ServerError
from heterps.serving.requests import Write

MOST_WRITERS = 2**16

LastWrite = tuple[int, int]
"""A write's place in its writer's sequence, and a digest of it."""


def _fingerprint(write: Write) -> LastWrite:
    digest = xxhash.xxh3_64(repr((write.operation, write.table, list(write.tensors))).encode())
    for tensor in write.tensors.values():
        digest.update(tensor.tobytes())
    return write.sequence, digest.intdigest()


class IdempotencyLog:
    """A writer sends its next write only once it is done with the last, so one entry will do."""

    def __init__(self, saved: Iterable[tuple[str, LastWrite]] = ()) -> None:
        self._last = OrderedDict(saved)

    def is_repeat(self, write: Write) -> bool:
        last = None if write.writer is None else self._last.get(write.writer)
        if last is None or write.sequence > last[0]:
            return False
        if _fingerprint(write) != last:
            raise ServerError(
                409,
                f"writer {write.writer!r} is already at sequence {last[0]}, so this write with "
                f"{write.sequence} was not applied now; give each new write a higher sequence",
            )
        return True

    def add(self, write: Write) -> None:
        if write.writer is not None:
            self._last[write.writer] = _fingerprint(write)
            self._last.move_to_end(write.writer)
            if len(self._last) > MOST_WRITERS:
                self._last.popitem(last=False)

    def saved(self) -> list[tuple[str, LastWrite]]:
        return list(self._last.items())

    def packed(self, origin: str) -> Packed:
        return Packed("receipts", {"origin": origin, "writers": self.saved()})


def _is_entry(saved: object) -> bool:
    match saved:
        case str(), tuple([int(), int()]):
            return True
    return False


def read_idempotency_log(checkpoint: Checkpoint) -> tuple[str, IdempotencyLog]:
    """The id of the checkpoint that the server began from, and the log that it saved."""
    if (file := checkpoint.manifest.receipts) is None:
        return checkpoint.manifest.id, IdempotencyLog()
    match checkpoint.value(file):
        case {"origin": str(origin), "writers": list(writers), **others}:
            if not others and all(map(_is_entry, writers)):
                return origin, IdempotencyLog(writers)
    raise unknown(checkpoint.folder / file.name, "holds no receipts")
