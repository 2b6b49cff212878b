"""Reading a checkpoint with no model. Nothing is handed out before it has been checked."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heterps.checkpoint import tensors, tree
from heterps.checkpoint.background import wait_for_saves_to
from heterps.checkpoint.disk_folder import locked
from heterps.checkpoint.files import Buffer, File, disk_errors, map_file, read_file, unknown
from heterps.checkpoint.manifest import WRITE_LOG, Manifest, Part, read_manifest
from heterps.checkpoint.parts import IN_FLIGHT
from heterps.errors import CheckpointError
from heterps.paths import AnyPath, PathLike, as_path
from heterps.table.background import Workers

Columns = dict[str, Tensor]


class Checkpoint:
    def __init__(self, path: AnyPath, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.folder = path / manifest.folder
        self.write_log = self.folder / WRITE_LOG
        """It exists only if a server has taken writes since this was saved."""

    def _columns(self, part: Part, data: memoryview) -> Columns:
        try:
            columns, _ = tensors.parse(data)
            keys = columns.get("keys")
            if keys is None or (keys.dtype, keys.dim()) != (torch.int64, 1):
                raise ValueError("has no keys")
            if any(column.shape[:1] != (part.count,) for column in columns.values()):
                raise ValueError(f"does not have the {part.count:,} rows of its manifest")
        except ValueError as error:
            raise unknown(self.folder / part.file.name, str(error)) from None
        return columns

    def stream(self, parts: Iterable[Part], once: bool = True) -> Iterator[tuple[Part, Columns]]:
        """Threads read ahead. A part's tensors are valid until the next is asked for.

        `once` passes the page cache by.
        """
        coming: deque[tuple[Part, Future[memoryview]]] = deque()
        buffers = itertools.cycle([Buffer() for _ in range(IN_FLIGHT)])

        def arrived() -> tuple[Part, Columns]:
            part, data = coming.popleft()
            return part, self._columns(part, data.result())

        with Workers(IN_FLIGHT, "heterps-load") as threads:
            for part in parts:
                reading = threads.submit(read_file, self.folder, part.file, next(buffers), once)
                coming.append((part, reading))
                if len(coming) == IN_FLIGHT:
                    yield arrived()
            while coming:
                yield arrived()

    def mapped(self, part: Part) -> Columns:
        """A part's tensors, for reading in any order. They last, and lie in the page cache."""
        return self._columns(part, map_file(self.folder, part.file))

    def value(self, file: File, take: Callable[[Tensor], Tensor] = torch.clone) -> Any:
        """The dense state, the optimizer's, or an extra. `take` gets tensors that are mapped."""
        data = map_file(self.folder, file)
        try:
            return tree.unpack(data, take)
        except ValueError as error:
            raise unknown(self.folder / file.name, str(error)) from None

    def extra(self, rank: int = 0, world_size: int = 1) -> Any:
        """The rank's own if the world has kept its size, and else rank 0's."""
        extras = self.manifest.extras
        return self.value(extras[rank if len(extras) == world_size else 0]) if extras else None

    def is_trainers(self) -> bool:
        """Whether `heterps train` has saved it."""
        extras, mapped = self.manifest.extras, lambda tensor: tensor
        with contextlib.suppress(ValueError):  # Of an extra that only a later heterps can read.
            extra = tree.unpack(map_file(self.folder, extras[0]), mapped) if extras else None
            return isinstance(extra, dict) and "trainer" in extra
        return False


@contextlib.contextmanager
def open_checkpoint(path: PathLike, despite_log: bool = False) -> Iterator[Checkpoint]:
    """While it is open, a save to the same folder leaves its parts alone, except in a store.

    It refuses a checkpoint that lacks writes which a server has answered, unless `despite_log`.
    """
    folder = as_path(path)
    while True:
        checkpoint = Checkpoint(folder, read_manifest(folder))
        with contextlib.ExitStack() as stack:
            if isinstance(checkpoint.folder, Path):
                with contextlib.suppress(OSError):  # Reading the parts will say what is wrong.
                    stack.enter_context(locked(checkpoint.folder, shared=True))
            is_behind = not despite_log and checkpoint.write_log.exists()
            if read_manifest(folder).id == checkpoint.manifest.id:
                if is_behind:
                    raise CheckpointError(
                        f"{folder} lacks the writes in the write-ahead log {checkpoint.write_log}. "
                        "If its server is running, pause the writers and call Client.save(), or "
                        f"stop it. If not, run `heterps serve {folder} --writable`, which replays "
                        "them, and stop that once it is serving"
                    )
                yield checkpoint
                return


def read_extra(path: PathLike) -> Any:
    """The `extra` that rank 0 gave to `save` or `save_delta`. It needs no model and no peer."""
    wait_for_saves_to(as_path(path))
    with disk_errors("read_extra()"), open_checkpoint(path) as checkpoint:
        return checkpoint.extra()
