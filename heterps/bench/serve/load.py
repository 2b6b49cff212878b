"""The load: one thread with some connections, each with one request in progress.

Both protocols get the leanest client that turns an array of keys into an array of rows, so that
the figures are the servers' own.
"""

import contextlib
import functools
import itertools
import json
import re
import select
import socket
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from heterps.bench.timing import WrongAnswerError
from heterps.serving.protocol import JSON_LENGTH, Array

TABLE = "table"
_PATIENCE_SECONDS = 60
_REPEATS = 5

_LENGTH, _JSON_LENGTH = (
    re.compile(rb"\n%b: (\d+)" % name.encode()) for name in ("Content-Length", JSON_LENGTH)
)


def scattered_keys(count: int) -> torch.Tensor:
    return torch.from_numpy(np.arange(count) * np.int64(0x2545F4914F6CDD1D))


class Connection(ABC):
    def __init__(self, port: int, dim: int) -> None:
        self.socket, self._dim = (
            socket.create_connection(("127.0.0.1", port), _PATIENCE_SECONDS),
            dim,
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(None)
        self._buffer = memoryview(bytearray(2**20))

    def _read_into(self, buffer: memoryview) -> int:
        if not (size := self.socket.recv_into(buffer)):
            raise WrongAnswerError("a server has closed its connection")
        return size

    @abstractmethod
    def send(self, keys: Array) -> None: ...

    @abstractmethod
    def receive(self) -> Array | None:
        """Reads once. Returns the rows if they are all there, valid until the next call."""


def described(name: str, datatype: str, shape: tuple[int, ...], size: int) -> dict[str, object]:
    sizes = {"binary_data_size": size}
    return {"name": name, "shape": shape, "datatype": datatype, "parameters": sizes}


def request_head(operation: str, text: str, size: int, model: str = TABLE) -> bytes:
    """All that comes before the `size` bytes of the tensors."""
    return (
        f"POST /v2/models/{model}/{operation} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(text) + size}\r\n{JSON_LENGTH}: {len(text)}\r\n\r\n{text}"
    ).encode()


class HttpConnection(Connection):
    _head, _count, _size, _start, _end = b"", -1, 0, 0, 0
    json_length = 0

    def send(self, keys: Array) -> None:
        if len(keys) != self._count:
            tensor = described("KEYS", "INT64", keys.shape, keys.nbytes)
            text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
            self._count, self._head = len(keys), request_head("infer", text, keys.nbytes)
            self._buffer = memoryview(bytearray(2**12 + len(keys) * (4 * self._dim + 1)))
        self._size = self._end = 0
        self.socket.sendall(self._head + keys.tobytes())

    def receive(self) -> Array | None:
        self._size += self._read_into(self._buffer[self._size :])
        if not self._end:
            head, ended, rest = bytes(self._buffer[: min(self._size, 1024)]).partition(b"\r\n\r\n")
            if not ended:
                return None
            if not head.startswith(b"HTTP/1.1 200"):
                raise WrongAnswerError(f"the server answered {head + ended + rest!r}")
            self._start, length = len(head + ended), int(_LENGTH.findall(head)[0])
            self._end = self._start + length
            self.json_length = int(match[1]) if (match := _JSON_LENGTH.search(head)) else length
        if self._size < self._end:
            return None
        at = self._start + self.json_length
        return np.ndarray((self._count, self._dim), np.float32, self._buffer, at)

    @property
    def body(self) -> bytes:
        """Of the last reply."""
        return bytes(self._buffer[self._start : self._end])


def redis_strings(cells: Array) -> Array:
    """The bytes of each row of a matrix as a string of Redis's protocol."""
    data = cells.view(np.uint8)
    head = np.frombuffer(b"$%d\r\n" % data.shape[1], np.uint8)
    strings = np.empty((len(data), len(head) + data.shape[1] + 2), np.uint8)
    strings[:, : len(head)], strings[:, len(head) : -2], strings[:, -2:] = head, data, (13, 10)
    return strings


class RedisConnection(Connection):
    def __init__(self, port: int, dim: int) -> None:
        import hiredis

        super().__init__(port, dim)
        self._reader = hiredis.Reader()

    def send(self, keys: Array) -> None:
        head = b"*%d\r\n$4\r\nMGET\r\n" % (len(keys) + 1)
        self.socket.sendall(head + redis_strings(keys[:, None]).tobytes())

    def receive(self) -> Array | None:
        self._reader.feed(self._buffer, 0, self._read_into(self._buffer))
        if (rows := self._reader.gets()) is False:
            return None
        return np.frombuffer(b"".join(rows), np.float32).reshape(-1, self._dim)


Connect = Callable[[], Connection]


def wait_for_rows(connection: Connection) -> Array:
    while (rows := connection.receive()) is None:
        pass
    return rows


def ask(connection: Connection, keys: Array) -> Array:
    connection.send(keys)
    return wait_for_rows(connection)


class Round(NamedTuple):
    requests_a_second: float
    seconds: list[float]
    """Of each request."""


def run(connect: Connect, count: int, batches: Iterator[Array], seconds: float) -> Round:
    with contextlib.ExitStack() as stack:
        poll, connections, sent, times = select.poll(), {}, {}, []
        for connection in (connect() for _ in range(count)):
            poll.register(stack.enter_context(connection.socket), select.POLLIN)
            connections[connection.socket.fileno()] = connection
        began = now = time.perf_counter()
        for number, connection in connections.items():
            sent[number] = time.perf_counter()
            connection.send(next(batches))
        while sent:
            if not (ready := poll.poll(1000 * _PATIENCE_SECONDS)):
                raise WrongAnswerError(f"a server has not answered in {_PATIENCE_SECONDS} s")
            for number, _ in ready:
                if connections[number].receive() is None:
                    continue
                times.append((now := time.perf_counter()) - sent.pop(number))
                if now < began + seconds:
                    sent[number] = now
                    connections[number].send(next(batches))
    return Round(len(times) / (now - began), times)


@dataclass(frozen=True)
class Result:
    server: str
    connections: int
    requests_a_second: float
    p50_us: float
    p99_us: float


Runs = dict[tuple[int, str], Callable[[float], Round]]
"""By the connections and the server, a load that lasts the given seconds."""


def runs(connects: Mapping[str, Connect], counts: Iterable[int], drawn: Iterable[Array]) -> Runs:
    batches = itertools.cycle(drawn)
    return {
        (count, name): functools.partial(run, connect, count, batches)
        for count in sorted(set(counts))
        for name, connect in connects.items()
    }


def take_turns(loads: Runs, seconds: float) -> dict[tuple[int, str], Result]:
    """Each has `seconds` in several turns, so that a change in the machine's load meets all."""
    turns = [[each(seconds / _REPEATS) for each in loads.values()] for _ in range(1 + _REPEATS)]
    results = {}
    for (count, name), *timed in zip(loads, *turns[1:], strict=True):  # The first warms up.
        p50, p99 = 1e6 * np.percentile(np.concatenate([done.seconds for done in timed]), (50, 99))
        rate = statistics.median(done.requests_a_second for done in timed)
        results[count, name] = Result(name, count, rate, float(p50), float(p99))
    return results
