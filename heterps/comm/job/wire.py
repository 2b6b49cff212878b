"""Sockets between ranks that need no process group. A message is JSON, and then tensors' bytes."""

import contextlib
import fcntl
import hmac
import json
import os
import secrets
import socket
import struct
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.comm.job.watchdog import Watchdog
from heterps.errors import PeerError

Message = tuple[dict[str, Any], Sequence[Tensor]]

TOKEN_BYTES = 32
GREETING_SECONDS = 10.0
"""A connection opens with the listener's token, and is dropped if that takes longer."""

_LENGTH = struct.Struct("<I")
_SIOCGIFADDR = 0x8915
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

_own_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def not_inherited(link: socket.socket) -> socket.socket:
    """A forked child closes its copy, with which a rank that has died would still look alive."""
    _own_sockets.add(link)
    return link


def close_all(links: Iterable[socket.socket]) -> None:
    for link in list(links):
        link.close()


os.register_at_fork(after_in_child=lambda: close_all(_own_sockets))


def network_name(machine: str) -> str:
    """It is equal for the ranks that share a loopback interface."""
    with contextlib.suppress(OSError):
        machine += os.readlink("/proc/self/ns/net")
    return machine


def _public_hosts() -> list[str]:
    """Where gloo listens: on the interface that it is given, or else under the machine's name."""
    hosts = []
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            return [socket.inet_ntoa(answer[20:24])]
    with contextlib.suppress(OSError):
        hosts += [str(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), 0)]
    return hosts


def listen(loopback: bool, peers: int) -> socket.socket:
    def on(host: str) -> socket.socket:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        backlog = 2 * peers + 128
        return not_inherited(socket.create_server((host, 0), family=family, backlog=backlog))

    for host in () if loopback else _public_hosts():
        with contextlib.suppress(OSError):
            return on(host)
    return on("127.0.0.1")


def connect(host: str, port: int, deadline: float) -> socket.socket:
    return not_inherited(socket.create_connection((host, port), seconds_until(deadline)))


def new_token() -> str:
    return secrets.token_hex(TOKEN_BYTES // 2)


def receive_greeting(link: socket.socket, token: str) -> Message:
    """A connection's first message, which `send` has prefixed by the token. Raises OSError."""
    deadline = time.monotonic() + GREETING_SECONDS
    if not hmac.compare_digest(_read(link, TOKEN_BYTES, deadline), token.encode()):
        raise ConnectionRefusedError("the token is wrong")
    return receive(link, deadline)


def fail_to_connect(rank: int, host: str, error: OSError, watchdog: Watchdog) -> PeerError:
    """For set-up, where a rank may be dead, or its address wrong."""
    symptom = (
        f"rank {rank} has exited, or cannot be reached at {host} during set-up "
        f"{watchdog.reason(error)}; between machines, check that $GLOO_SOCKET_IFNAME names a "
        "network that joins them"
    )
    return watchdog.fail(watchdog.cause(symptom, "set-up"))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def send(link: socket.socket, message: Message, deadline: float, prefix: bytes = b"") -> None:
    """The tensors are contiguous, and on the host."""
    fields, tensors = message
    head = json.dumps([fields, [(str(tensor.dtype), tensor.shape) for tensor in tensors]]).encode()
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for data in (memoryview(prefix + _LENGTH.pack(len(head)) + head), *map(_bytes_of, tensors)):
        link.settimeout(seconds_until(deadline))
        link.sendall(data)


def receive(link: socket.socket, deadline: float) -> Message:
    (length,) = _LENGTH.unpack(_read(link, _LENGTH.size, deadline))
    fields, shapes = json.loads(_read(link, length, deadline))
    tensors = [torch.empty(shape, dtype=_DTYPES[dtype], device="cpu") for dtype, shape in shapes]
    for tensor in tensors:
        _fill(link, _bytes_of(tensor), deadline)
    return fields, tensors


def _read(link: socket.socket, size: int, deadline: float) -> bytearray:
    _fill(link, memoryview(data := bytearray(size)), deadline)
    return data


def _fill(link: socket.socket, rest: memoryview, deadline: float) -> None:
    while rest:
        link.settimeout(seconds_until(deadline))
        if not (count := link.recv_into(rest)):
            raise ConnectionResetError("the connection was closed")
        rest = rest[count:]


def seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
