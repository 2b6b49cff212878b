"""Writing a shard's parts. Threads hash, write and sync some while the next is being filled."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from torch import Tensor

from heterps.checkpoint import tensors
from heterps.checkpoint.files import Buffer, File, write_file
from heterps.checkpoint.manifest import Content, Part
from heterps.checkpoint.tensors import Shape
from heterps.table.background import Workers

# Parts in flight, each with a buffer and a thread. A disk needs several requests to be kept busy.
IN_FLIGHT = 6


class PartWriter:
    """Writes one rank's parts into a folder. `table` is the table's place in the manifest."""

    def __init__(self, folder: Path, rank: int = 0, memory_divisor: int = 1) -> None:
        """A `memory_divisor` above 1 makes parts that much smaller, and writes one at a time."""
        self._folder, self._rank, self.memory_divisor = folder, rank, memory_divisor
        threads = IN_FLIGHT if memory_divisor == 1 else 0  # Each has a stack and a heap of its own.
        self._threads = Workers(threads, "heterps-save")
        self._buffers = itertools.cycle([Buffer() for _ in range(threads or 1)])
        self._busy: deque[tuple[Future[File], int, Content, int]] = deque()
        self._begun: Counter[int] = Counter()
        self._written: defaultdict[int, list[Part]] = defaultdict(list)

    def fill(
        self,
        table: int,
        content: Content,
        shapes: Mapping[str, Shape],
        fill: Callable[[dict[str, Tensor]], None],
    ) -> None:
        """`fill` writes the part's tensors, which lie in the file's own bytes."""
        if len(self._busy) == IN_FLIGHT:
            self._finish_oldest()
        data = tensors.lay_out(shapes, next(self._buffers))
        fill(tensors.parse(data)[0])
        name = f"table{table}-rank{self._rank}-{self._begun[table]}-{content}.safetensors"
        file = self._threads.submit(write_file, self._folder / name, [data], direct=True)
        self._busy.append((file, table, content, shapes["keys"].sizes[0]))
        self._begun[table] += 1

    def _finish_oldest(self) -> None:
        """Lets its future go. Kept, the small blocks of each would break up the C heap, whose
        holes then no longer fit a part's temporaries, so that it would grow with the tables.
        """
        file, table, content, count = self._busy[0]
        self._written[table].append(Part(file.result(), content, count))
        self._busy.popleft()

    def write(self, table: int, content: Content, columns: Mapping[str, Tensor]) -> None:
        """`columns` has "keys", which are distinct, and at most about PIECE_BYTES in all."""

        def copy(targets: dict[str, Tensor]) -> None:
            for name, target in targets.items():
                target.copy_(columns[name])

        self.fill(
            table, content, {name: Shape.of(column) for name, column in columns.items()}, copy
        )

    def parts(self, table: int) -> list[Part]:
        """Waits until the parts of all tables are on the disk."""
        while self._busy:
            self._finish_oldest()
        return list(self._written[table])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
