"""Starting the servers that are timed, each as a process on loopback."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from heterps.bench.serve.load import redis_strings
from heterps.bench.timing import WrongAnswerError
from heterps.comm.job.launch import without_launcher
from heterps.errors import BackendError
from heterps.serving.protocol import TOKEN_VARIABLE, Array

_ROWS_A_COMMAND = 2**14
_START_SECONDS = 30


@contextlib.contextmanager
def _started(*command: str, given: bytes = b"") -> Iterator["subprocess.Popen[bytes]"]:
    environment = without_launcher(os.environ)
    environment.pop(TOKEN_VARIABLE, None)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        try:
            assert process.stdin is not None
            process.stdin.write(given)
            process.stdin.close()
            yield process
        finally:
            process.kill()


def _line(process: "subprocess.Popen[bytes]") -> str:
    if not (process.stdout and (line := process.stdout.readline().decode())):
        raise BackendError("a server of the benchmark did not start; its error is above")
    return line


@contextlib.contextmanager
def heterps_server(checkpoint: Path, device: torch.device, *more: str) -> Iterator[int]:
    """Each of these gives its port."""
    options = "--port", "0", "--device", str(device), "--max-reply", "2GiB", "--max-pending", "1TiB"
    command = sys.executable, "-m", "heterps", "serve", str(checkpoint), *options, *more
    with _started(*command) as process:
        listening, _serving = _line(process), _line(process)
        yield int(listening.rpartition(":")[2])


@contextlib.contextmanager
def constant_server(body: bytes, json_length: int) -> Iterator[int]:
    module = "heterps.bench.serve.constant"
    with _started(sys.executable, "-m", module, str(json_length), given=body) as process:
        yield int(_line(process).rpartition(":")[2])


def has_redis() -> bool:
    return bool(shutil.which("redis-server") and importlib.util.find_spec("hiredis"))


@contextlib.contextmanager
def redis_server(folder: Path, keys: Array, values: Array) -> Iterator[int]:
    """A key is its 8 bytes, and a value its vector's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--save", ""
    with _started("redis-server", *options, "--loglevel", "warning") as process:
        with _connected(process, port) as link, link.makefile("rb") as replies:
            for at in range(0, len(keys), _ROWS_A_COMMAND):
                some = slice(at, at + _ROWS_A_COMMAND)
                pairs = np.hstack([redis_strings(keys[some, None]), redis_strings(values[some])])
                link.sendall(b"*%d\r\n$4\r\nMSET\r\n" % (2 * len(pairs) + 1) + pairs.tobytes())
                if (reply := replies.readline()) != b"+OK\r\n":
                    raise WrongAnswerError(f"Redis answered {reply!r} while it was being filled")
        yield port


def _connected(process: "subprocess.Popen[bytes]", port: int) -> socket.socket:
    """Only once this Redis has the port, so that no other one is written to."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
        with contextlib.suppress(ConnectionRefusedError):
            link = socket.create_connection(("127.0.0.1", port), _START_SECONDS)
            link.sendall(b"INFO server\r\n")
            if b"process_id:%d\r\n" % process.pid in link.recv(2**16):
                return link
            link.close()
    raise BackendError("redis-server did not start; check that it runs by itself")
