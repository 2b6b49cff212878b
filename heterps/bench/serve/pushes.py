"""Pushes a second from many writers, with the write-ahead log and without it."""

import contextlib
import functools
import itertools
import json
import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import heterps
from heterps.bench.serve import load, servers
from heterps.bench.timing import require_same
from heterps.serving.protocol import Array

WRITERS = 16
LOGGED, UNLOGGED = "heterps push", "heterps push, --no-wal"


class PushConnection(load.HttpConnection):
    """One writer, whose gradients are all 1."""

    _count = 0  # Its replies have no rows.

    def __init__(self, port: int, dim: int) -> None:
        super().__init__(port, dim)
        self._writer, self._sequences, self._grads = secrets.token_hex(16), itertools.count(), b""

    def send(self, keys: Array) -> None:
        self._grads = self._grads or np.ones((len(keys), self._dim), np.float32).tobytes()
        inputs = [
            load.described("KEYS", "INT64", keys.shape, keys.nbytes),
            load.described("GRADS", "FP32", (len(keys), self._dim), len(self._grads)),
        ]
        parameters = {"writer": self._writer, "sequence": next(self._sequences)}
        text = json.dumps({"inputs": inputs, "parameters": parameters})
        head = load.request_head("push", text, keys.nbytes + len(self._grads))
        self._size = self._end = 0
        self.socket.sendall(b"".join([head, keys.tobytes(), self._grads]))


@contextlib.contextmanager
def checked_servers(
    model: Path, dim: int, keys: Array, device: torch.device
) -> Iterator[dict[str, load.Connect]]:
    """Each has taken one push of `keys`, to the same rows as a table of this process."""
    table, own = (
        heterps.HashTable(heterps.TableConfig(load.TABLE, dim), device=device),
        torch.from_numpy(keys),
    )
    with contextlib.ExitStack() as stack:
        connects: dict[str, load.Connect] = {}
        for name, option in ((LOGGED, "--wal"), (UNLOGGED, "--no-wal")):
            options = "--writable", option, "--out", str(model.with_name(f"out{option}"))
            port = stack.enter_context(servers.heterps_server(model, device, *options))
            connects[name] = functools.partial(PushConnection, port, dim)
            writer, reader = connects[name](), load.HttpConnection(port, dim)
            with writer.socket, reader.socket:
                table.assign(own, torch.tensor(load.ask(reader, keys)))
                table.push(own, torch.ones(len(keys), dim))
                load.ask(writer, keys)
                found = torch.tensor(load.ask(reader, keys))
                require_same(f"the rows after {name}", found, table.find(own)[0].cpu())
        yield connects
