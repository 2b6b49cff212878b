"""Writing one rank's files. Threads hash, write and sync some while the next is being filled."""

import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple, Self

import torch
from torch import Tensor

from heterps.checkpoint import tensors
from heterps.checkpoint.files import Buffer, File, checksum_of, write_file
from heterps.checkpoint.manifest import Content, Part
from heterps.checkpoint.tensors import Shape
from heterps.checkpoint.tree import Packed
from heterps.paths import AnyPath
from heterps.table.background import Workers
from heterps.table.staging import Staging

# Parts in flight, each with a buffer and a thread. A disk needs several requests to be kept busy.
IN_FLIGHT = 6

# More threads than this are bound by the memory.
_MOST_HASHING = 16
_MOST_HASH_DELAY = 0.5

_TENSOR_ALIGNMENT = 64

_Checksums = dict[str, Future[str]]


class _Pending(NamedTuple):
    """A file that is still to be written."""

    name: str
    pieces: Iterable[memoryview]
    is_part: bool
    """Then it is one piece, which is aligned to pages."""
    note: Callable[[File], None]


class PartWriter:
    """Writes one rank's parts into a folder. `table` is the table's place in the manifest.

    With `staging`, files stay there until `release`, and only those that do not fit are written as
    they come. So a save waits for the disk only as far as it lacks memory.
    """

    def __init__(
        self,
        folder: AnyPath,
        rank: int = 0,
        memory_divisor: int = 1,
        staging: Staging | None = None,
    ) -> None:
        """A `memory_divisor` above 1 makes parts that much smaller, and writes one at a time."""
        self._folder, self._rank, self.memory_divisor = folder, rank, memory_divisor
        threads = IN_FLIGHT if memory_divisor == 1 else 0  # Each has a stack and a heap of its own.
        self._threads, self._staging = Workers(threads, "heterps-save"), staging
        self._buffers = itertools.cycle([Buffer() for _ in range(threads or 1)])
        self._staged: list[_Pending] = []
        self._is_finishing = threading.Event()
        self._busy: deque[tuple[Future[File], Callable[[File], None]]] = deque()
        self._begun: Counter[int] = Counter()
        self._written: defaultdict[int, list[Part]] = defaultdict(list)
        self.values: dict[str, File] = {}
        """The files of `write_value` that have been written, by name."""

    def fill(
        self,
        table: int,
        content: Content,
        shapes: Mapping[str, Shape],
        fill: Callable[[dict[str, Tensor]], None],
    ) -> None:
        """`fill` writes the part's tensors, which lie in the file's own bytes.

        If they are pinned, the device may go on filling them until `release`.
        """
        header = tensors.header(shapes, {})
        size = len(header) + sum(shape.bytes for shape in shapes.values())
        staged = self._staging.take(size) if self._staging else None
        if staged is None and len(self._busy) == IN_FLIGHT:
            self._finish_oldest()
        data = staged or next(self._buffers).fit(size)
        data[: len(header)] = header
        fill(tensors.parse(data)[0])
        name = f"table{table}-rank{self._rank}-{self._begun[table]}-{content}.safetensors"
        parts, count = self._written[table], shapes["keys"].sizes[0]
        pending = _Pending(
            name, [data], True, lambda file: parts.append(Part(file, content, count))
        )
        (self._staged.append if staged else self._submit)(pending)
        self._begun[table] += 1

    def write(self, table: int, content: Content, columns: Mapping[str, Tensor]) -> None:
        """`columns` has "keys", which are distinct, and at most about PIECE_BYTES in all."""

        def copy(targets: dict[str, Tensor]) -> None:
            for name, target in targets.items():
                target.copy_(columns[name])

        self.fill(
            table, content, {name: Shape.of(column) for name, column in columns.items()}, copy
        )

    def write_value(self, name: str, value: Packed | Iterable[memoryview]) -> None:
        """A file that is of no table. Bytes that are given as such must not change."""
        staging, values, file_name = self._staging, self.values, f"{name}.safetensors"
        if staging is None or (isinstance(value, Packed) and value.bytes > staging.room):
            pieces = value.pieces() if isinstance(value, Packed) else value
            values[name] = write_file(self._folder / file_name, pieces)
            return
        if isinstance(value, Packed):
            value = list(
                value.pieces(
                    lambda n: staging.take(n, _TENSOR_ALIGNMENT) or tensors.fresh_memory(n)
                )
            )
        self._staged.append(_Pending(file_name, value, False, lambda f: values.update({name: f})))

    def _submit(self, pending: _Pending, checksums: Future[_Checksums] | None = None) -> None:
        def write() -> File:
            known = checksums.result()[pending.name].result() if checksums else None
            return write_file(self._folder / pending.name, pending.pieces, pending.is_part, known)

        self._busy.append((self._threads.submit(write), pending.note))

    def release(self) -> None:
        """Hands what has been staged to the threads. The device must have finished its copies."""
        staged, self._staged = self._staged, []
        parts = [pending for pending in staged if pending.is_part]
        checksums = self._threads.submit(self._hash, parts) if parts else None
        for pending in staged:
            self._submit(pending, checksums if pending.is_part else None)

    def _hash(self, parts: list[_Pending]) -> _Checksums:
        """In one burst, once the caller no longer needs the cores.

        A CPU's step waits for its slowest thread, so hashing the parts one by one would slow it for
        the whole of the save.
        """
        self._is_finishing.wait(_MOST_HASH_DELAY)
        count = min(max(torch.get_num_threads(), IN_FLIGHT), _MOST_HASHING)
        threads = Workers(count, "heterps-hash")
        checksums = {part.name: threads.submit(checksum_of, part.pieces) for part in parts}
        threads.shutdown(wait=False)
        return checksums

    def _finish_oldest(self) -> None:
        """Lets its future go. Kept, the small blocks of each would break up the C heap, whose
        holes then no longer fit a part's temporaries, so that it would grow with the tables.
        """
        file, note = self._busy[0]
        note(file.result())
        self._busy.popleft()

    def finish(self, on_progress: Callable[[], object] = tuple) -> None:
        """Waits until all files that have been begun are on the disk."""
        self._is_finishing.set()
        while self._busy:
            self._finish_oldest()
            on_progress()

    def parts(self, table: int) -> list[Part]:
        """Waits as `finish` does."""
        self.finish()
        return list(self._written[table])

    def stop(self) -> None:
        """Waits only for the files that are being written, and lets its memory go."""
        self._is_finishing.set()
        self._threads.shutdown(cancel_futures=True)
        self._staged, self._buffers, self._staging = [], itertools.cycle([]), None
        self._busy.clear()  # The errors of those that have failed refer to their bytes.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
