"""The HTTP stack: aiohttp's plain server on uvloop. A benchmark uses it with no tables behind."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import uvloop
from aiohttp import web

T = TypeVar("T")
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Longer than the minute after which proxies drop an idle connection, so that they close it first.
_IDLE_SECONDS = 75.0
_BACKLOG, _MOST_HEADERS = 4096, 64
_LARGE_BYTES, _TLS_SLICE_BYTES = 2**18, 2**16

# aiohttp would log a traceback for each request that is not HTTP. The client has been told.
_silent = logging.Logger("aiohttp", logging.CRITICAL)


def run(main: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(main)


def bind(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=address == "::"
    )


async def listen(
    handler: Handler, bound: socket.socket, tls: ssl.SSLContext | None = None
) -> web.ServerRunner:
    server = web.Server(
        handler,
        access_log=None,
        logger=_silent,
        keepalive_timeout=_IDLE_SECONDS,
        max_headers=_MOST_HEADERS,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1.0)
    await runner.setup()
    await web.SockSite(runner, bound, ssl_context=tls, backlog=_BACKLOG).start()
    return runner


async def send(
    request: web.BaseRequest, headers: Mapping[str, str], body: bytes
) -> web.StreamResponse:
    """Returns once the system has the body. aiohttp's own response would copy it first."""
    response = web.StreamResponse(headers={**headers, "Content-Length": str(len(body))})
    try:
        await response.prepare(request)
        if (transport := request.transport) is None or transport.is_closing():
            return response
        if transport.get_extra_info("sslcontext"):
            await _write_in_slices(request, transport, memoryview(body))
        else:
            if len(body) > _LARGE_BYTES:  # Else its last few bytes could keep all of it in memory.
                transport.set_write_buffer_limits(0)
            transport.write(body)
            await request.writer.drain()
    except ConnectionError:  # The client has gone.
        pass
    return response


async def _write_in_slices(
    request: web.BaseRequest, transport: asyncio.Transport, body: memoryview
) -> None:
    """TLS hands all of a write to the transport beneath it, whose buffer no drain waits for."""
    transport.set_write_buffer_limits(1, 0)  # With 0 it would pause although empty.
    for at in range(0, len(body), _TLS_SLICE_BYTES):
        if request.transport is None or transport.is_closing():
            return
        transport.write(body[at : at + _TLS_SLICE_BYTES])
        await request.writer.drain()
