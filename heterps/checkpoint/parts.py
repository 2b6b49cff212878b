"""Writing a shard's parts. Threads hash, write and sync some while the next is being filled."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from torch import Tensor

from heterps.checkpoint import tensors
from heterps.checkpoint.files import Buffer, File, write_file
from heterps.checkpoint.manifest import Content, Part
from heterps.checkpoint.tensors import Shape

# Parts in flight, each with a buffer and a thread. A disk needs several requests to be kept busy.
IN_FLIGHT = 6


class PartWriter:
    """Writes one rank's parts into a folder. `table` is the table's place in the manifest."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder, self._rank = folder, rank
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "heterps-save")
        self._buffers = itertools.cycle([Buffer() for _ in range(IN_FLIGHT)])
        self._busy: deque[Future[File]] = deque()
        self._parts: dict[int, list[tuple[Future[File], Content, int]]] = {}

    def fill(
        self,
        table: int,
        content: Content,
        shapes: Mapping[str, Shape],
        fill: Callable[[dict[str, Tensor]], None],
    ) -> None:
        """`fill` writes the part's tensors, which lie in the file's own bytes."""
        if len(self._busy) == IN_FLIGHT:
            self._busy.popleft().result()
        data = tensors.lay_out(shapes, next(self._buffers))
        fill(tensors.parse(data)[0])
        own = self._parts.setdefault(table, [])
        path = self._folder / f"table{table}-rank{self._rank}-{len(own)}-{content}.safetensors"
        self._busy.append(self._threads.submit(write_file, path, [data], direct=True))
        own.append((self._busy[-1], content, shapes["keys"].sizes[0]))

    def write(self, table: int, content: Content, columns: Mapping[str, Tensor]) -> None:
        """`columns` has "keys", which are distinct, and at most about PIECE_BYTES in all."""

        def copy(targets: dict[str, Tensor]) -> None:
            for name, target in targets.items():
                target.copy_(columns[name])

        self.fill(table, content, {name: Shape.of(its) for name, its in columns.items()}, copy)

    def parts(self, table: int) -> list[Part]:
        """Waits until they are on the disk."""
        own = self._parts.get(table, ())
        return [Part(file.result(), content, count) for file, content, count in own]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
